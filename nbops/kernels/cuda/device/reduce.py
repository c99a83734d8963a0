"""The reduction kernel: combines split-K parts or batch-norm sums, in a fixed order."""

import numpy as np

from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.epilogues import Epilogue
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.monoids import State, Sums
from nbops.kernels.cuda.device.writer import Destination
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Struct,
    Vector,
    barrier,
    block_index,
    device_function,
    length,
    load_constant,
    rsqrt,
    shared_memory,
    static_range,
    store,
    tabulate,
    thread_index,
)

_THREADS = 256
_LOADS_IN_FLIGHT = 4


class Finisher(Struct):
    @device_function
    def finish(self, position: Index, total: State) -> None:
        raise NotImplementedError


class Reduce(Kernel):
    """Combines partial results. Each of ``height`` rows of threads takes every ``height``-th."""

    monoid: Sums
    partials: Pointer  # [count, parts, size]
    count: Index
    size: Index
    width: Divisor
    height: Index
    finisher: Finisher
    threads: int = _THREADS

    @classmethod
    def of(cls, monoid: Sums, partials: Pointer, finisher: Finisher) -> "Reduce":
        count, _, size = partials.shape
        # Tall enough that few loads wait on each other; wide enough to read whole sectors.
        height = min(1 << (ceil_div(count, _LOADS_IN_FLIGHT) - 1).bit_length(), _THREADS // 2)
        return cls(monoid, partials, count, size, Divisor.of(_THREADS // height), height, finisher)

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.width.value * self.monoid.lanes)

    @property
    def pitch(self) -> int:
        return self.threads * CHUNK

    @property
    def shared_bytes(self) -> int:
        return self.monoid.parts * self.monoid.chunks * self.pitch

    @device_function
    def run(self) -> None:
        monoid = self.monoid
        row, column = self.width.divide(thread_index())
        position = (block_index() * self.width.value + column) * monoid.lanes
        total = monoid.neutral()
        for first in range(row, self.count, _LOADS_IN_FLIGHT * self.height):
            loaded = tabulate(_LOADS_IN_FLIGHT, self.load, first, position)
            for i in static_range(_LOADS_IN_FLIGHT):
                total = monoid.merge(total, loaded[i])

        # The lower half of the rows hands over to the upper; each slot is written only once.
        slot = shared_memory() + thread_index() * CHUNK
        half = self.height // 2
        while half > 0:
            monoid.store_shared(slot, self.pitch, total, (row >= half) & (row < 2 * half))
            barrier(0, self.threads)
            if row < half:
                below = slot + half * self.width.value * CHUNK
                total = monoid.merge(total, monoid.load_shared(below, self.pitch))
            half //= 2
        if (row == 0) & (position < self.size):
            self.finisher.finish(position, total)

    @device_function
    def load(self, i: Index, first: Index, position: Index) -> State:
        partial = first + i * self.height
        start = self.partials + (partial * self.monoid.parts * self.size + position)
        return self.monoid.load(start, self.size, (partial < self.count) & (position < self.size))


class SplitResult(Finisher):
    """Runs a split GEMM's real epilogue."""

    epilogue: Epilogue
    destination: Destination
    rows: Divisor
    columns: Divisor

    @device_function
    def finish(self, position: Index, total: State) -> None:
        line, column = self.columns.divide(position)
        batch, row = self.rows.divide(line)
        place = self.destination.select(batch).place(row, column)
        self.epilogue.finish(total[0], self.epilogue.fetch(place), place)


class NormGradients(Struct):
    mean: Pointer
    inv_std: Pointer
    gamma: Pointer
    grad_gamma: Pointer
    grad_beta: Pointer
    coefficients: Pointer


class BatchNormBackward(Finisher):
    """From the sums of ``g`` and ``g * (x - mean)``: dgamma, dbeta, and dx's coefficients."""

    norms: tuple[NormGradients, ...]
    channels: Index
    pixels: np.floating

    @device_function
    def finish(self, channel: Index, total: State) -> None:
        for i in static_range(length(self.norms)):
            norm, lanes = self.norms[i], length(total[0])
            mean = load_constant(norm.mean + channel, lanes)
            inv_std = load_constant(norm.inv_std + channel, lanes)
            grad_beta, grad_gamma = total[0], total[i + 1] * inv_std
            store(norm.grad_beta + channel, grad_beta)
            store(norm.grad_gamma + channel, grad_gamma)
            first = norm.coefficients + channel
            store(first, load_constant(norm.gamma + channel, lanes) * inv_std)
            store(first + self.channels, grad_beta / self.pixels)
            store(first + 2 * self.channels, mean)
            store(first + 3 * self.channels, grad_gamma * inv_std / self.pixels)


class BatchStatistics(Finisher):
    gamma: Pointer
    old_mean: Pointer
    old_var: Pointer
    eps: np.floating
    momentum: np.floating
    mean: Pointer
    var: Pointer
    inv_std: Pointer
    scale: Pointer
    running_mean: Pointer
    running_var: Pointer

    @device_function
    def finish(self, channel: Index, total: State) -> None:
        count, mean, spread = total
        var = spread / count
        inv_std = rsqrt(var + self.eps)
        store(self.mean + channel, mean)
        store(self.var + channel, var)
        store(self.inv_std + channel, inv_std)
        store(self.scale + channel, load_constant(self.gamma + channel, length(mean)) * inv_std)
        self.blend(self.running_mean + channel, self.old_mean + channel, mean)
        self.blend(self.running_var + channel, self.old_var + channel, spread / (count - 1))

    @device_function
    def blend(self, new: Pointer, old: Pointer, batch: Vector) -> None:
        previous = load_constant(old, length(batch))
        store(new, previous - previous * self.momentum + batch * self.momentum)
