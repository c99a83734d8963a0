"""nbops.compile beside eager nbops, PyTorch and torch.compile

The force field is `examples/force_field.py`. `torch.compile` takes minutes on it, so it runs at one
size only.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from _common import run_page, time_once

from nbops.benchmark.cases import Case
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.pages import Page
from nbops.benchmark.results import Row
from nbops.benchmark.suites import compiled
from nbops.benchmark.suites.compiled import EAGER, TORCH, TORCH_COMPILE

FIRST_STEP = "from force_field import *; train(Model(), 1, report=len)"


def force_field(settings):
    """The force field's loss and gradients"""
    for atoms in (20,) if settings.quick else (192, 64, 512):
        run = partial(compiled.force_field, settings, atoms, torch_compile=atoms == 192)
        yield Case(f"{atoms} atoms", run)


def start_up(settings):
    """A new process, to the end of its first training step"""

    def run():
        with tempfile.TemporaryDirectory() as cache:
            options = {"cwd": CHECKOUT / "examples", "env": os.environ | {"FLAGS_cache_dir": cache}}
            step = partial(
                subprocess.run, [sys.executable, "-c", FIRST_STEP], check=True, **options
            )
            cold, *warm = (time_once(step) for _ in range(4))
        return Row(facts={"cold cache, s": cold, "warm cache, s": statistics.median(warm)})

    yield Case("force field", run)


def goals(force_field, chains, start_up):
    for peer, least in ((EAGER, 1.8), (TORCH, 1.4)):
        ratio = force_field[0].speedup(peer)
        yield f"{least}x {peer} at {force_field[0].case}: {ratio:.2f}x", ratio >= least
    mean = statistics.geometric_mean(row.speedup(TORCH_COMPILE) for row in chains)
    yield f"chains level with torch.compile in geometric mean: {mean:.2f}x", mean >= 1
    for cache, most in (("cold", 12), ("warm", 1.5)):
        seconds = start_up[0].facts[f"{cache} cache, s"]
        yield f"a {cache} start under {most} s: {seconds:.2f} s", seconds < most


PAGE = Page({"force field": force_field, "compiled": compiled.chains, "start-up": start_up}, goals)

if __name__ == "__main__":
    run_page(__file__)
