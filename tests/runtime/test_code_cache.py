import json
import os
import subprocess
import sys

import numpy as np
import pytest

import nbops
from nbops.errors import CompileError, NbopsWarning
from nbops.runtime.cache.fingerprint import fingerprint
from nbops.runtime.cache.store import Store
from nbops.runtime.toolchain.code import Code, cached_code

PROGRAM = """
import numpy as np
{prelude}
from nbops import kernels
x, one = np.arange(-4.0, 4), np.ones(8)
assert kernels.fused_scale_bias_add_relu(x, one, one, device="emulator").sum() == 10
"""


def test_a_cold_process_needs_no_row_stack_and_a_warm_one_compiles_nothing(tmp_path):
    as_numpy_2_5 = "vars(np).pop('row_stack', None)"
    no_compiler = "from nbops.runtime.toolchain import compiler; del compiler.compile_ptx"
    for prelude in (as_numpy_2_5, no_compiler):
        command = [sys.executable, "-c", PROGRAM.format(prelude=prelude)]
        environment = os.environ | {"FLAGS_cache_dir": str(tmp_path)}
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr


def test_code_is_keyed_on_name_target_and_identity(tmp_path):
    made = iter("abcd")
    keys = [("k", "sm_80", 1), ("k", "sm_89", 1), ("k", "sm_80", 2), ("j", "sm_80", 1)]
    with nbops.flags_guard({"cache_dir": tmp_path}):
        found = [cached_code(*key, lambda: next(made)).ptx for key in keys * 2]
    assert "".join(found) == "abcdabcd"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: b"\xff\xfe" + data,
        lambda data: b"[1]",
        lambda data: data.replace(b"value to keep", b"value to kelp"),
        lambda data: json.dumps(json.loads(data) | {"format": 2}).encode(),
    ],
)
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    store = Store("things", 1, tmp_path)
    store.put(["key"], "value to keep")
    assert store.get(["key"]) == "value to keep"
    (path,) = store.files()
    path.write_bytes(damage(path.read_bytes()))
    assert store.get(["key"]) is None
    assert list(store.items()) == []


def test_an_unwritable_folder_warns_once(tmp_path, recwarn):
    (tmp_path / "file").touch()
    store = Store("things", 1, tmp_path / "file")
    store.put("a", 1)
    store.put("b", 2)
    assert [warning.category for warning in recwarn] == [NbopsWarning]
    assert store.get("a") is None


def test_a_fingerprint_follows_what_numba_would_freeze():
    def define(slope=1, table=(1, 2), helper="x"):
        scope = {"__name__": "user", "TABLE": np.array(table)}
        exec(f"def helper(x): return {helper}", scope)
        exec("def make(slope): return lambda x: slope * helper(x) + TABLE[0]", scope)
        return fingerprint(scope["make"](slope))

    assert define() == define()
    assert len({define(), define(slope=2), define(table=(1, 3)), define(helper="-x")}) == 4


def test_ptx_labelled_newer_than_the_linker_still_assembles():
    ptx = ".version 99.0\n.target sm_80\n.address_size 64\n.visible .entry k() { ret; }"
    assert Code("k", "sm_80", ptx).cubin.startswith(b"\x7fELF")
    with pytest.raises(CompileError, match="does not assemble"):
        _ = Code("k", "sm_80", ptx.replace("ret;", "nonsense;")).cubin
