"""Whole training steps: the force-field example and ResNet-18."""

import numpy as np
import pytest
import torch

import nbops
from nbops import nn, ops
from nbops.benchmark.suites.compiled import example, torch_force_field
from tests.compiler.programs import assert_close

field = example()
SMALL = field.Model(neighbours=12, embedding=8, attention=8, layers=1, axis=4, fitting=8)


def test_the_generated_forces_are_the_slope_of_the_energy():
    class Nudged:
        def __init__(self, step):
            self.step = step

        def uniform(self, low, high, shape):
            noise = np.random.default_rng(0).uniform(low, high, shape)
            noise[4, 1] += self.step
            return noise

    below, at, above = (
        field.lennard_jones_frame(Nudged(step), 20, SMALL, np.float64) for step in (-1e-6, 0, 1e-6)
    )
    assert at.forces[4, 1] == pytest.approx((below.energy - above.energy) / 2e-6, rel=1e-6)


def test_force_field_gradients_match_pytorch_for_any_atom_count():
    rng = np.random.default_rng(0)
    parameters = field.initial_parameters(rng, SMALL, np.float64)
    specs = [None, field.frame_specs(SMALL, "float64")]
    step, programs = nbops.compile(nbops.value_and_grad(field.loss), specs), set()
    for atoms in (9, 70, 2):
        frame = field.lennard_jones_frame(rng, atoms, SMALL, np.float64)
        value, gradients = step(parameters, frame, SMALL)
        leaves = {name: torch.tensor(x, requires_grad=True) for name, x in parameters.items()}
        expected = torch_force_field(torch, SMALL)(leaves, field.Frame(*map(torch.tensor, frame)))
        expected.backward()
        assert_close(value, expected.detach().numpy())
        for name, leaf in leaves.items():
            assert_close(gradients[name], leaf.grad.numpy())
        programs.add(step.program(parameters, frame, SMALL))
    assert len(programs) == 1


@pytest.mark.sweep
def test_the_force_field_learns():
    losses = field.train(field.Model(), 150, report=len)
    assert np.mean(losses[-20:]) < np.mean(losses[:20]) / 10


@pytest.mark.parametrize("steps", [3, pytest.param(10, marks=pytest.mark.sweep)])
def test_a_resnet18_step_compiles_once_and_follows_the_eager_run(steps):
    rng, traces = np.random.default_rng(0), []
    model = nn.resnet18(10, rng=rng).to(dtype="float64")

    def loss(params, state, images, labels):
        logits, state = nn.functional_call(model, params, state, images)
        return ops.cross_entropy(logits, labels), state

    def step(params, state, velocity, images, labels, rate):
        traces.append(rate)
        (value, state), grads = nbops.value_and_grad(loss, has_aux=True)(
            params, state, images, labels
        )
        params, velocity = nn.sgd_update(params, grads, velocity, rate, momentum=0.9)
        return value, (params, state, velocity)

    params, state = model.snapshot()
    eager = fused = params, state, {name: ops.zeros_like(x) for name, x in params.items()}
    compiled = nbops.compile(step)
    for index in range(steps):
        batch = rng.standard_normal((6, 32, 32, 3)), rng.integers(10, size=6), 1e-3 / (1 + index)
        (expected, eager), (actual, fused) = step(*eager, *batch), compiled(*fused, *batch)
        assert_close(actual, expected, 1e-7)
    for ours, theirs in zip(fused, eager, strict=True):
        for name in theirs:
            assert_close(ours[name], theirs[name], 1e-7)
    assert sum(type(rate) is not float for rate in traces) == 1
    assert "fused_dconv_drelu_dbn" in compiled.program(*fused, *batch).op_names()
