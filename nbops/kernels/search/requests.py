"""Calls as the search sees them: sizes and options, from which it makes arguments of its own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbops.dtypes import INT8, INT32, TABLE, accumulator
from nbops.kernels.backend import GemmProblem
from nbops.kernels.call import INDEX_LIMIT
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import Affine, BatchNormSettings, PendingGradient, SavedBatchNorm

Make = Callable[[tuple[int, ...], np.dtype], Any]  # a dense array, or a stand-in for one

# The offline file stores positions in these two tables, so they may only grow at the end.
PRECISIONS = ("float16", "bfloat16", "int8", "float32", "tf32", "float64")
LAYOUTS = ("nn", "nt", "tn", "tt")  # A, then B: row-major, or the transpose of that
ALWAYS_K_MAJOR = ("int8", "tf32")  # on a GPU, which repacks them to "nt"

# Paddle's: below each bound, M grows by that step.
_M_STEPS = ((4, 1), (16, 4), (64, 16), (256, 32), (512, 64), (1024, 128), (8192, 1024))
_LAST_M_STEP = 4096
_CHECKED_CHANNELS = 72  # a tile of 64 and a ragged one
_CHECKED_PIXELS = 9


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
    """A plain product. One result serves every epilogue."""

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
        out_dtype = INT32 if self.dtype == INT8 else self.dtype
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

    def arguments(self, make: Make) -> dict[str, Any]:
        """By name, as both a backend and a planning function take them."""

        def matrix(rows: int, columns: int, letter: str) -> Any:
            batch = self.problem.batch
            if letter == "n":
                return make((*batch, rows, columns), self.dtype)
            return make((*batch, columns, rows), self.dtype).transpose(*range(len(batch)), -1, -2)

        a, b = matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])
        absent = dict.fromkeys(("bias", "scale_a", "scale_b", "out"))
        return {"problem": self.problem, "a": a, "b": b, **absent}


@dataclass(frozen=True)
class ConvRequest:
    operation: str  # a method of Backend
    geometry: ConvGeometry
    precision: str
    options: tuple[str, ...] = ()

    @classmethod
    def of(cls, operation: str, dtype: np.dtype, given: Mapping[str, Any]) -> "ConvRequest":
        """From a call's arguments by name, or stand-ins for them."""
        optional = ("residual", "bn2", "grad_add", "conv_input", "prologue")
        options = {name for name in optional if given.get(name) is not None}
        if not options & {"residual", "bn2"}:
            options.discard("conv_input")  # a device may recompute it, which random data would show
        if isinstance(given.get("grad_output"), PendingGradient):
            options.add("pending")
        return cls(operation, given["geometry"], dtype.name, tuple(sorted(options)))

    def __str__(self) -> str:
        g = self.geometry
        parts = [self.operation, self.precision, f"{g.n}x{g.h}x{g.w}x{g.c} {g.r}x{g.s} to {g.k}"]
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)):
            values = np.ravel(getattr(g, name)).tolist()
            if set(values) != {usual}:
                shown = values[:1] if len(set(values)) == 1 else values
                parts.append(f"{name}={','.join(map(str, shown))}")
        return " ".join([*parts, *self.options])

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.precision)

    def rounded_up(self) -> "ConvRequest":
        return self

    def shrunk(self, tile: tuple[int, int, int], stages: int) -> "ConvRequest":
        g = self.geometry
        h = min(g.h, max(_CHECKED_PIXELS, g.dilation[0] * g.r + g.stride[0]))
        w = min(g.w, max(_CHECKED_PIXELS, g.dilation[1] * g.s + g.stride[1]))
        c, k = min(g.c, _CHECKED_CHANNELS), min(g.k, _CHECKED_CHANNELS)
        return replace(self, geometry=replace(g, n=min(g.n, 2), h=h, w=w, c=c, k=k))

    def arguments(self, make: Make) -> dict[str, Any]:
        """By name, as both a backend and a planning function take them."""
        g, wide = self.geometry, accumulator(self.dtype)

        def image() -> Any:
            return make(g.input_shape, self.dtype)

        def vectors(count: int, channels: int) -> list[Any]:
            return [make((channels,), wide) for _ in range(count)]

        def gradient() -> Any:
            dy = make(g.output_shape, self.dtype)
            if "pending" not in self.options:
                return dy
            return PendingGradient(dy, make(g.output_shape, self.dtype), make((4, g.k), wide))

        def saved_norm() -> SavedBatchNorm:
            return SavedBatchNorm(image(), *vectors(4, g.c))

        def if_asked(name: str, build: Callable[[], Any]) -> Callable[[], Any]:
            return build if name in self.options else lambda: None

        builders: dict[str, Callable[[], Any]] = {
            "x": image,
            "weight": lambda: make((g.k, g.r, g.s, g.c), self.dtype).transpose(0, 3, 1, 2),
            "grad_output": gradient,
            "bn": saved_norm,
            "bn2": if_asked("bn2", saved_norm),
            "residual": if_asked("residual", image),
            "grad_add": if_asked("grad_add", image),
            "conv_input": if_asked("conv_input", image),
            "defer": lambda: False,  # it changes no tiled launch
            "prologue": if_asked("prologue", lambda: Affine(*vectors(3, g.c))),
            "norm": lambda: BatchNormSettings(*vectors(4, g.k), 1e-5, 0.1),  # type: ignore[call-arg]
        }
        return {"geometry": g} | {name: builders[name]() for name in _PARAMETERS[self.operation]}


_PARAMETERS = {
    "conv2d": ("x", "weight"),
    "conv2d_dgrad": ("grad_output", "weight"),
    "conv2d_wgrad": ("x", "grad_output"),
    "conv_bn": ("x", "weight", "prologue", "norm"),
    "fused_backward": (
        *("grad_output", "weight", "bn", "residual", "bn2"),
        *("grad_add", "conv_input", "defer"),
    ),
}

Request = GemmRequest | ConvRequest


def from_json(fields: dict[str, Any]) -> Request:
    """The inverse of ``dataclasses.asdict``."""
    if "geometry" not in fields:
        return GemmRequest(**fields)
    geometry = ConvGeometry(**with_tuples(fields["geometry"]))
    return ConvRequest(fields["operation"], geometry, fields["precision"], tuple(fields["options"]))


def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A dataclass's fields as they were before JSON made lists of its tuples."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in fields.items()}
