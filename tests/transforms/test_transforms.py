"""``vmap``, ``jvp`` and ``checkpoint``: alone, nested in one another, and with users' ops."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Spec, Tensor, checkpoint, grad, hvp, jacobian, jvp, ops, vmap
from nbops.autodiff.traits import GradientError
from nbops.ir import TraceError
from nbops.transforms import derivatives

RNG = np.random.default_rng(0)
XS, W = RNG.standard_normal((5, 3)), RNG.standard_normal((3, 3))


def test_axes_nests_and_keywords():
    def f(params, x, label, *, shift):
        assert (label, type(params["w"]), x.shape) == ("text", Tensor, (3,))
        return {"y": params["w"] @ x + params["b"] + shift, "rest": (params["w"].sum(), 7)}

    batched = vmap(f, ({"w": None, "b": 0}, -1, None), {"y": 1, "rest": (None, 0)})
    found = batched({"w": W, "b": XS}, XS.T, "text", shift=XS[:, 0])
    assert_allclose(found["y"], W @ XS.T + XS.T + XS[:, 0], strict=True)
    assert (found["rest"][0], found["rest"][1].tolist()) == (W.sum(), [7] * 5)
    assert type(found["y"]) is np.ndarray
    assert type(vmap(np.sum)(nbops.tensor(XS))) is Tensor


def test_a_shared_table_can_be_indexed_and_a_shared_mask_keeps_its_size():
    picked = vmap(lambda table, i, mask: table[i][mask], (None, 0, None))(
        XS, np.int8([4, 1]), W[0] > 0
    )
    assert_array_equal(picked, XS[[4, 1]][:, W[0] > 0], strict=True)


def test_the_result_shares_nothing_with_the_argument():
    x = nbops.tensor(XS)
    vmap(lambda x: x)(x)[...] = 0
    vmap(lambda x: x)(XS)[...] = 0
    assert_array_equal(x, XS)
    assert XS.all()


def test_nested_maps_and_what_they_capture():
    table = vmap(lambda a: vmap(lambda b: np.hypot(a, b) @ W[0])(XS))(XS[:2])
    assert_allclose(table, np.hypot(XS[:2, None], XS) @ W[0])
    w = nbops.tensor(W, requires_grad=True)
    vmap(lambda x: (w @ x).sum())(XS).sum().backward()
    assert_allclose(w.grad, np.tile(XS.sum(0), (3, 1)))


def test_no_grad_holds_inside_and_outside():
    def f(x):
        with nbops.no_grad():
            scale = x * 2
        return x * scale

    for transform in (vmap, checkpoint):
        assert_allclose(grad(lambda x, t=transform: t(f)(x).sum())(XS), 2 * XS)
        with nbops.no_grad():
            assert not transform(np.sin)(nbops.tensor(XS, requires_grad=True)).requires_grad


@pytest.mark.parametrize("size", [0, 1])
def test_a_batch_of_none_or_one(size):
    def f(x, w):
        return ops.max_pool2d(ops.conv2d(x, w), 2).argmax() * cube(w).sum()

    x, w = RNG.standard_normal((size, 1, 4, 4, 2)), RNG.standard_normal((size, 3, 2, 1, 1))
    assert_allclose(vmap(f)(x, w), [f(*pair) for pair in zip(x, w, strict=True)])
    assert vmap(grad(f, 1))(x, w).shape == w.shape


@pytest.mark.parametrize(
    "axes", [axes for axes in itertools.product([0, None], repeat=3) if 0 in axes]
)
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i, u: x[:, i] * u,
        lambda x, i, u: x[i, :, i[0]] * u[0],
        lambda x, i, u: x[..., i[:, None], i] * u[0],
        lambda x, i, u: ops.index_add(x, i, u, 1),
        lambda x, i, u: ops.index_put(x, np.s_[1:, i], u),
        lambda x, i, u: ops.scatter_add(x, i.reshape(1, 2, 1), u, 1),
        lambda x, i, u: ops.take_along_axis(x, i.reshape(1, 1, 2), 2) * u[0],
        lambda x, i, u: ops.cross_entropy(x[0, :2] * u, i),
        lambda x, i, u: ops.dropout(x, seed=i[0]) * u,
        lambda x, i, u: np.roll(x, i[0], 1) * u * x.argmax(),
    ],
)
def test_indices_may_differ_between_examples(f, axes):
    def both(x, i, u):
        y, pullback = nbops.vjp(lambda x, u: f(x, i, u), x, u)
        return y, *pullback(y)

    batch = (
        RNG.standard_normal((3, 4, 4, 4)),
        RNG.integers(0, 4, (3, 2)),
        RNG.standard_normal((3, 4)),
    )
    inputs = [x[0] if axis is None else x for x, axis in zip(batch, axes, strict=True)]
    rows = [
        both(*[x[k * (axis == 0)] for x, axis in zip(batch, axes, strict=True)]) for k in range(3)
    ]
    for found, wanted in zip(vmap(both, axes)(*inputs), zip(*rows, strict=True), strict=True):
        assert_allclose(found, wanted, atol=1e-12)


def test_custom_rules_survive_batching():
    x = np.array([[-800.0, 0.0, 800.0]])
    assert_allclose(grad(lambda x: vmap(ops.silu)(x).sum())(x), [[0, 0.5, 1]])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: vmap(np.add)(XS, XS.T), "argument 0 has 5 examples, but argument 1 has 3"),
        (lambda: vmap(np.add)(XS, 2.0), r"argument 1 is float64\[\], which has no axis 0"),
        (lambda: vmap(np.add, (0,))(XS, XS), "does not fit"),
        (lambda: vmap(np.sin, None)(XS), "at least one"),
        (lambda: vmap(np.sin, "0")(XS), "must be an int"),
        (lambda: vmap(np.sin, 0, None)(XS), "depends on the example"),
        (lambda: vmap(np.sin, 0, 2)(XS), "out_axes is 2"),
        (lambda: vmap(lambda x: x if x[0] else -x)(XS), "Python branch"),
        (lambda: jvp(np.sin, XS, XS), r"such as \(x,\)"),
        (lambda: jvp(np.sin, (XS,), (W,)), r"tangents\[0\] should have the shape"),
        (lambda: jvp(np.add, (XS, XS), (XS,)), "sequence of 2"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_jvp_of_nests_with_results_that_do_not_move():
    def f(p, s):
        return {"y": p["a"] * s, "same": s, "fixed": W, "count": (p["a"] > 0).sum()}, p["a"][0]

    y, dy, aux = jvp(f, ({"a": XS}, 2.0), ({"a": XS + 1}, 3.0), has_aux=True)
    assert_allclose([y["y"], dy["y"]], [2 * XS, 2 * (XS + 1) + 3 * XS])
    assert (dy["same"], dy["count"], dy["fixed"].any(), type(dy["y"])) == (3, 0, False, np.ndarray)
    assert_array_equal(aux, XS[0])


def test_nested_jvps_do_not_confuse_their_tangents():
    def slope(f, x):
        return jvp(f, (x,), (1.0,))[1]

    assert slope(lambda x: x * slope(lambda y: x + y, 1.0), 1.0) == 1
    assert slope(lambda x: x * slope(lambda y: x * y, x), 3.0) == 6


def test_hvp_matches_pytorch():
    def f(lib):
        return lambda x, w: lib.tanh(x @ w).prod()

    primals, tangents = (XS, W), (XS[::-1].copy(), W.T.copy())
    inputs = (tuple(map(torch.tensor, group)) for group in (primals, tangents))
    wanted = torch.autograd.functional.hvp(f(torch), *inputs)[1]
    for found, expected in zip(hvp(f(np), primals, tangents), wanted, strict=True):
        assert_allclose(found, expected)
    assert_allclose(hvp(lambda x: (x**3).sum(), (W,), (W.T,)), 6 * W * W.T)


def test_a_jacobian_is_one_program_for_any_size_and_goes_in_parts_if_large(monkeypatch):
    def f(x):
        return np.cumsum(np.tanh(x)) * x

    x = XS.ravel()
    wanted = torch.autograd.functional.jacobian(lambda x: x.tanh().cumsum(0) * x, torch.tensor(x))
    assert_allclose(nbops.trace(jacobian(f), Spec(["n"], "float64"))(x), wanted)
    monkeypatch.setattr(derivatives, "_MOST_ELEMENTS", 4 * x.size)
    program = nbops.trace(jacobian(f), x)
    assert (
        max(
            value.shape[0]
            for node in program.nodes[:-3]
            for value in node.outputs
            if value.ndim > 1
        )
        == 4
    )
    assert_allclose(program(x), wanted)


# Each is x ** 3, whose rule says that its slope is 4 x ** 2. Only the rule can give that.
calls = []
cube = nbops.define_op(
    "cube", lambda x: calls.append(x.shape) or x**3, lambda x: x, lambda g, y, x: 4 * x * x * g
)
by_kernel = nbops.define_op("by_kernel", lambda x: x**3, grad_kernel=lambda g, y, x: 4 * x * x * g)
of_tensors = nbops.custom_vjp(lambda x: x**3)
of_tensors.defvjp(lambda g, y, x: 4 * x * x * g)
branching = nbops.custom_vjp(lambda x: x**3 if (x < 99).all() else x)
branching.defvjp(lambda g, y, x: 4 * x * x * g if (x < 99).all() else g)


@pytest.mark.parametrize("op", [cube, by_kernel, of_tensors, branching])
def test_users_rules_are_kept(op):
    def loss(x):
        return op(x).sum()

    assert_allclose(vmap(op)(XS), XS**3)
    assert_allclose(jacobian(op)(XS[0]), np.diag(4 * XS[0] ** 2))
    for f in (
        vmap(grad(loss)),
        grad(lambda x: vmap(vmap(op))(x).sum()),
        grad(lambda x: nbops.to_static(vmap(checkpoint(loss)))(x).sum()),
        lambda x: grad(lambda x: vmap(lambda s: s * loss(x))(np.ones(2)).sum())(x) / 2,
    ):
        assert_allclose(f(XS), 4 * XS**2)
    if op is by_kernel:
        with pytest.raises(GradientError, match=r"only a grad_kernel.*jvp"):
            jvp(op, (XS,), (XS,))
    else:
        assert_allclose(jvp(vmap(op), (XS,), (XS,))[1], 4 * XS**3)
        assert_allclose(nbops.hessian(loss)(XS[0]), np.diag(8 * XS[0]))


def test_a_kernel_runs_on_each_example_and_a_shared_input_gets_the_sum():
    calls.clear()
    assert nbops.trace(vmap(cube), Spec(["n", 3], "float64")).op_names().count("cube") == 1
    vmap(cube)(XS)
    assert calls == [(3,)] * 5
    scale = nbops.define_op("scale", np.multiply, grad_kernel=lambda g, y, a, b: (g * b, g * a))
    assert_allclose(grad(lambda w: vmap(scale, (0, None))(XS, w).sum())(W[0]), XS.sum(0))


def test_a_users_op_may_have_the_name_of_a_newer_built_in_one():
    op = nbops.define_op("cholesky", np.negative, vjp=lambda g, y, x: -g)
    assert_array_equal(vmap(grad(lambda x: op(x).sum()))(XS), -np.ones_like(XS))
    assert_allclose(vmap(np.linalg.cholesky)(np.full((2, 1, 1), 4.0)), np.full((2, 1, 1), 2))
    with pytest.raises(ValueError, match="built-in"):
        nbops.define_op("add", np.add)


def _mapped(f, lib):
    return lambda x: lib.vmap(f)(lib.stack([x, x * 0.5])).sum(0)


def _forward(f, lib):
    return lambda x: lib.jvp(f, (x,), (x * x,))[1]


def _reverse(f, lib):
    return lib.grad(lambda x: (f(x) ** 2).sum())


def _jacobian(f, lib):
    return lambda x: lib.jacobian(f)(x) @ x


def _checkpoint(f, lib):
    return lib.checkpoint(f)


def _static(f, lib):
    return lib.static(f)


class Ours:
    vmap, jvp, grad, jacobian, checkpoint = vmap, jvp, grad, jacobian, checkpoint
    stack, static = np.stack, nbops.to_static


class Theirs:
    vmap, jvp, grad, jacobian = torch.func.vmap, torch.func.jvp, torch.func.grad, torch.func.jacrev
    stack = torch.stack
    checkpoint = static = lambda f: f


@pytest.mark.parametrize(
    "transforms",
    [
        pytest.param(each, marks=[pytest.mark.sweep] * (depth > 2))
        for depth in (2, 3)
        for each in itertools.product(
            [_mapped, _forward, _reverse, _jacobian, _checkpoint, _static], repeat=depth
        )
    ],
    ids=lambda transforms: "".join(each.__name__ for each in transforms),
)
def test_transforms_nest_as_pytorchs_do(transforms):
    ours, theirs = (
        lambda x: ops.softmax(W @ x) * np.sort(x),
        lambda x: (torch.tensor(W) @ x).softmax(0) * x.sort().values,
    )
    for transform in transforms:
        ours, theirs = transform(ours, Ours), transform(theirs, Theirs)
    assert_allclose(ours(XS[0]), theirs(torch.tensor(XS[0])), 1e-9)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
def test_per_example_gradients_compile_once_for_any_batch(device):
    def loss(lib):
        return lambda w, x: (lib.tanh(x @ w) ** 2).sum()

    compiled = nbops.compile(
        vmap(grad(checkpoint(loss(np))), (None, 0)), [None, Spec(["n", 3], "f8")]
    )
    for xs in (XS, XS[:2]):
        wanted = torch.func.vmap(torch.func.grad(loss(torch)), (None, 0))(
            *map(torch.tensor, (W, xs))
        )
        assert_allclose(compiled(*[nbops.tensor(x, device=device) for x in (W, xs)]), wanted)


def test_checkpoint_runs_its_python_once_and_reaches_what_it_captures():
    w, random = nbops.tensor(W, requires_grad=True), np.random.default_rng(1)
    y, label, kept = checkpoint(lambda x, s: (x @ w * random.random() * s, "text", XS))(XS, s=2)
    y.sum().backward()
    assert (label, kept is XS) == ("text", True)
    assert_allclose(w.grad, np.outer(XS.sum(0), np.ones(3)) * 2 * np.random.default_rng(1).random())
    with pytest.raises(TraceError, match="Python branch"):
        checkpoint(lambda: w if w[0, 0] else -w)()


def test_checkpoint_with_symbolic_sizes_that_its_inputs_do_not_show():
    def f(x):
        inner = checkpoint(lambda y: np.sin(y).reshape(x.shape) * x.shape[0])
        return checkpoint(inner)(x.ravel()).sum()

    spec = Spec(["n", "m"], "float64")
    assert_allclose(nbops.trace(grad(f), spec)(XS), 5 * np.cos(XS))
    assert_allclose(grad(nbops.trace(f, spec))(XS), 5 * np.cos(XS))


def chain(wrap, x):
    def block(x):
        for _ in range(6):
            x = np.tanh(np.cumsum(x) * 1e-6)
        return x

    for _ in range(6):
        x = wrap(block)(x)
    return x.sum()


def traced_peak(gradient, x):
    gradient(x)
    tracemalloc.start()
    gradient(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / x.nbytes


def most_live(gradient, x):
    """Compiled code has a pool of its own, so count the arrays in its program."""
    live, most = set(), 0
    for node, _, last_used in nbops.compile(gradient).program(x).interpreter.steps:
        live |= {value for value in node.outputs if value.shape == x.shape}
        most, live = max(most, len(live)), live - {*last_used}
    return most


@pytest.mark.parametrize(
    ("stage", "peak"),
    [(lambda f: f, traced_peak), (nbops.to_static, traced_peak), (lambda f: f, most_live)],
    ids=["eager", "static", "compiled"],
)
def test_checkpoint_keeps_fewer_arrays(stage, peak):
    x = np.linspace(0, 1, 20_000)
    assert peak(grad(stage(lambda x: chain(lambda f: f, x))), x) >= 36
    assert peak(grad(stage(lambda x: chain(checkpoint, x))), x) < 24


def test_gradcheck_finds_a_rule_that_is_wrong_in_forward_mode_alone():
    """Its cotangent is detached, so it is right backwards but cannot be transposed."""
    op = nbops.custom_vjp(lambda x: x * x)
    op.defvjp(lambda g, y, x: 2 * x * g.detach())
    assert nbops.testing.gradcheck(op, XS)
    with pytest.raises(AssertionError, match="forward-mode gradient for input 0 is wrong at 15"):
        nbops.testing.gradcheck(op, XS, forward=True)
