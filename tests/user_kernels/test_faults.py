"""A planted bug of each kind is reported at its Python line."""

import linecache
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda, float32

import nbops
from nbops import isa
from nbops.emulator import KernelFault
from tests.user_kernels.sources import line_of


def past_the_end(x, y):
    i = cuda.grid(1)
    y[i] = x[i + 1]  # fault


def past_a_shared_array(x, y):
    tile = cuda.shared.array((4, 8), float32)
    tile[cuda.threadIdx.x // 8, cuda.threadIdx.x % 8] = x[0]  # fault
    y[cuda.threadIdx.x] = tile[0, 0]


def past_a_local_array(x, y):
    few = cuda.local.array(4, float32)
    for i in range(x.size):
        few[i] = x[i]  # fault
    y[cuda.grid(1)] = few[x.size % 4]


def no_barrier(x, y):
    staged = cuda.shared.array((2, 32), float32)
    t = cuda.threadIdx.x
    staged[t // 32, t % 32] = x[t]  # first
    y[t] = staged[1 - t // 32, t % 32]  # fault


def no_second_barrier(x, y):
    staged = cuda.shared.array(64, float32)
    t = cuda.threadIdx.x
    for turn in range(x.size // 32):
        staged[t] = x[t] + turn  # fault
        cuda.syncthreads()
        y[t] += staged[63 - t]  # first


def no_warp_barrier(x, y):
    staged = cuda.shared.array(64, float32)
    t = cuda.threadIdx.x
    staged[t] = x[t]  # first
    y[t] = staged[t ^ 1]  # fault


def no_atomic(x, y):
    y[0] += x[cuda.grid(1)]  # fault


def never_filled(x, y):
    staged = cuda.shared.array(64, float32)
    t = cuda.threadIdx.x
    if t < 60:
        staged[t] = x[t]
    cuda.syncthreads()
    y[t] = staged[63 - t]  # fault


def split_barrier(x, y):
    t = cuda.threadIdx.x
    if t < 16:
        cuda.syncthreads()  # fault
        y[t] = 1
    else:
        y[t] = cuda.shfl_sync(0xFFFFFFFF, x[t], 0)


def unaligned_copy(x, y):
    staged = cuda.shared.array(256, float32, alignment=16)
    isa.cp_async(staged, 4 * cuda.threadIdx.x, x, 1)  # fault
    isa.cp_async_commit()
    isa.cp_async_wait(0)


def no_wait(x, y):
    staged = cuda.shared.array(256, float32, alignment=16)
    t = cuda.threadIdx.x
    isa.cp_async(staged, 4 * t, x, 0)  # first
    isa.cp_async_commit()
    y[t] = staged[4 * t]  # fault


@cuda.jit(debug=True, opt=False)
def raising(x, y):
    i = cuda.grid(1)
    if x[i] >= 40:
        raise ValueError("too large")  # fault
    y[i] = x[i]


def with_half_arithmetic(x, y):
    i = cuda.grid(1)
    half = np.float16(x[i])
    y[i + 1] = half * half  # fault


PLANTED = [
    (past_the_end, "out-of-bounds", "at byte 256 of x, which has 256 bytes", "thread 63 of"),
    (past_a_shared_array, "out-of-bounds", "element 32 of the shared array tile", "and 31 more"),
    (
        past_a_local_array,
        "out-of-bounds",
        "index 4 is past axis 0, of size 4, in the local array few",
        "thread 0 of block 0",
    ),
    (no_barrier, "race", "staged[1, 0], which was written by thread 32", "in thread 0 of"),
    (no_second_barrier, "race", "staged[63], which was read by thread 0", "in thread 63 of"),
    (no_warp_barrier, "race", "staged[1], which was written by thread 1", "in thread 0 of"),
    (no_atomic, "race", "y[0]", "thread"),
    (never_filled, "unwritten", "staged[63]", "thread 0 of block 0 and 3 more"),
    (split_barrier, "deadlock", "waiting", "thread 16 of block 0"),
    (unaligned_copy, "misaligned", "16-byte read of x", "thread 0 of"),
    (no_wait, "missing-wait", "staged[0]", "thread 0 of"),
    (raising, "trap", "too large", "thread 40 of block 0 and 23 more"),
    (with_half_arithmetic, "out-of-bounds", "of y", "thread 63 of"),
]


def fault_of(function, *args, threads=64):
    with pytest.raises(KernelFault) as raised:
        nbops.kernel(function, "emulator")[1, threads](*args)
    return raised.value


def data():
    return np.arange(64, dtype=np.float32), np.zeros(64, np.float32)


@pytest.mark.parametrize("case", PLANTED, ids=lambda case: case[0].__name__)
def test_a_fault_names_its_line_threads_and_array(case):
    function, kind, what, who = case
    fault = fault_of(function, *data())
    place = line_of(function, "fault")
    assert fault.kind == kind
    assert kind == "deadlock" or fault.source == place
    for expected in (what, who, "{}:{}: ".format(*place), linecache.getline(*place).strip()):
        assert expected in str(fault)
    assert "PTX" not in str(fault)


@pytest.mark.parametrize("function", [no_barrier, no_second_barrier, no_warp_barrier, no_wait])
def test_a_race_shows_the_other_line_too(function):
    assert "{}:{}: ".format(*line_of(function, "first")) in str(fault_of(function, *data()))


def test_a_race_between_blocks():
    with pytest.raises(KernelFault, match=r"(?s)race: .* y\[0\].* block 1") as raised:
        nbops.kernel(no_atomic, "emulator")[2, 1](*data())
    assert raised.value.source == line_of(no_atomic, "fault")


def increment(x, y):
    y[cuda.grid(1)] += x[0]  # fault


def test_a_write_to_a_read_only_array():
    x, y = data()
    y.flags.writeable = False
    fault = fault_of(increment, x + 1, y)
    assert (fault.kind, fault.source) == ("read-only", line_of(increment, "fault"))
    assert not y.any()


def test_a_read_of_an_output_that_nothing_wrote():
    def forward(x, cleared):
        y = nbops.empty_like(x)
        y[:cleared] = 0
        nbops.kernel(increment)[1, 64](x, y)
        return y

    op, x = (
        nbops.define_op("broadcast_first", forward),
        nbops.tensor(data()[0] + 1, device="emulator"),
    )
    assert (op(x, 64).numpy() == 1).all()
    with pytest.raises(KernelFault, match=r"unwritten: a read of y\[60\]") as raised:
        op(x, 60)
    assert raised.value.source == line_of(increment, "fault")


def test_a_launch_that_a_gpu_would_refuse():
    assert fault_of(increment, *data(), threads=1025).kind == "launch"


def test_a_loop_that_never_ends(monkeypatch):
    def spin(x, y):
        while x[0] == 0:  # loop
            cuda.atomic.add(y, 0, 1)  # body

    monkeypatch.setattr("nbops.runtime.devices.emulator_device.MAX_STEPS", 1000)
    fault = fault_of(spin, *data())
    assert fault.kind == "runaway"
    assert fault.source in (line_of(spin, "loop"), line_of(spin, "body"))


@cuda.jit(device=True)
def neighbour(x, i):
    return x[i + 1]  # fault


def test_a_device_function_shows_its_own_line():
    def shift(x, y):
        y[cuda.grid(1)] = neighbour(x, cuda.grid(1))

    assert fault_of(shift, *data()).source == line_of(neighbour, "fault")
    assert not neighbour.targetoptions["lineinfo"]


CELL = """\
from numba import cuda
def shift(x, y):
    i = cuda.grid(1)
    y[i] = x[i + 1]
"""


@pytest.mark.parametrize("name", ["<ipython-input-3-5f1c>", "/tmp/ipykernel_1/résumé 2.py"])
def test_a_notebook_cell(name, monkeypatch):
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    namespace = {"__name__": "__main__"}
    exec(compile(CELL, name, "exec"), namespace)
    fault = fault_of(namespace["shift"], *data())
    assert fault.source == (name, 4)
    assert f"{name}:4: y[i] = x[i + 1]" in str(fault)

    # The cell is edited and run again. Its name, its function's name and its lines stay.
    exec(compile(CELL.replace("i + 1", "i - 1"), name, "exec"), namespace)
    x, y = data()
    nbops.kernel(namespace["shift"], "emulator")[1, 64](x, y)
    assert (y == np.roll(x, 1)).all()


def test_source_that_is_nowhere():
    namespace = {}
    exec(CELL, namespace)
    assert fault_of(namespace["shift"], *data()).source == ("<string>", 4)


def test_the_prompt(tmp_path):
    typed = f"""{CELL}
import numpy as np, nbops
k, x, y = nbops.kernel(shift), np.arange(5.0), np.zeros(4)
k[1, 4](x, y); k[1, 4](x, y); print(y, k.device)
nbops.kernel(shift, "emulator")[1, 4](x[:4], y)
"""
    command = [sys.executable, "-i"]
    session = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, text=True)
    assert "[1. 2. 3. 4.]" in session.stdout
    assert session.stderr.count("nbops: ") == 1
    assert ("emulator" in session.stdout) == ("no GPU" in session.stderr)
    assert "out-of-bounds" in session.stderr
    assert "at <stdin>:3" in session.stderr or "at <stdin>-" in session.stderr
