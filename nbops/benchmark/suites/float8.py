"""Benchmark the GEMM of 8-bit floats beside cuBLASLt, which PyTorch's ``_scaled_mm`` calls."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbops import kernels
from nbops.benchmark.cases import Case, Settings, check_and_time, to_host, to_torch
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import reference
from nbops.benchmark.suites.gemm import GemmShape
from nbops.dtypes import TABLE

_ELEMENT = "float8_e4m3fn"
_SMALL = [(128, 128, 256), (16, 256, 256)]
_CUDA = [(4096, 4096, 4096), (64, 7168, 2048), (8192, 8192, 8192), (2048, 11008, 4096)]


def cases(settings: Settings) -> Iterator[Case]:
    """GEMM of float8_e4m3fn, with a scale for each operand"""
    shapes = settings.pick(cpu=_SMALL, cuda=_CUDA, emulator=_SMALL)
    for sizes in shapes[:1] if settings.quick else shapes:
        shape = GemmShape(*sizes, b_transposed=True)
        yield Case(str(shape), functools.partial(_run, settings, shape))


def _run(settings: Settings, shape: GemmShape) -> Row:
    (m, n, k, _), rng, device = shape, np.random.default_rng(0), settings.device
    dtype = TABLE[_ELEMENT].dtype
    a, b = (rng.standard_normal((rows, k), np.float32).astype(dtype) for rows in (m, n))
    scales = np.array([[0.5], [k**-0.5]], np.float32)
    probes = reference.probes(rng, n)
    expected = reference.project(a, reference.project(b.T, probes)) * np.prod(scales)

    def ours(inputs: Any) -> Callable[[], Any]:
        left, right = (each.view(device.held_as(dtype)) for each in inputs[:2])
        # A vector for each, so that no call spends a launch on spreading one number.
        by_row, by_column = inputs[2].repeat(m), inputs[3].repeat(n)
        options = {"scale_a": by_row, "scale_b": by_column, "out_dtype": settings.dtype}
        return functools.partial(kernels.gemm, left, right.T, device=device.name, **options)

    def peer(inputs: Any) -> Callable[[], Any]:
        left, right, *factors = map(to_torch, inputs)
        left, right = (each.view(getattr(torch, _ELEMENT)) for each in (left, right))
        out_dtype = getattr(torch, settings.dtype.name)
        return functools.partial(torch._scaled_mm, left, right.T, *factors, out_dtype=out_dtype)

    def error_of(c: Any) -> float:
        return reference.relative_error(reference.project(to_host(c), probes), expected)

    torch: Any = settings.torch()
    contenders = {OURS: ours}
    if torch and not settings.on_gpu:
        contenders["PyTorch"] = peer
    elif torch and torch.cuda.get_device_capability() >= (8, 9):
        contenders["cuBLASLt"] = peer
    inputs = tuple(map(device.asarray, (a.view(np.uint8), b.view(np.uint8), *scales)))
    nbytes = (m + n) * k + m * n * settings.dtype.itemsize
    return check_and_time(
        settings, contenders, inputs, error_of, flops=2 * m * n * k, nbytes=nbytes
    )
