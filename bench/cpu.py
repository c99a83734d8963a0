"""The cpu device beside PyTorch and NumPy

Images are channels-last, and every library has the same number of threads. The first table is
`nbops bench fused`. Beside a narrow type, `float32` is our own kernel in
that type. PyTorch's narrow types are quick only on processors with instructions for them.
Scratch memory is one thread's, beyond the results.
"""

import copy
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
from nbops.benchmark.cases import (
    Case,
    Settings,
    check_and_time,
    deferred,
    map_arrays,
    to_host,
    to_torch,
)
from nbops.benchmark.pages import Page
from nbops.benchmark.resnet50_layers import layers
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import fused, gemm, layer_inputs, reference
from nbops.dtypes import as_dtype, element_type
from nbops.interop.torch import fuse_residual_blocks
from nbops.runtime.cpu import host_memory, threads
from tests.nn import torch_resnet

GEMM_SIZES = (128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
NARROW_LAYERS = ("layer2.0.conv3", "layer2.1.conv2")
SCALING_LAYERS = ("layer1.0.conv2", "layer2.0.conv2", "layer3.2.conv1")
# Each in NumPy, in place, and in PyTorch.
ACTIVATIONS = {
    "relu": (lambda x: np.maximum(x, 0, out=x), torch.relu_),
    "gelu": (lambda x: np.multiply(x, scipy.special.ndtr(x), out=x), torch.nn.functional.gelu),
}


def squares(settings):
    """GEMM"""
    for shape in map(gemm.square, [128] if settings.quick else GEMM_SIZES):
        yield Case(str(shape), partial(gemm.run, settings, shape))


def epilogues(settings):
    """GEMM with a bias and an activation"""
    for activation in ACTIVATIONS:
        for size in [128] if settings.quick else GEMM_SIZES[::2]:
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


def narrow_types(settings):
    """Narrow types"""
    settings = replace(settings, repeats=min(settings.repeats, 7))
    size, batch = (128, 1) if settings.quick else (512, 16)
    for dtype in ("float16", "bfloat16", "int8"):
        yield Case(f"{dtype} GEMM {size}", partial(narrow_gemm, settings, dtype, size))
    for dtype in ("float16", "bfloat16")[: 1 if settings.quick else 2]:
        for layer in (x for x in layers(batch) if x.name in NARROW_LAYERS[:batch]):
            for what in ("conv2d", "fused backward"):
                run = partial(narrow_layer, settings, dtype, layer, what)
                yield Case(f"{dtype} {what} {layer.shape_label}", run)


def narrow_gemm(settings, dtype, size):
    """On small whole numbers, which every type holds and sums exactly."""
    wide = np.random.default_rng(0).integers(-1, 2, (2, size, size)).astype(np.float32)
    narrow, peer = wide.astype(as_dtype(dtype)), torch._int_mm if dtype == "int8" else torch.mm
    calls = {OURS: partial(kernels.gemm, *narrow), "float32": partial(kernels.gemm, *wide)}
    calls["PyTorch"] = partial(peer, *map(to_torch, narrow))
    return timed_if_equal(settings, calls, 2 * size**3, 0)


def narrow_layer(settings, dtype, layer, what):
    """PyTorch is compared on the forward only."""
    calls, options = {}, layer_inputs.conv_options(layer.geometry)
    narrow = layer_inputs.random_unit(replace(settings, dtype_name=dtype), layer)
    wide = map_arrays(lambda x: x.astype(np.float32), narrow)
    for name, unit in ((OURS, narrow), ("float32", wide)):
        if what == "fused backward":
            backward = fused.fused_call("cpu", layer.geometry, unit)
            calls[name] = lambda backward=backward: backward().weight
            continue
        calls[name] = partial(kernels.conv2d, unit.activation, unit.weight, **options)
        if name == OURS:
            x, weight = layer_inputs.channels_last(unit.activation), to_torch(unit.weight)
            convolve = partial(torch.conv2d, x, weight, padding=layer.geometry.r // 2)
            calls["PyTorch"] = lambda convolve=convolve: layer_inputs.nhwc(convolve())
    flops = layer.geometry.flops * (1 if what == "conv2d" else 2)
    return timed_if_equal(settings, calls, flops, element_type(as_dtype(dtype)).tolerance.benchmark)


def timed_if_equal(settings, calls, flops, allowed):
    expected = reference.wide(calls["float32"]())
    errors = {name: reference.relative_error(to_host(x()), expected) for name, x in calls.items()}
    if wrong := [
        f"{name}: error {error:.2g}" for name, error in errors.items() if not error <= allowed
    ]:
        return Row(errors=errors, failures=wrong)
    timings = settings.measure({name: [call] for name, call in calls.items()}, settings.repeats)
    return Row(flops=flops, timings=timings, errors=errors)


def autocast(settings):
    """ResNet-50's forward and backward in PyTorch under bfloat16 autocast, with our blocks"""
    shape = (2, 3, 32, 32) if settings.quick else (4, 3, 64, 64)

    def step(model, images):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(images).float().square().mean()
        loss.backward()

    def run():
        plain = torch_resnet.resnet50().to(memory_format=torch.channels_last)
        swapped, images = copy.deepcopy(plain), torch.randn(shape)
        fuse_residual_blocks(swapped)
        images = images.contiguous(memory_format=torch.channels_last)
        calls = {OURS: [partial(step, swapped, images)], "PyTorch": [partial(step, plain, images)]}
        return Row(timings=replace(settings, repeats=min(settings.repeats, 3)).measure(calls, 3))

    yield Case("x".join(map(str, shape)), run)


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


def goals(backward, plain, with_epilogues, narrow, autocast, scaling):
    mean = statistics.geometric_mean(row.speedup("PyTorch") for row in backward)
    yield f"the fused backward at 2x PyTorch in geometric mean: {mean:.2f}x", mean >= 2
    best = max(row.flops / timing.seconds for row in plain for timing in row.timings.values())
    good = sum(
        row.speedup("PyTorch") >= 1.2 or row.flops / row.timings[OURS].seconds >= 0.85 * best
        for row in backward
    )
    figure = f"{good} of {len(backward)}"
    yield f"each layer at 1.2x PyTorch or 0.85 of the best GEMM: {figure}", good == len(backward)
    for what, rows, peers, least in (
        ("GEMM", plain, ("NumPy", "PyTorch"), 0.95),
        ("with an epilogue", with_epilogues, ("NumPy", "PyTorch"), 1),
        ("narrow types", narrow, ("float32",), 0.9),
        ("narrow types", [row for row in narrow if "PyTorch" in row.timings], ("PyTorch",), 0.9),
        ("autocast", autocast, ("PyTorch",), 1),
    ):
        ratios = [min(map(row.speedup, peers)) for row in rows]
        figure = f"{min(ratios):.2f}x to {max(ratios):.2f}x"
        yield f"{what}, at least {least}x {' and '.join(peers)}: {figure}", min(ratios) >= least
    batch = scaling[0].facts["batch growth"]
    for what in ("time", "scratch"):
        worst = max(row.facts[f"{what} growth"] for row in scaling)
        yield f"{what} grows no faster than the batch: {worst:.2f}x for {batch:g}x", worst <= batch


torch.set_num_threads(threads.count())
PAGE = Page(
    {
        "fused": fused.cases,
        "gemm": squares,
        "epilogues": epilogues,
        "narrow": narrow_types,
        "autocast": autocast,
        "scaling": scaling,
    },
    goals,
    Settings("cpu", repeats=11),
)

if __name__ == "__main__":
    run_page(__file__)
