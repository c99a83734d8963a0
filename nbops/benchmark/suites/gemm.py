"""GEMM

A is M x K. B is K x N, or stored transposed as a linear layer's weight is.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbops import kernels
from nbops.benchmark import reference
from nbops.benchmark.contest import Case, Contender, Settings, contest, deferred, to_host, to_torch
from nbops.benchmark.results import OURS, Row


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    b_transposed: bool = False

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (" B^T" if self.b_transposed else "")


def square(size: int) -> Shape:
    return Shape(size, size, size)


# The first two of each are the quick run's.
_CPU = [
    *map(square, (512, 1024, 256, 2048)),
    Shape(1000, 1001, 999),
    Shape(16, 4096, 1024, True),
    Shape(512, 4096, 1024, True),
    Shape(12544, 64, 256, True),
]
_CUDA = [
    *map(square, (2048, 4096, 512, 1024, 8192)),
    Shape(4000, 4008, 3992),
    Shape(4096, 4096, 4096, True),
    Shape(1, 4096, 4096, True),
    Shape(16, 4096, 4096, True),
    Shape(64, 11008, 4096, True),
    Shape(2048, 11008, 4096, True),  # Llama 7B's feed-forward layers
    Shape(2048, 4096, 11008, True),
]
_EMULATOR = [square(128), Shape(120, 136, 104), square(256), Shape(16, 256, 256, True)]


def cases(settings: Settings) -> Iterator[Case]:
    shapes = settings.pick(cpu=_CPU, cuda=_CUDA, emulator=_EMULATOR)
    for shape in shapes[:2] if settings.quick else sorted(shapes, key=_reading_order):
        yield Case(str(shape), functools.partial(run, settings, shape))


def run(settings: Settings, shape: Shape, config: Any = None) -> Row:
    ours = deferred(kernels.gemm, config=config, device=settings.device_name)
    return multiply(settings, shape, {OURS: ours, **peers(settings)})


def multiply(settings: Settings, shape: Shape, contenders: Mapping[str, Contender]) -> Row:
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
    return contest(settings, contenders, (a, b), error_of, flops=2 * m * n * k, nbytes=nbytes)


def peers(settings: Settings) -> dict[str, Contender]:
    """On a GPU, cuBLAS through PyTorch or else through CuPy. Otherwise NumPy and PyTorch."""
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


def _reading_order(shape: Shape) -> tuple[Any, ...]:
    return shape.b_transposed, shape
