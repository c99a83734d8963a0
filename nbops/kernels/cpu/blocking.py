"""Cutting NumPy's work into blocks, which bounds its temporary arrays."""

import math
from collections.abc import Iterator

import numpy as np

BLOCK_ELEMENTS = 1 << 20


def blocks(shape: tuple[int, ...], cost: int = 1) -> Iterator[tuple[slice, ...]]:
    """Indices that cut ``shape`` into blocks of bounded size, at ``cost`` elements a cell."""
    if math.prod(shape) * cost <= BLOCK_ELEMENTS:
        yield tuple(slice(0, size) for size in shape)
        return
    room = max(BLOCK_ELEMENTS // cost, 1)
    steps: list[int] = []
    for size in reversed(shape):
        steps.insert(0, max(min(size, room), 1))
        room //= size
    counts = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
    for block in np.ndindex(*counts):
        cuts = zip(block, steps, shape, strict=True)
        yield tuple(slice(i * step, min((i + 1) * step, size)) for i, step, size in cuts)
