"""Compiled equals eager, on seeded random programs and sizes."""

import numpy as np
import pytest

import nbops
from nbops.compiler.staging import Pipeline
from nbops.compiler.static import StaticFunction
from nbops.passes.simplification import simplify
from tests.compiler.programs import MixedProgram, check, random_function, random_inputs
from tests.compiler.simulation import simulated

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


def check_mixed_program(path, seed):
    program = MixedProgram(seed, 6 + seed % 11, "emulator" if path == "emulator" else "cpu")
    if path == "passes":
        pipeline = Pipeline(lambda traced: simplify(nbops.passes.decompose(traced)).verify())
        program.check(StaticFunction(program, pipeline, program.specs))
    elif path == "source":
        with simulated(small_tiles=seed % 2):
            program.check(nbops.compile(program, program.specs))
    else:
        program.check(nbops.compile(program, program.specs))


@pytest.mark.parametrize(
    ("path", "seed"),
    seeds("passes", 10, 500)
    + seeds("source", 24, 1000)
    + seeds("cpu", 1, 40)
    + seeds("emulator", 0, 20),
)
def test_every_intermediate_of_mixed_dtypes_and_gradients_from_outside(path, seed):
    check_mixed_program(path, seed)
