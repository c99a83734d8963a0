"""What tuning gains over the default on this processor, and what looking a config up costs."""

import functools
import statistics
import tempfile
import timeit

from _report import Report, parser

import nbops
from nbops import kernels
from nbops.benchmark.contest import Settings
from nbops.benchmark.resnet50_layers import distinct_layers
from nbops.benchmark.results import OURS
from nbops.benchmark.suites import tuning
from nbops.kernels.search.requests import ConvRequest
from nbops.kernels.search.tuner import Tuner
from nbops.runtime.timer import measure_interleaved


def gemm_rows(quick):
    for case in tuning.cases(Settings("cpu", quick=quick)):
        row = case.run()
        assert not row.failures, row.failures
        ms = {name: 1e3 * timing.seconds for name, timing in row.timings.items()}
        peer = min(time for name, time in ms.items() if name not in (OURS, "default"))
        ours = ms[OURS]
        yield [
            case.name,
            row.facts["config"],
            ms["default"],
            ours,
            ms["default"] / ours,
            peer / ours,
        ]


def fused_rows(quick):
    """The winner is timed again, as the least of many noisy times would flatter it."""
    layers = {layer.geometry: layer for layer in distinct_layers(2 if quick else 16) if layer.mode}
    tuner = Tuner.of("cpu", None, budget=0.5 if quick else 8, afresh=True)
    for layer in list(layers.values())[: 1 if quick else None : 2]:
        for tuned in tuner.tune(ConvRequest("fused_backward", layer.geometry, "float32")):
            rivals = {"default": tuned.task.candidates()[0], "tuned": tuned.result.best.settings}
            calls = {name: tuned.task.calls(settings) for name, settings in rivals.items()}
            timings = measure_interleaved("cpu", calls, repeats=3 if quick else 9)
            default, best = (1e3 * timings[name].seconds for name in rivals)
            yield [layer.shape_label, str(tuned.config), default, best, default / best]


def microseconds(call, number):
    call()
    return 1e6 * min(timeit.repeat(call, number=number, repeat=7)) / number


def lookups(report, quick):
    lookup = functools.partial(kernels.gemm_config, 16, 4096, 4096, "int8", target="h100")
    cached = microseconds(lookup, 100 if quick else 20_000)
    sizes = iter(range(1, 10_000))
    first = microseconds(
        lambda: kernels.gemm_config(next(sizes), 4096, 4096, "int8", None, "h100"), 9
    )
    rows = [["cached", cached], ["first for a shape, by the model", first]]
    report.table("gemm_config", rows, ["lookup", "microseconds"])
    report.target(f"a cached lookup takes under 5 microseconds ({cached:.2f})", cached < 5)


def main():
    quick = parser(__doc__).parse_args().quick
    report = Report("Tuning", packages=["numpy", "numba", "torch"], quick=quick)
    lookups(report, quick)
    columns = ["tuned config", "default ms", "tuned ms", "gain"]
    with tempfile.TemporaryDirectory() as cache, nbops.flags_guard({"cache_dir": cache}):
        gemms, layers = list(gemm_rows(quick)), list(fused_rows(quick))
    report.table("GEMM, float32", gemms, ["MxNxK", *columns, "speed over the faster peer"])
    report.table("Fused backward, float32", layers, ["layer", *columns])
    gain = statistics.geometric_mean(row[4] for row in gemms + layers)
    report.text(f"Tuning gains {gain:.2f}x in geometric mean.")
    report.save()


if __name__ == "__main__":
    main()
