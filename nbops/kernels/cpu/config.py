"""Which algorithm the ``cpu`` device uses for a problem, and with what block sizes."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from nbops import flags
from nbops.dtypes import FLOAT16, FLOAT32, FLOAT64, is_float8, vector_dtype
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.problems import ConvProblem, GemmProblem
from nbops.llvm import host

EXACT_INT8_DEPTH = 1024  # float32 holds any sum of this many int8 products exactly
ALGORITHMS = ("blas", "tiled", "winograd", "direct")

# Less work than this takes NumPy a millisecond or two, which is not worth a compile.
SMALL_FLOPS = 1 << 25
SMALL_ELEMENTS = 1 << 18

# These bound the scratch memory.
_LARGEST_BLOCK = {"blas": 4096, "tiled": 4096, "winograd": 512, "direct": 4096}
_LARGEST_DIRECT_WINDOW = 1 << 18  # the elements that it spans, dilation included
_NARROWEST_BLAS_GROUP = 64  # channels; NumPy takes about as long for fewer
_ACTIVATION_SLOWDOWN = 8  # NumPy takes two to fifteen times as long over a small GEMM that has one
_THINNEST_GEMM = 12  # below this, packing an operand costs about as much as multiplying by it


@dataclass(frozen=True)
class CpuConfig:
    """A task is a block of at most ``rows`` x ``columns`` results, summed ``depth`` at a time."""

    algorithm: str = "tiled"
    rows: int = 1536  # enough to spread the cost of packing B
    columns: int = 256
    depth: int = 512  # few passes over the result: 2% quicker than 256, on Zen 1 and Zen 3
    source: str = field(default="caller", compare=False)  # who chose it

    split_k = 1  # one task sums the whole depth

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be one of {ALGORITHMS}, got {self.algorithm!r}")
        most = _LARGEST_BLOCK[self.algorithm]
        for name in ("rows", "columns", "depth"):
            size = getattr(self, name)
            if type(size) is not int or not 1 <= size <= most:
                raise ValueError(f"{name} must be a whole number from 1 to {most}, got {size!r}")

    def __str__(self) -> str:
        blocks = "x".join(map(str, self.tile))
        return self.algorithm if self.algorithm == "blas" else f"{self.algorithm} {blocks}"

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.depth


Problem = GemmProblem | ConvProblem

BLAS = CpuConfig("blas")
# Wide tasks read whole rows, and run a prologue seldom. A block of B still fits in 1 MiB.
_TILED = {FLOAT32: CpuConfig("tiled", 3072, 512), FLOAT64: CpuConfig("tiled", 3072, 256)}
# The same bytes of B, in longer rows: 3% to 6% quicker on Zen 3 for layers with a narrow side.
_SHALLOW = CpuConfig("tiled", 3072, 1024, 256)
# Threads can share any task of a GEMM, so tall ones cost no balance, and B is packed less often.
GEMM = {dtype: replace(config, rows=4096) for dtype, config in _TILED.items()}
_WINOGRAD = {
    FLOAT32: CpuConfig("winograd", 144, 256, 128),  # 36 planes of each block: 15 MB in all
    FLOAT64: CpuConfig("winograd", 96, 128, 64),
}
_DIRECT = dict.fromkeys(_TILED, CpuConfig("direct", 1024, 256, 1))
_BLOCK_CHOICES = {
    "direct": ((256, 1024), (64, 128, 256, 512), (1,)),
    "tiled": ((768, 1536, 3072), (256, 512, 1024), (256, 384, 512, 1024)),
    "winograd": ((48, 96, 144, 288), (64, 128, 256), (64, 128, 256)),
}


def is_native(dtype: np.dtype) -> bool:
    """Whether the native kernels can load and store it."""
    return host.converts_float16() if dtype == FLOAT16 else not is_float8(dtype)


def algorithms(problem: Problem) -> tuple[str, ...]:
    """Those that can compute the problem, and that the flags allow."""
    if not is_native(problem.dtype):
        return ("blas",)
    if isinstance(problem, GemmProblem):
        fits = (problem.out_dtype == FLOAT64) == (problem.dtype == FLOAT64)
        return ("blas", "tiled") if fits and is_native(problem.out_dtype) else ("blas",)
    geometry = problem.geometry
    if geometry.groups > 1:
        window = geometry.reach(0) * geometry.reach(1) * max(geometry.group_c, geometry.group_k, 16)
        return ("blas", "direct") if window <= _LARGEST_DIRECT_WINDOW else ("blas",)
    is_plain_3x3 = geometry.r == geometry.s == 3 and geometry.stride == geometry.dilation == (1, 1)
    may_use_winograd = is_plain_3x3 and flags.value("allow_winograd")
    return ("blas", "tiled", "winograd") if may_use_winograd else ("blas", "tiled")


def default(problem: Problem) -> CpuConfig:
    """Chosen from the problem alone, so that results do not depend on what has been compiled."""
    if is_small(problem) or algorithms(problem) == ("blas",):
        return BLAS
    if "direct" in algorithms(problem):
        return _DIRECT[vector_dtype(problem.dtype)]
    if isinstance(problem, GemmProblem):
        return BLAS if _is_thin(problem) else GEMM[vector_dtype(problem.dtype)]
    if "winograd" in algorithms(problem) and _winograd_pays(problem.geometry):
        return _WINOGRAD[vector_dtype(problem.dtype)]
    return _SHALLOW if _is_shallow(problem) else _TILED[vector_dtype(problem.dtype)]


def candidates(problem: Problem) -> list[CpuConfig]:
    """What a search should try: the default, then each algorithm's own default, then the rest."""
    possible = algorithms(problem)
    found = [default(problem), BLAS]
    for algorithm, defaults in (("tiled", _TILED), ("winograd", _WINOGRAD), ("direct", _DIRECT)):
        if algorithm in possible:
            found.insert(1, defaults[vector_dtype(problem.dtype)])
            sizes = itertools.product(*_BLOCK_CHOICES[algorithm])
            found += [CpuConfig(algorithm, *blocks) for blocks in sizes]
    return list(dict.fromkeys(found))


def checked(config: object, problem: Problem) -> CpuConfig:
    if not isinstance(config, CpuConfig):
        raise TypeError(f"config must be a CpuConfig on cpu, got {type(config).__name__}")
    if config.algorithm not in algorithms(problem):
        raise ValueError(
            f"config.algorithm must be {' or '.join(map(repr, algorithms(problem)))} for this "
            f"{problem.dtype} problem, got {config.algorithm!r}"
        )
    return config


def is_small(problem: Problem) -> bool:
    if isinstance(problem, ConvProblem) and problem.geometry.groups > 1:
        slowdown = max(_NARROWEST_BLAS_GROUP // problem.geometry.group_c, 1)
        return flops(problem) * slowdown < SMALL_FLOPS
    if isinstance(problem, GemmProblem) and problem.activation in ("relu", "gelu"):
        return flops(problem) * (1 if problem.batch else _ACTIVATION_SLOWDOWN) < SMALL_FLOPS
    return flops(problem) < SMALL_FLOPS


def flops(problem: Problem) -> int:
    """Of one matrix of a batch."""
    if isinstance(problem, GemmProblem):
        return 2 * problem.m * problem.n * problem.k
    return problem.geometry.flops


def _is_thin(problem: GemmProblem) -> bool:
    """NumPy must widen a narrow operand, which costs more than packing it."""
    return min(problem.m, problem.n) < _THINNEST_GEMM and problem.dtype.itemsize > 2


def _is_shallow(problem: ConvProblem) -> bool:
    """A narrow type is left out, as it would need an array of sums for a second pass."""
    conv = problem.geometry
    return problem.dtype == FLOAT32 and min(conv.c, conv.k) * conv.r * conv.s <= _SHALLOW.depth


def _winograd_pays(geometry: ConvGeometry) -> bool:
    """By a count of multiplications, with a margin for Winograd's greater traffic."""
    tiles = geometry.n * -(-geometry.p // 4) * -(-geometry.q // 4)
    pairs = geometry.c * geometry.k
    transforms = tiles * (geometry.c + geometry.k) * 12 * 36 + pairs * 9 * 18
    return 36 * tiles * pairs + 2 * transforms < 0.75 * geometry.flops / 2
