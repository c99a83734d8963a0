"""ResNet-50 training beside PyTorch

A step is the forward, the loss, the backward and SGD with momentum, on channels-last images and
equal threads. "swapped" is PyTorch with our fused blocks in place of its own. The first table is
`nbops bench resnet50` with those two peers, and its peaks count arrays only. In the second, each
contender has a process of its own, and on `cpu` the peak is resident memory, less what importing
the library took. Saved bytes are what the forward keeps for the backward, the weights aside.
"""

import resource
from functools import partial
from pathlib import Path

import llvmlite.binding  # noqa: F401 (LLVM is library, as PyTorch's is, and no part of a step)
from _common import in_new_process, run_page

from nbops.benchmark.cases import Case, Settings, to_torch
from nbops.benchmark.pages import Page
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import resnet50
from nbops.runtime.cpu import threads

UNFUSED, PYTORCH, SWAPPED = "unfused", "PyTorch", "swapped"


class TorchTrainer:
    """Trains the same weights on the same data in PyTorch, set up for speed."""

    def __init__(self, settings, shape, swapped):
        # Not at the top, or PyTorch would count towards the memory of nbops's processes.
        from nbops.interop.torch import fuse_residual_blocks
        from tests.nn import torch_resnet

        self.torch = torch = settings.torch()
        torch.set_num_threads(threads.count())
        device, model = settings.device_name, torch_resnet.resnet50()
        weights = resnet50.make_model(Settings("cpu")).state_dict()
        model.load_state_dict({name: torch.tensor(x.numpy()) for name, x in weights.items()})
        self.model = model.to(device, memory_format=torch.channels_last)
        if swapped:
            fuse_residual_blocks(self.model)
        images, labels = resnet50.make_batch(settings, shape)
        self.images = to_torch(images.numpy().copy()).to(device).permute(0, 3, 1, 2)
        self.labels = torch.tensor(labels.numpy(), device=device)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            resnet50.LR,
            resnet50.MOMENTUM,
            weight_decay=resnet50.WEIGHT_DECAY,
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(
            "cuda", resnet50.FIRST_LOSS_SCALE, enabled=settings.on_gpu
        )

    def logits(self):
        with self.torch.autocast(self.images.device.type, enabled=self.images.is_cuda):
            return self.model(self.images)

    def step(self):
        self.optimizer.zero_grad()
        loss = self.torch.nn.functional.cross_entropy(self.logits().float(), self.labels)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def saved_bytes(self):
        """Count each block of memory that the forward saves once, the parameters aside."""
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with self.torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.logits()
        weights = {param.untyped_storage().data_ptr() for param in self.model.parameters()}
        return sum(size for address, size in sizes.items() if address not in weights)


def speed(settings):
    """A training step"""
    shape = resnet50.batch_shape(settings)

    def run():
        peers = {x: TorchTrainer(settings, shape, x == SWAPPED).step for x in (PYTORCH, SWAPPED)}
        return resnet50.run(settings, shape, **peers)

    yield Case("x".join(map(str, shape)), run)


def memory(settings):
    """The memory of three steps"""
    for name in (OURS, UNFUSED, PYTORCH, SWAPPED):
        yield Case(name, partial(in_new_process, measure_memory, name, settings))


def measure_memory(name, settings):
    """What three steps add to a process that has loaded its library, and the whole of it."""
    torch = settings.torch() if name in (PYTORCH, SWAPPED) else None
    before, shape = resident_peak(), resnet50.batch_shape(settings)
    if torch:
        trainer = TorchTrainer(settings, shape, swapped=name == SWAPPED)
        saved_bytes = trainer.saved_bytes
    else:
        model, batch = resnet50.make_model(settings), resnet50.make_batch(settings, shape)
        trainer = resnet50.Trainer(model, name, *batch)
        saved_bytes = partial(resnet50.saved_bytes, model, name, batch[0])

    def train():
        for _ in range(3):
            trainer.step()

    if settings.on_gpu:
        before, peak = 0, reserved_by_cupy(settings.device.xp, train)
        peak += torch.cuda.max_memory_reserved() if torch else 0
    else:
        train()
        peak = resident_peak()
    sizes = {"peak": peak - before, "with imports": peak, "saved": saved_bytes()}
    return Row(facts={f"{what} MB": nbytes / 1e6 for what, nbytes in sizes.items()})


def reserved_by_cupy(cupy, call):
    """The bytes that its pools hold after ``call``. A graph has a pool of its own."""

    class Watch(cupy.cuda.MemoryHook):
        def alloc_postprocess(self, mem_size, **_):
            sizes.append(mem_size)

    sizes = [cupy.get_default_memory_pool().total_bytes()]
    with Watch():
        call()
    return sum(sizes)


def resident_peak():
    """Peak resident bytes. Linux's ru_maxrss would count the parent's, from before the exec."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (line,) = (line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def goals(speed, memory):
    fused, unfused, pytorch, _ = (row.facts for row in memory)
    saving = 1 - fused["saved MB"] / unfused["saved MB"]
    yield f"fused saves {saving:.1%} fewer bytes than unfused, at least 14%", saving >= 0.14
    gap = unfused["saved MB"] / pytorch["saved MB"] - 1
    yield f"unfused saves {gap:+.1%} beside PyTorch, within 5%", abs(gap) <= 0.05
    ratio = speed[0].speedup(PYTORCH)
    yield f"{ratio:.2f}x PyTorch's speed, at least 1.8x", ratio >= 1.8
    share = fused["peak MB"] / pytorch["peak MB"]
    yield f"{share:.2f} of PyTorch's peak memory, under 1", share < 1


PAGE = Page(
    {"resnet50": speed, "memory": memory}, goals, Settings("cpu", repeats=7), runs_on_gpu=True
)

if __name__ == "__main__":
    run_page(__file__)
