"""Which config a call gets under the flags, and the search on real kernels."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import nbops
from nbops import kernels
from nbops.errors import NbopsWarning
from nbops.kernels.cpu.config import BLAS, CpuConfig
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search import cpu_choice, gpu_task, gpu_trials, offline, self_test
from nbops.kernels.search.gpu_choice import origin_of
from nbops.kernels.search.offline.rows import OfflineRow
from nbops.kernels.search.requests import ConvRequest, GemmRequest
from nbops.kernels.search.scratch import Scratch, run_on_cpu
from nbops.runtime.devices import CPU, get_device
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.timer import Timing
from nbops.runtime.toolchain.code import Code, Resources
from nbops.tuning import results, search, workers
from nbops.tuning.results import Result, Trial

PADDLE = "2048,2048,4096,21,0,0,24,8,3,15,0,0.0701338\n"
ON = {"FLAGS_enable_blaslt_global_search": True}
A100 = target_spec("a100")
SMALL = GemmRequest(32, 64, 512, "float16")
SPLIT = TileConfig((16, 64, 64), (1, 2), stages=5, split_k=2)
CONV = ConvGeometry.parse((2, 6, 5, 16), (24, 16, 3, 3), stride=2, padding=1)


def config_for(request=SMALL, **where):
    sizes = request.m, request.n, request.k
    return kernels.gemm_config(*sizes, request.precision, request.layout, **where)


def store(request, config, spec=A100):
    result = Result(finished=True)
    result.add(Trial(gpu_task.settings_of(config), 1e-3, 3))
    results.save(gpu_task.key_of(request, "gemm", spec), result)


def launches_of_gemm():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (SMALL.m, SMALL.k)), rng.integers(-2, 3, (SMALL.k, SMALL.n))
    with nbops.profile() as profile:
        c = kernels.gemm(a.astype(np.float16), b.astype(np.float16), device="emulator")
    np.testing.assert_array_equal(c, a @ b)
    return [launch.name for launch in profile.launches]


@pytest.fixture
def most_launches_win(monkeypatch):
    """A timer for the emulator, which favours a split. Returns the list of its timings."""
    timings = []

    def timer(rivals, repeats):
        timings.extend(1 / len(calls[0].args[0]) for calls in rivals)
        return [Timing(seconds, 0) for seconds in timings[-len(rivals) :]]

    def candidates(task):
        return [gpu_task.settings_of(replace(SPLIT, split_k=split)) for split in (1, 2)]

    monkeypatch.setattr(search, "timer_for", lambda device: timer)
    monkeypatch.setattr(gpu_task.GpuTask, "candidates", candidates)
    return timings


@pytest.mark.parametrize("target", ["a100", "rtx4090", "h100"])
def test_paddles_row_maps_to_the_same_tile_stages_and_split(use_file, target):
    use_file(PADDLE)
    config = kernels.gemm_config(2048, 4096, 2048, np.int8, target=target)
    assert (config.tile, config.stages, config.split_k) == ((128, 256, 64), 3, 8)
    assert config.source == "file"
    assert kernels.gemm_config(2048, 4096, 2048, "float16", target=target).source == "model"
    assert kernels.gemm_config(2048, 2048, 4096, "int8", target=target).source == "model"


@pytest.mark.parametrize("ids", ["0,0,0,0", "1,1,0,1", "634,9999,4,38", "25,32,2,24"])
@pytest.mark.parametrize("target", ["t4", "h100"])
def test_any_row_of_paddles_maps_to_a_legal_config(use_file, ids, target):
    use_file(f"16,2048,4096,21,1,0,{ids},0,0.07\n")
    for m in (1, 100_000):  # the larger leaves no room for the split's workspace
        config = kernels.gemm_config(m, 4096, 2048, "int8", target=target)
        assert config.source == "file"
        gpu_trials.plan_of(
            GemmRequest(m, 4096, 2048, "int8"), target_spec(target), {"gemm": config}
        )


@pytest.mark.parametrize("where", [{"target": "a100"}, {"device": "cpu"}])
def test_the_file_alone_warns_and_a_missing_file_is_an_error(use_file, where):
    path = use_file(PADDLE, enable_blaslt_global_search=False)
    with pytest.warns(NbopsWarning, match="FLAGS_enable_blaslt_global_search"):
        assert kernels.gemm_config(2048, 4096, 2048, "int8", **where).source == "model"
    path.unlink()
    with nbops.flags_guard(ON), pytest.raises(FileNotFoundError, match=r"best_config.*best\.csv"):
        kernels.gemm_config(2048, 4096, 2048, "int8", **where)


def test_measured_outranks_modelled_and_this_devices_row_outranks_both(use_file):
    path, origin = use_file(PADDLE), origin_of(A100)
    modelled, measured, timed = (replace(SPLIT, split_k=split) for split in (2, 3, 4))
    offline.add(path, OfflineRow.of(SMALL, modelled, 0, None, origin))
    assert (config_for(), config_for().source) == (modelled, "file")
    store(SMALL, measured)
    assert (config_for(), config_for().source) == (measured, "measured")
    offline.add(path, OfflineRow.of(SMALL, timed, 0, 1e-3, origin))
    assert (config_for(), config_for().source) == (timed, "file")


def test_a_stored_result_serves_smaller_m_but_no_other_gpu():
    store(SMALL, SPLIT)
    assert config_for(target="a100").source == "model"  # the search is off
    nbops.set_flags(ON)
    assert config_for(replace(SMALL, m=17), target="a100").source == "measured"
    assert config_for(replace(SMALL, m=33), target="a100").source == "model"
    assert config_for(target="rtx3090").source == "model"


def store_older(key, settings):
    result = Result(finished=True)
    result.add(Trial(settings, 1e-3, 3))
    results.save(key._replace(version="older"), result)


def test_a_result_of_older_kernels_stands_in_until_a_search_has_tried_it(monkeypatch):
    older = replace(SPLIT, split_k=7)
    store_older(gpu_task.key_of(SMALL, "gemm", A100), gpu_task.settings_of(older))
    nbops.set_flags(ON)
    assert config_for(target="a100") == config_for(device="emulator") == older
    assert config_for(target="rtx3090") != older
    task = gpu_task.GpuTask(SMALL, "gemm", get_device("emulator"), A100)
    assert task.candidates()[1] == gpu_task.settings_of(older)
    store(SMALL, SPLIT)
    assert config_for(target="a100") == SPLIT


@pytest.mark.parametrize("change", [{"loop": "wgmma"}, {"tile": [0, 0, 0]}, {"halo": 2}])
def test_a_result_of_other_kernels_that_these_cannot_run_is_passed_over(change):
    store_older(gpu_task.key_of(SMALL, "gemm", A100), gpu_task.settings_of(SPLIT) | change)
    nbops.set_flags(ON)
    assert config_for(target="a100").source == "model"


def test_a_result_of_older_cpu_kernels_is_a_hint_too():
    request, older = GemmRequest(256, 256, 256, "float32"), {"algorithm": "tiled", "rows": 77}
    store_older(cpu_choice.key_of(request), older)
    nbops.set_flags(ON | {"search_budget": 0})
    assert config_for(request, device="cpu") == CpuConfig(**older)
    assert cpu_choice.CpuTask(request).candidates()[1]["rows"] == 77


@pytest.mark.parametrize("change", [{"device": "rtx4090"}, {"kernel_version": "older"}])
def test_a_row_timed_elsewhere_is_tuned_again_if_that_is_possible(
    use_file, most_launches_win, change
):
    path, foreign = use_file(PADDLE, search_budget=0), replace(SPLIT, split_k=7)
    offline.add(path, OfflineRow.of(SMALL, foreign, 0, 1e-9, origin_of(A100)._replace(**change)))
    with pytest.warns(NbopsWarning, match="untimed"):
        assert config_for(device="emulator") == foreign
    assert most_launches_win == []
    with nbops.flags_guard({"search_budget": 1000}), pytest.warns(NbopsWarning, match="untimed"):
        assert config_for(device="emulator").source == "measured"


def test_a_row_that_this_gpu_cannot_run_warns_and_gives_way(use_file):
    hopper = TileConfig((128, 256, 64), (8, 1), loop="wgmma")
    offline.add(
        use_file(PADDLE), OfflineRow.of(SMALL, hopper, 0, None, origin_of(target_spec("h100")))
    )
    with pytest.warns(NbopsWarning, match="line 6: wgmma"):
        config = config_for(target="a100")
    assert (config.loop, config.tile) == ("mma", hopper.tile)


def test_flags_and_new_results_reach_a_call_that_is_already_planned(use_file, most_launches_win):
    assert launches_of_gemm() == ["gemm"]
    path = use_file(PADDLE, search_budget=0)
    assert launches_of_gemm() == ["gemm"]
    offline.add(path, OfflineRow.of(SMALL, SPLIT, 0, None, origin_of(A100)))
    assert launches_of_gemm() == ["gemm", "gemm_reduce"]
    assert most_launches_win == []


def test_a_live_search_leaves_the_callers_buffers_alone_and_runs_once(most_launches_win):
    nbops.set_flags(ON | {"search_budget": 1000})
    launches_of_gemm()
    timed = len(most_launches_win)
    assert launches_of_gemm() == ["gemm", "gemm_reduce"]
    assert len(most_launches_win) == timed > 0
    assert config_for(device="emulator").source == "measured"


def test_a_loop_that_failed_on_this_gpu_is_neither_chosen_nor_tried(use_file, monkeypatch):
    device, hopper = get_device("emulator:sm_90"), TileConfig((128, 64, 64), (8, 1), loop="wgmma")
    monkeypatch.setattr(device, "is_hardware", True)
    failures = {"wgmma": "wrong"}
    monkeypatch.setattr(self_test, "_verdict", lambda _, check: failures.get(check.config.loop))
    use_file(PADDLE, search_budget=0)
    store(SMALL, hopper, device.spec)
    assert config_for(target="h100") == hopper
    assert config_for(device=device.name).loop == "mma"
    task = gpu_task.GpuTask(SMALL, "gemm", device, device.spec)
    task.set_up()
    assert {settings["loop"] for settings in task.candidates()} == {"mma"}


def test_a_call_goes_on_if_there_is_no_memory_to_search(monkeypatch):
    def set_up(task):
        raise MemoryError

    monkeypatch.setattr(gpu_task.GpuTask, "set_up", set_up)
    with nbops.flags_guard(ON), pytest.warns(NbopsWarning, match="no memory"):
        assert config_for(device="emulator").source == "model"


def test_the_emulator_checks_the_models_choice_and_times_nothing():
    model = config_for(device="emulator")
    nbops.set_flags(ON)
    assert (config_for(device="emulator"), config_for(device="emulator").source) == (model, "model")
    result = results.load(gpu_task.key_of(SMALL, "gemm", A100))
    assert result.best.settings == gpu_task.settings_of(model)
    assert result.measured is None


def test_a_candidate_that_spills_or_skips_work_is_rejected(monkeypatch):
    device = get_device("emulator")
    arguments = Scratch(SMALL, device), "gemm", SPLIT, device, A100
    gpu_task.check(*arguments)
    with monkeypatch.context() as patch, pytest.raises(search.Rejected, match="spills"):
        patch.setattr(Code, "resources", Resources(255, 8, 8, 0))
        gpu_task.check(*arguments)
    monkeypatch.setattr(gpu_trials, "launch_all", lambda launchers, arrays: launchers[0](arrays))
    with pytest.raises(search.Rejected, match="unwritten"):
        gpu_task.check(*arguments)


def test_the_shortlist_is_varied_and_starts_with_the_default():
    request, spec = GemmRequest(4096, 4096, 4096, "float16"), target_spec("h100")
    task = gpu_task.GpuTask(request, "gemm", get_device("emulator:sm_90"), spec)
    shortlist = task.candidates()
    assert shortlist[0] == gpu_task.settings_of(config_for(request, target="h100"))
    assert {settings["loop"] for settings in shortlist} == {"mma", "wgmma"}
    assert len({tuple(settings["tile"]) for settings in shortlist}) >= 8
    assert {settings["band"] for settings in task.variants(shortlist[0])} == {1, 4, 8, 16}


def test_a_worker_compiles_what_the_search_then_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "spare_cores", lambda: 1)
    task = gpu_task.GpuTask(SMALL, "gemm", get_device("emulator"), A100)
    with nbops.flags_guard({"cache_dir": tmp_path}), workers.pool() as pool:
        pool.submit(task.compile_job(gpu_task.settings_of(SPLIT))).result()
    script = (
        "from nbops.runtime.toolchain import assembler, compiler\n"
        "del compiler.compile_ptx, assembler.assemble\n"
        "from tests.kernels.search.test_tuned_calls import *\n"
        "gpu_task.GpuTask(SMALL, 'gemm', get_device('emulator'), A100)"
        ".check(gpu_task.settings_of(SPLIT))"
    )
    environment = os.environ | {"FLAGS_cache_dir": str(tmp_path)}
    root = os.path.dirname(os.path.dirname(nbops.__file__))
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)


def test_the_fused_backward_searches_both_of_its_products():
    request = ConvRequest("fused_backward", CONV, "float16")
    given = Scratch(request, CPU).arguments
    arguments = given["grad_output"], given["weight"], given["bn"]
    options = {"stride": 2, "padding": 1, "device": "emulator"}
    plain = kernels.fused_dconv_drelu_dbn(*arguments, **options)
    keys = [gpu_task.key_of(request, name, A100) for name in ("conv2d_dgrad", "conv2d_wgrad")]
    assert not any(results.load(key).best for key in keys)
    searched = kernels.fused_dconv_drelu_dbn(*arguments, **options, exhaustive_search=True)
    assert all(results.load(key).best for key in keys)
    np.testing.assert_array_equal(searched.weight, plain.weight)


REQUESTS = [
    GemmRequest(300, 200, 50, "int8", "tt", batches=5),
    GemmRequest(300, 200, 4096, "bfloat16"),
    ConvRequest("conv2d", CONV, "float64"),
    ConvRequest("conv2d_dgrad", CONV, "float16", ("pending",)),
    ConvRequest("conv2d_wgrad", CONV, "float32"),
    ConvRequest("conv_bn", replace(CONV, c=18, k=12, groups=6), "float32", ("prologue",)),
    ConvRequest("fused_backward", replace(CONV, c=18, k=12, groups=6), "float32"),
    ConvRequest("conv_bn", CONV, "bfloat16", ("prologue",)),
    ConvRequest("fused_backward", CONV, "float16", ("bn2", "conv_input", "grad_add", "pending")),
    ConvRequest("fused_backward", CONV, "float32", ("residual",)),
]


@pytest.mark.parametrize("request_", REQUESTS, ids=str)
def test_the_sampled_reference_passes_a_whole_result_and_catches_a_wrong_edge(request_):
    scratch = Scratch(request_, CPU)
    outputs = run_on_cpu(request_, scratch.arguments, BLAS)
    scratch.verify(outputs)
    for position, output in enumerate(outputs):
        wrong = output.copy()
        wrong[(-1,) * wrong.ndim] += np.abs(output).max()
        with pytest.raises(search.Rejected, match=f"result {position}"):
            scratch.verify([wrong if other is output else other for other in outputs])
    assert gpu_trials.products_of(request_, A100)


def test_the_cpu_is_tuned_with_real_timings_and_calls_use_the_result(monkeypatch):
    a = np.random.default_rng(0).integers(-3, 4, (256, 256)).astype(np.float32)
    nbops.set_flags({"search_budget": 0.2})
    assert kernels.gemm_config(256, 256, 256, "float32", device="cpu").source == "model"
    nbops.set_flags(ON)
    np.testing.assert_array_equal(kernels.gemm(a, a), a @ a)
    assert results.load(cpu_choice.key_of(GemmRequest(256, 256, 256, "float32"))).measured
    monkeypatch.setattr(search, "search", None)
    config = kernels.gemm_config(256, 256, 256, "float32", device="cpu")
    assert (config.source, len(config.tile), config.split_k) == ("measured", 3, 1)
    np.testing.assert_array_equal(kernels.gemm(a, a, config=config), a @ a)
    assert kernels.gemm_config(8, 8, 8, "float32", device="cpu").source == "model"


def test_a_convolution_on_the_cpu_searches_when_asked():
    request = ConvRequest("conv2d", ConvGeometry(2, 32, 32, 128, 128, 1, 1), "float32")
    given = Scratch(request, CPU).arguments
    nbops.set_flags({"search_budget": 0.2})
    found = kernels.conv2d(given["x"], given["weight"], exhaustive_search=True)
    np.testing.assert_array_equal(found, given["x"] @ given["weight"][:, :, 0, 0].T)
    assert results.load(cpu_choice.key_of(request)).measured


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 8, 8, "int8"), ValueError, "m must be at least 1"),
        ((8, 8.0, 8, "int8"), TypeError, "n must be a whole number"),
        ((8, 8, 8, "int16"), TypeError, "dtype must be"),
        ((8, 8, 8, "int8", "row"), ValueError, "layout must be"),
        ((8, 8, 8, "int8", None, "b200"), ValueError, "target must be"),
        ((8, 8, 8, "int8", None, "h100", "cpu"), ValueError, "not both"),
        ((2**16, 2**16, 8, "int8"), ValueError, "fewer than 2"),
    ],
)
def test_gemm_config_names_a_bad_argument(arguments, error, message):
    kernels.gemm_config(8, 8, 8, "int8")
    with pytest.raises(error, match=message):
        kernels.gemm_config(*arguments)
