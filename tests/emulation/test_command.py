"""``nbops emulate``, ``pytest --emulate`` and ``nbops.emulate``. Each changes its process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nbops import cli
from nbops.runtime.toolchain import compiler

ROOT = Path(__file__).parents[2]

KERNELS = """\
import os, warnings
import numpy as np
from numba import cuda
warnings.simplefilter("ignore")
STEP = int(os.environ.get("STEP", 1))

@cuda.jit(device=True)
def stepped(value):
    return value + STEP

@cuda.jit
def faulty(x, y):
    i = cuda.grid(1)
    y[0] = i
    x[i] = stepped(x[i])

def launch():
    faulty[1, 5](x := np.zeros(4), np.zeros(1))
    return x.tolist()
"""
PARENT = """\
import subprocess, sys
from kernels import launch
print(launch(), launch())
subprocess.run([sys.executable, "-c", "from kernels import launch; launch()"], check=True)
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my prøject")
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "parent.py").write_text(PARENT)
    (folder / "known.txt").write_text("race kernels.py:14  # any thread's value will do\n")
    (folder / "all.txt").write_text("* kernels.py\n")
    return folder


def python(folder, *words, **environment):
    command, variables = [sys.executable, *map(str, words)], os.environ | environment
    del variables["PYTEST_CURRENT_TEST"]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def emulate(folder, *words, **environment):
    return python(folder, "-m", "nbops", "emulate", *words, **environment)


def test_numbas_features():
    tests = Path(__file__).with_name("under_emulation.py")
    pytest_words = "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", tests
    finished = emulate(ROOT, "--arch", "sm_90", "--cpu-tensors", sys.executable, *pytest_words)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "skipped" not in finished.stdout


def test_keep_going_counts_each_fault_over_all_processes(project):
    options = "--keep-going", "--suppress", "known.txt", "--json", "faults.json"
    finished = emulate(project, *options, "parent.py", 0)
    assert (finished.returncode, finished.stdout) == (1, f"{[1.0] * 4} {[1.0] * 4}\n")
    assert finished.stderr == (
        "out-of-bounds: index 4 is past axis 0, of size 4, in x\n"
        f"  at {project / 'kernels.py'}:15: x[i] = stepped(x[i])\n"
        "  in thread 4 of block 0\n"
        "  of kernel faulty\n"
        "  in 3 launches\n"
        "  to suppress: out-of-bounds kernels.py:15\n\n"
        "nbops emulate: 3 launches on an emulated sm_80: 1 fault, and 1 suppressed\n"
    )
    saved = json.loads((project / "faults.json").read_text())
    assert (saved["format"], saved["arch"], saved["launches"]) == (1, "sm_80", 3)
    found = [(x["kind"], x["line"], x["count"], x["suppressed"]) for x in saved["faults"]]
    assert found == [("race", 14, 3, True), ("out-of-bounds", 15, 3, False)]


def test_with_all_suppressed_the_status_is_the_commands(project):
    finished = emulate(project, "--keep-going", "--suppress", "all.txt", "parent.py", 7, STEP="2")
    assert (finished.returncode, finished.stdout) == (7, f"{[2.0] * 4} {[2.0] * 4}\n")


def test_in_a_notebook(project):
    cells = """
import nbops, kernels
emulation = nbops.emulate(suppress="known.txt")
try:
    kernels.launch()
except nbops.emulator.KernelFault as fault:
    print(fault.kind)
nbops.emulate(keep_going=True)
print(kernels.launch(), [(x.kind, x.count) for x in emulation.faults])
print("define" in "".join(kernels.stepped.inspect_llvm().values()))
try:
    nbops.emulate("sm_90")
except nbops.errors.DeviceError as error:
    print(str(error).partition(":")[0])
"""
    for _ in ("compiling", "from the cache"):
        finished = python(project, "-c", cells, STEP="3")
        assert finished.stdout.splitlines() == [
            "out-of-bounds",
            f"{[3.0] * 4} [('race', 2), ('out-of-bounds', 2)]",
            "True",
            "numba.cuda has an emulated sm_80 already",
        ], finished.stderr
        assert finished.stderr.endswith("2 launches on an emulated sm_80: 2 faults\n")


def test_a_global_that_changes_after_a_compile_does_not_poison_the_cache(tmp_path):
    (tmp_path / "late.py").write_text("""
import sys, numpy as np
from numba import cuda
VALUE = int(sys.argv[1])
frozen = cuda.jit("int64()", device=True)(lambda: VALUE)
VALUE = 2
@cuda.jit
def store(x):
    x[0] = frozen()
store[1, 1](x := np.zeros(1, int))
print(x)
""")
    assert [emulate(tmp_path, "late.py", value).stdout for value in (1, 2)] == ["[1]\n", "[2]\n"]


def test_pytest_on_several_processes(project):
    (project / "conftest.py").write_text("from numba import cuda\nassert cuda.is_available()\n")
    (project / "test_it.py").write_text("import kernels\ndef test_it():\n    kernels.launch()\n")
    options = "--emulate-keep-going", "--emulate-json", "pytest.json", "-n", "1"
    finished = python(project, "-m", "pytest", *options)
    assert finished.returncode == 1
    for words in ("1 passed", "in 1 launch, first in test_it.py::test_it", "sm_80: 2 faults"):
        assert words in finished.stdout
    assert len(json.loads((project / "pytest.json").read_text())["faults"]) == 2


def test_other_programs_start_as_they_always_do(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    program = "import sys; print({'numba', 'nbops'} & {*sys.modules}); sys.exit(3)"
    assert cli.main(["emulate", "--", sys.executable, "-c", program]) == 3
    summary = "nbops emulate: no launches on an emulated sm_80: no faults\n"
    assert tuple(capfd.readouterr()) == ("theirs\nset()\n", summary)


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ([], {}, "name a command"),
        (["no-such-program"], {}, "there is no program called 'no-such-program'"),
        (["--arch", "sm_61", "python"], {}, "needs 7.5 or later"),
        (["--suppress", "absent.txt", "python"], {}, "absent.txt"),
        (["--json", "/proc/faults.json", "python"], {}, "/proc/faults.json"),
        (["python"], {"NUMBA_ENABLE_CUDASIM": "1"}, "simulator would run instead"),
    ],
)
def test_bad_input(words, variables, message, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["emulate", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("version", ["0.30.3", "0.31.0", "1.0.0rc1"])
def test_other_versions_of_numba_cuda_are_refused(version, monkeypatch, capsys):
    monkeypatch.setattr(compiler, "installed_versions", lambda *_: {"numba-cuda": version})
    assert cli.main(["emulate", "python"]) == 2
    assert f"needs numba-cuda>=0.30.4,<0.31, not {version}" in capsys.readouterr().err
