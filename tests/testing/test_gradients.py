"""``gradcheck`` passes right gradients and locates wrong ones."""

import numpy as np
import pytest

import nbops
from nbops import ops
from nbops.testing import gradcheck

X = np.random.default_rng(0).uniform(1, 2, (2, 3))


def product_with(rule):
    op = nbops.custom_vjp(lambda a, b: a * b * b)
    op.defvjp(rule)
    return op


@pytest.mark.parametrize("shape", [(2, 3), (60, 50)])
def test_one_wrong_element_is_found(shape):
    scale = np.ones(shape)
    scale[1, 2] = 1.01
    op = product_with(lambda g, y, a, b: (g * b * b, 2 * g * a * b * scale))
    x = np.random.default_rng(0).uniform(1, 2, shape)
    number = r"-?\d\.\d+"
    message = rf"input 1\['b'\].*index \(1, 2\).* gives {number} .* give {number}"
    with pytest.raises(AssertionError, match=message):
        gradcheck(lambda a, rest: op(a, rest["b"]), x, {"b": x})
    assert gradcheck(op, x, x, argnums=0)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, y, a, b: (b * b, 2 * a * b),  # right only for an upstream of ones
        lambda g, y, a, b: (g * b * b * np.nan, 2 * g * a * b),
        lambda g, y, a, b: (None, 2 * g * a * b),
    ],
)
def test_wrong_rules_fail(rule):
    with pytest.raises(AssertionError, match="input 0"):
        gradcheck(product_with(rule), X, X)


def test_a_rule_wrong_only_at_second_order():
    op = product_with(lambda g, y, a, b: (g * b * b.detach(), 2 * g * a * b))
    assert gradcheck(op, X, X)
    with pytest.raises(AssertionError, match="order 2 for input 1"):
        gradcheck(op, X, X, order=2)


def test_small_gradients_are_held_to_their_own_scale():
    op = product_with(lambda g, y, a, b: (g * b * b * 1.01, 2 * g * a * b))
    with pytest.raises(AssertionError):
        gradcheck(lambda a, b: op(a, b) * 1e-12, X, X)


def test_half_precision_needs_a_reference_only_if_it_stays_half():
    def stays_half(x):
        return ops.gelu(x.astype("float16"))

    x = X.astype(np.float16)
    assert gradcheck(ops.gelu, x)
    assert gradcheck(stays_half, x, reference=ops.gelu)
    with pytest.raises(TypeError, match="float64 reference"):
        gradcheck(stays_half, x)
    with pytest.raises(AssertionError):
        gradcheck(stays_half, x, reference=ops.relu)


def test_other_arguments_pass_through():
    assert gradcheck(lambda x, at, p: ops.dropout(x[at], p, seed=0), X, np.array([1, 1]), 0.5)
    assert gradcheck(ops.sin, 0.3, order=3)
    with pytest.raises(TypeError, match="no floating-point input"):
        gradcheck(ops.sin, np.arange(3))
