"""The shape of a convolution."""

from dataclasses import dataclass

Shape4 = tuple[int, int, int, int]


@dataclass(frozen=True)
class ConvGeometry:
    """An NHWC input, a ``[K, C, R, S]`` filter, and the NPQK output that they give."""

    n: int
    h: int
    w: int
    c: int
    k: int
    r: int
    s: int
    stride: tuple[int, int] = (1, 1)
    padding: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (0, 0))  # (before, after) per axis
    dilation: tuple[int, int] = (1, 1)

    @property
    def p(self) -> int:
        return self._output_size(0, self.h, self.r)

    @property
    def q(self) -> int:
        return self._output_size(1, self.w, self.s)

    @property
    def input_shape(self) -> Shape4:
        return self.n, self.h, self.w, self.c

    @property
    def weight_shape(self) -> Shape4:
        return self.k, self.c, self.r, self.s

    @property
    def output_shape(self) -> Shape4:
        return self.n, self.p, self.q, self.k

    @property
    def flops(self) -> int:
        """Of the forward pass; each gradient costs the same."""
        return 2 * self.n * self.p * self.q * self.k * self.c * self.r * self.s

    @property
    def is_pointwise(self) -> bool:
        """Whether the input, read as a matrix, already is the GEMM operand."""
        return self.r == self.s == 1 and self.stride == (1, 1) and self.padding == ((0, 0), (0, 0))

    def _output_size(self, axis: int, size: int, taps: int) -> int:
        reach = self.dilation[axis] * (taps - 1) + 1
        return (size + sum(self.padding[axis]) - reach) // self.stride[axis] + 1
