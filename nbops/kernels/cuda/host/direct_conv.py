"""Planning the convolutions whose groups are narrower than a chunk, such as depthwise ones."""

import functools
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

_THREADS = 128  # so that two blocks share a multiprocessor, however many registers they take
_LARGEST_TEAM = 256
_MOST_SHARED_BYTES = 48 << 10  # which leaves room for other blocks to copy while this one adds
_SLABS = (8, 4, 2, 1)  # in chunks. The first is a whole cache line, and has no bank conflicts
_HEIGHTS, _RUNS_ACROSS = (1, 2, 4, 7, 8, 14, 16), (1, 2, 4, 7, 8, 16, 32, 64)
_BLOCKS_PER_SM = 6  # whole waves, of two or of three
_PIXELS_PER_PARTIAL = 32  # so that a block's own totals and filters add little to its bytes
_LONGEST_SEGMENT = 5
_MOST_SUMS = 12  # vectors, in a weight gradient's registers
_WIDEST_DILATION = 1 << 10  # so that no position in a tile overflows


def suits(problem: ConvProblem) -> bool:
    conv, lanes = problem.geometry, lanes_of(problem.dtype)
    is_narrow = conv.c == conv.k and lanes % (2 * conv.group_c) == 0
    if not is_narrow or max(conv.dilation) > _WIDEST_DILATION:
        return False
    return all(_best_tile(conv, lanes, kind) for kind in ("forward", "dgrad", "wgrad"))


class _Tile(NamedTuple):
    y: TileAxis
    x: TileAxis
    chunks: int

    @property
    def runs(self) -> int:
        return self.y.outputs * self.x.outputs // RUN

    @property
    def per_image(self) -> int:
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
        self._convolve(
            "direct_conv2d", x, self._tile("forward"), weight, strides, epilogue, finisher
        )

    def data_gradient(
        self, dy: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        conv, (k, c, r, s) = self.unpadded, weight.strides
        last_tap = (conv.r - 1) * r + (conv.s - 1) * s
        strides = FilterStrides(last_tap, k * conv.group_k, c, k, -r, -s)
        self._convolve(
            "direct_conv2d_dgrad", dy, self._tile("dgrad"), weight, strides, epilogue, finisher
        )

    def weight_gradient(self, x: Activation, dy: Activation) -> View:
        conv, channels = self.unpadded, self.padded.c
        tile = self._tile("wgrad")
        team_size = _segments(conv) * tile.chunks
        teams = _power_of_two(min(max(_THREADS // team_size, 1), tile.runs))
        threads = round_up(teams * team_size, 32)
        fields = self._fields(tile, threads, x, self._terms)
        outputs = tile._replace(y=_of_outputs(tile.y), x=_of_outputs(tile.x))
        shape = fields["strips"], 1, self._terms * channels
        partials = self.plan.allocate("split workspace", shape, accumulator(self.dtype))
        gradient = self._image(outputs, threads, dy)
        kernel = direct.DirectWeightGradient(
            **fields, gradient=gradient, teams=teams, partials=partials
        )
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
        tile: _Tile,
        weight: View,
        strides: FilterStrides,
        epilogue: Epilogue,
        finisher: Finisher | None,
    ) -> None:
        monoid, threads = epilogue.monoid, min(_power_of_two(tile.runs * tile.chunks), _THREADS)
        fields = self._fields(tile, threads, x, self._terms // 2 + 1)
        fields |= {
            "weight": weight,
            "strides": strides,
            "filters": self.unpadded.k,
            "filter_rows": self.unpadded.r,
            "epilogue": epilogue,
        }
        if monoid is None or finisher is None:
            self.plan.launch(name, direct.DirectConvolution(**fields))
            return
        shape = fields["strips"], monoid.parts, self.padded.c
        partials = self.plan.allocate("column workspace", shape, monoid.dtype)
        self.plan.launch(
            name, direct.ReducingConvolution(**fields, monoid=monoid, partials=partials)
        )
        self.plan.launch(
            f"{name}_reduce", Reduce.of_partials(monoid.narrowed(), partials, finisher)
        )

    @property
    def _terms(self) -> int:
        return self.unpadded.r * self.unpadded.s * self.unpadded.group_c

    def _image(self, tile: _Tile, threads: int, x: Activation) -> ImageTile:
        return ImageTile(*tile, threads, self.padded.c, x.data, x.transform or Transform())

    def _fields(self, tile: _Tile, threads: int, x: Activation, own: int) -> dict[str, Any]:
        """Those of a ``DirectKernel``. A block has ``own`` numbers per channel."""
        slabs, tiles = (
            ceil_div(self.padded.c // lanes_of(self.dtype), tile.chunks),
            self.padded.n * tile.per_image,
        )
        pixels = self.padded.n * tile.y.output_size * tile.x.output_size
        filling = ceil_div(self.plan.spec.sms * _BLOCKS_PER_SM, slabs)
        strips = max(min(filling, tiles, pixels // (own * _PIXELS_PER_PARTIAL)), 1)
        return {
            "image": self._image(tile, threads, x),
            "width": self.unpadded.group_c,
            "segment": _segment(self.unpadded),
            "slabs": Divisor.of(slabs),
            "strips": strips,
            "tiles": tiles,
        }

    def _tile(self, kind: str) -> Any:
        return _best_tile(self.unpadded, lanes_of(self.dtype), kind)


@functools.lru_cache(maxsize=1024)
def _best_tile(conv: ConvGeometry, lanes: int, kind: str) -> _Tile | None:
    """Of the tiles that fit, the widest slab, and then the one that copies least in all."""

    def copied(tile: _Tile) -> int:
        return tile.y.extent * tile.x.extent + (tile.runs * RUN if kind == "wgrad" else 0)

    def fits(tile: _Tile) -> bool:
        if kind == "wgrad" and _segments(conv) * tile.chunks > _LARGEST_TEAM:
            return False
        pixels = copied(tile) + (0 if kind == "wgrad" else conv.r * conv.s * conv.group_c)
        return tile.runs * tile.chunks >= 32 and pixels * tile.chunks * CHUNK <= _MOST_SHARED_BYTES

    ys = [_axis(conv, 0, height, kind == "dgrad") for height in _HEIGHTS]
    xs = [_axis(conv, 1, RUN * runs, kind == "dgrad") for runs in _RUNS_ACROSS]
    slabs = [chunks for chunks in _SLABS if chunks < 2 * ceil_div(conv.c, lanes)]
    tiles = filter(fits, itertools.starmap(_Tile, itertools.product(ys, xs, slabs)))
    return min(
        tiles, key=lambda t: (-t.chunks, t.per_image * copied(t), -t.x.outputs), default=None
    )


def _segment(conv: ConvGeometry) -> int:
    return ceil_div(conv.s, ceil_div(conv.s, min(_LONGEST_SEGMENT, _MOST_SUMS // conv.group_c)))


def _segments(conv: ConvGeometry) -> int:
    return conv.r * ceil_div(conv.s, _segment(conv))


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
