"""examples/attention.py, against PyTorch in float64."""

import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nbops
from nbops import isa
from nbops.runtime.devices import get_device
from tests.test_docs import SCRIPTS

EXAMPLE = Path(__file__).parents[2] / "examples" / "attention.py"
sweep = pytest.mark.sweep


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def by_pytorch(q, k, v, upstream, dtype):
    leaves = [torch.tensor(x, dtype=dtype)[None].requires_grad_() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    found = out, *torch.autograd.grad(out, leaves, torch.tensor(upstream, dtype=dtype)[None])
    return [x[0].detach().double().numpy() for x in found]


def assert_as_right_as_pytorch(found, *arrays):
    """FlashAttention's own measure: no more than twice the error of PyTorch in float16."""
    exact, peer = (by_pytorch(*arrays, dtype) for dtype in (torch.float64, torch.float16))
    for ours, expected, theirs in zip(found, exact, peer, strict=False):
        assert np.abs(ours - expected).max() <= 2 * np.abs(theirs - expected).max() + 1e-5


@pytest.mark.parametrize(
    "length, depth",
    [(1, 64), (197, 64), *(pytest.param(*x, marks=sweep) for x in ((65, 32), (130, 128)))],
)
@pytest.mark.parametrize("device", ["emulator", "cuda"])
def test_the_op_and_its_gradients(example, rng, device, length, depth):
    *inputs, upstream = (2 * rng.standard_normal((4, 2, length, depth))).astype(np.float16)
    tensors = [nbops.tensor(x, device=device) for x in (*inputs, upstream)]
    out, pullback = nbops.vjp(lambda *qkv: example.attention(*qkv)[0], *tensors[:3])
    found = [x.numpy() for x in (out, *pullback(tensors[3]))]
    assert_as_right_as_pytorch(found, *inputs, upstream)


@pytest.mark.parametrize("depth", [64, *(pytest.param(x, marks=sweep) for x in (32, 128))])
@pytest.mark.parametrize("hopper, threads", [(False, 128), (True, 256)])
def test_a_forward_is_right_and_has_no_flaw(example, rng, hopper, threads, depth):
    threads = 256 if depth == 128 else threads
    q, k, v = rng.standard_normal((3, 1, 333, depth)).astype(np.float16)
    with get_device("emulator:sm_90" if hopper else "emulator").activate():
        o, lse = example.forward(q, k, v, rows=128, columns=64, threads=threads, hopper=hopper)
    assert_as_right_as_pytorch([o], q, k, v, q)
    if hopper:
        kernel = example.hopper_forward_kernel(128, 64, depth, threads)
        found = kernel.inspect(*map(isa.tensor_map, (q, k, v)), o, lse)
    else:
        found = example.forward_kernel(128, 64, depth).inspect(q, k, v, o, lse, arch="sm_80")
    assert (found.spill_bytes, list(found.findings), list(found.notes)) == (0, [], [])


def test_the_kernels_are_short(example):
    parts = example.forward_kernel, example.causal, example.online_softmax, example.stretches
    source = "".join(inspect.getsource(getattr(part, "py_func", part)) for part in parts)
    assert len(source.replace("\n\n", "\n").splitlines()) < 50
    assert (
        len(SCRIPTS["tiles"].partition("ROWS, COLUMNS")[2].split("\n\n\n\n")[0].splitlines()) < 60
    )


@sweep
def test_the_example_checks_its_ops(example, capsys):
    example.main()
    assert capsys.readouterr().out.count(" is right in ") == 2
