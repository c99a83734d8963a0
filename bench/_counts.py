"""What one launch costs, counted from its plan and its machine code."""

import functools
import math
from typing import NamedTuple

from nbops.kernels.cuda.device.elementwise import ChannelMap
from nbops.kernels.cuda.device.layouts import GroupedPatches, Patches
from nbops.kernels.cuda.device.phases import GradientPatches
from nbops.kernels.cuda.host.views import View
from nbops.kernels.isa.structs import run_time_values
from nbops.runtime.devices.gpu_specs import CHUNK
from nbops.runtime.toolchain import sass

CLOCK = 1.755e9  # an H100's, under load
_PRODUCTS_PER_CLOCK = 2048  # of 16-bit numbers, on one multiprocessor


def footprint(step):
    """The distinct bytes that a launch will read, plus those that it will write."""
    kernel = step.kernel
    views = [view for view in run_time_values(kernel) if isinstance(view, View)]
    nbytes = {view.index: view.nbytes for view in views}
    nbytes |= _operands(step.product) if step.product else {}
    if isinstance(kernel, ChannelMap):  # it may work in place, which counts twice
        nbytes |= {x.out.index: 2 * x.out.nbytes for x in kernel.outputs if x.out in kernel.inputs}
    return round(sum(nbytes.values()))


def _operands(product):
    sides = product.a, product.b
    return {view.index: view.nbytes * _touched(side.layout) for side in sides for view in side.data}


def _touched(layout):
    """The share of an image that a convolution's windows touch."""

    def share(axis):
        reads = {
            axis.origin + position * axis.stride + tap * axis.dilation
            for position in range(axis.positions.value)
            for tap in range(axis.taps.value)
        }
        return len(reads & set(range(axis.size))) / axis.size

    if isinstance(layout, GroupedPatches):  # of each row's last chunk, no window reads the end
        return share(layout.y) * (1 - (1 - layout.last_bytes / CHUNK) / layout.x.size)
    return share(layout.y) * share(layout.x) if isinstance(layout, Patches) else 1


def wave_fill(step, spec):
    """The share of all multiprocessors' tiles that is real work, while the busiest one runs."""
    product, kernel, (tile_m, tile_n, _) = step.product, step.kernel, step.config.tile
    real = product.batches * product.m * product.n * kernel.order.splits.value
    return real / (spec.sms * math.ceil(kernel.order.count / kernel.blocks) * tile_m * tile_n)


def steps(step):
    """Of the main loop, in all blocks."""
    product, order, depth = step.product, step.kernel.order, step.config.tile[2]
    tiles = order.count // order.splits.value // product.batches
    if isinstance(layout := product.a.layout, GradientPatches):  # the phases share out the taps
        taps = layout.y.filter_size * layout.x.filter_size
        return tiles * math.ceil(taps * layout.filters.value / depth)
    return tiles * product.batches * math.ceil(product.k / depth)


def operand_bytes(step):
    """That the loaders draw from L2."""
    return steps(step) * (step.kernel.a.size + step.kernel.b.size // step.kernel.cluster)


class Loops(NamedTuple):
    """Of a warp-specialised kernel."""

    producer_clocks: int  # the stalls of the loader's loop, or the transformer's if that is longer
    epilogue_instructions: int  # a warp's, for each tile


@functools.cache
def loops(code):
    found = sass.loops(sass.disassemble(code.cubin))

    def smallest(*wanted, without=()):
        """The shortest loop that has one of each set of opcodes."""
        for loop in found:
            has = sass.opcodes(loop).keys()
            if all(has & set(each.split()) for each in wanted) and has.isdisjoint(without):
                return loop
        return []

    loader = smallest("UTMALDG LDGSTS", "SYNCS")
    transformer = smallest("LDS", "STS", "SYNCS", without=("HGMMA",))
    main, tile = smallest("HGMMA"), smallest("HGMMA", "STG UTMASTG")
    assert loader and main and tile, f"{code.name} has lost a loop"
    stalls = max(sum(each.stall for each in loop) for loop in (loader, transformer))
    return Loops(stalls, len(tile) - len(main))


class Limits(NamedTuple):
    """The seconds that each resource alone would need."""

    tensor: float
    producer: float
    L2: float
    DRAM: float

    @property
    def binding(self):
        return self._fields[self.index(max(self))]


def tensor_clocks(config):
    return math.prod(config.tile) // _PRODUCTS_PER_CLOCK


def l2_bytes(step):
    return operand_bytes(step) + footprint(step) - round(sum(_operands(step.product).values()))


def limits(step, spec):
    order = step.kernel.order
    busiest = steps(step) * math.ceil(order.count / step.kernel.blocks) / order.count
    return Limits(
        busiest * tensor_clocks(step.config) / CLOCK,
        busiest * loops(step.code(spec)).producer_clocks / CLOCK,
        l2_bytes(step) / spec.l2_bytes_per_second,
        footprint(step) / spec.bytes_per_second,
    )
