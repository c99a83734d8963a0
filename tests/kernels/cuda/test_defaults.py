"""Whatever the planner can choose assembles well, with every epilogue, type and target."""

import functools
import itertools
import math
import re
from dataclasses import dataclass, replace

import pytest
import torch

import nbops
from nbops import kernels
from nbops.benchmark.resnet50_layers import distinct_layers
from nbops.dtypes import FLOAT16, INT8, vector_dtype
from nbops.kernels import dispatch
from nbops.kernels.cuda.host import space
from nbops.kernels.cuda.host.code import code_of
from nbops.kernels.operations.table import OPERATIONS
from nbops.kernels.search import cost, gpu_choice, self_test
from nbops.kernels.search.gpu_trials import planned
from nbops.kernels.search.requests import PRECISIONS, ConvRequest, GemmRequest
from nbops.runtime.devices import get_device
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.toolchain.code import Code
from tests.emulator.forms import form_of
from tests.kernels.reference import assert_close, normal, wide

TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90")
SIZES = [
    *((side,) * 3 for side in (64, 256, 512, 1024, 2048, 4096, 8192)),
    *((m, 4096, 4096) for m in (1, 32, 64, 128, 512)),
    *((2048, 2048, 512), (100_000, 64, 256), (100_000, 128, 512), (64, 64, 100_000)),
]
CONVOLUTIONS = [
    *(("conv2d", ()), ("conv2d_dgrad", ()), ("conv2d_wgrad", ())),
    *(("conv2d_dgrad", ("pending",)), ("conv2d_wgrad", ("pending",))),
    *(("conv_bn", ()), ("conv_bn", ("prologue",))),
    *(("conv_bn", ("prologue", "x2")), ("conv_bn", ("norm2", "prologue", "x2"))),
    *(("fused_backward", ()), ("fused_backward", ("pending",))),
    *(("fused_backward", ("grad_add", "pending", other)) for other in ("residual", "bn2")),
]


def mish(x):
    return x * math.tanh(math.log1p(math.exp(x)))


@dataclass(frozen=True)
class WithEpilogue(GemmRequest):
    activation: object = None
    vectors: tuple = ()

    @property
    def problem(self):
        is_wide = "scale_a" in self.vectors or self.dtype == INT8
        out_dtype = vector_dtype(self.dtype) if is_wide else self.dtype
        return replace(super().problem, activation=self.activation, out_dtype=out_dtype)

    def arrays(self, make):
        lengths = {name: self.m if name == "scale_a" else self.n for name in self.vectors}
        arrays = super().arrays(make)
        return arrays | {name: make((n,), vector_dtype(self.dtype)) for name, n in lengths.items()}


def requests(precision):
    for sizes, layout in itertools.product(SIZES, ("nn", "nt", "tn")):
        yield "plain", GemmRequest(*sizes, precision, layout)
        epilogue = functools.partial(WithEpilogue, *sizes, precision, layout, 1)
        yield "scaled ReLU", epilogue("relu", ("bias", "scale_a", "scale_b"))
        yield "GELU", epilogue("gelu", ("bias",))
        yield "mish", epilogue(mish, ("bias",))
    if precision in OPERATIONS["conv2d"].dtypes:
        for layer in [*distinct_layers(256), *distinct_layers(8)]:
            for operation, options in CONVOLUTIONS:
                name = " ".join([operation, *options])
                yield name, ConvRequest(operation, layer.geometry, precision, options)


def default_steps(spec, precision):
    for name, request in requests(precision):
        for step in planned(request, spec, cost.best_by_model)[0].steps:
            if step.product:
                yield name, step


def hungriest_steps(spec, precision):
    """For each loop, epilogue and pair of transforms, the default that needs most registers."""

    def hunger(step):
        loaded = step.kernel.a.chunks + step.kernel.b.chunks
        return space.sum_registers(step.product, step.config), step.config.tile[1], loaded

    found = {}
    for name, step in default_steps(spec, precision):
        product = step.product
        epilogue = product.epilogue
        transforms = [len(side.data) * bool(side.transform) for side in (product.a, product.b)]
        inputs = getattr(epilogue, "inputs", ())
        what = name if product.name == "gemm" else (type(epilogue), len(inputs), epilogue.monoid)
        kind = step.config.loop, product.name, what, *transforms
        found[kind] = max(found.get(kind, step), step, key=hunger)
    return found.values()


@pytest.mark.sweep
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", TARGETS)
def test_every_default_assembles_and_has_a_self_test(target, precision):
    spec = target_spec(target)
    for _, step in default_steps(spec, precision):
        assert self_test.checks_for(step.product, step.config, spec)
    for step in hungriest_steps(spec, precision):
        config = gpu_choice.soundest(cost.best_by_model, step.product, spec)
        code = trial_code(step.product, config, spec)
        assert (code.flaw, code.resources.stack_bytes) == (None, 0), (step.product, config)
        assert not step.code(spec).is_serialised, (step.product, step.config)
        checks = self_test.checks_for(step.product, config, spec)
        tested = [each.code(spec) for check in checks for each in check.plan(spec)[0].steps]
        assert forms(code) <= set().union(*map(forms, tested)), (step.product, config)
        if config != step.config:
            print(f"{target} {precision} {step.name}: {step.config}: {step.code(spec).flaw}")


def trial_code(product, config, spec):
    return code_of(space.trial_kernel(product, config, spec), product.name, spec.arch)


def forms(code):
    """Its tensor-core, copy and barrier instructions, less a wgmma's width."""
    opcodes = set(re.findall(r"\b[a-z]\w*(?:\.[\w:]+)+", code.ptx))
    return set(map(form_of, opcodes)) - {None}


def gelu_gemm(rng, monkeypatch):
    """On so few multiprocessors that a small product gets the widest tile."""
    hopper = get_device("emulator:sm_90")
    monkeypatch.setattr(hopper, "spec", replace(hopper.spec, sms=1, tensor_flops=1e12))
    monkeypatch.setitem(space._SHAPES, "wgmma", [((128, 256), (8, 1)), ((128, 128), (8, 1))])
    a, b = normal(rng, (128, 512), FLOAT16) / 16, normal(rng, (512, 256), FLOAT16)
    dispatch.forget_plans()
    with nbops.profile() as profile:
        result = kernels.gemm(a, b, activation="gelu", device=hopper.name)
    dispatch.forget_plans()
    assert_close(result, torch.nn.functional.gelu(wide(a) @ wide(b)), FLOAT16)
    (launch,) = profile.launches
    return launch.code


def test_gelu_keeps_the_widest_tiles_sums_in_registers(rng, monkeypatch):
    code = gelu_gemm(rng, monkeypatch)
    assert "m64n256k16" in code.ptx
    assert (code.flaw, code.resources.stack_bytes) == (None, 0)


@pytest.mark.parametrize("log", ["8 bytes spill stores", "(C7514) Potential Performance Loss"])
def test_a_config_that_ptxas_spills_or_slows_gives_way(rng, monkeypatch, log):
    real = Code.link_log.fget
    flawed = property(lambda code: real(code) + log * ("m64n256k16" in code.ptx))
    monkeypatch.setattr(Code, "link_log", flawed)
    code = gelu_gemm(rng, monkeypatch)
    assert "m64n128k16" in code.ptx
