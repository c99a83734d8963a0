"""Edge-case inputs for ``check_op``: the sizes and strides that kernels get wrong."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbops.dtypes import is_float
from nbops.runtime.devices import Array, Device

# For the largest size of the examples: around a warp, and past a block of 256 and of 1024.
_LONG_SIZES = (1, 31, 33, 257, 1031)
_SHORT_SIZES = (3, 7, 2, 5)
_MIDDLE_SIZES = (35, 67, 17, 9)
_MOST_ELEMENTS = 1 << 16


class InputCase(NamedTuple):
    sizes: dict[int, int]  # what each size of the examples becomes
    layout: str = "contiguous"

    def shape(self, example: np.ndarray) -> tuple[int, ...]:
        return tuple(self.sizes.get(size, size) for size in map(int, example.shape))


def free_sizes(examples: Sequence[np.ndarray], keep: Collection[int]) -> list[int]:
    """The sizes that may change, largest first. Equal ones change together."""
    sizes = {size for example in examples for size in example.shape}
    return sorted(sizes - {0, 1, *keep}, reverse=True)


def smallest_case(free: list[int]) -> InputCase:
    return InputCase(_cycled(free, _SHORT_SIZES))


def cases(examples: Sequence[np.ndarray], free: list[int]) -> Iterator[InputCase]:
    short = _cycled(free, _SHORT_SIZES)
    for position, size in enumerate(free):
        for length in _LONG_SIZES if position == 0 else (_LONG_SIZES[0], _LONG_SIZES[-2]):
            if _is_small(case := InputCase(short | {size: length}), examples):
                yield case
    middle = InputCase(_cycled(free, _MIDDLE_SIZES))
    sizes = middle.sizes if _is_small(middle, examples) else short
    for layout in ("strided", "transposed", "reversed", "broadcast"):
        yield InputCase(sizes, layout)


def _cycled(free: list[int], sizes: Sequence[int]) -> dict[int, int]:
    return {size: sizes[position % len(sizes)] for position, size in enumerate(free)}


def _is_small(case: InputCase, examples: Sequence[np.ndarray]) -> bool:
    return all(np.prod(case.shape(example)) <= _MOST_ELEMENTS for example in examples)


def values_like(
    example: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Random values in the example's range, and so in the op's domain."""
    if not is_float(example.dtype):
        return np.asarray(rng.choice(example.ravel(), shape))
    wide = example.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    if low == high:  # a weight of all ones would hide that it was forgotten
        low, high = sorted((low / 2, low)) if low else (-1, 1)
    return np.asarray(rng.uniform(low, high, shape)).astype(example.dtype)


def laid_out(values: np.ndarray, layout: str, device: Device) -> Array:
    """An array on the device. It holds ``values``, unless it is a broadcast of their first row."""
    if values.ndim == 0 or layout == "contiguous":
        return device.asarray(values.copy())
    if layout == "transposed":
        return device.asarray(values.T.copy()).T
    if layout == "reversed":
        backwards = (slice(None, None, -1),) * values.ndim
        return device.asarray(values[backwards].copy())[backwards]
    if layout == "broadcast":
        return device.xp.broadcast_to(device.asarray(values[:1].copy()), values.shape)
    gap = np.nan if is_float(values.dtype) else 0
    spaced = np.full((*values.shape[:-1], 2 * values.shape[-1] + 1), gap, values.dtype)
    spaced[..., 1::2] = values
    return device.asarray(spaced)[..., 1::2]
