"""PyTorch's models on the nbops backend

A step is the forward, a loss, the backward and SGD with momentum, in float32 on 224x224 images.
Every contender has channels-last weights and images, which is PyTorch's quickest format here, and
the same threads. "nbops" is `torch.compile(model, backend="nbops")`, and the rest of its graph runs
op by op. The error is the relative L2 distance of the first step's result from eager PyTorch's.

With glibc's default settings, large arrays are given back to the system and fault in again at every
step. That costs eager PyTorch more than us, as it makes more of them. The second table has those
settings changed for all, which shows PyTorch at its best: `MALLOC_MMAP_MAX_=0` and a large
`MALLOC_TRIM_THRESHOLD_`.
"""

import copy
from functools import partial

import torch
from _common import in_new_process, run_page

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.results import OURS, Row
from nbops.runtime.cpu import threads
from nbops.runtime.timer import measure_interleaved
from tests.interop.models import MODELS, TWINS

EAGER, INDUCTOR = "eager", "Inductor"
BACKENDS = {OURS: "nbops", EAGER: None, INDUCTOR: "inductor"}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
BATCH, LARGEST_ERROR = 16, 1e-3


class Trainer:
    def __init__(self, model, backend, images):
        self.model, self.images = copy.deepcopy(model), images
        self.run = torch.compile(self.model, backend=backend) if backend else self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3, 0.9, fused=True)
        self.labels = torch.arange(len(images), device=images.device) % 5

    def step(self):
        self.optimizer.zero_grad()
        logits = self.run(self.images)
        torch.nn.functional.cross_entropy(logits, self.labels).backward()
        self.optimizer.step()
        return logits.detach()


def compare(model_name, settings, names):
    torch.compiler.reset()
    torch.set_num_threads(threads.count())
    place = {"device": settings.device_name, "memory_format": torch.channels_last}
    models, size = (TWINS, 64) if settings.quick else (MODELS, 224)
    model = models[model_name]().to(**place)
    images = torch.randn(settings.batch or BATCH, 3, size, size).to(**place)
    trainers = {name: Trainer(model, BACKENDS[name], images) for name in names}
    first = {}
    for name, trainer in trainers.items():
        torch.manual_seed(0)
        first[name] = trainer.step()
    error = ((first[OURS] - first[EAGER]).norm() / first[EAGER].norm()).item()
    steps = {name: [trainer.step] for name, trainer in trainers.items()}
    timings = measure_interleaved(settings.device_name, steps, repeats=settings.repeats)
    failures = [f"the result is off by {error:.2g}"] * (not error < LARGEST_ERROR)
    return Row(timings=timings, errors={OURS: error}, failures=failures)


def cases(settings, **environment):
    # Inductor compiles for a minute.
    models, names = (["ResNeXt-50"], [OURS, EAGER]) if settings.quick else (MODELS, list(BACKENDS))
    run = partial(in_new_process, compare, **environment)
    return [Case(model, partial(run, model, settings, names)) for model in models]


def steps(settings):
    """A training step of 16 images"""
    return cases(settings)


def kept(settings):
    """The same, with freed memory kept"""
    return cases(settings, **KEEP_MEMORY)


def goals(*tables):
    for rows, how in zip(tables, ("", ", with freed memory kept"), strict=True):
        ratios = {row.case: row.speedup(EAGER) for row in rows}
        least, resnext = min(ratios, key=ratios.get), ratios["ResNeXt-50"]
        yield f"none slower than eager{how}: {least} is {ratios[least]:.2f}x", ratios[least] >= 1
        yield f"ResNeXt-50 at least 1.2x eager{how}: {resnext:.2f}x", resnext >= 1.2


PAGE = Page({"steps": steps, "kept": kept}, goals, Settings("cpu", repeats=5), runs_on_gpu=True)


if __name__ == "__main__":
    run_page(__file__)
