"""gemm of 8-bit floats."""

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn, float8_e5m2

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT32
from nbops.kernels.cuda.host import space
from nbops.runtime.toolchain import sass
from tests.kernels.reference import BFLOAT16

TYPES = float8_e4m3fn, float8_e5m2


@pytest.fixture
def device(device, monkeypatch):
    """The one wgmma tile that quick tests share plays ping-pong, which these types do not."""
    monkeypatch.setitem(space._SHAPES, "wgmma", [*space._SHAPES["wgmma"], ((128, 64), (8, 1))])
    return device


def wide(x):
    return x.astype(np.float64)


def assert_product(found, a, b, scale=1.0, rounding=0.0):
    """A GPU's tensor cores keep some 14 bits of these sums."""
    expected, bound = wide(a) @ wide(b) * scale, np.abs(wide(a)) @ np.abs(wide(b)) * scale
    assert (np.abs(wide(found) - expected) <= 2.0**-13 * bound + rounding * np.abs(expected)).all()


@pytest.mark.parametrize(
    "left, right", [TYPES, *(pytest.param(x, x, marks=pytest.mark.sweep) for x in TYPES)]
)
@pytest.mark.quick_on_cuda
def test_ragged_sizes_with_scales(device, rng, left, right):
    a, b = rng.standard_normal((2, 67, 300)).astype(left), rng.random((300, 41)).astype(right)
    out, by_column = np.full((2, 67, 41), np.nan, BFLOAT16), rng.random(41)
    kernels.gemm(a, b, scale_a=0.3, scale_b=by_column, out=out, device=device)
    assert_product(out, a, b, 0.3 * by_column, 2.0**-8)


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("name", ["cpu", "emulator:sm_75", "emulator", "emulator:sm_89"])
def test_every_value_is_widened_exactly(name, element):
    values = np.arange(256, dtype=np.uint8).view(element)[:, None]
    c = kernels.gemm(values, np.ones((1, 1), element), device=name)
    assert c.dtype == FLOAT32
    np.testing.assert_array_equal(c, values.astype(np.float32))


@pytest.mark.parametrize("arch, opcode", [("sm_89", "QMMA"), ("sm_90", "QGMMA")])
def test_a_large_product_takes_the_gpus_own_instruction(rng, arch, opcode):
    config = kernels.gemm_config(4096, 4096, 4096, float8_e4m3fn, target=arch)
    a, b = rng.standard_normal((2, 256, 256)).astype(float8_e4m3fn)
    with nbops.profile() as profile:
        assert_product(kernels.gemm(a, b.T, config=config, device=f"emulator:{arch}"), a, b.T)
    (launch,) = profile.launches
    loop = sass.main_loop(sass.disassemble(launch.code.cubin))
    assert loop[opcode] and not launch.report.bank_conflicts
    assert arch == "sm_89" or loop["FADD"]  # Hopper's short sums go into float32 at each stage


def test_pytorch_tensors_agree_with_scaled_mm():
    a, b = torch.randn(2, 32, 48).to(torch.float8_e4m3fn)
    scales = torch.tensor(0.5), torch.tensor(3.0)
    expected = torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32)
    torch.testing.assert_close(kernels.gemm(a, b.T, scale_a=scales[0], scale_b=scales[1]), expected)


def test_a_cupy_array_holds_them_as_records(gpu, rng):
    a = rng.standard_normal((32, 32)).astype(float8_e5m2)
    on_gpu = gpu.xp.asarray(a.view(np.uint8)).view(np.dtype([("float8_e5m2", "u1")]))
    assert_product(kernels.gemm(on_gpu, on_gpu).get(), a, a)


@pytest.mark.parametrize("m, k", [(0, 4), (3, 0)])
def test_empty_operands(device, m, k):
    c = kernels.gemm(np.ones((m, k), float8_e5m2), np.ones((k, 2), float8_e5m2), device=device)
    assert c.shape == (m, 2) and not c.any()


def test_bad_input():
    a = np.ones((4, 4), float8_e4m3fn)
    with pytest.raises(TypeError, match="float8"):
        kernels.gemm(a, a.astype(np.float16))
    with pytest.raises(TypeError, match="out_dtype"):
        kernels.gemm(a, a, out_dtype=float8_e4m3fn)
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        kernels.conv2d(a[None, None], a[..., None, None])
