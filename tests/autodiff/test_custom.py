"""The custom-VJP trait, and users' own ops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Spec, grad, has_custom_vjp, ops, passes
from nbops.testing import gradcheck

X = np.array([0.5, -1.25, 2.0])


def test_the_trait():
    for name in ("gelu", "silu", "relu", "softmax", "mean", "layer_norm", "batch_norm", "dropout"):
        assert has_custom_vjp(name)
        assert has_custom_vjp(getattr(ops, name))
    for name in ("add", "pd_op.multiply", "matmul", "tanh", "log_softmax", "gelu_grad"):
        assert not has_custom_vjp(name)
    program = nbops.trace(lambda x: ops.gelu(x) * x, X)
    assert list(map(has_custom_vjp, program.nodes)) == [True, False]
    with pytest.raises(ValueError, match="did you mean 'gelu'"):
        has_custom_vjp("gleu")


@nbops.custom_vjp
def straight_through(x):
    return ops.floor(x)


straight_through.defvjp(lambda g, y, x: (g,))


@nbops.custom_vjp
def outside_nbops(x, scale=1):
    return np.round(x.numpy() - 0.499) * scale


outside_nbops.defvjp(lambda g, y, x, scale=1: (g.numpy() * scale,))


@pytest.mark.parametrize("op", [straight_through, outside_nbops])
def test_a_rule_survives_tracing_and_decomposition(op):
    def loss(x):
        return (op(x) * x).sum()

    program = nbops.trace(loss, Spec(("n",), "float64"))
    assert has_custom_vjp(op)
    assert has_custom_vjp(program.nodes[0])
    assert f"{op.__name__}_grad" in nbops.trace(grad(loss), X).op_names()
    decomposed = passes.decompose(program)
    assert ("floor" in decomposed.op_names()) == (op is straight_through)
    for f in (loss, program, decomposed, nbops.trace(decomposed, X), nbops.to_static(decomposed)):
        assert_array_equal(grad(f)(X), np.floor(X) + X)
    for switches in ("prim_forward", "prim_backward", "prim_all"):
        with nbops.flags_guard({switches: True}):
            assert_array_equal(grad(nbops.to_static(loss))(X), np.floor(X) + X)
            assert_array_equal(nbops.to_static(grad(loss))(X), np.floor(X) + X)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda g, y, a, b: (g,), "1 gradient for 2 inputs"),
        (lambda g, y, a, b: (g, g.sum()), r"shape \(\) for input 1, which has shape \(3,\)"),
        (lambda g, y, a, b: (g.astype("float32"), g), "dtype float32 for input 0"),
        (None, "no gradient rule"),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    @nbops.custom_vjp
    def product(a, b):
        return a * b

    if rule:
        product.defvjp(rule)
    f = grad(lambda a, b: product(a, b).sum(), (0, 1))
    for attempt in (f, lambda *x: passes.decompose(nbops.trace(f, *x))):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=f"product.*{message}"):
            attempt(X, X)


@pytest.mark.parametrize("make", [nbops.custom_vjp, lambda f: nbops.define_op("quartic", f)])
def test_a_stashed_intermediate_never_gives_a_wrong_derivative(make):
    stash = {}

    def quartic(x):
        stash["square"] = x * x
        return stash["square"] ** 2

    op = make(quartic)
    op.defvjp(lambda g, y, x: (4 * stash["square"] * x * g,))
    assert grad(op)(3.0) == 108
    with pytest.raises(TypeError, match="stashed"):
        grad(grad(op))(3.0)
    with nbops.flags_guard({"prim_all": True}):
        assert nbops.to_static(grad(op))(np.array(3.0)) == 108


def test_an_intermediate_as_a_further_result_is_differentiated():
    op = nbops.custom_vjp(lambda x: (x**4, x * x))
    op.defvjp(lambda g, y, x: (4 * y[1] * x * g[0] + 2 * x * g[1],))
    assert grad(grad(lambda x: op(x)[0]))(3.0) == 108


def test_a_captured_weight_is_refused():
    w = nbops.tensor(2.0, requires_grad=True)
    op = nbops.custom_vjp(lambda x: x * w)
    for attempt in (op, lambda x: nbops.trace(op, x)):
        with pytest.raises(RuntimeError, match="pass the Tensor as an argument"):
            attempt(X)


def test_a_rule_that_captures_what_an_outer_grad_follows_is_refused():
    def slope(scale):
        op = nbops.custom_vjp(lambda x: x)
        op.defvjp(lambda g, y, x: (g * scale,))
        return grad(op)(1.0)

    with pytest.raises(RuntimeError, match="pass the Tensor as an argument"):
        grad(slope)(2.0)


def test_a_symbolic_size_can_be_a_static_argument():
    op = nbops.define_op("over", lambda x, count: x / count)
    assert_array_equal(nbops.trace(lambda x: op(x, x.shape[0]), Spec("n", "float64"))(X), X / 3)


def test_a_rule_may_update_its_arguments_in_place():
    def doubling(g, y, x):
        g *= 2
        return (g,)

    twice = nbops.custom_vjp(lambda x: 2 * x)
    twice.defvjp(doubling)
    assert gradcheck(lambda x: (x * x + twice(x)) ** 2, X, order=2)


def scaled_cube(x, scale, *, shift=0):
    return scale * x**3 + shift


def cube_gradient(g, y, x, scale, *, shift=0):
    return 3 * scale * x**2 * g, None


@pytest.mark.parametrize(
    "parts",
    [
        {"vjp": cube_gradient},
        {"decomposition": scaled_cube},
        {"grad_kernel": cube_gradient, "decomposition": scaled_cube},
        {"grad_kernel": cube_gradient, "vjp": cube_gradient, "shape": lambda x, *_, **__: x.shape},
    ],
)
def test_define_op(parts):
    op = nbops.define_op("scaled_cube", scaled_cube, **parts)

    def f(x):
        return op(x, 2, shift=1)

    assert has_custom_vjp("scaled_cube") == (set(parts) != {"decomposition"})
    assert f(X.astype(np.float32)).dtype == np.float32
    assert gradcheck(f, X, order=2)
    program = nbops.trace(f, Spec(("n",), "float64"))
    assert program.op_names() == ["scaled_cube"]
    assert program.outputs[0].shape == program.inputs[0].shape
    assert_allclose(passes.decompose(program)(X), 2 * X**3 + 1)
    with nbops.flags_guard({"prim_all": True, "prim_forward_blacklist": "scaled_cube"}):
        static, x = nbops.to_static(f), nbops.tensor(X, requires_grad=True)
        assert static.program(x).op_names() == ["scaled_cube"]
        assert gradcheck(static, X, order=2)


def test_a_grad_kernel_serves_the_first_order_only():
    seen = []

    def kernel(g, y, x):
        seen.append((type(x), x.flags.writeable))
        return (g * y,)

    op = nbops.define_op("own_exp", np.exp, grad_kernel=kernel)
    assert grad(op)(0.0) == 1
    assert seen == [(np.ndarray, False)]
    with pytest.raises(RuntimeError, match="own_exp has only a grad_kernel"):
        grad(grad(op))(0.0)
    with pytest.raises(RuntimeError, match="own_exp has no gradient rule"):
        grad(nbops.define_op("own_exp", np.exp))(0.0)


def test_a_buffer_that_the_op_keeps_is_copied_and_a_fresh_one_is_not():
    buffer, addresses = np.empty(3), []

    def fresh(x):
        out = nbops.empty_like(x)
        addresses.append(out.ctypes.data)
        return out

    op = nbops.define_op("reusing", lambda x: np.exp(x, out=buffer))
    first = op(X)
    op(X + 1)
    assert_array_equal(first, np.exp(X))
    assert nbops.define_op("fresh", fresh)(X).numpy().ctypes.data == addresses[0]


def test_bad_definitions():
    with pytest.raises(ValueError, match="built-in"):
        nbops.define_op("relu", np.exp)
    with pytest.raises(ValueError, match="identifier"):
        nbops.define_op("a; b", np.exp)
    with pytest.raises(TypeError, match="vjp must be callable"):
        nbops.define_op("a", np.exp, vjp=1)
    with pytest.raises(TypeError, match="holds a Tensor"):
        outside_nbops(X, scale=nbops.tensor(2.0))
    liar = nbops.define_op("liar", np.exp, shape=lambda x: (5,))
    with pytest.raises(ValueError, match=r"liar returned float64\[3\].*float64\[5\]"):
        nbops.trace(liar, X)(X)
    assert nbops.custom_vjp(ops.relu).__name__ == "custom_relu"
