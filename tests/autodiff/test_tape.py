"""Tensors, ``backward`` and the tape's safety."""

import copy
import gc
import os
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import grad, ops, tensor


def leaf(data):
    return tensor(data, "float64", requires_grad=True)


def test_backward_accumulates_and_frees():
    x = leaf([1, 2])
    y = (x * x).sum()
    y.backward(retain_graph=True)
    y.backward()
    assert_array_equal(x.grad, [4, 8])
    with pytest.raises(RuntimeError, match=r"multiply saved were freed.*retain_graph"):
        y.backward()
    assert_array_equal(x.grad, [4, 8])


def test_backward_checks_its_arguments():
    y = leaf([1, 2]) * 2
    with pytest.raises(ValueError, match="needs grad"):
        y.backward()
    with pytest.raises(ValueError, match="shape of the result"):
        y.backward(np.ones(3))
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        y.detach().sum().backward()
    with pytest.raises(TypeError, match="floating-point"):
        tensor([1], requires_grad=True)


def test_create_graph():
    x = leaf(2)
    (x**3).backward(create_graph=True)
    slope, x.grad = x.grad, None
    slope.backward()
    assert (slope.item(), x.grad.item()) == (12, 12)


def test_no_grad_and_in_place_updates():
    w = same = leaf([1, 2])
    y = (w * w).sum()
    with pytest.raises(ValueError, match="no_grad"):
        w -= 1
    with nbops.no_grad():
        assert not (w * 2).requires_grad
        assert grad(ops.exp)(0.0) == 1
        w -= 1
        w[0] = 7
    assert w is same
    assert w.tolist() == [7, 1]
    y.backward()
    assert_array_equal(w.grad, [2, 4])  # at the values that y was computed from


def test_assignment_is_differentiated():
    def f(x):
        y = x * 1
        y[1:, 0] = x[0, 1:] ** 2
        y[0] *= x[2]
        y += x
        z = +x
        z //= 0.25
        return y * z

    assert nbops.testing.gradcheck(f, np.random.default_rng(0).random((3, 3)), order=2)


@pytest.mark.parametrize("size", [2, 5000])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: x @ w,
        lambda x, w: x[0] * w[:, 0],
        lambda x, w: ops.linear(x, w.T),
        lambda x, w: ops.transpose(x) * w,
        lambda x, w: tensor(x) @ w,
        nbops.to_static(lambda x, w: x.T * w),
    ],
)
def test_changing_a_saved_array_changes_no_gradient(f, size):
    x, w = np.arange(1.0, size + 1)[None], leaf(np.ones((size, 1)))
    first = f(x, w).sum()
    x += 10
    second = f(x, w).sum()
    x[...] = np.nan
    (first + second).backward()
    assert_array_equal(w.grad[:, 0], 2 * np.arange(1, size + 1) + 10)


def test_nothing_handed_out_aliases_the_tape():
    x = np.array([0.0, 1.0])
    y, pullback = nbops.vjp(lambda x: ops.exp(x) * 1 + x * x, x)
    x += 5
    y += 5
    assert_allclose(pullback(np.ones(2))[0], [1, np.e + 2])
    a, b = grad(lambda a, b: (a + b).sum(), (0, 1))(x, x)
    a += 1
    assert_array_equal(b, 1)
    for view in (tensor(x).numpy(), np.asarray(tensor(x))):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1


def test_the_tape_holds_only_what_rules_read_and_needs_no_collector():
    exp = nbops.custom_vjp(lambda x: ops.exp(x))
    exp.defvjp(lambda g, y, x: (g * y,))
    gc.disable()
    try:
        x = leaf(np.ones((2, 2)))
        shifted = x + 1
        normalised = ops.batch_norm(shifted)
        active = ops.relu(normalised)
        loss = exp(active).sum()
        arrays = [weakref.ref(t._data) for t in (shifted, normalised, active)]
        del shifted, normalised, active
        assert [ref() is not None for ref in arrays] == [True, False, True]
        loss.backward()
        assert [ref() for ref in arrays] == [None] * 3

        y = exp(x)
        result, array = weakref.ref(y), weakref.ref(y._data)
        del y
        assert result() is None
        assert array() is None
    finally:
        gc.enable()


def test_batch_norm_allocates_one_array_each_way():
    x, g = leaf(np.ones((4096, 64))).astype("float32"), tensor(np.ones((4096, 64), np.float32))
    nbops.vjp(ops.batch_norm, x.detach())[1](g)  # loads the kernels, which is not what is counted
    tracemalloc.start()
    _, pullback = nbops.vjp(ops.batch_norm, x.detach())
    pullback(g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * x.size * 4


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(30_000):
            x = x + x * 1e-5
        return x

    assert_allclose(grad(chain)(1.0), (1 + 1e-5) ** 30_000)
    chain(leaf(1))  # nor does dropping it


def test_an_exception_leaves_no_state_behind():
    def fails(x):
        with nbops.no_grad():
            raise KeyError

    for attempt in (grad(fails), lambda x: nbops.trace(grad(fails), x)):
        with pytest.raises(KeyError):
            attempt(1.0)
    assert isinstance(grad(ops.sin)(0.0), np.ndarray)

    broken = nbops.custom_vjp(lambda x: x)
    broken.defvjp(lambda g, y, x: 1 / 0)
    a, b = leaf(1), leaf(2)
    with pytest.raises(ZeroDivisionError):
        (broken(a) + b).backward()
    assert b.grad is None


def test_threads_do_not_disturb_each_other():
    shared, barrier = leaf(1), Barrier(4, timeout=60)

    def cube(x):
        barrier.wait()
        return x**3

    def work(number):
        if number == 0:
            with nbops.no_grad():
                cube(shared)
        elif number == 1:
            assert nbops.trace(cube, 1.0).op_names() == ["pow"]
        else:
            assert grad(grad(cube))(float(number)) == 6 * number
        for _ in range(200):
            (shared * 1).backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
        assert grad(lambda x: pool.submit(ops.square, x).result())(3.0) == 6
    assert shared.grad == 800


def test_gradients_cross_devices():
    x = leaf([1, 2])
    y = (x.to("emulator") ** 2 * x[0]).sum()
    assert y.device.startswith("emulator")
    y.backward(create_graph=True)
    assert x.grad.device == "cpu"
    assert_array_equal(x.grad.detach(), [7, 4])

    def there_and_back(x):
        return (x.to("emulator") ** 3).to("cpu") * x

    for f in (there_and_back, nbops.to_static(there_and_back)):
        assert nbops.testing.gradcheck(f, np.ones(2), order=2)


def test_python_protocols():
    x = leaf([[1.5, 2]])
    assert repr(x) == "tensor([[1.5, 2. ]], dtype=float64, requires_grad=True)"
    assert f"{x[0, 0]:.2f}" == "1.50"
    assert (len(x), x.size, [row.shape for row in x]) == (1, 2, [(2,)])
    assert copy.deepcopy(x).requires_grad
    assert_array_equal(np.from_dlpack(x.detach()), [[1.5, 2]])
    assert x.detach()[0, 0] == pytest.approx(1.5)


def test_a_first_gradient_loads_nothing_heavy():
    script = """
import sys, numpy as np, nbops
nbops.grad(lambda x: np.sum(np.tanh(x @ x)))(np.eye(2))
nbops.to_static(nbops.ops.relu)(np.eye(2))
print(*sorted({"numba", "cupy", "sympy", "scipy", "ml_dtypes", "torch"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=os.environ)
    assert (done.stdout.strip(), done.stderr) == (b"", b"")
