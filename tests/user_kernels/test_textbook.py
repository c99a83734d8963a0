"""Textbook kernels run unchanged, give right results and raise no false alarm."""

import numpy as np
import scipy.ndimage
import scipy.sparse
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from tests.user_kernels import textbook


def unfilled(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def test_saxpy_on_strided_views(device, rng):
    x, whole = rng.standard_normal((2, 3001), np.float32)
    expected = whole.copy()
    expected[1::3] += 2.5 * x[:1000][::-1]
    nbops.kernel(textbook.saxpy, device)[3, 64](np.float32(2.5), x[:1000][::-1], whole[1::3])
    assert_allclose(whole, expected, atol=1e-6)


def test_tiled_matmul(device, rng):
    a, b = rng.standard_normal((37, 50), np.float32), rng.standard_normal((21, 50), np.float32).T
    c = unfilled(37, 21)
    nbops.kernel(textbook.tiled_matmul, device)[(2, 3), (16, 16)](a, b, c)
    assert_allclose(c, a.astype(np.float64) @ b, atol=1e-5)


def test_reduction_in_dynamic_shared_memory(device, rng):
    x, total = rng.standard_normal(1000), np.zeros(1)
    nbops.kernel(textbook.tree_sum, device)[8, 128, 0, 128 * 8](x, total)
    assert_allclose(total, x.sum(), rtol=1e-12)


def test_scan(device, rng):
    x = rng.integers(-99, 99, (3, 256), np.int32)
    out = np.full_like(x, -1)
    nbops.kernel(textbook.blelloch_scan, device)[3, 128](x, out)
    assert_array_equal(out, x.cumsum(axis=1) - x)


def test_histogram(device, rng):
    data, bins = rng.integers(0, 256, 5000, np.uint8), np.zeros(256, np.uint32)
    nbops.kernel(textbook.histogram, device)[5, 96](data, bins)
    assert_array_equal(bins, np.bincount(data, minlength=256))


def test_transpose(device, rng):
    a, out = rng.standard_normal((45, 70), np.float32), unfilled(70, 45)
    nbops.kernel(textbook.transpose, device)[(3, 2), (32, 8)](a, out)
    assert_array_equal(out, a.T)


def test_stencil_on_a_3d_grid(device, rng):
    u, out = rng.standard_normal((7, 9, 11)), unfilled(7, 9, 11, dtype=np.float64)
    nbops.kernel(textbook.laplacian_3d, device)[(2, 3, 2), (8, 4, 4)](u, out)
    inner = (slice(1, -1),) * 3
    assert_allclose(out[inner], scipy.ndimage.laplace(u)[inner], atol=1e-13)
    assert np.isnan(out).sum() == out.size - out[inner].size


def test_convolution_with_a_halo_and_constant_memory(device, rng):
    x, out = rng.standard_normal(300, np.float32), unfilled(300)
    nbops.kernel(textbook.blur, device)[3, 128](x, out)
    assert_allclose(out, np.convolve(x, textbook.BLUR, "same"), atol=1e-6)


def test_softmax_by_shuffles(device, rng):
    x, out = 10 * rng.standard_normal((5, 77), np.float32), unfilled(5, 77)
    nbops.kernel(textbook.softmax, device)[5, 32](x, out)
    assert_allclose(out, scipy.special.softmax(x.astype(np.float64), axis=1), rtol=1e-5)


def test_compaction_by_votes(device, rng):
    x, out, count = rng.standard_normal(333, np.float32), unfilled(333), np.zeros(1, np.int32)
    nbops.kernel(textbook.compact_positive, device).forall(333)(x, out, count)
    assert_array_equal(np.sort(out[: count[0]]), np.sort(x[x > 0]))


def test_bitonic_sort(device, rng):
    keys = rng.standard_normal(128, np.float32)
    expected = np.sort(keys)
    nbops.kernel(textbook.bitonic_sort, device)[1, 128](keys)
    assert_array_equal(keys, expected)


def test_median_in_a_local_array(device, rng):
    x, out = rng.standard_normal(104, np.float32), unfilled(100)
    nbops.kernel(textbook.median_of_five, device)[2, 64](x, out)
    assert_array_equal(out, scipy.ndimage.median_filter(x, 5)[2:-2])


def test_mandelbrot_with_a_complex_number_a_tuple_and_a_default(device):
    image = np.full((20, 27), 255, np.uint8)
    nbops.kernel(textbook.mandelbrot, device)[(2, 2), (16, 16)](-2 - 1j, (0.11, 0.103), image)
    points = [[-2 - 1j + complex(x * 0.11, y * 0.103) for x in range(27)] for y in range(20)]
    assert_array_equal(image, np.vectorize(textbook.escape_time.py_func)(points, 20))


def test_sparse_matvec_with_a_tuple_of_arrays(device, rng):
    dense = rng.standard_normal((50, 40)) * (rng.random((50, 40)) < 0.2)
    matrix, x, y = scipy.sparse.csr_array(dense), rng.standard_normal(40), np.full(50, np.nan)
    parts = matrix.indptr, matrix.indices, matrix.data
    nbops.kernel(textbook.sparse_matvec, device)[2, 32](parts, x, y)
    assert_allclose(y, dense @ x, atol=1e-13)


def test_black_scholes(device, rng):
    spot, years, price = rng.uniform(50, 150, 99), rng.uniform(0.2, 5, 99), np.full(99, np.nan)
    nbops.kernel(textbook.black_scholes_call, device)[1, 128](spot, 100, years, 0.02, 0.3, price)
    d = (np.log(spot / 100) + (0.02 + 0.3**2 / 2) * years) / (0.3 * np.sqrt(years))
    paid = 100 * np.exp(-0.02 * years) * scipy.stats.norm.cdf(d - 0.3 * np.sqrt(years))
    assert_allclose(price, spot * scipy.stats.norm.cdf(d) - paid, atol=1e-11)
