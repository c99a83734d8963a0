"""The shape of a convolution."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

Shape4 = tuple[int, int, int, int]
Padding = tuple[tuple[int, int], tuple[int, int]]  # (before, after) per axis


@dataclass(frozen=True)
class ConvGeometry:
    """An NHWC input, a ``[K, C / groups, R, S]`` filter, and the NPQK output that they give."""

    n: int
    h: int
    w: int
    c: int
    k: int
    r: int
    s: int
    stride: tuple[int, int] = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @classmethod
    def parse(
        cls,
        input_shape: Any,
        weight_shape: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        names: tuple[str, str] = ("x", "weight"),
    ) -> "ConvGeometry":
        """From a user's arguments. Errors call the two shapes by ``names``."""
        n, h, w, c = _shape(input_shape, names[0], "[N, H, W, C]")
        k, channels, r, s = _shape(weight_shape, names[1], "[K, C, R, S]")
        groups = whole_number(groups, "groups", 1)
        if c % groups or k % groups:
            raise ValueError(
                f"groups must divide the {c} channels of {names[0]} and the {k} filters of "
                f"{names[1]}, got {groups}"
            )
        if channels * groups != c or r == 0 or s == 0:
            split = f" in {groups} groups" * (groups > 1)
            raise ValueError(
                f"{names[1]} must be [K, {c // groups}, R, S], with R and S at least 1, to suit "
                f"the NHWC {names[0]} {(n, h, w, c)}{split}, got {(k, channels, r, s)}"
            )
        stride, dilation = as_pair(stride, "stride", 1), as_pair(dilation, "dilation", 1)
        if padding == "same":
            padding = tuple(map(_same_padding, (h, w), (r, s), stride, dilation))
        geometry = cls(n, h, w, c, k, r, s, stride, explicit_padding(padding), dilation, groups)
        if geometry.p < min(h, 1) or geometry.q < min(w, 1):
            raise ValueError(
                f"the {r}x{s} filter of {names[1]}, with dilation {dilation}, must fit in the "
                f"{h}x{w} image of {names[0]}, with padding {geometry.padding}"
            )
        return geometry

    @property
    def p(self) -> int:
        return self._output_size(0, self.h)

    @property
    def q(self) -> int:
        return self._output_size(1, self.w)

    @property
    def group_c(self) -> int:
        """The channels that one filter reads."""
        return self.c // self.groups

    @property
    def group_k(self) -> int:
        return self.k // self.groups

    @property
    def input_shape(self) -> Shape4:
        return self.n, self.h, self.w, self.c

    @property
    def weight_shape(self) -> Shape4:
        return self.k, self.group_c, self.r, self.s

    @property
    def output_shape(self) -> Shape4:
        return self.n, self.p, self.q, self.k

    @property
    def flops(self) -> int:
        """Of the forward pass; each gradient costs the same."""
        return 2 * self.n * self.p * self.q * self.k * self.group_c * self.r * self.s

    @property
    def is_pointwise(self) -> bool:
        """Whether the input, read as a matrix, already is the GEMM operand."""
        return self.r == self.s == 1 and self.stride == (1, 1) and self.padding == ((0, 0), (0, 0))

    def reach(self, axis: int) -> int:
        """How many rows or columns of the input a window spans."""
        return self.dilation[axis] * ((self.r, self.s)[axis] - 1) + 1

    def _output_size(self, axis: int, size: int) -> int:
        return (size + sum(self.padding[axis]) - self.reach(axis)) // self.stride[axis] + 1


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must hold whole numbers, got {value!r}")
    if not least <= int(value) < 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {value}")
    return int(value)


def as_pair(value: Any, name: str, least: int) -> tuple[int, int]:
    both = value if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} must be a number or a pair, got {value!r}")
    return whole_number(both[0], name, least), whole_number(both[1], name, least)


def _shape(shape: Any, name: str, axes: str) -> Shape4:
    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise ValueError(f"{name} must have 4 dimensions, {axes}, got {shape!r}")
    first, second, third, fourth = (whole_number(size, name, 0) for size in shape)
    return first, second, third, fourth


def explicit_padding(padding: Any) -> Padding:
    if padding == "valid":
        padding = 0
    if not isinstance(padding, tuple | list | str):
        padding = (padding, padding)
    if isinstance(padding, str) or len(padding) not in (2, 4):
        raise ValueError(
            "padding must be a number, (rows, columns), ((top, bottom), (left, right)), "
            f"(top, bottom, left, right), 'same' or 'valid', got {padding!r}"
        )
    rows, columns = padding if len(padding) == 2 else (padding[:2], padding[2:])
    return as_pair(rows, "padding", 0), as_pair(columns, "padding", 0)


def _same_padding(size: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    """What makes the output ``ceil(size / stride)`` long; an odd cell goes at the end."""
    last_window = (-(-size // stride) - 1) * stride
    total = max(last_window + dilation * (taps - 1) + 1 - size, 0)
    return total // 2, total - total // 2
