import numpy as np

import nbops
from nbops import ops
from nbops.passes.simplification import simplify

X = np.array([[np.inf, -0.0, 2], [np.nan, 4, -1]])


def names_left(function, argument=X):
    program = nbops.trace(function, argument)
    simplified = simplify(program).verify()
    for actual, expected in zip(simplified(X), program(X), strict=True):
        assert actual.tobytes() == expected.tobytes()
    return simplified.op_names()


def test_constants_are_folded_and_dead_code_goes():
    assert names_left(lambda x: (ops.tanh(x), x + ops.exp(ops.arange(3)))[1:]) == ["add"]


def test_common_subexpressions_are_shared():
    names = names_left(lambda x: (ops.exp(x) * 2, 2 * ops.exp(x), ops.exp(x) - 2))
    assert names == ["exp", "multiply", "subtract"]


def test_redundant_layout_ops_go():
    def function(x):
        return [ops.tanh(x.T.T.reshape(-1).reshape(x.shape)[:, :] * 1).max(())]

    assert names_left(function, nbops.Spec(("n", 3), "float64")) == ["tanh"]


def test_rules_that_would_change_nan_or_the_sign_of_zero_are_not_applied():
    def function(x):
        return x * 0, x + 0, x - x, ops.full((2,), 0.0), ops.full((2,), -0.0)

    assert names_left(function) == ["multiply", "add", "subtract", "full", "full"]
