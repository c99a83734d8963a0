"""NumPy's functions on Tensors against the same on arrays: values, dtypes, views and errors."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import ops
from nbops.errors import NbopsError
from tests.ops import supported
from tests.ops.test_numpy import entries

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
seeded = settings(max_examples=300, deadline=None, derandomize=True, database=None)

CALLS = """
    atleast_1d(x); atleast_2d(x); atleast_3d(x); atleast_2d(x, x)[1]; hstack([x, x]); vstack([x, x])
    dstack([x, x]); column_stack([x, x]); append(x, x); append(x, x, 0); array_split(x, 4, -1)
    array_split(x, [2, 1, -1]); vsplit(x, [1]); hsplit(x, [1]); dsplit(x, 2); repeat(x, 1)
    repeat(x, 0, 0); repeat(x, [3], -1); repeat(x, [1, 0, 2], 0); tile(x, ())
    tile(x, 1); tile(x, (2, 0)); tile(x, (2, 1, 1, 2)); roll(x, 0); roll(x, -7); roll(x, 1, (0, 0))
    roll(x, (1, 2), -1); roll(x, (4, 1), (0, -1)); meshgrid(x, x[..., :2])
    meshgrid(x, indexing='ij')
    moveaxis(x, 0, -1); rollaxis(x, -1); flipud(x); fliplr(x); rot90(x, 0); rot90(x); rot90(x, 6)
    rot90(x, -1, (-1, 0)); tril(x); triu(x, -1); tril(x, 9); diag(x); diag(x, -2); diag(x, 5)
    diagonal(x, 1, -1, 0); diagonal(x, -4); diagonal(x, 0, 0, 0); trace(x, -1); sort(x); sort(x, 0)
    sort(x, None); argsort(x, 0, 'stable'); pad(x, 7, 'reflect'); pad(x, (0, 8), 'symmetric')
    pad(x, (5, 1), 'wrap'); pad(x, 2, 'edge'); pad(x, 0, 'edge'); tensordot(x, x, 0)
    tensordot(x, x.T, 1); tensordot(x, x); tensordot(x, x, (0, 0)); inner(x, x); inner(x, 2.5)
    vdot(x, x); vecdot(x, x, axis=0); kron(x, x.T); kron(2, x); outer(x, x)
    cross(x, x[::-1], axis=0)
    cross(x[..., :2], x[..., 1:]); einsum('...', x); einsum('...i,...i', x, x)
    einsum('i...->...', x)
    einsum(x, [0, ...], x, [1, ...], [..., 1, 0]); gradient(x); linspace(x, 9, 4); linspace(0, x, 1)
    linspace(x, 1, 3, False); median(x); median(x, 0, keepdims=True); round(x); round(x * 7, -1)
    round(x / 7, 2); rint(x); ceil(x); trunc(x); fmax(x, 1); nan_to_num(x / 0); real(x); imag(x)
    conj(x); angle(x); select([x > 1, x < 0], [x, 2 * x]); hypot(x, 2); arctan2(1, x); cbrt(x)
    linalg.norm(x, 0); linalg.norm(x, -1); linalg.norm(x, 1, keepdims=True); linalg.norm(x, 'nuc')
    linalg.norm(x, -inf, (-1, 0)); linalg.vector_norm(x, ord=3); linalg.matrix_norm(x, ord=2)
    linalg.trace(x); linalg.diagonal(x); linalg.svd(x); linalg.svdvals(x); linalg.pinv(x)
    linalg.det(x); linalg.slogdet(x); linalg.inv(x); linalg.eigh(x); linalg.eigh(x, 'U')
    linalg.solve(x, x[..., 0]); linalg.matrix_power(x, 0); linalg.matrix_power(x, 5)
    linalg.cholesky(x @ x.mT + 1); linalg.cholesky(-abs(x))
"""
CALLS = [call.strip() for line in CALLS.strip().splitlines() for call in line.split(";")]
SHAPES = [(), (3,), (1, 1), (3, 3), (3, 4), (3, 0), (3, 2, 2), (2, 3, 1)]


def parts(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def sample(shape, dtype="float64"):
    return (np.random.default_rng(3).uniform(-4, 4, shape) * 1.25).astype(dtype)


@pytest.mark.parametrize("call", CALLS)
def test_the_answer_is_numpys_or_both_refuse(call):
    f = eval(f"lambda x: {call}", {**vars(np), "abs": abs})
    compared = 0
    for shape, dtype in itertools.product(SHAPES, ("float64", "float32", "int64")):
        x = sample(shape, "float64" if 0 in shape else dtype)  # NumPy's empty results vary in dtype
        x = np.asarray(x)
        try:
            wanted = parts(f(x))
        except (ValueError, IndexError, TypeError):
            if x.ndim:  # as in PyTorch, a scalar may pass for a vector
                with pytest.raises((ValueError, IndexError, TypeError)):
                    f(nbops.tensor(x))
            compared += call in (
                "diagonal(x, 0, 0, 0)",
                "linalg.cholesky(-abs(x))",
            )
            continue
        for found in (f(nbops.tensor(x)), nbops.trace(f, x)(x)):
            for a, b in zip(parts(found), wanted, strict=True):
                tolerance = 1e-5 if x.dtype == np.float32 else 1e-12
                assert_allclose(np.asarray(a), np.asarray(b), tolerance, tolerance, strict=True)
        compared += 1
    assert compared


@pytest.mark.parametrize("call", [call for call in CALLS if not call.startswith("argsort")])
def test_a_write_to_the_result_reaches_the_argument_as_in_numpy_or_raises(call):
    f = eval(f"lambda x: {call}", {**vars(np), "abs": abs})

    def written(x):
        for y in parts(f(x)):
            y += 1
        return x

    for shape in SHAPES[1:]:
        try:
            wanted = written(sample(shape))
        except (ValueError, IndexError, TypeError):
            continue
        assert_array_equal(written(nbops.tensor(sample(shape))), wanted)


def test_a_write_through_a_diagonal_is_not_lost_silently():
    x = nbops.tensor(np.ones((2, 2)))
    np.einsum("ii->i", x)[:] = 0
    with pytest.raises(NbopsError, match="across a diagonal"):
        x.sum()


@seeded
@given(st.data())
def test_einsum_matches_numpy_and_pytorch(data):
    sizes = dict(zip("abcdE", data.draw(st.tuples(*[st.integers(1, 3)] * 5)), strict=True))
    texts = data.draw(st.lists(st.text("abcdE", max_size=4), min_size=1, max_size=4))
    labels = data.draw(st.permutations(sorted({*"".join(texts)})))
    result = data.draw(st.none() | st.integers(0, 5).map(lambda n: "".join(labels[:n])))
    batches = [data.draw(st.sampled_from([(), (1,), (2,), (3, 1)])) for _ in texts]
    subscripts = ",".join(f"...{text}" for text in texts) + (
        "" if result is None else f"->{result}..."
    )
    arrays = [sample((*b, *map(sizes.get, text))) for b, text in zip(batches, texts, strict=True)]
    y, pullback = nbops.vjp(lambda *x: np.einsum(subscripts, *x), *arrays)
    assert_allclose(y, np.einsum(subscripts, *arrays), 1e-10, 1e-10, strict=True)
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = torch.autograd.grad(torch.einsum(subscripts, *inputs), inputs, torch.tensor(y))
    for found, expected in zip(pullback(y), wanted, strict=True):
        assert_allclose(found, expected, 1e-9, 1e-9)


def test_einsum_multiplies_matrices_in_a_good_order():
    shapes = (50, 60), (60, 70), (70,)
    program = nbops.trace(lambda *x: np.einsum("ij,jk,k", *x), *map(nbops.Spec, shapes))
    products = [node.outputs[0].shape for node in program.nodes if node.name == "matmul"]
    assert [np.prod(shape) for shape in products] == [60, 50]


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij,ij,ij", "3 operands, got 2"),
        ("i,ij", "2 dimensions of operand 0"),
        ("ij,ji", "sizes of 'j' differ"),
        ("ii,ij", "should be equal"),
        ("ij,ij->k", "no operand has"),
        ("ij,ij->ii", "repeats a label"),
        ("i1,ij", "should be letters"),
        ("...j,...j->j", "dimensions of the result"),
    ],
)
def test_einsum_names_a_slip(subscripts, message):
    with pytest.raises(ValueError, match=message):
        ops.einsum(subscripts, sample((3, 4)), sample((3, 4)))


@seeded
@given(st.lists(entries, max_size=4).map(tuple), st.integers(0, 5), st.booleans())
def test_item_assignment_matches_numpy_on_every_path(index, dropped, accumulate):
    x = np.arange(108.0).reshape(3, 4, 3, 3)
    try:
        shape = x[index].shape[dropped:]
    except IndexError:
        return
    values = -1 - np.arange(np.prod(shape), dtype=float).reshape(shape)

    def assigned(x, values):
        y = x.copy()
        if accumulate:
            np.add.at(y, index, values)
        else:
            y[index] = values
        return y

    wanted = assigned(x, np.broadcast_to(values, x[index].shape))
    y, tangent = nbops.jvp(assigned, (x, values), (x, values))  # it is linear
    program = nbops.trace(assigned, x, values)
    batch = nbops.vmap(assigned, (None, 0))(x, np.stack([values + 1, values]))
    for found in (y, tangent, program(x, values), batch[1], assigned(nbops.tensor(x), values)):
        assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    "index",
    [
        lambda x: x < 0,
        lambda x: x[:, :, 0] < 0,
        lambda x: np.s_[..., x[0, 0] < 0],
        lambda x: np.s_[1:, x[0, :, 0] < 0, ::2],
        lambda x: np.s_[1, x[0] < 0],
        lambda x: x[0, 0, 0] < 0,
        lambda x: np.argmax(x[:, 0, 0]),
        lambda x: np.s_[:, np.argsort(x[0, :, 0])[:2], 1],
    ],
)
def test_a_traced_mask_or_index_is_assigned_through(index):
    def f(x):
        y = x * x
        y[index(x)] = x[0, 0, 0] * 5
        return y

    batch = np.stack([sample((3, 4, 2)), -sample((3, 4, 2))])
    assert_array_equal(nbops.vmap(f)(batch), [f(x) for x in batch])
    assert nbops.testing.gradcheck(nbops.to_static(f), batch[0])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16, "uint8"])
def test_topk_puts_the_earlier_of_a_tie_first_and_nan_highest(largest, dtype):
    x = np.array([2, 0, 9 if dtype == "uint8" else np.nan, 2, 0]).astype(dtype)
    values, indices = ops.topk(x, 4, largest=largest)
    assert indices.tolist() == ([2, 0, 3, 1] if largest else [1, 4, 0, 3])
    assert_array_equal(values.numpy().astype(float), x[indices.numpy()].astype(float))
    with pytest.raises(ValueError, match="k=6"):
        ops.topk(x, 6)


def test_ties_in_a_sort_keep_their_own_gradients(run):
    _, dx = run(lambda x: np.sort(x) * np.arange(4), [1, 0, 1, 1])
    assert dx.tolist() == [1, 0, 2, 3]


@seeded
@given(st.data())
def test_resizing_matches_pytorch(data):
    x = sample((1, data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9)), 2))
    sizes = st.tuples(st.integers(1, 14), st.integers(1, 14)).map(lambda size: {"size": size})
    factors = st.sampled_from([1.5, 1.7, 2, 3.3]).map(lambda factor: {"scale_factor": factor})
    modes = [{"mode": "bilinear", "align_corners": each} for each in (True, False)]
    options = data.draw(sizes | factors) | data.draw(st.sampled_from([{}, *modes]))
    wanted = F.interpolate(torch.tensor(x).movedim(-1, 1), **options).movedim(1, -1)
    assert_allclose(ops.interpolate(x, **options), wanted, 1e-12, 1e-12)


def derivatives(f, x, count=2):
    found = []
    for _ in range(count):
        f = nbops.grad(f)
        found.append(f(x))
    return found


@pytest.mark.parametrize(
    ("f", "x", "wanted"),
    [
        (np.sinc, 0.0, [0, -(np.pi**2) / 3]),
        (np.sinc, 1e-9, [-1e-9 * np.pi**2 / 3, -(np.pi**2) / 3]),
        (np.arcsinh, 1e200, [1e-200, 0]),
        (np.arctan, 1e200, [0, 0]),
        (np.arcsin, 1 - 2.0**-40, [2**19.5]),
        (np.arcsin, 1.0, [np.inf]),
        (np.arccosh, 1e200, [1e-200]),
        (np.arctanh, -1.0, [np.inf]),
        (lambda x: np.hypot(x, 0.0), 0.0, [0, 0]),
        (lambda x: np.arctan2(x, 0.0), 0.0, [0, 0]),
        (lambda x: np.arctan2(x, 1e-200), 1e-200, [5e199]),
        (lambda x: np.fmax(x, np.nan), 2.0, [1, 0]),
        (lambda x: np.fmax(x, 2), 2.0, [1, 0]),
        (np.round, 0.5, [0, 0]),
        (scipy.special.log_ndtr, -1e3, [1e3 + 1e-3 - 2e-9, -1 + 1e-6]),
        (scipy.special.log_ndtr, 0.0, [(2 / np.pi) ** 0.5, -2 / np.pi]),
        (scipy.special.log_ndtr, 100.0, [0, 0]),
        (scipy.special.log_expit, -800.0, [1, 0]),
        (scipy.special.erfc, 30.0, [0, 0]),
        (scipy.special.gammaln, -0.5, [2 - np.euler_gamma - np.log(4), np.pi**2 / 2 + 4]),
        (lambda x: scipy.special.xlogy(0, x), 0.0, [0, 0]),
        (lambda x: scipy.special.xlogy(x, 2.0), 0.0, [np.log(2), 0]),
    ],
)
def test_derivatives_at_awkward_points(f, x, wanted):
    assert_allclose(f(nbops.tensor(x)), f(x), 1e-15)
    assert_allclose(derivatives(f, x, len(wanted)), wanted, 1e-8)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (np.fft.rfft, r"numpy\.fft\.rfft, .*no complex numbers.*define_op"),
        (np.linalg.qr, r"numpy\.linalg\.qr, which is not an nbops op"),
        (scipy.special.j0, r"scipy\.special\.j0, which"),
        (np.add.accumulate, r"numpy\.add\.accumulate, which"),
        (lambda x: np.linalg.svd(x, hermitian=True), r"numpy\.linalg\.svd with hermitian"),
        (lambda x: np.array([x[0], x[1]]), r"use numpy\.stack"),
        (lambda x: np.kron(x, [1j]), "real and imaginary parts"),
        (lambda x: np.kron(x, np.array([1j])), "real and imaginary parts"),
    ],
)
def test_what_stays_out_is_named_and_still_runs_where_no_gradient_is_lost(f, message):
    x = sample((2, 2))
    with pytest.raises(TypeError, match=message):
        nbops.vjp(f, x)
    for found, wanted in zip(parts(f(nbops.tensor(x))), parts(f(x)), strict=True):
        assert_array_equal(found, wanted)


def test_another_librarys_ufunc_is_not_taken_for_numpys():
    def add(a, b):
        return a - b

    import numba

    ufunc = numba.vectorize(["f8(f8, f8)"])(add).ufunc
    assert ufunc(nbops.tensor(3.0), 1.0) == 2


def test_argsort_gives_an_array_unless_it_is_traced():
    assert type(np.argsort(nbops.tensor([2.0, 1.0], requires_grad=True))) is np.ndarray


def test_the_table_in_the_docs_is_current():
    page = supported.PAGE.read_text(encoding="utf-8")
    assert page == supported.updated(page), "run python -m tests.ops.supported"
