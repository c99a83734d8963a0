"""The GPU kernels judged by their machine code, beside Triton's. Counted, not timed."""

import itertools
import sys
from pathlib import Path

import _plans
import _report
from _plans import LayerPlans, configs_of, emulate
from footprint import backward_plans
from tqdm import tqdm

from nbops.benchmark.resnet50_layers import layers
from nbops.dtypes import FLOAT16, FLOAT32, INT8, as_dtype
from nbops.kernels.cuda.config import TileConfig
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.toolchain import sass
from nbops.runtime.toolchain.code import Code

sys.path.append(str(Path(__file__).parents[1]))
from tests.emulator import triton_matmul

ARCHES = ("sm_80", "sm_89", "sm_90")
GEMMS = [
    (4096, 4096, 4096),
    (1024, 1024, 1024),
    (256, 256, 256),
    (1, 4096, 4096),
    (64, 4096, 14336),
]
LAYOUTS = {"NN": (False, False), "NT": (False, True), "TN": (True, False), "TT": (True, True)}


def default_plans(spec, quick):
    """Pairs: a real problem's plans, and a way to plan a small one with given configs."""
    gemms = [(shape, {"tb": tb}) for shape in GEMMS for tb in (False, True)]
    gemms += [(GEMMS[0], {"ta": True, "tb": tb}) for tb in (False, True)]
    gemms += [
        (GEMMS[0], {"dtype": dtype, "tb": True}) for dtype in (as_dtype("bfloat16"), INT8, FLOAT32)
    ]
    gemms += [(GEMMS[0], {"dtype": FLOAT32, "tb": True, "tf32": True})]
    for (m, n, k), options in gemms[: 1 if quick else None]:
        plan = _plans.gemm(spec, m, n, k, **options)
        config = next(step.config for step in plan.steps if step.config)
        yield plan, _plans.gemm(spec, min(m, 256), 256, 512, config=config, **options)

    calls = [
        lambda plans: [plans.forward()],
        lambda plans: [plans.fused_forward()],
        lambda plans: [plans.dgrad(), plans.wgrad()],
        lambda plans: [plans.fused_backward()] if plans.layer.mode else [],
        lambda plans: backward_plans(plans.layer, spec, plans.choose),
    ]
    for layer, call in itertools.product(layers(256)[-1 if quick else 0 :], calls):
        large = call(LayerPlans(spec, layer))
        small = layer.resized(n=2, h=14, w=14, c=min(layer.geometry.c, 128), k=128)
        yield from zip(large, call(LayerPlans(spec, small, choose=configs_of(large))), strict=True)


def defaults_section(report, quick):
    rows = []
    for arch in ARCHES:
        spec, codes, conflicts = target_spec(arch), set(), 0
        for large, small in tqdm(list(default_plans(spec, quick)), arch, leave=False, disable=None):
            new = {step.code(spec) for step in large.steps} - codes
            codes |= new
            if new:
                pairs = zip(small.steps, emulate(small), strict=True)
                conflicts += sum(run.report.bank_conflicts for step, run in pairs if step.product)
        used = [code.resources for code in codes]
        spilling = [code for code in codes if code.flaw or code.resources.stack_bytes]
        for code in spilling:
            print(f"{code.name} on {arch}: {code.flaw}, {code.resources}")
        with_float64 = sum(".f64" in code.ptx for code in codes)
        most = max(resources.registers for resources in used)
        rows.append([arch, len(codes), most, len(spilling), with_float64, conflicts])
    headers = ["target", "kernels", "most registers", "with spills or a stack", "with float64"]
    report.table("Default kernels", rows, [*headers, "bank conflicts"])
    report.text(
        "Every kernel that the model picks for ResNet-50 at batch 256 (forward and backward, fused "
        "and not) and for square and skinny GEMMs. Conflicts are the emulator's count over each "
        "whole tiled kernel, epilogue included, on a small problem."
    )
    clean = not any(count for row in rows for count in row[3:])
    report.target("no spills, float64, bank conflicts or serialisation notices", clean)


def loop_of(code):
    return sass.main_loop(sass.disassemble(code.cubin))


def triton_code(compiled, arch):
    """Through our assembler, so that both sides get the same ptxas."""
    return Code(compiled.name, arch, compiled.asm["ptx"])


def loop_section(report, title, arch, configs, compile_triton, multiply):
    rows, spec = [], target_spec(arch)
    for config, (layout, (ta, tb)) in itertools.product(configs, LAYOUTS.items()):
        code = _plans.gemm(spec, 4096, 4096, 4096, FLOAT16, ta, tb, config).steps[0].code(spec)
        warps = config.warps[0] * config.warps[1]
        peer = compile_triton("float16", config.tile, ta, tb, config.stages, warps)
        ours, theirs = loop_of(code), loop_of(triton_code(peer, code.arch))
        ratio = ours.total() / ours[multiply] / (theirs.total() / theirs[multiply])
        counts = [n for loop in (ours, theirs) for n in (loop.total(), loop[multiply])]
        rows.append(["x".join(map(str, config.tile)), layout, *counts, ratio])
    headers = ["tile", "layout", "nbops", multiply, "Triton", multiply, f"ratio per {multiply}"]
    report.table(title, rows, headers, ".2f")
    worst = max(row[-1] for row in rows)
    report.target(f"no longer than Triton's: at worst {worst:.2f} of it", worst <= 1)


def main():
    quick = _report.parser(__doc__).parse_args().quick
    packages = ["numba-cuda", "nvidia-nvjitlink", "triton"]
    report = _report.Report("Machine code", packages=packages, quick=quick)
    report.text(
        "Instruction and register counts. A count is not a time; nothing here ran on a GPU."
    )
    defaults_section(report, quick)
    mma = [TileConfig((128, 128, 32), (2, 2), 4), TileConfig((128, 256, 64), (2, 4), 3)]
    title = "SASS instructions in the float16 GEMM's main loop, sm_80"
    loop_section(report, title, "sm_80", mma[: 2 - quick], triton_matmul.compile_matmul, "HMMA")
    wgmma = [TileConfig((128, n, 64), (8, 1), 4, loop="wgmma") for n in (256, 128)]
    title = "SASS instructions in the consumer loop beside Triton's TMA matmul, sm_90"
    loop_section(
        report, title, "sm_90", wgmma[: 2 - quick], triton_matmul.compile_tma_matmul, "HGMMA"
    )
    report.text("Triton's one loop also issues the loads, which here a producer warp does.")
    report.save()


if __name__ == "__main__":
    main()
