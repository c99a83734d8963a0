"""The GPU kernels' machine code, beside Triton's

Instruction and register counts. A count is not a time; nothing here ran on a GPU.

- On sm_90 Triton's one loop also issues the loads, which here a producer warp does.
- The attention loops are those over keys that need no mask. Triton's is the shorter of those with
  two and three stages.
- The default kernels are all those that the cost model picks for ResNet-50 at batch 256 (forward
  and backward, fused and not) and for square and skinny GEMMs. Each is listed under the first call
  that launches it. Bank conflicts are the emulator's count over the whole tiled kernel, epilogue
  included, on a small problem.
- As in a real call, a first choice that ptxas spills gives way to the model's next.
"""

import itertools
import re
import runpy
from functools import partial

import _plans
import numpy as np
from _common import run_page

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.pages import Page
from nbops.benchmark.resnet50_layers import layers
from nbops.benchmark.results import Row
from nbops.dtypes import FLOAT8S
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.isa.structs import type_of
from nbops.kernels.search.cost import best_by_model
from nbops.kernels.search.gpu_choice import soundest
from nbops.kernels.search.gpu_trials import planned
from nbops.kernels.search.requests import LAYOUTS, ConvRequest, GemmRequest
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.toolchain import sass
from nbops.runtime.toolchain.code import Code

ARCHES = ("sm_80", "sm_89", "sm_90")
LARGE = 4096, 4096, 4096
SHAPES = [LARGE, (1024, 1024, 1024), (256, 256, 256), (1, 4096, 4096), (64, 4096, 14336)]
GEMMS = [
    *(GemmRequest(*shape, "float16", layout) for shape in SHAPES for layout in ("nn", "nt")),
    *(GemmRequest(*LARGE, "float16", layout) for layout in ("tn", "tt")),
    *(GemmRequest(*LARGE, dtype, "nt") for dtype in ("bfloat16", "int8", "float32", "tf32")),
    *(GemmRequest(*shape, dtype, "nt") for shape in SHAPES[::2] for dtype in FLOAT8S),
]
MMA = [TileConfig((128, 128, 32), (2, 2), 4), TileConfig((128, 256, 64), (2, 4), 3)]
WGMMA = [TileConfig((128, n, 64), (8, 1), 4, loop="wgmma") for n in (256, 128)]
ATTENTION = [(128, 64, 64, 4), (64, 64, 64, 4), (128, 64, 128, 8)]
INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S.*;", re.MULTILINE)


def mma_loops(settings):
    """SASS instructions in the float16 GEMM's main loop, sm_80"""
    return loop_cases(settings, MMA)


def wgmma_loops(settings):
    """SASS instructions in the consumer loop beside Triton's TMA matmul, sm_90"""
    return loop_cases(settings, WGMMA)


def loop_cases(settings, configs):
    pairs = list(itertools.product(configs, LAYOUTS))
    for config, layout in pairs[: 1 if settings.quick else None]:
        name = f"{'x'.join(map(str, config.tile))} {layout.upper()}"
        yield Case(name, partial(compare_loops, config, layout))


def compare_loops(config, layout):
    from tests.emulator.triton_matmul import compile_matmul, compile_tma_matmul  # loads Triton

    arch, multiply, compile_peer = {
        "mma": ("sm_80", "HMMA", compile_matmul),
        "wgmma": ("sm_90", "HGMMA", compile_tma_matmul),
    }[config.loop]
    plan = _plans.plan(GemmRequest(*LARGE, "float16", layout), target_spec(arch), {"gemm": config})
    code = plan.steps[0].code(plan.spec)
    transposed, warps = [letter == "t" for letter in layout], config.warps[0] * config.warps[1]
    peer = compile_peer("float16", config.tile, *transposed, config.stages, warps)
    return beside_triton(code, peer, multiply)


def attention_loops(settings):
    """SASS instructions in the main loop of examples/attention.py's forward, sm_80"""
    for tile in ATTENTION[: 1 if settings.quick else None]:
        name = "{} queries x {} keys, depth {}, {} warps".format(*tile)
        yield Case(name, partial(compare_attention, *tile))


def compare_attention(rows, columns, depth, warps):
    from tests.emulator.triton_attention import compile_attention

    example = runpy.run_path(str(CHECKOUT / "examples" / "attention.py"))
    q, k, v, o = np.zeros((4, 1, 2 * rows, depth), np.float16)
    launch = example["forward_kernel"](rows, columns, depth)[(1, 2), 32 * warps]
    found = launch.inspect(q, k, v, o, np.zeros((1, 2 * rows), np.float32), arch="sm_80")
    code = Code(found.name, "sm_80", found.ptx, True)
    rivals = (compile_attention(rows, columns, depth, warps, stages) for stages in (2, 3))
    row = min((beside_triton(code, x, "HMMA") for x in rivals), key=lambda row: row.facts["Triton"])
    flaws = [finding.kind for finding in found.findings] + ["spills"] * bool(found.spill_bytes)
    return Row(facts=row.facts | {"registers": found.registers, "flaws": "; ".join(flaws) or None})


def beside_triton(code, peer, multiply):
    peer_code = Code(peer.name, code.arch, peer.asm["ptx"])  # so both sides get the same ptxas
    ours, theirs = (sass.main_loop(sass.disassemble(x.cubin)) for x in (code, peer_code))
    facts = {
        "nbops": ours.total(),
        f"nbops {multiply}": ours[multiply],
        "Triton": theirs.total(),
        f"Triton {multiply}": theirs[multiply],
        "ratio per multiply": ours.total() / ours[multiply] / (theirs.total() / theirs[multiply]),
    }
    return Row(facts=facts)


def default_kernels(settings):
    """Default kernels"""
    for spec in map(target_spec, ARCHES):
        seen = set()
        for request in default_requests(settings.quick):
            plan, _ = planned(request, spec, partial(soundest, best_by_model))
            for step in plan.steps:
                if (kernel := (step.name, type_of(step.kernel).description)) not in seen:
                    seen.add(kernel)
                    run = partial(inspect_kernel, step, plan, request)
                    yield Case(f"{spec.arch} {request}: {step.name}", run)


def default_requests(quick):
    yield from GEMMS[: 1 if quick else None]
    for layer in layers(256)[-1 if quick else 0 :]:
        yield from layer_requests(layer)


def layer_requests(layer):
    unfused = ("conv2d", "conv2d_dgrad", "conv2d_wgrad")
    yield from (ConvRequest(operation, layer.geometry, "float16") for operation in unfused)
    yield layer.forward_request("float16")
    yield from layer.backward_requests("float16") if layer.mode else ()
    yield from layer.gpu_step_requests("float16")


def inspect_kernel(step, plan, request):
    code = step.code(plan.spec)
    listing, used = sass.disassemble(code.cubin), code.resources
    facts = {"registers": used.registers, "SASS instructions": len(INSTRUCTION.findall(listing))}
    flaws = [code.flaw, used.stack_bytes and "a stack", ".f64" in code.ptx and "float64"]
    if step.product:
        shrunk = request.shrunk(step.config.tile, step.config.stages)
        small = _plans.plan(shrunk, plan.spec, _plans.configs_of(plan))
        launches = zip(small.steps, _plans.emulate(small), strict=True)
        conflicts = sum(
            report.bank_conflicts for each, report in launches if each.name == step.name
        )
        flaws.append(conflicts and f"{conflicts} bank conflicts")
        facts["in the main loop"] = sass.main_loop(listing).total()
        if step.config != best_by_model(step.product, plan.spec):
            facts["first choice"] = "gave way"
    return Row(facts=facts | {"flaws": "; ".join(filter(None, flaws)) or None})


def goals(mma, wgmma, attention, kernels):
    for arch, rows in (("sm_80", mma), ("sm_90", wgmma), ("attention", attention)):
        worst = max(row.facts["ratio per multiply"] for row in rows)
        yield f"{arch}: the loop is no longer than Triton's: at worst {worst:.2f} of it", worst <= 1
    yield "attention: no spills or bank conflicts", not any(x.facts["flaws"] for x in attention)
    for arch, rows in itertools.groupby(kernels, lambda row: row.case.split()[0]):
        found = [row.facts for row in rows]
        most = max(facts["registers"] for facts in found)
        figure = f"{len(found)} kernels of at most {most} registers"
        clean = not any(facts["flaws"] for facts in found)
        yield f"{arch}: no spills, float64, bank conflicts or serialisation in {figure}", clean


PAGE = Page(
    {
        "mma loop": mma_loops,
        "wgmma loop": wgmma_loops,
        "attention": attention_loops,
        "default kernels": default_kernels,
    },
    goals,
    Settings("cpu", timed=False),
)

if __name__ == "__main__":
    run_page(__file__)
