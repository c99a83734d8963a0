"""``passes.decompose``, and the rewriter under it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nbops
from nbops import Spec, grad, ops, trace
from nbops.passes import decompose
from nbops.passes.rewriting import rewrite

X = np.linspace(-2, 2, 12).reshape(3, 4)


def model(x):
    return ops.mean(ops.gelu(ops.tanh(x) + ops.exp(x)))


def composites(program):
    return [node.name for node in program.nodes if not node.op.is_primitive]


def test_each_side_has_its_own_switch_and_the_input_is_unchanged():
    program = trace(grad(model), X)
    backward = ["mean_grad", "gelu_grad", "add_grad", "exp_grad", "tanh_grad"]
    assert composites(decompose(program)) == []
    assert composites(decompose(program, backward=False)) == backward
    assert composites(decompose(program, forward=False)) == ["gelu", "mean"]
    assert composites(program) == ["gelu", "mean", *backward]


@pytest.mark.parametrize("names", ["pd_op.gelu; exp_grad", ["gelu", "exp_grad"], {"gelu,exp_grad"}])
def test_lists(names):
    program = trace(grad(model), X)
    assert composites(decompose(program, blacklist=names)) == ["gelu", "exp_grad"]
    assert set(composites(program)) - set(composites(decompose(program, whitelist=names))) == {
        "gelu",
        "exp_grad",
    }
    assert composites(decompose(program, whitelist=names, blacklist=names)) == composites(program)


def test_the_blacklist_flags_apply_and_reach_nested_ops():
    program = trace(lambda x: ops.group_norm(ops.relu(x), 2), X)
    with nbops.flags_guard({"prim_forward_blacklist": "layer_norm"}):
        assert composites(decompose(program, blacklist="relu")) == ["relu", "layer_norm"]


def test_the_index_range_counts_the_original_ops():
    program = trace(lambda x: ops.mean(ops.group_norm(ops.relu(x), 2)), X)
    assert composites(decompose(program, start_index=1, end_index=2)) == ["relu", "mean"]
    assert composites(decompose(program, start_index=1, end_index=-1)) == ["relu"]
    assert decompose(program, start_index=1, end_index=1).op_names() == program.op_names()
    for start, end in ((2, 1), (0, 4), (-1, 2), (0, -2)):
        with pytest.raises(ValueError, match="3 ops"):
            decompose(program, start_index=start, end_index=end)


def test_check_ops_excuses_only_what_is_switched_off_or_blacklisted():
    program = trace(grad(model), X)
    with nbops.flags_guard({"prim_check_ops": True}):
        decompose(program, backward=False, blacklist="gelu")
        with pytest.raises(ValueError, match=r"not primitives: mean$"):
            decompose(program, backward=False, whitelist="gelu")


def test_faults_are_named():
    with pytest.raises(ValueError, match="did you mean 'tanh_grad'"):
        decompose(trace(model, X), blacklist=["tanh_gard"])
    wrong = nbops.define_op("wrong", np.exp, lambda x: x, decomposition=ops.sum)
    with pytest.raises(ValueError, match=r"replacement for wrong gives float64\[\]"):
        decompose(trace(wrong, X))
    endless = nbops.define_op("endless", np.exp, lambda x: x, decomposition=lambda x: endless(x))
    with pytest.raises(ValueError, match="endless never ends"):
        decompose(trace(endless, X))


def test_a_rewrite_rule_can_reach_back():
    program = trace(lambda x: ops.log(ops.exp(x)) * 2, X)
    producers = program.producers()

    def cancel(node, tensor):
        if node.name == "log":
            return [tensor(producers[node.inputs[0]].inputs[0])]
        return None

    rewritten = rewrite(program, cancel).pruned().verify()
    assert rewritten.op_names() == ["multiply"]
    assert_allclose(rewritten(X), 2 * X)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: ops.maximum(a, b + 0.123),
    lambda a, b: ops.where(a > 0.321, a, ops.sin(b)),
    lambda a, b: ops.gelu(a) - ops.silu(b),
    lambda a, b: ops.relu(a + 0.01) + ops.elu(b),
    lambda a, b: ops.softmax(a) * ops.tanh(b),
    lambda a, b: ops.log_softmax(a * 2) + b.detach(),
    lambda a, b: ops.layer_norm(a + b, eps=0.1),
    lambda a, b: a.mean(0, keepdims=True) + ops.logsumexp(b, 1, keepdims=True),
    lambda a, b: a.var(1, keepdims=True) * b.sum(),
    lambda a, b: ops.tanh(a @ (a.T @ a)),
    lambda a, b: ops.flip(a, 0).cumsum(1),
    lambda a, b: ops.dropout(a, 0.3, seed=1) + ops.clip(b, -0.77, 0.77),
    lambda a, b: ops.stack([a, a * a]).prod(0) + ops.concatenate([b, b])[:1],
]
steps = st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(steps, min_size=1, max_size=7), st.integers(1, 4), st.booleans(), st.booleans())
def test_random_programs_agree_on_every_path(recipe, rows, forward, backward):
    def loss(*values):
        for step, first, second in recipe:
            values += (step(values[-1 - first % 2], values[second % len(values)]),)
        return ops.sin(values[-1]).sum() + values[-2].mean()

    def penalty(*values):
        y, gradients = nbops.value_and_grad(loss, (0, 1))(*values)
        return y + sum((g * g).sum() for g in gradients)

    def everything(f):
        def flat(*values):
            y, gradients = nbops.value_and_grad(f, (0, 1))(*values)
            return ops.concatenate([y, *gradients], None)

        return flat

    rng = np.random.default_rng(rows)
    arrays = rng.standard_normal((rows, 3)), rng.standard_normal((1, 3))
    specs = Spec(("n", 3), "float64"), Spec(("m", 3), "float64")
    for f in (loss, penalty):
        program = trace(everything(f), *specs)
        others = program, decompose(program, forward, backward).verify()
        others += everything(decompose(trace(f, *specs))), everything(nbops.to_static(f))
        with nbops.flags_guard({"prim_forward": forward, "prim_backward": backward}):
            for other in others:
                assert_allclose(other(*arrays), everything(f)(*arrays), rtol=1e-9, atol=1e-10)
