"""What each release stored opens whole. A folder here holds the files that one of them wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nbops
from nbops import cli, kernels, nn
from nbops.kernels.search import cpu_choice
from nbops.tuning import results

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/offline.csv"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    shutil.copytree(request.param / "cache", tmp_path / "cache")
    with nbops.flags_guard({"cache_dir": tmp_path / "cache"}):
        yield request.param


def test_a_checkpoint_gives_the_same_logits(release):
    model = nn.ResNet((1, 1), num_classes=3, width=4)
    model.load(release / "model.safetensors")
    model.eval()
    expected = np.load(release / "model_expected.npz")
    logits = model(expected["images"]).numpy()
    np.testing.assert_allclose(logits, expected["logits"], rtol=1e-4, atol=1e-5)

    optimizer = nn.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.load_state_dict(stored := nn.load(release / "optimizer.safetensors"))
    assert optimizer.state_dict().keys() == stored.keys()
    for name, value in optimizer.state_dict().items():
        np.testing.assert_array_equal(value, stored[name])


def test_an_offline_file_is_used(release):
    file = release / "offline.csv"
    with nbops.flags_guard(
        {"enable_blaslt_global_search": True, "cublaslt_device_best_config": file}
    ):
        config = kernels.gemm_config(12, 512, 256, "float16", target="h100")
    assert (config.source, config.tile[:2]) == ("file", (16, 64))


def test_tuning_results_are_listed(release, capsys):
    assert cli.main(["cache"]) == 0
    assert capsys.readouterr().out.count("gemm float") == 4


def test_a_measured_result_is_a_hint(release, monkeypatch):
    ((key, result),) = [entry for entry in results.stored() if entry[1].measured]
    key_of = cpu_choice.key_of
    monkeypatch.setattr(cpu_choice, "key_of", lambda it: key_of(it)._replace(device=key.device))
    with nbops.flags_guard({"enable_blaslt_global_search": True, "search_budget": 0}):
        config = kernels.gemm_config(256, 256, 256, "float32", device="cpu")
    assert vars(config) == result.measured.settings | {"source": "measured"}


def test_benchmark_results_load(release, capsys):
    assert json.loads((release / "bench.json").read_text())["format"] == 1
    assert cli.main(["bench", "--load", str(release / "bench.json")]) == 0
    assert "0.88x NumPy" in capsys.readouterr().out
