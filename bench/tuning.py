"""What tuning gains on the cpu, and what a lookup costs

`nbops` is the search's winner. It is timed again beside the default, as the least of many noisy
times would flatter it. The GEMM table is `nbops bench tuning`.
"""

import itertools
import tempfile
from functools import partial

from _common import run_page

import nbops
from nbops import kernels
from nbops.benchmark.cases import Case
from nbops.benchmark.pages import Page
from nbops.benchmark.resnet50_layers import distinct_layers
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import tuning
from nbops.kernels.search.requests import ConvRequest
from nbops.kernels.search.tuner import Tuner

BUDGET, QUICK_BUDGET = 8, 0.5  # seconds for each layer's search


def lookups(settings):
    """gemm_config, of an int8 GEMM on an H100"""

    def run(sizes):
        def lookup():
            kernels.gemm_config(next(sizes), 4096, 4096, "int8", target="h100")

        return Row(timings=settings.measure({OURS: [lookup]}, 63))

    yield Case("cached", partial(run, itertools.repeat(16)))
    yield Case("first for a shape, by the model", partial(run, itertools.count(17)))


def gemms(settings):
    """GEMM, tuned and by default"""
    return [Case(name, partial(with_own_cache, run)) for name, run in tuning.cases(settings)]


def fused_backwards(settings):
    """The fused backward, tuned and by default"""
    layers = {x.geometry: x for x in distinct_layers(2 if settings.quick else 16) if x.mode}

    def run(geometry):
        tuner = Tuner.of("cpu", None, QUICK_BUDGET if settings.quick else BUDGET, afresh=True)
        (tuned,) = tuner.tune(ConvRequest("fused_backward", geometry, "float32"))
        rivals = {OURS: tuned.result.best.settings, "default": tuned.task.candidates()[0]}
        calls = {name: tuned.task.calls(config) for name, config in rivals.items()}
        facts = {"config": str(tuned.config), "is the default": rivals[OURS] == rivals["default"]}
        return Row(timings=settings.measure(calls, 9), facts=facts)

    for geometry, layer in list(layers.items())[: 1 if settings.quick else None : 2]:
        yield Case(layer.shape_label, partial(with_own_cache, run, geometry))


def with_own_cache(function, *arguments):
    """Keep these searches out of the user's stored results."""
    with tempfile.TemporaryDirectory() as cache, nbops.flags_guard({"cache_dir": cache}):
        return function(*arguments)


def goals(lookups, *tuned):
    cached = 1e6 * lookups[0].timings[OURS].seconds
    yield f"a cached lookup takes under 5 microseconds: {cached:.2f}", cached < 5
    rows = [row for table in tuned for row in table]
    gains = [row.speedup("default") for row in rows if not row.facts.get("is the default")]
    figure = f"{len(gains)} of {len(rows)} changed, by {min(gains, default=1):.2f}x at the least"
    yield f"tuning is never slower than the default: {figure}", min(gains, default=1) >= 1


PAGE = Page({"lookups": lookups, "tuning": gemms, "tuned backward": fused_backwards}, goals)

if __name__ == "__main__":
    run_page(__file__)
