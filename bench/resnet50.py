"""A ResNet-50 training step against PyTorch's, channels-last: speed, peak memory and saved bytes.

The contenders take turns on equal threads. Each peak is measured in a process of its own.
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import _report

from nbops.benchmark.contest import Settings, to_torch
from nbops.benchmark.results import OURS
from nbops.benchmark.suites import resnet50
from nbops.runtime import timer
from nbops.runtime.cpu import threads

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' torchvision-style model

UNFUSED, PYTORCH, SWAPPED = "unfused", "PyTorch", "PyTorch, blocks swapped"
LABELS = {OURS: "nbops, fused", UNFUSED: "nbops, unfused", PYTORCH: PYTORCH, SWAPPED: SWAPPED}


class TorchTrainer:
    """The same weights, data and optimiser, set up as PyTorch's users would for speed."""

    def __init__(self, settings, shape, swapped):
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
        """Each block of memory once, the parameters aside."""
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with self.torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.logits()
        weights = {param.untyped_storage().data_ptr() for param in self.model.parameters()}
        return sum(size for address, size in sizes.items() if address not in weights)


def make_trainer(name, settings, shape):
    if name in (PYTORCH, SWAPPED):
        return TorchTrainer(settings, shape, swapped=name == SWAPPED)
    model = resnet50.make_model(settings)
    return resnet50.Trainer(model, name, *resnet50.make_batch(settings, shape))


def saved_bytes(name, trainer, settings, shape):
    if isinstance(trainer, TorchTrainer):
        return trainer.saved_bytes()
    images, _ = resnet50.make_batch(settings, shape)
    return resnet50.saved_bytes(resnet50.make_model(settings), name, images)


def resident_peak():
    """In bytes. Linux's ru_maxrss would count the parent's memory from before the exec."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (line,) = (line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def measure_peak(name, settings, shape):
    """What three steps add to a process that has loaded its library, and the whole of it."""
    torch = settings.torch() if name in (PYTORCH, SWAPPED) else None
    before = resident_peak()
    trainer = make_trainer(name, settings, shape)
    for _ in range(3):
        trainer.step()
    if not settings.on_gpu:
        return resident_peak() - before, resident_peak()
    pools = settings.device.xp.get_default_memory_pool().total_bytes()
    pools += torch.cuda.max_memory_reserved() if torch else 0
    return pools, pools


def peak_in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_peak, *arguments).result()


def main():
    parser = _report.parser(__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch", type=int, help="16 on cpu, 128 on a GPU")
    args = parser.parse_args()
    settings = Settings(args.device)
    batch, size = (2, 64) if args.quick else (128 if settings.on_gpu else 16, resnet50.IMAGE_SIZE)
    shape = args.batch or batch, size, size, 3

    trainers = {name: make_trainer(name, settings, shape) for name in LABELS}
    saved = {name: saved_bytes(name, each, settings, shape) for name, each in trainers.items()}
    calls = {name: [trainer.step] for name, trainer in trainers.items()}
    repeats = 1 if args.quick else 7
    timings = timer.measure_interleaved(args.device, calls, repeats=repeats, capture=False)
    del trainers, calls
    peaks = {name: peak_in_new_process(name, settings, shape) for name in LABELS}

    speed = {name: timings[PYTORCH].seconds / timing.seconds for name, timing in timings.items()}
    rows = [
        [
            label,
            shape[0] / timings[name].seconds,
            f"{timings[name].spread:.0%}",
            speed[name],
            *(nbytes / 1e6 for nbytes in (*peaks[name], saved[name])),
        ]
        for name, label in LABELS.items()
    ]
    headers = ["", "images/s", "spread", "vs PyTorch", "peak MB", "with imports MB", "saved MB"]
    report = _report.Report("ResNet-50 training", packages=["numba", "torch"], quick=args.quick)
    heading = f"Batch {shape[0]}, {size}x{size}, {settings.dtype} on {args.device}"
    report.table(heading, rows, headers, ["", ".1f", "", ".2f", ".0f", ".0f", ".0f"])
    report.text(
        "A step is the forward, the loss, the backward and SGD with momentum, on "
        f"{threads.count()} threads. On `cpu` the peak is resident memory, less what importing "
        "the library took. Saved bytes are a count of what the forward keeps for the backward, "
        "the weights aside."
    )
    saving, gap = 1 - saved[OURS] / saved[UNFUSED], saved[UNFUSED] / saved[PYTORCH] - 1
    memory = peaks[OURS][0] / peaks[PYTORCH][0]
    report.target(
        f"fused saves {saving:.1%} fewer bytes than unfused, at least 14%", saving >= 0.14
    )
    report.target(f"unfused saves {gap:+.1%} beside PyTorch, within 5%", abs(gap) <= 0.05)
    report.target(f"{speed[OURS]:.2f}x PyTorch's speed, at least 1.1x", speed[OURS] >= 1.1)
    report.target(f"{memory:.2f} of PyTorch's peak memory, under 1", memory < 1)
    report.save()


if __name__ == "__main__":
    main()
