"""Benchmark the autotuned GEMM beside the default config and the peers.

``nbops`` is the search's winner, timed again. The rank is the winner's among the candidates in the
order of the cost model; the correlation is Spearman's, between that order and the measured one.
"""

import functools
from collections.abc import Iterator
from typing import Any

from scipy.stats import spearmanr

from nbops import flags_guard, kernels
from nbops.benchmark.cases import Case, Settings, deferred
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import gemm
from nbops.benchmark.suites.gemm import GemmShape, square
from nbops.kernels.search.requests import GemmRequest
from nbops.kernels.search.tuner import Tuned, Tuner

_BUDGET = 10.0  # seconds for each search
_QUICK_BUDGET = 1.0
_FEWEST_TO_CORRELATE = 3

# The first two of each are the quick run's.
_CUDA = [
    square(4096),
    GemmShape(16, 4096, 4096, True),
    square(1024),
    GemmShape(1, 6144, 4096, True),  # from here on, layers of Llama 3.1 8B
    GemmShape(64, 4096, 14336, True),
    GemmShape(512, 6144, 4096, True),
    GemmShape(2048, 28672, 4096, True),
]
_CPU = [
    square(512),
    GemmShape(16, 4096, 1024, True),
    square(1024),
    square(2048),
    GemmShape(512, 4096, 1024, True),
    GemmShape(12544, 64, 256, True),
]
_EMULATOR = [square(128), GemmShape(16, 256, 256, True)]


def cases(settings: Settings) -> Iterator[Case]:
    """GEMM, tuned and by default"""
    shapes = settings.pick(cpu=_CPU, cuda=_CUDA, emulator=_EMULATOR)
    for shape in shapes[:2] if settings.quick else shapes:
        yield Case(str(shape), functools.partial(run, settings, shape))


def run(settings: Settings, shape: GemmShape) -> Row:
    sizes, layout = shape[:3], "nt" if shape.b_transposed else "nn"
    with flags_guard({"enable_blaslt_global_search": False, "cublaslt_device_best_config": ""}):
        default = kernels.gemm_config(*sizes, settings.dtype, layout, device=settings.device_name)
    found = []
    if settings.timed:
        budget = _QUICK_BUDGET if settings.quick else _BUDGET
        tuner = Tuner.of(settings.device_name, None, budget, afresh=True)
        found = list(tuner.tune(GemmRequest(*sizes, settings.dtype.name, layout)))
    winner = found[0].config if found else default

    def with_config(config: Any) -> Any:
        return deferred(kernels.gemm, config=config, device=settings.device_name)

    contenders = {OURS: with_config(winner), "default": with_config(default)}
    row = gemm.multiply(settings, shape, contenders | gemm.peers(settings))
    row.facts = {
        "config": str(winner),
        "source": winner.source,
        "is the default": winner == default,
    }
    if found and found[0].seconds is not None:
        row.facts |= ranking(found[0])
    return row


def ranking(tuned: Tuned) -> dict[str, Any]:
    """Report how well the cost model's order of the candidates predicted their times."""
    offered = filter(None, map(tuned.result.get, tuned.task.candidates()))
    seconds = [trial.seconds for trial in offered if trial.seconds is not None]
    trials = tuned.result.trials.values()
    facts: dict[str, Any] = {
        "tried": len(trials),
        "dropped": sum(trial.failure is not None for trial in trials),
    }
    if len(set(seconds)) >= _FEWEST_TO_CORRELATE:
        facts["winner's rank"] = f"{seconds.index(min(seconds)) + 1} of {len(seconds)}"
        facts["correlation"] = float(spearmanr(range(len(seconds)), seconds).statistic)
    return facts
