"""``check_op`` passes a right op, and finds each planted mistake."""

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import nbops
from nbops import ops, passes
from nbops.emulator import KernelFault
from nbops.testing import check_op

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((4, 64), np.float32), np.ones(64, np.float32)


def decomposition(x, w, power=2):
    return x**power * w


def forward(x, w, power=2):
    y = nbops.empty_like(x)
    y[...] = x**power * w
    return y


def backward(grad, y, x, w, power=2):
    return power * x ** (power - 1) * w * grad, (grad * x**power).sum(axis=0)


def weighted(**changes):
    parts = {"forward": forward, "grad_kernel": backward, "decomposition": decomposition}
    return nbops.define_op("weighted", **parts | changes)


def test_a_right_op_passes_at_awkward_shapes_and_strides():
    checked = check_op(weighted(), X, W, keywords={"power": 3})
    assert checked[0] == "contiguous float32[4, 64], float32[64]"
    for case in ("float32[7, 1], float32[1]", "[7, 1031]", "[1, 3]", "strided", "transposed"):
        assert any(case in name for name in checked)
    assert check_op(weighted(), X, W, 3, order=1) == checked


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_cancellation_is_no_false_alarm(dtype, seed):
    def scales(x):
        return (x * x).mean(axis=1, keepdims=True) + 1e-6

    def widely(function):
        wide = np.promote_types(dtype, np.float32)
        return lambda *arrays: function(*(x.astype(wide) for x in arrays)).astype(arrays[0].dtype)

    def gradient(grad, y, x):
        return (grad - x * (grad * x).mean(axis=1, keepdims=True) / scales(x)) / np.sqrt(scales(x))

    op = nbops.define_op(
        "rms",
        widely(lambda x: x / np.sqrt(scales(x))),
        grad_kernel=widely(gradient),
        decomposition=lambda x: x * ops.rsqrt(scales(x)),
    )
    assert check_op(op, X.astype(dtype), seed=seed)


def leaves_a_tail(x, w):
    y, whole = nbops.empty_like(x), x.shape[1] // 32 * 32
    y[:, :whole] = (x**2 * w)[:, :whole]
    return y


def ignores_strides(x, w):
    return forward(x.ravel(order="K").reshape(x.shape), w)


def overwrites_its_input(x, w):
    y = forward(x, w)
    x.base[0, 0] = 7
    return y


def drops_a_gradient(grad, y, x, w):
    return backward(grad, y, x, w)[0], nbops.empty_like(w)


def frozen_rule(grad, y, x, w):
    return backward(grad, y, ops.stop_gradient(x), w)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"forward": leaves_a_tail}, r"\[7, 1\].*nothing wrote 7 of the 7 elements of result 0"),
        ({"forward": ignores_strides}, "on transposed .* result 0 is wrong"),
        ({"forward": lambda x, w: x**2}, "result 0 is wrong"),
        ({"forward": lambda x, w: x**2, "grad_kernel": None}, "result 0 is wrong"),
        ({"forward": lambda x, w: forward(x, w) * np.float32(1.001)}, "result 0 is wrong"),
        ({"forward": lambda x, w: forward(x, w).astype(float)}, "gives float64"),
        ({"forward": overwrites_its_input}, "changed input 0"),
        ({"shape": lambda x, w: w}, r"shape rule gives float32\[64\]"),
        ({"grad_kernel": drops_a_gradient}, "nothing wrote .* the gradient of input 1"),
        ({"grad_kernel": lambda g, y, x, w: backward(g * 0 + 1, y, x, w)}, "gradient of input 0"),
        ({"vjp": frozen_rule}, "gradient of order 2"),
    ],
)
def test_a_mistake_is_found(changes, words):
    example = X.copy()
    with pytest.raises(AssertionError, match=words):
        check_op(weighted(**changes), example, W)
    assert (example == X).all()


def test_sizes_to_keep_integers_and_several_results():
    def pick(points, rows):
        return points[rows] @ np.eye(3)[::-1], rows - 1

    op = nbops.define_op("pick", pick, decomposition=pick)
    points, rows = RNG.standard_normal((5, 3)), np.array([0, 4, 4, 2, 1, 3])
    with pytest.raises(ValueError, match="keep="):
        check_op(op, points, rows)
    assert all("float64[5, 3]" in name for name in check_op(op, points, rows, keep=(3, 5)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_with_a_reference_and_no_gradient(dtype):
    op = nbops.define_op("root", lambda x: np.sqrt(x.astype(np.float32)).astype(x.dtype))
    with pytest.raises(TypeError, match="pass reference="):
        check_op(op, W)
    assert check_op(op, np.abs(X).astype(dtype), reference=ops.sqrt, order=0)


@nbops.kernel
def multiply(a, b, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] * b[i]


def product(a, b, threads=64):
    multiply[-(-a.size // 64), threads](a, b, out := nbops.empty_like(a))
    return out


@pytest.fixture
def square():
    return nbops.define_op(
        "square_by_kernel",
        lambda x: product(x, x),
        grad_kernel=lambda grad, y, x: 2 * product(grad, x),
        decomposition=lambda x: x * x,
    )


def test_an_op_of_kernels(square, device):
    with nbops.profile() as launched:
        check_op(square, X[0], device=device)
    assert {launch.device.partition(":")[0] for launch in launched.launches} == {
        device.split(":")[0]
    }


def test_a_fault_names_the_case():
    def one_block(x):
        multiply[1, 64](x, x[:1], out := nbops.empty_like(x))
        return out

    with pytest.raises(KernelFault) as raised:
        check_op(nbops.define_op("bad", one_block, decomposition=lambda x: x), W, device="emulator")
    assert raised.value.__notes__[-1] == "check_op was trying contiguous float32[64]"


def test_an_op_of_kernels_goes_through_the_decomposer_and_compile(square):
    def loss(x):
        return ops.sum(ops.tanh(square(x)))

    x = nbops.tensor(X[0], device="emulator")
    program = nbops.trace(loss, x)
    assert "square_by_kernel" in program.op_names()
    assert "square_by_kernel" not in passes.decompose(program).op_names()
    expected = 2 * X[0] / np.cosh(X[0].astype(float) ** 2) ** 2
    kept = {"prim_forward_blacklist": ["square_by_kernel"]}
    kept["prim_backward_blacklist"] = ["square_by_kernel_grad"]
    for flags, launches in (({}, 0), (kept, 2)):
        with nbops.flags_guard(flags), nbops.profile() as launched:
            gradient = nbops.grad(nbops.compile(loss))(x)
        np.testing.assert_allclose(gradient.numpy(), expected, atol=1e-5)
        own = [launch.device for launch in launched.launches if launch.name == "multiply"]
        assert own == ["emulator"] * launches
