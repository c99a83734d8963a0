"""A call once it is validated: its sizes, types and options, without its arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbops.kernels.geometry import ConvGeometry

INDEX_LIMIT = 2**31  # GPU kernels address elements with 32-bit integers

#: The activations of the fused kernels, and where each stops rising. 0 stands for never.
CEILINGS = {"relu": 0, "relu6": 6}

#: The size that each letter of an array's axes stands for. ``"*"`` is any number of leading axes.
Sizes = dict[str, Any]


@dataclass(frozen=True)
class GemmProblem:
    """``activation(a @ b * scale_a[:, None] * scale_b + bias)``, rounded once to ``out_dtype``."""

    batch: tuple[int, ...]  # after broadcasting
    m: int
    n: int
    k: int
    dtype: np.dtype
    out_dtype: np.dtype
    activation: str | Callable[[Any], Any] | None = None  # "relu", "gelu" or a scalar function
    tf32: bool = False
    epilogue: Callable[..., Any] | None = None  # of an element, its row and column, and operands

    @property
    def sizes(self) -> Sizes:
        return {"*": self.batch, "m": self.m, "n": self.n, "k": self.k}


@dataclass(frozen=True)
class ConvProblem:
    """A convolution, either of its gradients, or a fused kernel around them."""

    geometry: ConvGeometry
    dtype: np.dtype
    activation: str = "relu"  # or "relu6", in the fused kernels
    # Of the fused forward.
    eps: float = 1e-5
    momentum: float = 0.1
    keeps: tuple[str, ...] = ()  # the results beyond the usual, by their names in ``records``
    # Of the fused backward.
    grad_add_stride: tuple[int, int] = (1, 1)
    defer: bool = False

    @property
    def sizes(self) -> Sizes:
        g, (rows, columns) = self.geometry, self.grad_add_stride
        subsampled = {"y": -(-g.h // rows), "x": -(-g.w // columns)}
        others = {"i": g.group_c, "4": 4}
        return {axis: getattr(g, axis) for axis in "nhwckrspq"} | subsampled | others


@dataclass(frozen=True)
class ElementwiseProblem:
    shape: tuple[int, ...]  # with the channels last
    dtype: np.dtype
    activation: str = "relu"
    keeps: tuple[str, ...] = ()
    # Of a batch norm's backward.
    relu: bool = True
    defer: bool = False

    @property
    def sizes(self) -> Sizes:
        return {"*": self.shape[:-1], "c": self.shape[-1]}


def shape_of(axes: str, sizes: Sizes) -> tuple[int, ...]:
    """The shape that axes such as ``"nhwc"`` stand for."""
    leading = sizes["*"] if axes.startswith("*") else ()
    return (*leading, *[sizes[axis] for axis in axes.lstrip("*")])
