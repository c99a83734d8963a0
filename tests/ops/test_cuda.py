"""cuda gives the cpu's answers, or its errors, on special values too."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import kernels, ops
from nbops.dtypes import is_float
from tests.ops.catalogue import CASES

pytestmark = pytest.mark.usefixtures("gpu")

FLOATS = ["float32", "bfloat16", "float16", "float64"]
INTEGERS = ["int32", "bool", "int8", "uint8", "int64", "uint64"]

UNARY = {
    name: getattr(ops, name)
    for name in """abs cos elu erf exp expm1 floor gelu hardswish invert leaky_relu log log1p
    negative relu rsqrt sigmoid sign silu sin softplus sqrt square tanh""".split()  # noqa: SIM905
}
UNARY |= {name: getattr(np, name) for name in ("log2", "log10", "sinh", "cosh", "ceil", "isnan")}
UNARY |= {
    name: getattr(np, name)
    for name in "arcsin arccos arctan arcsinh arccosh arctanh cbrt rint trunc nan_to_num".split()  # noqa: SIM905
}
UNARY |= {"sort": ops.sort}
UNARY |= {f"**{power}": lambda x, power=power: x**power for power in (-1, 0, 0.5, 3, 1.5)}
UNARY |= {
    "*-0.0": lambda x: x * -0.0,
    "%0.1": lambda x: x % 0.1,
    "1//": lambda x: 1 // x,
    "clip": lambda x: ops.clip(x, -1, 1),
    "full": lambda x: ops.full_like(x, -0.0),
    "pad": lambda x: ops.pad(x, 1, constant_values=-0.0),
}
BINARY = {
    name: getattr(ops, name)
    for name in """add subtract multiply divide floor_divide remainder pow maximum minimum equal
    not_equal less less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor""".split()  # noqa: SIM905
}
BINARY |= {"where": lambda a, b: ops.where(a, a, b), "logaddexp": np.logaddexp}
BINARY |= {name: getattr(np, name) for name in ("arctan2", "fmax")}
# Two libraries, which overflow at different places within their last few bits.
OF_LIBRARIES = {"hypot": lambda x: np.hypot(x, x[:, None])} | {
    name: getattr(scipy.special, name)
    for name in ("erfc", "logit", "ndtr", "log_ndtr", "gammaln", "digamma")
}
ALONG_AN_AXIS = {
    name: getattr(ops, name)
    for name in """sum prod max min argmax argmin any all mean cumsum cumprod softmax log_softmax
    logsumexp var std""".split()  # noqa: SIM905
}


def special_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, 7, info.max, *[-1, -3, info.min] * (dtype.kind == "i")], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    info = ml_dtypes.finfo(dtype)
    tiny = float(info.smallest_normal)
    sizes = [0, tiny / 16, tiny, tiny**0.5 / 4, 0.1, 0.5, 1, 2, 5, 100, float(info.max), np.inf]
    return np.array([np.nan, *sizes, *np.negative(sizes)]).astype(dtype)


def outcome(function, arrays, device):
    """The result and its gradients, or the type of the error."""
    try:
        with np.errstate(all="ignore"):
            floats = [is_float(x.dtype) for x in arrays]
            inputs = [nbops.tensor(x, None, device, f) for x, f in zip(arrays, floats, strict=True)]
            y = function(*inputs)
            if y.requires_grad:
                y.backward(np.random.default_rng(0).uniform(0.25, 1, y.shape))
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        return type(error)
    assert y.device.startswith(device)
    return [part.detach().numpy() for part in (y, *(x.grad for x in inputs)) if part is not None]


def assert_agree(
    function, *arrays, roundings=8, of_largest=False, signed_zeros=True, may_raise=False
):
    wanted, found = (outcome(function, arrays, device) for device in ("cpu", "cuda"))
    if isinstance(wanted, type) or isinstance(found, type):
        assert found == wanted
        assert may_raise, f"both devices raise {found.__name__}, so nothing was compared"
        return
    for position, (ours, expected) in enumerate(zip(found, wanted, strict=True)):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        if not is_float(ours.dtype):
            assert_array_equal(ours, expected)
            continue
        info = ml_dtypes.finfo(ours.dtype)
        ours, expected = ours.astype(np.float64), expected.astype(np.float64)
        tolerance, floor = roundings * float(info.eps), 2 * float(info.smallest_subnormal)
        if position or of_largest:  # a sum of terms, which may cancel
            floor += tolerance * np.abs(expected[np.abs(expected) < 1e3]).max(initial=0)
        assert_allclose(ours, expected, tolerance, floor, err_msg=f"result {position}")
        if signed_zeros and not position:
            zeros = (ours == 0) & (expected == 0)
            assert_array_equal(np.signbit(ours[zeros]), np.signbit(expected[zeros]))


def each(names, dtypes, quick=()):
    """Every pair of a name and a dtype. All but the ``quick`` ones are a sweep."""
    return pytest.mark.parametrize(
        ("name", "dtype"),
        [
            pytest.param(*pair, marks=() if pair in quick else pytest.mark.sweep)
            for pair in itertools.product(names, dtypes)
        ],
    )


def in_float32(*names):
    return [(name, "float32") for name in names]


# Of two zeros, NumPy's maximum gives whichever its processor does. Its sign differs by dtype.
PICKS_A_ZERO = ("sign", "maximum", "minimum", "relu", "clip", "max", "min", "hardswish", "softplus")


def may_refuse(name, dtype):
    """Floats have no bitwise ops, and NumPy lacks many others for integers."""
    return dtype in INTEGERS or name.startswith(("bitwise", "invert"))


@each(UNARY, FLOATS + INTEGERS, in_float32("log", "relu", "*-0.0", "%0.1", "1//", "full"))
def test_functions_of_one_number(name, dtype):
    options = {"signed_zeros": name not in PICKS_A_ZERO, "may_raise": may_refuse(name, dtype)}
    assert_agree(UNARY[name], special_values(dtype), **options)


@each(OF_LIBRARIES, FLOATS, in_float32("gammaln"))
def test_special_functions_short_of_the_ends_of_the_range(name, dtype):
    x, info = special_values(dtype), ml_dtypes.finfo(dtype)
    sizes = abs(x.astype(float))
    is_at_an_end = (sizes == float(info.max)) | (
        (sizes > 0) & (sizes < float(info.smallest_normal))
    )
    assert_agree(OF_LIBRARIES[name], x[~is_at_an_end], roundings=32)


@each(
    BINARY,
    FLOATS + INTEGERS,
    [("remainder", "float64"), ("where", "bfloat16"), ("pow", "int32"), ("divide", "float32")],
)
def test_functions_of_two_numbers(name, dtype):
    a, b = np.meshgrid(*[special_values(dtype)] * 2)
    options = {"signed_zeros": name not in PICKS_A_ZERO, "may_raise": may_refuse(name, dtype)}
    assert_agree(BINARY[name], a, b, **options)
    if name == "pow" and dtype in INTEGERS:
        assert_agree(ops.pow, a, np.ones_like(b) if dtype == "bool" else b % 8)


@each(ALONG_AN_AXIS, FLOATS + INTEGERS, in_float32("argmax", "sum"))
def test_reductions_and_scans(name, dtype):
    """Over pairs, which leave no choice of the order to add in."""
    pairs = np.stack(np.meshgrid(*[special_values(dtype)] * 2)).reshape(2, -1)
    for x, axis in ((pairs, 0), (pairs.T.copy(), 1), (pairs[:, 1], None), (pairs[:0], 0)):
        function = functools.partial(ALONG_AN_AXIS[name], axis=axis)
        options = {"of_largest": name == "logsumexp", "may_raise": not x.size}
        assert_agree(function, x, signed_zeros=False, **options)


@each(FLOATS + INTEGERS, FLOATS + INTEGERS, [("float64", "float32"), ("bool", "float32")])
def test_casts(name, dtype):
    x = special_values(dtype)
    if name in INTEGERS and name != "bool" and dtype in FLOATS:
        x = x[(x > -1) & (x < 127)]  # C leaves the others undefined, and so does NumPy
    assert_agree(lambda x: ops.cast(x, name), x)
    assert_agree(lambda x: nbops.tensor(x.detach(), name), x)


@each({case.name: case for case in CASES}, FLOATS, in_float32("linear", "max_pool2d", "embedding"))
def test_the_catalogue(name, dtype):
    (case,) = [case for case in CASES if case.name == name]
    arrays = case.arrays(dtype)
    assert_agree(case.function, *arrays, roundings=32, of_largest=True, signed_zeros=False)
    for special in (np.nan, np.inf):
        arrays[0].flat[arrays[0].size // 2 :: 97] = special
        options = {"signed_zeros": False, "may_raise": name.startswith("linalg")}  # no convergence
        assert_agree(case.function, *arrays, roundings=32, of_largest=True, **options)


@pytest.mark.parametrize(
    "index",
    [[0, 2, 0, 0], [0, 5], [-6], ([1, 1], [2, 2]), (slice(None), [1, 1, 0]), [], 7],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_item_assignment_checks_its_indices_and_the_last_write_wins(index, dtype):
    def assigned(x):
        y = x * 1
        y[index] = (x * 2).ravel()[: x[index].size].reshape(x[index].shape)[::-1]
        return y

    def constant(x):
        y = x.detach().copy()
        y[index] = 9
        return y

    for function in (assigned, constant):
        x = np.arange(15, dtype=dtype).reshape(5, 3)
        assert_agree(function, x, may_raise=index in ([0, 5], [-6], 7))


def test_a_write_through_a_view_reaches_its_base():
    def written(x):
        y = x * 1
        y.T[1][::2] = x[0, 0] ** 2
        return y

    assert_agree(written, np.arange(1, 16, dtype=np.float32).reshape(5, 3))


def test_a_list_of_arrays_makes_a_tensor_where_they_are(gpu):
    rows = [gpu.asarray(np.float32([1, 2])), nbops.tensor([3, 4], "float32", "cuda")]
    for made in (nbops.tensor(rows), nbops.tensor([rows])[0], ops.add(rows[:1], rows) - rows[0]):
        assert (made.device, made.dtype, made.tolist()) == (gpu.name, np.float32, [[1, 2], [3, 4]])


def test_a_tensor_never_shares_memory_with_the_callers_array(gpu):
    memory = gpu.asarray(np.float32([[1, 2]]))
    results = [f(memory) for f in (ops.transpose, nbops.to_static(ops.transpose), nbops.tensor)]
    memory.fill(7)
    assert [result.numpy().ravel().tolist() for result in results] == [[1, 2]] * 3


def test_no_kernel_writes_to_a_tensor(gpu):
    def add_where_positive(x, y):
        for i in range(x.size):
            if x[i] > 0:
                y[i] += x[i]

    kernel = nbops.kernel(add_where_positive)[1, 1]
    ones, out = ops.ones(2, device="cuda"), gpu.xp.zeros(2)
    kernel(ones, out)
    kernel(-ones, ones)
    with pytest.raises(nbops.emulator.KernelFault, match="a write to y, which is read-only"):
        kernel(out, ones)
    square = ops.ones((2, 2), device="cuda")
    with pytest.raises(ValueError, match="out must be writable"):
        kernels.gemm(square, square, out=square)

    def writes_to_its_input(x):
        kernel(x, x[::-1])
        return x

    with pytest.raises(nbops.emulator.KernelFault, match="read-only"):
        nbops.define_op("writes_to_its_input", writes_to_its_input)(ones)
    assert (out.tolist(), ones.tolist()) == ([1, 1], [1, 1])
