"""Compiled functions on cuda, where they replay from a graph."""

import numpy as np
from numpy.testing import assert_allclose

import nbops
from nbops import ops
from nbops.autodiff import ownership
from nbops.runtime import graphs


def test_replays_and_their_gradients_follow_new_inputs_and_sizes(gpu, monkeypatch):
    def block(x, w):
        for _ in range(3):
            x = ops.softmax(ops.relu(x @ w) + x, -1)
        return x

    replays, replay = [], graphs._Graph.replay
    monkeypatch.setattr(graphs._Graph, "replay", lambda *args: replays.append(1) or replay(*args))
    compiled = nbops.compile(block, [nbops.Spec(("n", 8), "float32"), None])
    rng, outcomes = np.random.default_rng(0), []
    for rows in (5, 5, 5, 3, 5):
        x, w, upstream = (rng.standard_normal((n, 8), np.float32) for n in (rows, 8, rows))
        for function, device in ((compiled, "cuda"), (block, "cpu")):
            leaves = [nbops.tensor(each, device=device, requires_grad=True) for each in (x, w)]
            (y := function(*leaves)).backward(upstream)
            outcomes.append([y.detach(), *(leaf.grad for leaf in leaves)])
    for found, wanted in zip(outcomes[::2], outcomes[1::2], strict=True):  # none was overwritten
        for ours, expected in zip(found, wanted, strict=True):
            assert ours.device == gpu.name
            assert_allclose(ours.numpy(), expected.numpy(), 1e-4, 1e-6)
    assert len(replays) == 2 * 3  # forward and backward, from the second call with five rows


def test_a_traced_gradient_watches_no_array_on_the_gpu(gpu, monkeypatch):
    """Comparing one would wait for the GPU in every call."""
    slope, x = nbops.to_static(nbops.grad(lambda x: x * x)), nbops.tensor(3.0, device="cuda")
    assert slope(x).item() == 6
    monkeypatch.setattr(ownership, "same_bits", None)
    assert slope(x).item() == 6
