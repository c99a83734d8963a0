"""One launch over many small tensors, such as all of a model's parameters."""

import numpy as np

from nbops.dtypes import FLOAT32
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.monoids import State
from nbops.kernels.cuda.device.reduce import Finisher
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    block_index,
    device_function,
    gather,
    is_nan,
    length,
    load_bytes,
    load_constant,
    pack,
    portion,
    scalar,
    scatter,
    shuffle_xor,
    static_range,
    store,
    store_bytes,
    tabulate,
    thread_index,
    to_bits,
    unpack,
    where,
    zeros,
)

Places = tuple[tuple[Index, bool], ...]
Tensors = tuple[Pointer, ...]

THREADS = 256
ELEMENTS_PER_BLOCK = 1 << 14
_LANES = 8


@device_function
def _read(array: Pointer, places: Places, dtype: np.dtype) -> Vector:
    return unpack(gather(array, places), dtype)


@device_function
def _write(array: Pointer, places: Places, values: Vector, dtype: np.dtype) -> None:
    scatter(array, places, pack(values, dtype))


class Rule(Struct):
    """What happens to the elements of each tensor. The base class converts them."""

    sources: Tensors
    targets: Tensors

    count_dtype = FLOAT32

    @property
    def source_dtype(self) -> np.dtype:
        return self.sources[0].dtype

    @property
    def dtype(self) -> np.dtype:
        return self.targets[0].dtype

    @device_function
    def apply(self, i: Index, places: Places) -> Vector:
        """Returns a count for each lane, whose totals go to ``finish``."""
        values = _read(self.sources[i], places, self.source_dtype)
        _write(self.targets[i], places, values, self.dtype)
        return self.nothing()

    @device_function
    def nothing(self) -> Vector:
        return zeros(self.count_dtype, _LANES)

    @device_function
    def finish(self, counts: Vector) -> None:
        return


class Unscale(Rule):
    """Divides by a loss scale, and counts the results that are not finite."""

    scale: Pointer
    overflows: Pointer  # [warps, 4]
    first_warp: Index

    @device_function
    def apply(self, i: Index, places: Places) -> Vector:
        exact = _read(self.sources[i], places, self.dtype) / load_constant(self.scale, 1)
        words = pack(exact, self.dtype)
        scatter(self.targets[i], places, words)
        stored = unpack(words, self.dtype)
        return where(is_nan(stored - stored), self.nothing() + 1, 0)

    @device_function
    def finish(self, counts: Vector) -> None:
        total = portion(counts, 0, 4) + portion(counts, 4, 4)
        for level in static_range(5):
            total += shuffle_xor(total, 1 << level)
        warp = self.first_warp + block_index() * (THREADS // 32) + thread_index() // 32
        store(self.overflows + 4 * warp, total, thread_index() % 32 == 0)


class AllFinite(Finisher):
    flag: Pointer

    @device_function
    def finish(self, position: Index, total: State) -> None:
        counts = total[0]
        store_bytes(self.flag, to_bits(counts[0] + counts[1] + counts[2] + counts[3] == 0))


class SgdStep(Rule):
    """From parameters to new ones, by PyTorch's formulas."""

    grads: Tensors
    velocities: Tensors
    new_velocities: Tensors
    lr: Pointer
    momentum: np.floating
    weight_decay: np.floating
    decays: bool  # as 0 times an infinite parameter is not 0

    @device_function
    def apply(self, i: Index, places: Places) -> Vector:
        dtype = self.dtype
        param, grad = _read(self.sources[i], places, dtype), _read(self.grads[i], places, dtype)
        old = _read(self.velocities[i], places, dtype)
        velocity = old * self.momentum + grad
        if self.decays:
            velocity += param * self.weight_decay
        moves = self.moves()
        stepped = param - velocity * load_constant(self.lr, 1)
        _write(self.targets[i], places, stepped if moves else param, dtype)
        _write(self.new_velocities[i], places, velocity if moves else old, dtype)
        return self.nothing()

    @device_function
    def moves(self) -> bool:
        return True


class ConditionalSgdStep(SgdStep):
    condition: Pointer

    @device_function
    def moves(self) -> bool:
        return scalar(load_bytes(self.condition, 1), 0) != 0


class ForEach(Kernel):
    """Each block has a stretch of one tensor. Elements go singly, so any address will do."""

    rule: Rule
    sizes: tuple[Index, ...]
    first_blocks: tuple[Index, ...]
    blocks: Index

    threads = THREADS
    shared_bytes = 0

    @device_function
    def run(self) -> None:
        tensor = block_index() * 0
        for i in static_range(1, length(self.sizes)):
            tensor = i if block_index() >= self.first_blocks[i] else tensor
        start = (block_index() - self.first_blocks[tensor]) * ELEMENTS_PER_BLOCK
        stop = start + min(self.sizes[tensor] - start, ELEMENTS_PER_BLOCK)
        counts = self.rule.nothing()
        for first in range(start, stop, _LANES * self.threads):
            counts += self.rule.apply(tensor, tabulate(_LANES, self.place, first, stop))
        self.rule.finish(counts)

    @device_function
    def place(self, lane: Index, first: Index, stop: Index) -> tuple[Index, bool]:
        element = first + lane * self.threads + thread_index()
        return element, element < stop
