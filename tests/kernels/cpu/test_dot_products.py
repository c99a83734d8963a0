"""Narrow types by x86's dot products. One that this processor lacks is modelled, lane by lane."""

import numpy as np
import pytest
from llvmlite import ir

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT32, INT8
from nbops.errors import NbopsWarning
from nbops.kernels import dispatch
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.host import known_answer
from nbops.llvm import dot_products, host, micro_kernel
from nbops.llvm.dot_products import BFLOAT16_PAIRS, INT8_QUADS, INT16_PAIRS
from nbops.llvm.scalars import SINGLE, WORD
from nbops.llvm.vectors import Vector
from tests.kernels.reference import BFLOAT16, assert_close, normal, wide
from tests.kernels.test_conv import check_all_three
from tests.kernels.test_fused_backward import Unit

sweep = pytest.mark.sweep


def as_in_intels_manual(dot, sums, a, b):
    a, b, size = a.bits(), b.bits(), 32 // dot.members
    for shift in range(32 - size, -1, -size):
        left, right = ((x << shift) >> 32 - size for x in (a, b))
        if dot == BFLOAT16_PAIRS:
            left, right = (left << 16).as_float(), (right << 16).as_float()
        sums += (left & 0xFF if dot.instruction == "vpdpbusd" else left) * right
    return sums


@pytest.fixture
def use(monkeypatch, tmp_path):
    def forget():
        known_answer.kernel_for.cache_clear()
        dispatch.forget_plans()

    def use(dot):
        if dot not in map(dot_products.best_for, ("int8", "bfloat16")):
            monkeypatch.setattr(micro_kernel, "dot_instruction", as_in_intels_manual)
        monkeypatch.setattr(dot_products, "best_for", lambda name: dot)
        forget()

    with nbops.flags_guard({"cache_dir": str(tmp_path)}):  # so that no model passes as real
        yield use
    forget()


def check_int8(rng, rounds=30):
    for _ in range(rounds):
        m, n, k = rng.choice([1, 2, 3, 6, 17, 65, 131, 1100], 3)
        shapes = (m, k), (k, n)
        a, b = (rng.integers(-128, 128, x, np.int8).copy(rng.choice(["C", "F"])) for x in shapes)
        config, exact = CpuConfig(depth=int(rng.choice([16, 50, 4096]))), a.astype(float) @ b
        np.testing.assert_array_equal(kernels.gemm(a, b, config=config), exact)
        halved = kernels.gemm(a, b, scale_b=0.5, config=config)
        np.testing.assert_array_equal(halved, (exact / 2).astype(FLOAT32))
    least = np.full((7, 5001), -128, np.int8)
    least[:, 0] = 1  # the sum is odd, and past what float32 holds
    assert (kernels.gemm(least, least.T, config=CpuConfig(depth=4096)) == 5000 * 2**14 + 1).all()


def test_int8_on_this_processor(rng):
    check_int8(rng)


@sweep
@pytest.mark.parametrize("dot", [None, INT16_PAIRS, INT8_QUADS], ids=str)
def test_int8_on_others(rng, use, dot):
    use(dot)
    assert known_answer.kernel_for("tiled", INT8, FLOAT32).dot == dot
    check_int8(rng)


@sweep
def test_bfloat16_pairs(rng, use, force_native):
    use(BFLOAT16_PAIRS)
    force_native(CpuConfig("tiled", 30, 32, 48))
    assert known_answer.kernel_for("tiled", BFLOAT16, BFLOAT16).dot == BFLOAT16_PAIRS
    a, b = normal(rng, (33, 51), BFLOAT16), normal(rng, (51, 35), BFLOAT16)
    assert_close(kernels.gemm(a, b), wide(a) @ wide(b), BFLOAT16)
    check_all_three(rng, ((3, 9, 7, 5), (7, 5, 3, 3), {"stride": 2}), BFLOAT16, "cpu")
    unit = Unit(rng, BFLOAT16, "dual", True, (3, 7, 9, 11), 1)
    unit.check(unit.run("cpu"))


@sweep
def test_a_wrong_instruction_is_found_out_before_its_first_use(rng, use):
    use(INT8_QUADS._replace(instruction="signed, unlike the real one"))
    with pytest.warns(NbopsWarning, match="gave a wrong product"):
        check_int8(rng, rounds=3)


@pytest.mark.skipif(not host.target()[0].startswith("x86"), reason="LLVM is loaded for this one")
@pytest.mark.parametrize(
    "dot, lanes, processor",
    [
        (BFLOAT16_PAIRS, 16, "znver4"),
        (INT8_QUADS, 16, "cascadelake"),
        (INT8_QUADS, 8, "alderlake"),
        (INT16_PAIRS, 16, "skylake-avx512"),
        (INT16_PAIRS, 8, "haswell"),
    ],
)
def test_llvm_gives_the_instruction(dot, lanes, processor):
    sums, words = (ir.VectorType(x, lanes) for x in (WORD if dot.is_integer else SINGLE, SINGLE))
    module, llvm = ir.Module(), host.binding()
    function = ir.Function(module, ir.FunctionType(sums, [sums, words, words]), "step")
    builder = ir.IRBuilder(function.append_basic_block())
    registers = [Vector(builder, each) for each in function.args]
    builder.ret(micro_kernel.dot_instruction(dot, *registers).value)
    machine = llvm.Target.from_default_triple().create_target_machine(processor)
    listing = machine.emit_assembly(llvm.parse_assembly(str(module)))
    name = "zmm" if lanes == 16 else "ymm"
    operands = f"%{name}2, %{name}1, %{name}0" if dot.offset else f"%{name}"  # A is the unsigned
    assert f"{dot.instruction}\t{operands}" in listing
