"""Compiled equals eager, on seeded random programs and sizes."""

import numpy as np
import pytest

import nbops
from tests.compiler.programs import check, random_function, random_inputs

SIZES = [1, 2, 3, 5, 8, 16, 19, 32, 45]


def seeds(device, quick, long):
    sweep = [pytest.param(device, k, marks=pytest.mark.sweep) for k in range(quick, long)]
    return [(device, seed) for seed in range(quick)] + sweep


def masks_of(rng):
    return [(True,) * 3, *(rng.random((2, 3)) < 0.7)]


def gradients_of(function):
    def total(*inputs):
        return sum(np.sum(np.tanh(y)) for y in function(*inputs))

    return nbops.grad(total, (0, 1, 2))


@pytest.mark.parametrize(("device", "seed"), seeds("cpu", 9, 60) + seeds("emulator", 5, 30))
def test_fixed_sizes_with_nan_and_infinity(device, seed):
    rng = np.random.default_rng([seed, len(device)])
    shape = rng.choice(SIZES, 3)
    shape[rng.integers(3)] *= [1, 1, 7][seed % 3]
    dtype = ["float32", "float64"][seed % 2]
    inputs = random_inputs(rng, shape, masks_of(rng), dtype, device, special=seed % 4 < 3)
    check(random_function([seed, len(device)], 10), *inputs)


@pytest.mark.parametrize(("device", "seed"), seeds("cpu", 2, 20) + seeds("emulator", 1, 8))
def test_gradients(device, seed):
    rng = np.random.default_rng(100 + seed)
    inputs = random_inputs(rng, rng.choice(SIZES, 3), masks_of(rng), "float64", device, False)
    check(gradients_of(random_function(100 + seed, 7)), *inputs)


@pytest.mark.parametrize(("device", "seed"), seeds("cpu", 3, 24) + seeds("emulator", 2, 10))
def test_symbolic_sizes(device, seed):
    rng = np.random.default_rng(200 + seed)
    declared = [name if rng.random() < 0.7 else 4 for name in "abc"]
    masks, has_empty_axes = masks_of(rng), seed % 2 == 0
    specs = [
        nbops.Spec(
            [size if kept else 1 for size, kept in zip(declared, mask, strict=True)], "float64"
        )
        for mask in masks
    ]
    function = random_function(200 + seed, 8, has_empty_axes)
    compiled = nbops.compile(function, specs)
    for choices in (SIZES, [1], [0, 3] if has_empty_axes else [1, 2], SIZES):
        shape = [size if size == 4 else rng.choice(choices) for size in declared]
        inputs = random_inputs(rng, shape, masks, "float64", device, special=True)
        check(function, *inputs, compiled=compiled)
