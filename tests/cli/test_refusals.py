"""Bad or huge input, and a full disk, end a command with one line and status 2."""

import copy
import functools
import json
import operator
import resource
import shlex
from pathlib import Path

import pytest

import nbops
from nbops.cli import doctor
from nbops.runtime.cache import store
from tests.cli.test_bench import saved
from tests.cli.test_tune import run, save


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(capsys, *words):
    assert run(*words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune gemm 2000000,2000000 --m 64 --device cpu", "half of this machine's memory"),
        ("tune resnet50 --batch 2000000000 --device cpu", "half of this machine's memory"),
        ("tune resnet50 --batch 2000000000 --target h100", "2**31"),
        ("tune gemm 8,8 --m 0 --device cpu", "whole number"),
        ("tune gemm 8,8 --m 8 --target h100 -o .", "plain file"),
        ("bench --batch 99999999999", "at most"),
        ("bench --load /dev/zero", "larger than 16 MiB"),
        ("bench --load nested.json", "nested too deeply"),
        ("bench --compare nested.json", "nested too deeply"),
        ("bench --load long.json", "over 2000 rows"),
        ("cache trim", "invalid choice"),
    ],
)
def test_bad_input(words, message, capsys):
    Path("nested.json").write_text("[" * 100_000)
    table = dict.fromkeys(("suite", "title", "device", "dtype"), "") | {"rows": []}
    Path("long.json").write_text(json.dumps({"format": 1, "tables": [table] * 2001}))
    assert message in refusal(capsys, *words.split())


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("wrong", [None, "", 10**400, 1e-320, -1, [""], {"a": []}], ids=range(7))
def test_results_with_any_one_value_changed(wrong, tmp_path, capsys):
    good = saved(tmp_path / "good.json")
    document = json.loads(Path(good).read_text())
    for *parents, key in list(places(document))[1:]:
        changed = copy.deepcopy(document)
        functools.reduce(operator.getitem, parents, changed)[key] = wrong
        Path("bad.json").write_text(json.dumps(changed))
        status = run("bench", "--load", "bad.json", "--compare", good)
        assert capsys.readouterr().err.count("\n") == (status == 2), (*parents, key)


def test_a_nested_cache_entry_is_damaged(tmp_path, capsys):
    (tmp_path / "tuning").mkdir()
    (tmp_path / "tuning" / "entry.json").write_text("[" * 100_000)
    with nbops.flags_guard({"cache_dir": tmp_path}):
        assert run("cache") == 0
    assert capsys.readouterr().out.startswith("0 tuning results")


def with_no_room(function, *args):
    """As under ``ulimit -f 0``."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        return function(*args)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "words",
    [
        "tune gemm 512,512 --m 64 --device cpu --budget 0",
        "tune gemm 64,64 --m 8 --target h100 -o best.csv",
        "tune resnet50 --target h100",
        "cache merge theirs",
        "bench gemm --quick --json out.json",
    ],
)
def test_nothing_can_be_stored(words, tmp_path, capsys):
    save(tmp_path / "theirs", "problem", 1e-3)
    with nbops.flags_guard({"cache_dir": tmp_path / "mine"}):
        assert "cannot write" in with_no_room(refusal, capsys, *words.split())


def test_the_doctor_sees_that_nothing_can_be_stored(tmp_path):
    with nbops.flags_guard({"cache_dir": tmp_path}):
        (finding,) = with_no_room(list, doctor._cache())
    assert finding.state == "BROKEN"


@pytest.mark.filterwarnings("ignore:cannot write")
def test_the_disk_fills_up_during_a_search(tmp_path, capsys, monkeypatch):
    full = functools.partial(with_no_room, store.write_atomically)
    monkeypatch.setattr(store, "write_atomically", full)
    with nbops.flags_guard({"cache_dir": tmp_path}):
        monkeypatch.setattr("nbops.kernels.search.cpu_choice.CpuTask.set_up", lambda task: None)
        monkeypatch.setattr("nbops.kernels.search.cpu_choice.CpuTask.check", lambda *_: None)
        words = "tune gemm 512,512 --m 64 --device cpu --budget 0"
        assert "could not be stored" in refusal(capsys, *words.split())


def test_the_printed_settings_can_be_pasted(capsys):
    path = "my results/it's $best.csv"
    assert (
        run(
            "tune", "gemm", "4096,6144", "--m", 4, "--dtype", "int8", "--target", "h100", "-o", path
        )
        == 0
    )
    assert shlex.split(capsys.readouterr().out)[-1] == f"FLAGS_cublaslt_device_best_config={path}"
