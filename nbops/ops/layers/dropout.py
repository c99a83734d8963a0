"""Dropout, on random numbers that depend only on a seed and an element's position."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import BOOL, FLOAT32
from nbops.ir.dims import Shape
from nbops.ops.common import float_operand, integer_operand, narrow, same_as_first, spec, widen
from nbops.ops.creation import identity
from nbops.runtime.devices import Array, Device

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def _mix(state: Array) -> Array:
    """SplitMix64's finaliser, in place."""
    for shift, multiplier in _MIXERS:
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    state ^= state >> np.uint64(31)
    return state


def _uniform(device: Device, seeds: Array, *, shape: Shape) -> Array:
    steps = device.xp.arange(1, math.prod(shape) + 1, dtype=np.uint64)
    steps *= _GOLDEN_GAMMA
    starts = _mix(seeds.astype(np.uint64).reshape(-1, 1))  # so that near seeds start far apart
    top_bits = _mix(starts + steps) >> np.uint64(40)
    return (top_bits.astype(FLOAT32) * 2.0**-24).reshape(seeds.shape + shape)


#: For each seed, float32 in [0, 1), the same on every device.
UNIFORM = define(
    "uniform",
    lambda seeds, *, shape: spec(seeds.shape + shape, FLOAT32),
    _uniform,
    differentiable=False,
)


def _thin(x: Any, keep: Any, p: float) -> Any:
    return narrow(np.where(keep, widen(x) * (1 / (1 - p) if p < 1 else 0.0), 0), x.dtype)


def _dropout(x: Any, seed: Any, *, p: float) -> Any:
    keep = call(UNIFORM, seed, shape=x.shape) >= p
    return _thin(x, keep, p), keep


DROPOUT = define(
    "dropout",
    lambda x, seed, *, p: (same_as_first(x), spec(x.shape, BOOL)),
    decomposition=_dropout,
    bare=True,
    multiple=True,
    vjp=[lambda g, y, x, seed, *, p: _thin(g[0], y[1], p)],
    reads="y1",
)


def dropout(x: Any, p: float = 0.5, training: bool = True, *, seed: Any) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest by ``1 / (1 - p)``.

    The same seed gives the same mask. Pass it as an array of no dimensions to change it from call
    to call of a traced function without tracing again.
    """
    if not 0 <= float(p) <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, got {p}")
    seed = integer_operand(np.uint64(seed % 2**64) if type(seed) is int else seed, "seed")
    if seed.shape != ():
        raise ValueError(f"dropout: seed must be one integer, got shape {seed.shape}")
    if not training:
        return identity(x)
    return apply(DROPOUT, (float_operand(x), seed), {"p": float(p)})[0]
