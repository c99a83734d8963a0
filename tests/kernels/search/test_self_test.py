"""The known-answer checks, mostly on an emulator that poses as hardware."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import nbops
from nbops import emulator, kernels
from nbops.errors import DeviceError, NbopsWarning
from nbops.kernels.cuda.config import FEATURES, TileConfig
from nbops.kernels.cuda.host import space
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search import cost, self_test
from nbops.kernels.search.gpu_trials import planned, products_of
from nbops.kernels.search.requests import PRECISIONS, ConvRequest, GemmRequest
from nbops.runtime.cache.store import Store
from nbops.runtime.devices.emulator_device import EmulatorDevice
from nbops.runtime.devices.gpu_specs import target_spec


@pytest.fixture
def new_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "VERDICTS", Store("verdicts", 1, tmp_path))

    def make():
        gpu = EmulatorDevice("sm_90")
        gpu.is_hardware = True
        # A sliver of an H100, on which a small product is already bound by the tensor cores.
        gpu.spec = replace(gpu.spec, sms=1, tensor_flops=1e12)
        return gpu

    return make


@pytest.fixture
def launched(monkeypatch):
    """The PTX of each launch. One that holds a ``broken`` word gets a value wrong."""
    run, seen = emulator.run, SimpleNamespace(ptx=[], broken=())

    def run_badly(ptx, grid, block, arguments, **options):
        report = run(ptx, grid, block, arguments, **options)
        seen.ptx.append(ptx)
        if any(word in ptx for word in seen.broken):
            [array for array in arguments if isinstance(array, np.ndarray)][-1].flat[3] += 1
        return report

    monkeypatch.setattr(emulator, "run", run_badly)
    return seen


def multiply(gpu):
    """The PTX of the one launch that a profile shows."""
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 256, 256)).astype(np.float16)
    with nbops.profile() as profile:
        np.testing.assert_array_equal(kernels.gemm(a, b, device=gpu), a.astype(int) @ b.astype(int))
    (launch,) = profile.launches
    return launch.ptx


def test_a_loop_is_checked_once_with_bounded_waits(new_gpu, launched):
    assert "wgmma" in multiply(new_gpu())
    *checks, _ = launched.ptx
    assert "wgmma" in checks[0]
    for ptx in filter(lambda ptx: "wgmma" in ptx, checks):
        waits = [line for line in ptx.splitlines() if "try_wait" in line]
        assert waits
        assert all("globaltimer" in line for line in waits)
    multiply(new_gpu())
    assert len(launched.ptx) == len(checks) + 2


def test_a_wrong_loop_warns_and_falls_back_in_later_processes_too(new_gpu, launched):
    launched.broken = ("wgmma",)
    with pytest.warns(NbopsWarning, match="wgmma main loop failed.*batched GEMM.*is off by 1"):
        assert "mma.sync" in multiply(new_gpu())
    launched.ptx.clear()
    with pytest.warns(NbopsWarning, match="wgmma main loop failed"):
        assert [multiply(new_gpu())] == launched.ptx
    assert "mma.sync" in launched.ptx[0]


def test_with_no_working_loop_nothing_is_computed(new_gpu, monkeypatch):
    monkeypatch.setattr(self_test, "_attempt", lambda device, check: "wrong")
    with pytest.warns(NbopsWarning), pytest.raises(DeviceError, match="fma loop is wrong"):
        multiply(new_gpu())


def test_a_broken_transform_costs_only_the_calls_that_have_one(new_gpu, monkeypatch):
    def attempt(device, check):
        return "wrong" if (check.config.loop, check.name) == ("wgmma", "fused forward") else None

    def loop_of(*request):
        geometry = ConvGeometry(n=8, h=28, w=28, c=128, k=128, r=1, s=1)
        choose = self_test.checked(gpu, cost.best_by_model)
        plan, _ = planned(
            ConvRequest(request[0], geometry, "float16", request[1:]), gpu.spec, choose
        )
        return plan.steps[0].config.loop

    gpu = new_gpu()
    monkeypatch.setattr(self_test, "_attempt", attempt)
    assert loop_of("conv2d") == "wgmma"
    with pytest.warns(NbopsWarning):
        assert loop_of("conv_bn", "prologue") == "mma"


@pytest.mark.parametrize("feature", FEATURES)
def test_a_broken_feature_is_all_that_is_given_up(new_gpu, monkeypatch, feature):
    def features_used():
        geometry = ConvGeometry(n=64, h=28, w=28, c=128, k=128, r=3, s=3)
        requests = (
            GemmRequest(4096, 4096, 4096, "float16"),
            ConvRequest("conv_bn", geometry, "float16"),
        )
        choose = self_test.checked(new_gpu(), cost.best_by_model)
        gemm, conv = (planned(each, target_spec("h100"), choose)[0].steps[0] for each in requests)
        assert gemm.config.loop == conv.config.loop == "wgmma"
        used = {
            "im2col": any(tensor.pixels for tensor in conv.tensor_maps),
            "multicast": gemm.kernel.cluster + conv.kernel.cluster > 2,
            "TMA stores": len(gemm.tensor_maps) == 3,
            "ping-pong": gemm.kernel.teams + conv.kernel.teams > 2,
        }
        return {name for name in used if used[name]}

    monkeypatch.setattr(self_test.VERDICTS, "put", lambda key, verdict: None)
    monkeypatch.setattr(self_test, "_attempt", lambda device, check: None)
    assert features_used() == set(FEATURES)
    monkeypatch.setattr(
        self_test, "_attempt", lambda _, check: "wrong" * (check.suspect == feature)
    )
    with pytest.warns(NbopsWarning, match=f"{feature} failed a known-answer check"):
        assert features_used() == set(FEATURES) - {feature}


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            check, marks=[pytest.mark.sweep] * (check.suspect not in FEATURES), id=check.name
        )
        for check in self_test.checks("wgmma")
    ],
)
def test_each_check_passes_on_the_emulator(new_gpu, check):
    assert self_test.run(new_gpu(), check) is None


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
def test_every_config_has_checks_for_all_that_it_uses(target):
    spec = target_spec(target)
    geometry = ConvGeometry(n=8, h=28, w=28, c=128, k=128, r=3, s=3, stride=(2, 2))
    requests = [
        *(GemmRequest(512, 512, 8192, precision) for precision in PRECISIONS),
        GemmRequest(512, 512, 512, "float16", "tt"),
        ConvRequest("conv_bn", geometry, "bfloat16", ("prologue",)),
        ConvRequest("fused_backward", geometry, "float16", ("bn2", "pending")),
    ]
    for request in requests:
        for product in products_of(request, spec).values():
            configs = {(c.loop, c.tile[:2], c.warps): c for c in space.candidates(product, spec)}
            for config in configs.values():
                if space.rejection(product, config, spec):
                    continue
                kernel = space.trial_kernel(product, config, spec)
                checks = self_test.checks_for(product, config, spec)
                steps = [step for check in checks for step in check.plan(spec)[0].steps]
                tested = [self_test.mechanisms(s.product, s.kernel) for s in steps if s.product]
                assert self_test.mechanisms(product, kernel) <= set().union(*tested)


def test_each_persistent_block_of_a_check_takes_several_tiles():
    for check in self_test.checks("wgmma"):
        for step in check.plan(target_spec("h100"))[0].steps:
            assert not step.product or step.kernel.order.count >= 2 * step.kernel.blocks


def test_a_check_passes_on_cuda_without_joining_the_callers_graph(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "VERDICTS", Store("verdicts", 1, tmp_path))
    loop = {90: "wgmma", 75: "fma"}.get(gpu.spec.capability, "mma")
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        failure = self_test.run(gpu, next(self_test.checks(loop)))
        stream.end_capture()
    assert failure is None


def test_patches_by_multicast_have_a_check_that_runs_them():
    geometry, spec = ConvGeometry(n=8, h=28, w=28, c=128, k=128, r=3, s=3), target_spec("h100")
    (product,) = products_of(ConvRequest("conv2d_wgrad", geometry, "float16"), spec).values()
    config = TileConfig((64, 128, 64), (4, 2), loop="wgmma", cluster=2)
    *earlier, last = self_test.checks_for(product, config, spec)
    assert {"im2col", "multicast"} <= {check.suspect for check in earlier}
    assert re.search(r"im2col\S*multicast", last.plan(spec)[0].steps[0].code(spec).ptx)
