"""What the tiled kernels are made of, and what the emulator counts as they run."""

import re

import numpy as np
import pytest

import nbops
from nbops import emulator, kernels
from nbops.kernels import isa
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.host.plan import Plan
from nbops.runtime.devices import get_device
from nbops.runtime.toolchain import sass
from nbops.runtime.toolchain.code import Code
from tests.emulator.forms import form_of, pinned_forms
from tests.kernels.reference import normal, random_batch_norm

LARGE_TILES = {
    "emulator": TileConfig((128, 128, 32), (2, 2), stages=4),
    "emulator:sm_90": TileConfig((128, 256, 64), (8, 1), stages=4, loop="wgmma"),
}


def launches_of(function, *arguments, **options):
    with nbops.profile() as profile:
        function(*arguments, **options)
    return profile.launches


def large_tile_gemm(rng, name):
    a, b = normal(rng, (200, 392), np.float16), normal(rng, (392, 312), np.float16)
    (launch,) = launches_of(kernels.gemm, a, b, config=LARGE_TILES[name], device=name)
    return launch


def fused_backward(rng, name):
    bn = random_batch_norm(rng, (2, 6, 5, 16), np.dtype(np.float16))
    weight = normal(rng, (24, 3, 3, 16), np.float16).transpose(0, 3, 1, 2)
    dy = normal(rng, (2, 6, 5, 24), np.float16)
    return launches_of(kernels.fused_dconv_drelu_dbn, dy, weight, bn, padding=1, device=name)


@pytest.mark.parametrize("name", LARGE_TILES)
def test_large_tiles_neither_spill_nor_conflict(rng, name):
    launch = large_tile_gemm(rng, name)
    resources = launch.code.resources
    assert (resources.spill_bytes, resources.stack_bytes, launch.report.bank_conflicts) == (0, 0, 0)
    assert launch.report.footprint_bytes == 2 * (200 * 392 + 392 * 312 + 200 * 312)


def test_the_main_loop_is_one_unrolled_step(rng):
    loop = sass.main_loop(sass.disassemble(large_tile_gemm(rng, "emulator").code.cubin))
    assert [loop[name] for name in ("HMMA", "LDSM", "LDGSTS", "BAR")] == [64, 16, 8, 1]


def test_hopper_keeps_its_register_trade(rng):
    """With any other count at launch, the consumers would wait for ever for their registers."""
    code = large_tile_gemm(rng, "emulator:sm_90").code
    machine_code = sass.disassemble(code.cubin)
    assert code.resources.registers == 168
    assert machine_code.count("USETMAXREG") == 2
    assert sass.main_loop(machine_code)["HGMMA"] == 4
    assert "UTMALDG" in machine_code


def test_a_serialised_wgmma_is_an_error(rng):
    code = large_tile_gemm(rng, "emulator:sm_90").code
    unfenced = Code(
        code.name,
        code.arch,
        code.ptx.replace(".minnctapersm 1", "").replace(".maxntid 384, 1, 1", ""),
    )
    with pytest.raises(nbops.errors.CompileError, match="slowed"):
        _ = unfenced.cubin


@pytest.mark.parametrize("device", ["emulator", "emulator:sm_90-wgmma"], indirect=True)
def test_kernels_use_only_pinned_forms_and_no_float64(rng, device):
    launches = [large_tile_gemm(rng, device), *fused_backward(rng, device)]
    for dtype, tf32 in ((np.int8, False), (np.float32, True), ("bfloat16", False)):
        a = rng.integers(-3, 4, (16, 32)).astype(dtype)
        launches += launches_of(kernels.gemm, a, a.T, tf32=tf32, device=device)
    used = {form_of(opcode) for launch in launches for opcode in launch.report.instructions}
    assert len(used) > 5
    assert used - {None} <= pinned_forms()
    assert not any(".f64" in launch.ptx for launch in launches)


def test_the_plain_fused_backward_takes_few_launches_and_six_passes(rng):
    launches = fused_backward(rng, "emulator")
    x, y = 2 * 2 * 6 * 5 * 16, 2 * 2 * 6 * 5 * 24
    images = ("bn.input", "masked gradient", "grad_output")
    counts = [launch.report.footprint_by_argument for launch in launches]
    assert len(launches) <= 5
    assert sum(count.get(name, 0) for count in counts for name in images) == 6 * x + 2 * y


@pytest.mark.parametrize(
    "name, line, occurrence",
    [
        ("emulator", r"bar\.sync 0, \d+;", 1),
        ("emulator", r"cp\.async\.wait_group 2;", 1),
        ("emulator", r"bar\.warp\.sync \w+;", 0),
        ("emulator:sm_90", r"wgmma\.wait_group\.sync\.aligned 1;", 0),
    ],
)
def test_each_wait_in_our_loops_is_needed(rng, monkeypatch, name, line, occurrence):
    run = emulator.run

    def run_without_the_line(ptx, *arguments, **options):
        found = list(re.finditer(line, ptx))[occurrence]
        return run(ptx[: found.start()] + ptx[found.end() :], *arguments, **options)

    monkeypatch.setattr(emulator, "run", run_without_the_line)
    with pytest.raises(emulator.KernelFault, match=r"kernels/cuda/device/\w+\.py:\d+"):
        large_tile_gemm(rng, name)


def test_a_strided_data_gradient_multiplies_no_inserted_zeros(rng):
    weight = normal(rng, (64, 64, 4, 4), np.float16)
    dy = normal(rng, (1, 16, 16, 64), np.float16)
    options = {"stride": 2, "padding": 1, "device": "emulator"}
    launches = launches_of(kernels.conv2d_dgrad, dy, weight, (1, 32, 32, 64), **options)
    counts = launches[-1].report.instructions
    products = sum(n for opcode, n in counts.items() if opcode.startswith("mma")) * 16 * 8 * 16
    assert products == dy.size * 64 * 4 * 4


def test_a_long_weight_gradient_is_split_and_repeatable(rng):
    x, dy = normal(rng, (2, 4, 40, 40, 16), np.float16)
    with nbops.profile() as profile:
        first, second = (
            kernels.conv2d_wgrad(x, dy, (16, 16, 1, 1), device="emulator") for _ in "12"
        )
    assert [launch.name for launch in profile.launches[:2]] == [
        "conv2d_wgrad",
        "conv2d_wgrad_reduce",
    ]
    assert not any(re.search(r"\b(atom|red)\.", launch.ptx) for launch in profile.launches)
    np.testing.assert_array_equal(first, second)
    exact = np.einsum("nhwk,nhwc->kc", dy.astype(float), x.astype(float))
    np.testing.assert_allclose(first[..., 0, 0], exact, rtol=1e-3, atol=1e-2)


class Quotients(Kernel):
    """Each thread divides one number."""

    numbers: isa.Pointer
    quotients: isa.Pointer
    remainders: isa.Pointer
    divisor: Divisor

    blocks, threads, shared_bytes = 1, 32, 0

    @isa.device_function
    def run(self):
        i = isa.thread_index()
        number = isa.load(self.numbers + i, 1, True)
        quotient, remainder = self.divisor.divide(isa.scalar(number, 0))
        isa.store(self.quotients + i, 0 * number + quotient, True)
        isa.store(self.remainders + i, 0 * number + remainder, True)


def test_fast_division_is_exact(rng):
    device = get_device("emulator")
    for value in [
        1,
        2,
        3,
        7,
        2**16,
        2**31 - 1,
        *(2 ** rng.uniform(0, 31, 100)).astype(int).tolist(),
    ]:
        top = (2**31 - 1) // value * value
        edges = [0, value - 1, value, top - 1, top, 2**31 - 1]
        numbers = np.array([*edges, *rng.integers(2**31, size=26)], np.int32)
        plan, found = Plan(device.spec, None), np.full((2, 32), -1, np.int32)
        views = [plan.input(name, (32,), numbers.dtype) for name in ("numbers", "high", "low")]
        plan.launch("divide", Quotients(*views, Divisor.of(value)))
        plan.launchers(device)[0]([numbers, *found])
        np.testing.assert_array_equal(found, np.divmod(numbers, value))
