import numpy as np
import pytest

from nbops import kernels
from nbops.dtypes import FLOAT16, FLOAT32
from nbops.kernels.cpu import config, operations
from nbops.kernels.cpu.config import ConvProblem, CpuConfig
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.problems import GemmProblem
from tests.kernels import reference
from tests.kernels.reference import assert_close, normal, wide


def gemm(m, n, k, dtype=FLOAT32):
    return GemmProblem((), m, n, k, dtype, dtype)


def conv(n, size, channels, taps, stride=1):
    shapes = (n, size, size, channels), (channels, channels, taps, taps)
    return ConvProblem(ConvGeometry.parse(*shapes, stride, taps // 2), FLOAT32)


@pytest.mark.parametrize(
    "problem, algorithm",
    [
        (gemm(64, 64, 64), "blas"),
        (gemm(512, 512, 512), "tiled"),
        (gemm(1, 8192, 8192), "blas"),
        (gemm(512, 512, 512, FLOAT16), "tiled"),
        (gemm(1, 8192, 8192, FLOAT16), "tiled"),
        (conv(2, 8, 16, 3), "blas"),
        (conv(16, 56, 64, 1), "tiled"),
        (conv(16, 56, 64, 3), "winograd"),
        (conv(16, 7, 512, 3), "winograd"),
        (conv(1, 7, 512, 3), "tiled"),
        (conv(16, 56, 8, 3), "tiled"),
        (conv(16, 56, 64, 3, stride=2), "tiled"),
    ],
)
def test_the_default_leads_the_candidates(problem, algorithm):
    candidates = config.candidates(problem)
    assert candidates[0] == config.default(problem)
    assert candidates[0].algorithm == algorithm
    assert {candidate.algorithm for candidate in candidates} == set(config.algorithms(problem))


def test_every_candidate_is_right(rng):
    geometry = conv(3, 9, 40, 3).geometry
    x, weight = (normal(rng, shape, FLOAT32) for shape in (geometry.input_shape, (40, 40, 3, 3)))
    expected = reference.conv2d(wide(x), wide(weight), padding=1)
    problem = ConvProblem(geometry, FLOAT32)
    for candidate in config.candidates(problem):
        arrays = {"x": x, "weight": weight}
        found = operations.conv2d(problem, {problem: candidate}.get, arrays)(arrays)
        assert_close(found, expected, FLOAT32)


def test_bad_configs():
    a = np.ones((2, 2), FLOAT16)
    with pytest.raises(TypeError, match="config must be a CpuConfig on cpu, got str"):
        kernels.gemm(a, a, config="tiled")
    with pytest.raises(ValueError, match="algorithm must be 'blas' for this float16 problem"):
        kernels.gemm(a, a, out_dtype="float64", config=CpuConfig("tiled"))
    with pytest.raises(ValueError, match="depth must be a whole number from 1 to 4096"):
        CpuConfig(depth=0)
    with pytest.raises(ValueError, match="algorithm must be one of"):
        CpuConfig("fft")
