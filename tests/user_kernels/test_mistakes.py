"""The mistakes that only a checked build can show: axes, local arrays and absent lanes."""

import warnings

import numpy as np
import pytest
from numba import cuda, float32

import nbops
from nbops import kernel
from nbops.emulator import KernelFault
from nbops.errors import CompileError, NbopsWarning
from tests.user_kernels.sources import line_of

ALL = 0xFFFFFFFF


def in_global(x, y, i, j):
    y[0] = x[i, j]  # fault


def in_shared(x, y, i, j):
    tile = cuda.shared.array((4, 4), float32)
    for k in range(16):
        tile[k // 4, k % 4] = x[k // 4, k % 4]
    y[0] = tile[i, j]  # fault


def in_local(x, y, i, j):
    few = cuda.local.array((4, 4), float32)
    for k in range(16):
        few[k // 4, k % 4] = x[k // 4, k % 4]
    y[0] = few[i, j]  # fault


def in_a_row(x, y, i, j):
    y[0] = x[i][j]  # fault


def in_an_atomic(x, y, i, j):
    y[0] = cuda.atomic.add(x, (i, j), 0)  # fault


@cuda.jit("float32(float32[:, ::1], int64, int64)", device=True)
def element(x, i, j):
    return x[i, j]  # fault


def in_a_declared_function(x, y, i, j):
    y[0] = element(x, i, j)


INDEXERS = [
    (in_global, in_global, "in x"),
    (in_shared, in_shared, "in the shared array tile"),
    (in_local, in_local, "in the local array few"),
    (in_a_row, in_a_row, "in x"),
    (in_an_atomic, in_an_atomic, "in x"),
    (in_a_declared_function, element, "in x"),
]


@pytest.mark.parametrize(("function", "at", "array"), INDEXERS)
def test_an_index_past_one_axis_warns_or_with_strict_is_a_fault(function, at, array):
    x, y = np.arange(16, dtype=np.float32).reshape(4, 4), np.zeros(1, np.float32)
    lenient, strict = (kernel(function, "emulator", strict=s)[1, 1] for s in (False, True))
    strict(x, y, -1, -4)
    assert y[0] == 12
    for i, j, lands_on in ((0, 5, 5), (2, -5, 7)):
        words = f"index {j} is past axis ., of size 4, {array}"
        with pytest.warns(NbopsWarning, match=words) as caught:
            lenient(x, y, i, j)
        assert y[0] == lands_on
        assert (caught[0].filename, caught[0].lineno) == line_of(at, "fault")
        with pytest.raises(KernelFault, match=words) as raised:
            strict(x, y, i, j)
        assert (raised.value.kind, raised.value.source) == ("out-of-bounds", line_of(at, "fault"))
    with warnings.catch_warnings(action="error"), pytest.raises(KernelFault, match="out-of-bounds"):
        lenient(x, y, 3, 4)


def test_slices_may_be_empty_or_too_long():
    def edges(x, y):
        y[0] = x[1, 4:].size + x[1:99, 3].size + x[..., 0].size

    kernel(edges, "emulator", strict=True)[1, 1](np.zeros((4, 4)), y := np.zeros(1))
    assert y[0] == 7


def test_an_index_that_lands_between_the_elements_of_a_view():
    x, y = np.zeros((4, 8), np.float32)[:, :4], np.zeros(1, np.float32)
    with pytest.raises(KernelFault, match="index 5 is past axis 1"):
        kernel(in_global, "emulator", strict=True)[1, 1](x, y, 0, 5)


def test_counts_are_those_of_the_code_that_ships(capsys):
    def doubled(x):
        few = cuda.local.array(1, float32)
        few[0] = x[cuda.grid(1)]
        x[cuda.grid(1)] = 2 * few[0]
        if cuda.grid(1) == 0:
            print("once")

    launch_on, x = kernel(doubled, "emulator")[1, 32], np.ones(32, np.float32)
    with nbops.profile() as launched:
        launch_on(x)
    (launch,) = launched.launches
    assert (x == 2).all()
    assert capsys.readouterr().out == "once\n"
    assert launch.ptx == launch_on.inspect(x, arch="sm_80").ptx
    assert launch.report.footprint_bytes == 256
    assert not [name for name in launch.report.instructions if name.startswith("nbops")]


def into_the_next_local_array(x, y):
    first, second = cuda.local.array(4, float32), cuda.local.array(4, float32)
    for i in range(4):
        first[i] = second[i] = x[i]
    first[4] = 7  # fault
    y[0] = first[x.size % 4] + second[x.size % 4]


def never_zeroed(x, y):
    sums = cuda.local.array(2, float32)
    sums[0] += x[0]  # first
    y[cuda.grid(1)] = sums[0]  # fault


def half_filled(x, y):
    few = cuda.local.array(4, float32)
    few[0] = few[1] = x[0]
    value = few[cuda.grid(1) % 4]  # first
    if value > 0:  # fault
        cuda.atomic.add(y, 0, 1)


def sum_in_a_partial_warp(x, y):
    total = x[cuda.grid(1)]
    for level in range(5):
        total += cuda.shfl_down_sync(ALL, total, 16 >> level)  # first
    if cuda.laneid == 0:
        y[cuda.threadIdx.x // 32] = total  # fault


def from_a_lane_outside_the_mask(x, y):
    t = cuda.grid(1)
    if t < 16:
        source = cuda.shfl_sync(0xFFFF, t, 20)  # first
        y[t] = x[source]  # fault


def through_a_local_array(x, y):
    t, few = cuda.grid(1), cuda.local.array(2, np.float64)
    few[t % 2] = cuda.shfl_xor_sync(ALL, np.float64(x[t]), 16)  # first
    y[t] = few[t % 2]  # fault


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (into_the_next_local_array, "out-of-bounds", "of size 4, in the local array first"),
        (never_zeroed, "unwritten", "the local array sums"),
        (half_filled, "unwritten", "thread 2 of block 0 and 23 more"),
        (sum_in_a_partial_warp, "absent-lane", "in thread 32 of block 0\n"),
        (from_a_lane_outside_the_mask, "absent-lane", "thread 0 of block 0 and 15 more"),
        (through_a_local_array, "absent-lane", "thread 32 of block 0 and 15 more"),
    ],
)
def test_a_mistake_is_a_fault_at_its_use(function, kind, words):
    x, y = np.ones(48, np.float32), np.zeros(48, np.float32)
    with pytest.raises(KernelFault, match=words) as raised:
        kernel(function, "emulator")[1, 48](x, y)
    assert (raised.value.kind, raised.value.source) == (kind, line_of(function, "fault"))
    if kind != "out-of-bounds":
        assert "{}:{}: ".format(*line_of(function, "first")) in str(raised.value)


def guarded_sum(x, y):
    t, total = cuda.grid(1), x[cuda.grid(1)]
    for level in range(5):
        other = cuda.shfl_down_sync(ALL, total, 16 >> level)
        if t + (16 >> level) < x.size:
            total += other
    if cuda.laneid == 0:
        y[t // 32] = total


def sum_of_the_lanes_that_matter(x, y):
    t, total = cuda.grid(1), x[cuda.grid(1)]
    for level in range(5 - t // 32):
        total += cuda.shfl_down_sync(ALL, total, 1 << level)
    if cuda.laneid == 0:
        y[t // 32] = total


def counted_under_a_condition(x, y):
    t, few = cuda.grid(1), cuda.local.array(2, float32)
    few[0] = x[t]
    other, kept = cuda.shfl_down_sync(ALL, x[t], 16), few[t % 2]
    is_counted = ((t < 16) & (other > 0)) | ((t >= 16) & (t % 2 == 0) & (kept > 0))
    if is_counted:
        cuda.atomic.add(y, t // 32, 1 + (t >= 16))


@pytest.mark.parametrize(
    "function", [guarded_sum, sum_of_the_lanes_that_matter, counted_under_a_condition]
)
def test_an_undefined_value_that_is_not_used_is_no_fault(function):
    kernel(function, "emulator")[1, 48](np.ones(48, np.float32), y := np.zeros(2, np.float32))
    assert y.tolist() == [32, 16]


@cuda.jit(device=True)
def misspelt(x):
    return x.sise  # fault


def no_such_product(x):
    x[0] = x[0] * None  # fault


def no_such_name(x):
    x[0] = nowhere  # noqa: F821  # fault


def no_such_ufunc(x):
    x[0] = np.cbrt(x[0])  # fault


def in_a_device_function(x):
    x[0] = misspelt(x)


@pytest.mark.parametrize(
    "function", [no_such_product, no_such_name, no_such_ufunc, in_a_device_function]
)
def test_a_typing_error_starts_with_the_users_line(function):
    with pytest.raises(CompileError) as raised:
        kernel(function, "emulator")[1, 1](np.ones(1))
    place = line_of(misspelt if function is in_a_device_function else function, "fault")
    assert "at {}:{}: ".format(*place) in str(raised.value).splitlines()[0]
