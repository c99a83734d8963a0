"""``to_static``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Spec, grad, ops, to_static
from nbops.compiler.staging import Pipeline
from nbops.compiler.static import StaticFunction

X = np.linspace(-1, 2, 6).reshape(2, 3)


def leaf(data):
    return nbops.tensor(data, requires_grad=True)


def model(x):
    return ops.mean(ops.gelu(ops.tanh(x) + ops.exp(x)))


def test_the_backward_blacklist():
    chosen = {"prim_all": True, "prim_backward_blacklist": "pd_op.tanh_grad;exp_grad"}
    with nbops.flags_guard(chosen):
        joint = to_static(grad(model)).program(X)
        half = to_static(model).program(leaf(X), backward=True)
        assert_allclose(to_static(grad(model))(X), grad(model)(X))
    for program in (joint, half):
        assert [name for name in program.op_names() if "_grad" in name] == ["exp_grad", "tanh_grad"]


def test_flag_changes_reach_a_function_already_traced():
    static = to_static(ops.gelu)
    for flags, forward, backward in [
        ({}, True, True),
        ({"prim_backward": True}, True, False),
        ({"prim_forward": True}, False, True),
        ({"prim_all": True}, False, False),
        ({"prim_all": True, "prim_backward_blacklist": ["gelu_grad"]}, False, True),
        ({"prim_all": True, "prim_forward_blacklist": ["gelu"]}, True, False),
        ({}, True, True),
    ]:
        with nbops.flags_guard(flags):
            x = leaf(X)
            assert (static.program(x).op_names() == ["gelu"]) == forward
            assert (static.program(X).op_names() == ["gelu"]) == forward
            assert (static.program(x, backward=True).op_names() == ["gelu_grad"]) == backward
            static(x).sum().backward()
            assert_allclose(x.grad, grad(lambda x: ops.gelu(x).sum())(X))


def test_what_traces_again_and_what_does_not():
    traces, w = [], leaf(X.astype(np.float32))

    @to_static
    def f(x, rate, *, axis=0):
        traces.append(axis)
        return (x * (w * rate)).sum(axis)

    x = X.astype(np.float32)
    f(x, 0.5)
    with nbops.no_grad():
        w += 1
    y = f(x + 1, 0.25)
    assert_array_equal(y.detach(), ((x + 1) * ((x + 1) * 0.25)).sum(0), strict=True)
    y.sum().backward()
    assert_allclose(w.grad, (x + 1) / 4)
    assert traces == [0]
    f(x, 0.5, axis=1), f(x[:1], 0.5), f(x, 0.5)
    assert traces == [0, 1, 0]
    with pytest.raises(TypeError, match="hashable"):
        f(x, 0.5, axis={0})


def test_rebinding_what_is_captured_is_noticed():
    class Layer:
        def __init__(self):
            self.params, self.doubling = {"w": nbops.tensor(1.0)}, False

        @to_static
        def apply(self, x):
            return x * self.params["w"] * (2 if self.doubling else 1) * rate + offset

    layer, rate, offset = Layer(), 1.0, np.zeros(3)
    assert_array_equal(layer.apply(X), X)
    layer.params["w"] = nbops.tensor(3.0)
    assert_array_equal(layer.apply(X), 3 * X)
    layer.doubling = True
    assert_array_equal(layer.apply(X), 6 * X)
    rate = 0.5
    assert_array_equal(layer.apply(X), 3 * X)
    offset += 1
    assert_array_equal(layer.apply(X), 3 * X + 1)


def test_an_unused_output_brings_no_nan():
    static = to_static(lambda x: (x * 2, ops.sqrt(x), x.detach(), x > 0))
    for used, wanted in [(0, [2, 2]), (0, [2, 2]), (1, [np.inf, 0.25])]:
        x = leaf([0.0, 4.0])
        outputs = static(x)
        assert [y.requires_grad for y in outputs] == [True, True, False, False]
        outputs[used].sum().backward()
        assert_array_equal(x.grad, wanted)


def test_results_do_not_alias_the_arguments():
    x = X.copy()
    y = to_static(lambda x: x.T)(x)
    x += 1
    assert_array_equal(y, X.T)


@pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
def test_third_order_through_nested_static_functions(device):
    inner = to_static(lambda x, rate: ops.softmax(x * rate) * x)
    outer = to_static(lambda x: inner(x, 0.5) + grad(lambda x: inner(x, 2.0).sum())(x))
    x = nbops.tensor(X[0], device=device)
    with nbops.flags_guard({"prim_all": True}):
        assert nbops.testing.gradcheck(lambda x: inner(outer(x), 1.5), x, order=3)


def test_passes_see_forward_and_backward_together_before_decomposition():
    seen = []

    def look(program):
        seen.append(program.op_names())
        return program

    with nbops.flags_guard({"prim_all": True}):
        to_static(ops.relu, passes=[look])(leaf(X))
    assert seen == [["relu", "relu_grad"]]
    with pytest.raises(TypeError, match="should return a program"):
        to_static(ops.relu, passes=[lambda program: None])(X)


def test_declared_specs_give_one_build_for_every_size():
    built = []

    def build(program):
        built.append(program.verify())
        return program.interpreter

    def f(pair, scale):
        return (pair[0] * pair[1]).mean() * scale

    specs = [(Spec(("n",), "float64"), None)]
    static = StaticFunction(f, Pipeline(nbops.passes.decompose, build), specs)
    for size in (3, 1):
        x = leaf(np.ones(size))
        static((x, X[0]), 2.0).backward()
        assert_allclose(x.grad, grad(lambda x: f((x, X[0]), 2.0))(np.ones(size)))
    assert len(built) == 2  # the forward and the backward
    with pytest.raises(ValueError, match=r"n is 2, from dimension 0 of argument 0\[0\]"):
        static((np.ones(2), X[0]), 2.0)
