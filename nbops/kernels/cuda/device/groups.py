"""Groups on the tiled kernel. Each is a batch entry, with the layouts of a whole convolution."""

from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.layouts import Layout
from nbops.kernels.cuda.device.tile_order import TileOrder, Work
from nbops.kernels.isa import Index, device_function, with_field


class GroupFilters(Layout):
    """The groups lie one after another, ``step`` apart."""

    inner: Layout
    groups: Divisor
    step: Index
    start: Index = 0

    @device_function
    def select(self, batch: Index) -> "GroupFilters":
        phase, group = self.groups.divide(batch)
        selected = with_field(self, "inner", self.inner.select(phase))
        return with_field(selected, "start", group * self.step)

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        offset, exists = self.inner.locate(row, column)
        return self.start + offset, exists

    @device_function
    def depth(self, longest: Index) -> Index:
        return self.inner.depth(longest)


class GroupChannels(GroupFilters):
    """The groups lie side by side in each pixel, ``step`` channels each."""

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        offset, exists = self.inner.locate(row, column)
        pixel = (offset - self.inner.channel(column)) * self.groups.value
        return pixel + self.channel(column), exists

    @device_function
    def channel(self, column: Index) -> Index:
        return self.start + self.inner.channel(column)

    @device_function
    def group_count(self) -> Index:
        return self.groups.value


class GroupsTogether(TileOrder):
    """Takes a tile of every group in turn, as they share cache lines."""

    groups: Divisor

    work_in_a_group = TileOrder.work

    @device_function
    def work(self, unit: Index) -> Work:
        rest, group = self.groups.divide(unit)
        work = self.work_in_a_group(rest)
        return with_field(work, "batch", work.batch * self.groups.value + group)
