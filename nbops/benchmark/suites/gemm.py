"""Benchmark GEMM beside cuBLAS, or beside NumPy and PyTorch."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbops import kernels
from nbops.benchmark.cases import (
    Case,
    Contender,
    Settings,
    check_and_time,
    deferred,
    to_host,
    to_torch,
)
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import reference


class GemmShape(NamedTuple):
    """A GEMM's sizes. A is M x K; B is K x N, or stored transposed like a linear layer's."""

    m: int
    n: int
    k: int
    b_transposed: bool = False

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (" B^T" if self.b_transposed else "")


def square(size: int) -> GemmShape:
    return GemmShape(size, size, size)


# The first two of each are the quick run's.
_CPU = [
    *map(square, (512, 1024, 256, 2048)),
    GemmShape(1000, 1001, 999),
    GemmShape(16, 4096, 1024, True),
    GemmShape(512, 4096, 1024, True),
    GemmShape(12544, 64, 256, True),
]
_CUDA = [
    *map(square, (2048, 4096, 512, 1024, 8192)),
    GemmShape(4000, 4008, 3992),
    GemmShape(4096, 4096, 4096, True),
    GemmShape(1, 4096, 4096, True),
    GemmShape(16, 4096, 4096, True),
    GemmShape(64, 11008, 4096, True),
    GemmShape(2048, 11008, 4096, True),  # Llama 7B's feed-forward layers
    GemmShape(2048, 4096, 11008, True),
]
_EMULATOR = [square(128), GemmShape(120, 136, 104), square(256), GemmShape(16, 256, 256, True)]


def cases(settings: Settings) -> Iterator[Case]:
    """GEMM"""
    shapes = settings.pick(cpu=_CPU, cuda=_CUDA, emulator=_EMULATOR)
    for shape in shapes[:2] if settings.quick else sorted(shapes, key=_reading_order):
        yield Case(str(shape), functools.partial(run, settings, shape))


def run(settings: Settings, shape: GemmShape, config: Any = None) -> Row:
    ours = deferred(kernels.gemm, config=config, device=settings.device_name)
    return multiply(settings, shape, {OURS: ours, **peers(settings)})


def multiply(settings: Settings, shape: GemmShape, contenders: Mapping[str, Contender]) -> Row:
    """Check and time the contenders on random matrices of this shape."""
    m, n, k, b_transposed = shape
    rng = np.random.default_rng(0)
    a = settings.random(rng, (m, k))
    b = settings.random(rng, (n, k) if b_transposed else (k, n), k**-0.5)
    b = b.T if b_transposed else b
    probes = reference.probes(rng, n)
    expected = reference.project(to_host(a), reference.project(to_host(b), probes))

    def error_of(c: Any) -> float:
        return reference.relative_error(reference.project(to_host(c), probes), expected)

    nbytes = (m * k + k * n + m * n) * settings.dtype.itemsize
    return check_and_time(
        settings, contenders, (a, b), error_of, flops=2 * m * n * k, nbytes=nbytes
    )


def peers(settings: Settings) -> dict[str, Contender]:
    """The libraries to compare with: cuBLAS on a GPU, else NumPy and PyTorch."""
    found = {}
    if settings.device_name == "cpu" and settings.dtype.itemsize >= 4:  # BLAS has no half types
        found["NumPy"] = deferred(np.matmul)
    if torch := settings.torch():
        name = "cuBLAS" if settings.on_gpu else "PyTorch"
        found[name] = lambda inputs: functools.partial(torch.matmul, *map(to_torch, inputs))
    elif settings.on_gpu and _cupy_has_cublas(settings):
        found["cuBLAS"] = deferred(settings.device.xp.matmul)
    return found


def _cupy_has_cublas(settings: Settings) -> bool:
    try:
        return bool(settings.device.xp.cuda.device.get_cublas_handle())
    except (ImportError, RuntimeError):
        return False


def _reading_order(shape: GemmShape) -> tuple[Any, ...]:
    return shape.b_transposed, shape
