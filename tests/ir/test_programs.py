"""Tracing, running and verifying programs, with fixed and symbolic sizes."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Spec, grad, ops, passes, trace

X = np.arange(6.0).reshape(2, 3)


def test_the_text_of_a_gradient_program():
    assert str(trace(grad(lambda x: ops.tanh(x * 2).sum()), Spec(("n", 8)))).splitlines() == [
        "program(%0: float32[n, 8]):",
        "    %1: float32[] = 2.0",
        "    %2: float32[] = 1.0",
        "    %3: float32[n, 8] = multiply(%0, %1)",
        "    %4: float32[n, 8] = tanh(%3)",
        "    %5: float32[] = sum(%4, axis=(0, 1), keepdims=False)",
        "    %6: float32[n, 8] = sum_grad(%2, axis=(0, 1), keepdims=False, wanted=(True,))",
        "    %7: float32[n, 8] = tanh_grad(%6, %4, wanted=(True,))",
        "    %8: float32[n, 8] = multiply_grad(%7, %1, wanted=(True, False))",
        "    return %8",
    ]


def test_nests_static_arguments_and_floats():
    def f(params, rate, axis):
        return {"y": (params["a"] - (1 - rate) * params["b"]).sum(axis), "axis": axis}

    x = X.astype(np.float32)
    program = trace(f, {"a": x, "b": x}, 0.5, 1)
    found = program({"b": x + 1, "a": x}, 0.25, 1)
    assert_array_equal(found["y"], f({"a": x, "b": x + 1}, 0.25, 1)["y"], strict=True)
    assert found["axis"] == 1
    assert_array_equal(program(x, x + 1, 0.25)["y"], found["y"])
    with pytest.raises(TypeError, match=r"args\[2\] should be 1"):
        program({"a": x, "b": x}, 0.5, 0)
    with pytest.raises(TypeError, match=r"argument 0\['b'\] should be float32\[2, 3\]"):
        program(x, X, 0.5)
    with pytest.raises(ValueError, match=r"dimension 1 of argument 0\['a'\] should be 3, got 2"):
        program(x[:, :2], x, 0.5)


def test_a_program_shares_no_memory():
    captured = np.ones(3)
    program = trace(lambda x: (x, x.T, captured, x * captured), X)
    captured += 1
    for result in program(X):
        assert not np.shares_memory(result, X)
        result += 1
    assert_array_equal(program(X)[2], 1)
    assert_array_equal(program(X)[3], X)


def test_branching_points_at_the_line():
    def f(x):
        if x.sum() > 0:
            return x
        return -x

    line = f.__code__.co_firstlineno + 1
    with pytest.raises(TypeError, match=rf"(?s)ops.where.*test_programs.py:{line}: if x.sum"):
        trace(f, X)
    assert_array_equal(grad(lambda x: f(x).sum())(X), 1)  # an eager gradient may branch


def test_mutation_and_leaks_are_refused():
    captured, leaked = nbops.tensor(X), []

    def add_in_place(x):
        x += 1
        return x

    for f in (add_in_place, lambda x: add_in_place(captured), lambda x: x.__setitem__(0, 1)):
        with pytest.raises(TypeError, match="mutate"):
            trace(f, X)
    assert_array_equal(trace(lambda x: add_in_place(x * 2), X)(X), 2 * X + 1)
    trace(leaked.append, X)
    for use in (lambda: leaked[0] + 1, lambda: trace(lambda x: x + leaked[0], X)):
        with pytest.raises(TypeError, match="outside its trace"):
            use()


def test_detach_and_no_grad_survive_tracing():
    def f(x):
        with nbops.no_grad():
            frozen = ops.exp(x) + x
        return (x * frozen * x.detach()).sum()

    assert_allclose(grad(trace(f, X))(X), (np.exp(X) + X) * X)


def test_verify_finds_broken_programs():
    program = trace(lambda x: ops.exp(x).sum(0), X)
    first, second = program.nodes
    for nodes, message in [
        ((second, first), "not yet made"),
        ((first, first, second), "already exists"),
        ((first,), "nothing makes"),
        ((first, second._replace(attrs={"axis": (1,), "keepdims": False})), "declares"),
    ]:
        with pytest.raises(ValueError, match=message):
            dataclasses.replace(program, nodes=nodes).verify()


def symbolic(*shape):
    return Spec(shape, "float64")


@pytest.mark.parametrize("other", [(3,), ("m",)])
def test_a_symbolic_size_of_one_broadcasts_with_the_right_gradient(other):
    gradient = grad(lambda x, y: (x * y).sum(), (0, 1))
    program, y = trace(gradient, symbolic("n"), symbolic(*other)), np.array([1.0, 2, 4])
    for run in (program, passes.decompose(program)):
        assert [part.tolist() for part in run(np.full(3, 2.0), y)] == [[1, 2, 4], [2, 2, 2]]
        assert [part.tolist() for part in run(np.full(1, 2.0), y)] == [[7], [2, 2, 2]]
        with pytest.raises(ValueError, match="n is 2, from dimension 0 of argument 0"):
            run(np.ones(2), y)
    assert "sum_to" in passes.decompose(program).op_names()
    assert nbops.testing.gradcheck(passes.decompose(program), np.ones(1), y, order=2)


def test_equality_constraints_name_the_argument():
    program = trace(
        lambda a, b, c: a @ b + c, symbolic("n", "k"), symbolic("j", 2), symbolic("n", 2)
    )
    assert "require k equals j" in str(program)
    assert program(np.ones((0, 3)), np.ones((3, 2)), np.ones((0, 2))).shape == (0, 2)
    with pytest.raises(ValueError, match=r"k equals j.*j is 2, from dimension 0 of argument 1"):
        program(X, np.ones((2, 2)), np.ones((2, 2)))
    with pytest.raises(ValueError, match="dimension 0 of argument 2 should be n, got 4; n is 2"):
        program(X, X.T, np.ones((4, 2)))


def test_sizes_take_part_in_arithmetic():
    def f(x, rate):
        n = x.shape[0]
        return x.reshape(-1, 2)[: n // 2] * (rate / n) / np.sqrt(n), n * 2

    program = trace(f, Spec(("n", 4)), 1.0)
    nested = trace(lambda x: program(ops.concatenate([x, x]), 3.0), Spec(("k", 4)))
    for n in (2, 6):
        x = np.arange(4 * n, dtype=np.float32).reshape(n, 4)
        assert program(x, 3.0)[0].dtype == np.float32
        assert_allclose(program(x, 3.0)[0], f(x, 3.0)[0], 1e-6)
        assert nested(x)[1] == 4 * n


def test_python_cannot_take_a_wrong_branch_on_a_size():
    for f in (lambda x: x if x.shape[0] > 2 else -x, len, list):
        with pytest.raises(TypeError, match="symbolic size n is not known"):
            trace(f, symbolic("n"))
    program = trace(lambda x: -x if x.shape[0] == 1 else x, symbolic("n"))
    assert_array_equal(program(X[0]), X[0])
    with pytest.raises(ValueError, match="n differs from 1"):
        program(np.ones(1))


def test_any_text_can_name_a_size():
    program = trace(lambda x: x.ravel(), symbolic("a b); 1/0", "lambda"))
    assert_array_equal(program(X), X.ravel())
    with pytest.raises(ValueError, match="a name such as 'batch'"):
        Spec((-1, 3))
