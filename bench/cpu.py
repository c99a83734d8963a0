"""The cpu device beside PyTorch and NumPy

Images are channels-last, and every library has the same number of threads. The first table is
`nbops bench fused`, with more samples. Scratch memory is one thread's, beyond the results.
"""

import statistics
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.special
import torch
from _common import run_page

import nbops
from nbops import kernels
from nbops.benchmark.cases import Case, Settings, check_and_time, deferred, to_host, to_torch
from nbops.benchmark.pages import Page
from nbops.benchmark.resnet50_layers import layers
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import fused, gemm, layer_inputs, reference
from nbops.runtime.cpu import host_memory, threads

GEMM_SIZES = (512, 768, 1024, 1536, 2048)
SCALING_LAYERS = ("layer1.0.conv2", "layer2.0.conv2", "layer3.2.conv1")
# Each in NumPy, in place, and in PyTorch.
ACTIVATIONS = {
    "relu": (lambda x: np.maximum(x, 0, out=x), torch.relu_),
    "gelu": (lambda x: np.multiply(x, scipy.special.ndtr(x), out=x), torch.nn.functional.gelu),
}


def squares(settings):
    """GEMM"""
    settings = replace(settings, repeats=3 * settings.repeats)
    for shape in map(gemm.square, [128] if settings.quick else GEMM_SIZES):
        yield Case(str(shape), partial(gemm.run, settings, shape))


def epilogues(settings):
    """GEMM with a bias and an activation"""
    settings = replace(settings, repeats=3 * settings.repeats)
    for activation in ACTIVATIONS:
        for size in [128] if settings.quick else GEMM_SIZES:
            run = partial(with_epilogue, settings, size, activation)
            yield Case(f"{gemm.square(size)} {activation}", run)


def with_epilogue(settings, size, activation):
    rng, (in_numpy, in_torch) = np.random.default_rng(0), ACTIVATIONS[activation]
    inputs = tuple(settings.random(rng, shape) for shape in ((size, size), (size, size), (size,)))

    def numpy(a, b, bias):
        result = a @ b
        result += bias
        return in_numpy(result)

    def pytorch(inputs):
        a, b, bias = map(to_torch, inputs)
        return lambda: in_torch(torch.addmm(bias, a, b))

    def error_of(result):
        return reference.relative_error(to_host(result), expected)

    expected = numpy(*map(reference.wide, inputs))
    ours = deferred(kernels.gemm, activation=activation)
    contenders = {OURS: ours, "NumPy": deferred(numpy), "PyTorch": pytorch}
    work = {"flops": 2 * size**3, "nbytes": 3 * inputs[0].nbytes}
    return check_and_time(settings, contenders, inputs, error_of, **work)


def scaling(settings):
    """The fused backward as the batch grows"""
    batches = (1, 3) if settings.quick else (8, 24, 80)

    def run(layer):
        calls = {}
        for batch in batches:
            sized = layer.resized(n=batch)
            inputs = layer_inputs.random_unit(settings, sized)
            calls[batch] = [fused.fused_call("cpu", sized.geometry, inputs)]
        timings = settings.measure(calls, settings.repeats)
        times = {f"ms at {batch}": 1e3 * timing.seconds for batch, timing in timings.items()}
        scratch = {f"scratch MB at {batch}": scratch_megabytes(*calls[batch]) for batch in batches}
        facts = {"batch growth": batches[-1] / batches[0]}
        for what, costs in (("time", times), ("scratch", scratch)):
            first, *_, last = costs.values()
            facts |= costs | {f"{what} growth": last / first}
        return Row(facts=facts)

    return [Case(x.name, partial(run, x)) for x in layers(1) if x.name in SCALING_LAYERS]


def scratch_megabytes(call):
    """Measured on a new thread alone, so that its own scratch memory is counted."""
    with nbops.flags_guard({"num_threads": 1}), ThreadPoolExecutor(1) as new_thread:
        host_memory.release()  # or blocks from earlier calls would go uncounted
        tracemalloc.start()
        results = new_thread.submit(call).result()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    owners = [x if x.base is None else x.base for x in results if x is not None]
    return (peak - sum(owner.nbytes for owner in owners)) / 1e6


def goals(backward, plain, with_epilogues, scaling):
    ratios = [row.speedup("PyTorch") for row in backward]
    mean = statistics.geometric_mean(ratios)
    yield f"the fused backward at 1.25x PyTorch in geometric mean: {mean:.2f}x", mean >= 1.25
    yield f"no layer under 0.9x PyTorch: the least is {min(ratios):.2f}x", min(ratios) >= 0.9
    for what, rows, least in (("GEMM", plain, 0.9), ("with an epilogue", with_epilogues, 1)):
        ratios = [min(row.speedup("NumPy"), row.speedup("PyTorch")) for row in rows]
        figure = f"{min(ratios):.2f}x to {max(ratios):.2f}x"
        yield f"{what}, at least {least}x the faster peer: {figure}", min(ratios) >= least
    batch = scaling[0].facts["batch growth"]
    for what in ("time", "scratch"):
        worst = max(row.facts[f"{what} growth"] for row in scaling)
        yield f"{what} grows no faster than the batch: {worst:.2f}x for {batch:g}x", worst <= batch


torch.set_num_threads(threads.count())
PAGE = Page(
    {"fused": fused.cases, "gemm": squares, "epilogues": epilogues, "scaling": scaling},
    goals,
    Settings("cpu", repeats=21),
)

if __name__ == "__main__":
    run_page(__file__)
