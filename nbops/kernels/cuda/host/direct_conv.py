"""Planning the convolutions whose groups are narrower than a chunk, such as depthwise ones."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device import direct
from nbops.kernels.cuda.device.direct import RUN, FilterStrides
from nbops.kernels.cuda.device.divisor import Divisor, ceil_div, round_up
from nbops.kernels.cuda.device.epilogues import Epilogue, lanes_of
from nbops.kernels.cuda.device.image_tiles import ImageTile, TileAxis
from nbops.kernels.cuda.device.reduce import Finisher, Reduce
from nbops.kernels.cuda.device.transforms import Transform
from nbops.kernels.cuda.host.conv import Activation, Convolution, krsc
from nbops.kernels.cuda.host.views import View
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.isa import CHUNK
from nbops.kernels.problems import ConvProblem
from nbops.kernels.records import PendingGradient

_MOST_THREADS = 256
_MOST_SHARED_BYTES = 48 << 10  # which leaves room for other blocks to copy while this one adds
_LINE_CHUNKS = 8  # a whole cache line of each pixel, and no bank conflicts
_BLOCKS_PER_SM = 4
_PIXELS_PER_PARTIAL = 32  # so that a block's own totals and filters add little to its bytes
_LONGEST_SEGMENT = 5
_MOST_SUMS = 12  # vectors, in a weight gradient's registers
# With these, some tile always fits.
_MOST_TAPS, _LONGEST_STRIDE, _WIDEST_DILATION = 1 << 10, 4, 1 << 10


def suits(problem: ConvProblem) -> bool:
    conv = problem.geometry
    is_narrow = conv.c == conv.k and lanes_of(problem.dtype) % (2 * conv.group_c) == 0
    fits = conv.r * conv.s * conv.group_c <= _MOST_TAPS and conv.r <= 32
    is_near = max(conv.stride) <= _LONGEST_STRIDE and max(conv.dilation) <= _WIDEST_DILATION
    return is_narrow and fits and is_near


class _Tile(NamedTuple):
    y: TileAxis
    x: TileAxis
    chunks: int

    @property
    def runs(self) -> int:
        return self.y.outputs * self.x.outputs // RUN

    @property
    def count(self) -> int:
        """In an image."""
        return self.y.tiles.value * self.x.tiles.value


class DirectConvolution(Convolution):
    def output_gradient(self, gradient: View | PendingGradient, is_reread: bool) -> Activation:
        return super().output_gradient(gradient, is_reread=False)

    @property
    def transforms_patches(self) -> bool:
        return True

    def forward(
        self, x: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        x = x.formed(self.plan, "scale_bias_add_relu") if x.keep else x
        k, c, r, s = weight.strides
        strides = FilterStrides(0, k * self.unpadded.group_k, k, c, r, s)
        self._convolve("direct_conv2d", x, False, weight, strides, epilogue, finisher)

    def data_gradient(
        self, dy: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        conv, (k, c, r, s) = self.unpadded, weight.strides
        last_tap = (conv.r - 1) * r + (conv.s - 1) * s
        strides = FilterStrides(last_tap, k * conv.group_k, c, k, -r, -s)
        self._convolve("direct_conv2d_dgrad", dy, True, weight, strides, epilogue, finisher)

    def weight_gradient(self, x: Activation, dy: Activation) -> View:
        conv, channels = self.unpadded, self.padded.c
        segments = conv.r * ceil_div(conv.s, self._segment)
        tile = self._tile(False, _MOST_THREADS // segments, has_gradient=True)
        teams = min(_power_of_two(_MOST_THREADS // (segments * tile.chunks)), tile.runs)
        threads = round_up(teams * segments * tile.chunks, 32)
        fields, strips = self._fields(tile, threads, x, self._terms)
        outputs = tile._replace(y=_of_outputs(tile.y), x=_of_outputs(tile.x))
        shape = strips, 1, self._terms * channels
        partials = self.plan.allocate("split workspace", shape, accumulator(self.dtype))
        gradient = self._image(outputs, threads, dy)
        kernel = direct.DirectWeightGradient(*fields, gradient, teams, partials)
        self.plan.launch("direct_conv2d_wgrad", kernel)
        out = self.plan.allocate("grad_weight", krsc(conv), self.dtype)
        finisher = direct.ToFilters(out, Divisor.of(channels), conv.k, self._terms)
        total = Reduce.of_partials(kernel.monoid, partials, finisher)
        self.plan.launch("direct_conv2d_wgrad_reduce", total)
        return out.transpose(0, 3, 1, 2)

    def _convolve(
        self,
        name: str,
        x: Activation,
        backwards: bool,
        weight: View,
        strides: FilterStrides,
        epilogue: Epilogue,
        finisher: Finisher | None,
    ) -> None:
        tile, monoid = self._tile(backwards, _LINE_CHUNKS, has_gradient=False), epilogue.monoid
        fields, strips = self._fields(tile, tile.runs * tile.chunks, x, self._terms // 2 + 1)
        fields = *fields, weight, strides, self.unpadded.k, epilogue
        if monoid is None or finisher is None:
            self.plan.launch(name, direct.DirectConvolution(*fields))
            return
        shape = strips, monoid.parts, self.padded.c
        partials = self.plan.allocate("column workspace", shape, monoid.dtype)
        self.plan.launch(name, direct.ReducingConvolution(*(*fields, monoid, partials)))
        self.plan.launch(
            f"{name}_reduce", Reduce.of_partials(monoid.narrowed(), partials, finisher)
        )

    @property
    def _terms(self) -> int:
        return self.unpadded.r * self.unpadded.s * self.unpadded.group_c

    @property
    def _segment(self) -> int:
        taps, longest = self.unpadded.s, min(_LONGEST_SEGMENT, _MOST_SUMS // self.unpadded.group_c)
        return ceil_div(taps, ceil_div(taps, longest))

    @property
    def _chunks(self) -> int:
        return self.padded.c // lanes_of(self.dtype)

    def _image(self, tile: _Tile, threads: int, x: Activation) -> ImageTile:
        return ImageTile(*tile, threads, self.padded.c, x.data, x.transform or Transform())

    def _fields(self, tile: _Tile, threads: int, x: Activation, own: int) -> tuple[Any, int]:
        """Those of a ``DirectKernel``, and its strips. A block has ``own`` numbers per channel."""
        slabs, tiles = ceil_div(self._chunks, tile.chunks), self.padded.n * tile.count
        pixels = self.padded.n * tile.y.output_size * tile.x.output_size
        filling = ceil_div(self.plan.spec.sms * _BLOCKS_PER_SM, slabs)
        strips = max(min(filling, tiles, pixels // (own * _PIXELS_PER_PARTIAL)), 1)
        image, width = self._image(tile, threads, x), self.unpadded.group_c
        return (image, width, self._segment, Divisor.of(slabs), strips, tiles), strips

    def _tile(self, backwards: bool, most_chunks: int, has_gradient: bool) -> _Tile:
        """Of the tiles that fit, the widest slab, and then the one that copies least in all."""

        def copied(tile: _Tile) -> int:
            return tile.y.extent * tile.x.extent + has_gradient * tile.runs * RUN

        def fits(tile: _Tile) -> bool:
            pixels = copied(tile) + (not has_gradient) * self._terms
            is_block = 32 <= tile.runs * tile.chunks <= _MOST_THREADS
            return is_block and pixels * tile.chunks * CHUNK <= _MOST_SHARED_BYTES

        widest = min(_power_of_two(2 * self._chunks - 1), most_chunks, _LINE_CHUNKS)
        ys = [_axis(self.unpadded, 0, 1 << power, backwards) for power in range(6)]
        xs = [_axis(self.unpadded, 1, RUN << power, backwards) for power in range(8)]
        slabs = [chunks for chunks in (8, 4, 2, 1) if chunks <= widest]
        tiles = filter(fits, itertools.starmap(_Tile, itertools.product(ys, xs, slabs)))
        return min(tiles, key=lambda t: (-t.chunks, t.count * copied(t), -t.x.outputs))


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1


def _axis(conv: ConvGeometry, axis: int, outputs: int, backwards: bool) -> TileAxis:
    taps, stride, padding = (conv.r, conv.s)[axis], conv.stride[axis], conv.padding[axis][0]
    dilation = conv.dilation[axis] if taps > 1 else 1
    sizes = conv.input_shape[1 + axis], conv.output_shape[1 + axis]
    origin, upsampling = -padding, 1
    if backwards:
        sizes, origin, stride, upsampling = sizes[::-1], padding + 1 - conv.reach(axis), 1, stride
    offsets = min(dilation, sizes[1])
    tiles = offsets * ceil_div(sizes[1], outputs * dilation)
    fixed = taps, stride, outputs, origin, dilation, Divisor.of(upsampling)
    return TileAxis(*fixed, *sizes, Divisor.of(offsets), Divisor.of(tiles))


def _of_outputs(axis: TileAxis) -> TileAxis:
    """The same tiles, with their outputs in place of their inputs."""
    return replace(axis, taps=1, stride=1, origin=0, input_size=axis.output_size)
