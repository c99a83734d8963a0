"""Which edits change which cache key, tried on a copy of the package."""

import importlib.util
import os
import shutil
import time
from pathlib import Path

import pytest

import nbops
from nbops.runtime.cache import store

GPU, CPU = "nbops.kernels.cuda.device", "nbops.kernels.cpu.native"


@pytest.fixture
def package(tmp_path):
    skip = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(nbops.__file__).parent, tmp_path / "nbops", ignore=skip)


def started_on(package):
    """Its ``version`` module, as a new process would load it."""
    spec = importlib.util.spec_from_file_location("copied_version", package / "version.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def keys(package):
    version = started_on(package)
    tuning = {name: version.device_code_version(name) for name in (GPU, CPU)}
    return {"code": version.source_version(), **tuning}


def test_compiled_code_follows_every_file_and_tuning_only_device_code(package):
    edits = [
        ("kernels/cuda/host/plan.py", "x = 1", set()),
        ("runtime/toolchain/compiler.py", "x = 1", set()),
        ("kernels/cuda/device/loaders.py", '# a comment\n"""And prose."""', set()),
        ("kernels/cuda/device/loaders.py", "x = 1", {GPU}),
        ("kernels/isa/hopper.py", "x = 1", {GPU}),
        ("kernels/cpu/native/loaders.py", "x = 1", {CPU}),
    ]
    before = keys(package)
    for file, added, tuning in edits:
        (package / file).write_text(f"{(package / file).read_text()}{added}\n")
        after = keys(package)
        assert {name for name in after if after[name] != before[name]} == {"code", *tuning}, file
        before = after


def test_a_process_whose_source_was_edited_under_it_stores_no_code(package, tmp_path, monkeypatch):
    version = started_on(package)
    for name in ("source_version", "was_edited"):
        monkeypatch.setattr(store, name, getattr(version, name))
    codes = store.Store("code", 1, tmp_path)
    assert codes.compiled("first", lambda: "a") == codes.compiled("first", lambda: "b") == "a"
    os.utime(package / "dtypes.py", (time.time(),) * 2)
    assert codes.compiled("second", lambda: "c") == "c"
    assert len(codes.files()) == 1
