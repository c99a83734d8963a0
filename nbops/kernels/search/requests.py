"""Tuning requests: a call's sizes and options, from which the search makes its own arrays."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT8S, TABLE, accumulator, vector_dtype
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.operations.schema import ArrayParameter, Arrays, Operation
from nbops.kernels.operations.table import FILTER, OPERATIONS
from nbops.kernels.problems import INDEX_LIMIT, ConvProblem, GemmProblem, shape_of
from nbops.kernels.records import PendingGradient

Make = Callable[[tuple[int, ...], np.dtype], Any]  # a dense array, or a stand-in for one

# The offline file stores positions in these two tables, so they may only grow at the end.
PRECISIONS = ("float16", "bfloat16", "int8", "float32", "tf32", "float64", *FLOAT8S)
LAYOUTS = ("nn", "nt", "tn", "tt")  # A, then B: row-major, or the transpose of that
ALWAYS_K_MAJOR = ("int8", "tf32", *FLOAT8S)  # on a GPU, which repacks them to "nt"

# Paddle's: below each bound, M grows by that step.
_M_STEPS = ((4, 1), (16, 4), (64, 16), (256, 32), (512, 64), (1024, 128), (8192, 1024))
_LAST_M_STEP = 4096
_PANEL = 64  # channels. TMA gathers only whole ones
_POINTWISE_PANELS = 5  # enough that a pending gradient is still formed by a launch
_CHECKED_PIXELS = 9
_CHECKED_GROUPS = 3


def m_step(m: int) -> int:
    return next((step for bound, step in _M_STEPS if m < bound), _LAST_M_STEP)


def m_values(first: int, last: int) -> Iterator[int]:
    while first <= last:
        yield first
        first += m_step(first)


def dtype_of(precision: str) -> np.dtype:
    return TABLE["float32" if precision == "tf32" else precision].dtype


def precision_of(dtype: np.dtype, tf32: bool) -> str:
    return "tf32" if tf32 else dtype.name


@dataclass(frozen=True)
class GemmRequest:
    """A GEMM to tune. One result serves every epilogue."""

    m: int
    n: int
    k: int
    precision: str
    layout: str = "nn"
    batches: int = 1

    operation = "gemm"

    def __str__(self) -> str:
        batches = f" batch={self.batches}" * (self.batches > 1)
        return f"gemm {self.precision} {self.layout} M={self.m} K={self.k} N={self.n}{batches}"

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.precision)

    @property
    def fits_a_gpu(self) -> bool:
        largest = max(self.m * self.k, self.k * self.n, self.m * self.n)
        return self.batches * largest < INDEX_LIMIT

    @property
    def problem(self) -> GemmProblem:
        batch = (self.batches,) if self.batches > 1 else ()
        out_dtype = accumulator(self.dtype) if self.dtype.itemsize == 1 else self.dtype
        tf32 = self.precision == "tf32"
        return GemmProblem(batch, self.m, self.n, self.k, self.dtype, out_dtype, tf32=tf32)

    def rounded_up(self) -> "GemmRequest":
        """With M at the next of Paddle's steps, so that not every new M starts a search."""
        step = m_step(self.m)
        rounded = replace(self, m=-(-self.m // step) * step)
        return rounded if rounded.fits_a_gpu else self

    def shrunk(self, tile: tuple[int, int, int], stages: int) -> "GemmRequest":
        """Small enough to emulate, yet with ragged tiles, and deep enough to reuse each stage."""
        m, n, k = tile[0] + 3, tile[1] + 16, tile[2] * (stages + 1) + 16
        sizes = min(self.m, m), min(self.n, n), min(self.k, k)
        return GemmRequest(*sizes, self.precision, self.layout, min(self.batches, 2))

    def arrays(self, make: Make) -> Arrays:
        def matrix(rows: int, columns: int, letter: str) -> Any:
            batch = self.problem.batch
            if letter == "n":
                return make((*batch, rows, columns), self.dtype)
            return make((*batch, columns, rows), self.dtype).transpose(*range(len(batch)), -1, -2)

        a, b = matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])
        return dict.fromkeys(OPERATIONS[self.operation].arrays) | {"a": a, "b": b}


@dataclass(frozen=True)
class ConvRequest:
    """A convolution or a fused kernel around one."""

    operation: str  # its name in the table
    geometry: ConvGeometry
    precision: str
    options: tuple[str, ...] = ()  # the modes of its optional arrays, and "pending"

    @classmethod
    def of(cls, operation: Operation, problem: ConvProblem, given: Arrays) -> "ConvRequest":
        """From a call's arrays, or stand-ins for them."""
        arrays = operation.arrays.items()
        options = {each.mode for name, each in arrays if each.mode and given[name] is not None}
        options.discard("mask")  # the reference cannot read one, and it costs next to nothing
        if isinstance(given.get("grad_output"), PendingGradient):
            options.add("pending")
        return cls(operation.name, problem.geometry, problem.dtype.name, tuple(sorted(options)))

    def __str__(self) -> str:
        g = self.geometry
        parts = [self.operation, self.precision, f"{g.n}x{g.h}x{g.w}x{g.c} {g.r}x{g.s} to {g.k}"]
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1), ("groups", 1)):
            values = np.ravel(getattr(g, name)).tolist()
            if set(values) != {usual}:
                shown = values[:1] if len(set(values)) == 1 else values
                parts.append(f"{name}={','.join(map(str, shown))}")
        return " ".join([*parts, *self.options])

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.precision)

    @property
    def problem(self) -> ConvProblem:
        return ConvProblem(self.geometry, self.dtype)

    def rounded_up(self) -> "ConvRequest":
        return self

    def shrunk(self, tile: tuple[int, int, int], stages: int) -> "ConvRequest":
        """Small enough to emulate, yet planned with the same launches and the same loaders."""
        g = self.geometry
        h = min(g.h, max(_CHECKED_PIXELS, g.dilation[0] * g.r + g.stride[0]))
        w = min(g.w, max(_CHECKED_PIXELS, g.dilation[1] * g.s + g.stride[1]))
        whole = _PANEL * (_POINTWISE_PANELS if g.is_pointwise else 1)
        groups = min(g.groups, _CHECKED_GROUPS)
        c, k = (groups * min(size, whole + size % _PANEL) for size in (g.group_c, g.group_k))
        return replace(self, geometry=replace(g, n=min(g.n, 2), h=h, w=w, c=c, k=k, groups=groups))

    def arrays(self, make: Make) -> Arrays:
        sizes = self.problem.sizes

        def array(parameter: ArrayParameter) -> Any:
            if parameter.mode and parameter.mode not in self.options:
                return None
            if parameter.record and (parameter.record_only or "pending" in self.options):
                return parameter.record._make(map(array, parameter.record))
            dtype = vector_dtype(self.dtype) if parameter.kind == "vector" else self.dtype
            k, *others = shape = shape_of(str(parameter.axes), sizes)
            if parameter is FILTER:  # stored channels-last
                return make((k, *others[1:], others[0]), dtype).transpose(0, 3, 1, 2)
            return make(shape, dtype)

        return {name: array(each) for name, each in OPERATIONS[self.operation].arrays.items()}


Request = GemmRequest | ConvRequest


def from_json(fields: dict[str, Any]) -> Request:
    """The inverse of ``dataclasses.asdict``."""
    if "geometry" not in fields:
        return GemmRequest(**fields)
    geometry = ConvGeometry(**with_tuples(fields["geometry"]))
    return ConvRequest(fields["operation"], geometry, fields["precision"], tuple(fields["options"]))


def settings_of(config: Any) -> dict[str, Any]:
    """A config as a tuning result stores it."""
    fields = [each for each in vars(config).items() if each[0] not in ("source", "avoids")]
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields}


def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A dataclass's fields as they were before JSON made lists of its tuples."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in fields.items()}
