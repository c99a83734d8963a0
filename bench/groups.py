"""The bytes and the machine code of grouped convolutions

Counts in float16, from the emulator, at batch 4 and planned for an H100. Nothing here ran on a GPU.
The layers are 3x3, from MobileNetV2 and ResNeXt-50. Each figure covers all the launches of a call.

The least bytes are X + Y + W: the input, the output and the weights, once each. For the fused
backward they are 6X + 2Y + 2W, [as without groups](footprint.md). A footprint counts the distinct
bytes that each launch reads and writes. Requested bytes count every 32-byte sector that a warp asks
for, so they hold the halos and the vectors that a cache would serve.
"""

import math
from functools import partial

import _plans
from _common import run_page

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.results import Row
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search.requests import ConvRequest
from nbops.runtime.devices.gpu_specs import target_spec

BATCH, LIMIT = 4, 1.3
# The side, the channels, the width of a group and the stride.
DEPTHWISE = [(112, 32, 1, 1), (56, 144, 1, 1), (56, 144, 1, 2), (14, 576, 1, 1), (7, 960, 1, 1)]
NARROW = [(56, 128, 4, 1), (28, 256, 8, 1), (28, 512, 16, 2), (7, 1024, 32, 1)]
CALLS = {
    "conv2d": (),
    "conv2d_dgrad": (),
    "conv2d_wgrad": (),
    "conv_bn": ("prologue",),
    "fused_backward": (),
}


def depthwise(settings):
    """Depthwise"""
    return cases(DEPTHWISE[-1:] if settings.quick else DEPTHWISE)


def narrow(settings):
    """Narrow groups"""
    return cases(NARROW[-1:] if settings.quick else NARROW)


def cases(layers):
    for side, channels, width, stride in layers:
        shapes = (BATCH, side, side, channels), (channels, width, 3, 3)
        geometry = ConvGeometry.parse(*shapes, stride, 1, groups=channels // width)
        for operation, options in CALLS.items():
            name = f"{side}x{side}x{channels} in {width}s, stride {stride}: {operation}"
            yield Case(name, partial(count, ConvRequest(operation, geometry, "float16", options)))


def count(request):
    g, plan = request.geometry, _plans.plan(request, target_spec("h100"))
    x, y, w = (2 * math.prod(shape) for shape in (g.input_shape, g.output_shape, g.weight_shape))
    least = 6 * x + 2 * y + 2 * w if request.operation == "fused_backward" else x + y + w
    reports, codes = _plans.emulate(plan), [step.code(plan.spec) for step in plan.steps]
    facts = {
        "launches": len(reports),
        "footprint / least": sum(report.footprint_bytes for report in reports) / least,
        "requested / least": 32 * sum(report.sectors for report in reports) / least,
        "registers": max(code.resources.registers for code in codes),
        "bank conflicts": sum(report.bank_conflicts for report in reports),
    }
    return Row(facts=facts, failures=[code.flaw for code in codes if code.flaw])


def goals(depthwise, narrow):
    most = max(row.facts["footprint / least"] for row in depthwise)
    yield f"a depthwise footprint is at most {LIMIT}x the least: {most:.2f}x", most <= LIMIT


PAGE = Page({"depthwise": depthwise, "narrow": narrow}, goals, Settings("cpu", timed=False))

if __name__ == "__main__":
    run_page(__file__)
