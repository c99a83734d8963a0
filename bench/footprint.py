"""The bytes that one fused backward touches

Byte counts in float16, from the emulator. Nothing here ran on a GPU. A launch's footprint is the
distinct bytes that it reads plus those that it writes. [A whole step](training_step.md) is counted
on a page of its own.

X and Y are the bytes of the conv's input and output; its weights are not counted. Shortcut and dual
are given `conv_input`; recomputing it reads one X more. Unfused figures are by formula.
"""

import math
from dataclasses import replace
from functools import partial

import _plans
from _common import run_page

from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.resnet50_layers import Layer
from nbops.benchmark.results import Row
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search.requests import ConvRequest
from nbops.runtime.devices.gpu_specs import target_spec

# Passes over the conv's input. The conv's two gradients make 2; ReLU 3; a batch norm 5; an add 3.
UNFUSED_PASSES = {"plain": 10, "shortcut": 13, "dual": 18}
FUSED_LIMITS = {"plain": 6, "shortcut": 8, "dual": 10}


class NamedInputs(ConvRequest):
    """The emulator counts an argument's bytes by its name."""

    def arrays(self, make):
        def named(shape, dtype):
            view = make(shape, dtype)
            return replace(view, name=input_name(view))

        return super().arrays(named)


def input_name(view):
    return f"input {view.index}"


def size(shape):
    return 2 * math.prod(shape)


def workspace(plan):
    return sum(2 * view.nbytes for view in plan.allocations if "workspace" in view.name)


def modes(settings):
    """One fused backward on the emulator: 2x28x28x128, 3x3 to 64, sm_80"""
    geometry = ConvGeometry.parse((2, 28, 28, 128), (64, 128, 3, 3), 1, 1)
    for mode in FUSED_LIMITS:
        layer = Layer(mode, geometry, mode, grad_add=mode != "plain")
        yield Case(layer.mode_label, partial(count_passes, layer))


def count_passes(layer):
    g, (request,) = layer.geometry, layer.backward_requests("float16")
    x, y, w = size(g.input_shape), size(g.output_shape), size(g.weight_shape)
    plan = _plans.plan(NamedInputs(**vars(request)), target_spec("sm_80"))
    views = {input_name(v): v for v in plan.inputs} | {v.name: v for v in plan.allocations}
    images = {name for name, v in views.items() if v.shape in (g.input_shape, g.output_shape)}
    reports = _plans.emulate(plan)
    activations = sum(r.footprint_by_argument.get(name, 0) for r in reports for name in images)
    rest = sum(report.footprint_bytes for report in reports) - activations - 2 * w
    facts = {
        "launches": len(reports),
        "fused: 2Y + X times": (activations - 2 * y) / x,
        "unfused: 2Y + X times": UNFUSED_PASSES[layer.mode],
        "workspace bytes": workspace(plan),
        "per-channel bytes": rest - workspace(plan),
    }
    return Row(facts=facts)


def goals(modes):
    within = all(
        row.facts["launches"] <= 5 and row.facts["fused: 2Y + X times"] <= limit
        for row, limit in zip(modes, FUSED_LIMITS.values(), strict=True)
    )
    yield "at most 5 launches, and 6X, 8X and 10X plus 2Y", within


PAGE = Page({"modes": modes}, goals, Settings("cpu", timed=False))

if __name__ == "__main__":
    run_page(__file__)
