"""Plain numba.cuda, as a project has it. test_command.py runs this under ``nbops emulate``."""

import ctypes
import multiprocessing
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numba import cuda, float32
from numba.cuda import random
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv.error import CudaDriverError

import nbops
from nbops.emulator import KernelFault
from nbops.errors import DeviceError
from tests.user_kernels.sources import line_of

pytestmark = pytest.mark.filterwarnings("ignore:Grid size|Host array")
rng = np.random.default_rng(0)


@cuda.jit("void(float32[:, :], float32[:, :])", cache=True)
def doubled(x, y):
    i, j = cuda.grid(2)
    y[i, j] = 2 * x[i, j]  # fault


def test_the_device():
    device = cuda.get_current_device()
    assert cuda.is_available()
    assert (device.compute_capability, device.MULTIPROCESSOR_COUNT) == ((9, 0), 132)
    with pytest.raises(DeviceError, match="lacks the driver call cuIpcGetMemHandle"):
        cuda.device_array(4).get_ipc_handle()
    with pytest.raises(driver.CudaAPIError, match="OUT_OF_MEMORY"):
        cuda.device_array(1 << 40)


def test_views_streams_and_events():
    x, stream, (start, end) = rng.random((9, 7), "f"), cuda.stream(), (cuda.event(), cuda.event())
    start.record(stream)
    d_x, d_y = cuda.to_device(x, stream), cuda.to_device(np.zeros((7, 9), "f").T, stream)
    doubled[1, (4, 7), stream](d_x[1::2], d_y[5:])
    end.record(stream)
    end.synchronize()
    assert (d_y.copy_to_host() == np.vstack([0 * x[:5], 2 * x[1::2]])).all()
    assert start.elapsed_time(end) > 0


@pytest.mark.parametrize("allocate", [cuda.managed_array, cuda.mapped_array, cuda.pinned_array])
def test_memory_that_the_host_writes(allocate):
    x = allocate((2, 3), np.float32)
    x[:] = 3
    doubled[1, (2, 3)](x, x)
    assert (x == 6).all()


def test_what_was_never_written_is_followed_through_copies():
    first, second = (cuda.device_array((2, 3), np.float32) for _ in range(2))
    first[0].copy_to_device(np.ones(3, np.float32))
    second.copy_to_device(first)
    doubled[1, (1, 3)](second, cuda.Out(y := np.zeros((1, 3), np.float32)))
    assert (y == 2).all()
    with pytest.raises(KernelFault, match=r"unwritten: a read of x\[1, 0\]"):
        doubled[1, (2, 3)](second, first)


def test_an_index_past_one_axis_is_a_fault():
    with pytest.raises(KernelFault, match="index 4 is past axis 1, of size 4, in x") as raised:
        doubled[1, (1, 5)](*np.ones((2, 4, 4), np.float32))
    assert raised.value.source == line_of(doubled, "fault")


Pair = namedtuple("Pair", "source target")


def test_a_fault_names_the_member_of_a_tuple():
    @cuda.jit
    def added(pairs):
        pairs[0].target[0] += pairs[0].source[cuda.grid(1)]

    with pytest.raises(KernelFault, match=r"race: a write of pairs\[0\].target\[0\]"):
        added[1, 2]((Pair(np.ones(2), np.ones(1)),))


def test_a_captured_array_is_checked_by_its_name():
    table = cuda.to_device(np.arange(4.0))

    @cuda.jit
    def looked_up(y):
        y[cuda.grid(1)] = table[cuda.grid(1)]

    looked_up[1, 4](y := np.zeros(5))
    assert y.tolist() == [0, 1, 2, 3, 0]
    with pytest.raises(KernelFault, match="of size 4, in table"):
        looked_up[1, 5](y)


def test_records_reduce_vectorize_and_random_numbers():
    @cuda.jit
    def sampled(states, record):
        record.draws[cuda.grid(1)] = random.xoroshiro128p_uniform_float64(states, cuda.grid(1))

    @cuda.vectorize(["float64(float64)"], target="cuda")
    def squared(x):
        return x * x

    records = np.zeros(1, [("draws", np.float64, 70)])
    sampled[2, 35](random.create_xoroshiro128p_states(70, seed=1), records[0])
    draws = records["draws"][0]
    assert len(set(draws)) == 70
    assert 0.4 < draws.mean() < 0.6
    assert cuda.reduce(lambda a, b: a + b)(draws) == pytest.approx(draws.sum())
    assert (squared(cuda.to_device(draws)).copy_to_host() == draws**2).all()


def test_a_barrier_across_blocks():
    @cuda.jit
    def reversed_rows(x, syncs):
        i, grid = cuda.grid(1), cuda.cg.this_grid()
        for row in range(1, x.shape[0]):
            x[row, i] = x[row - 1, x.shape[1] - 1 - i] + 1
            if syncs > cuda.blockIdx.x:
                grid.sync()

    x = np.tile(np.arange(96), (4, 1))
    reversed_rows[3, 32](x, 3)
    assert (x[3] == np.arange(96)[::-1] + 3).all()
    for syncs, kind in ((0, "race"), (1, "deadlock|race")):
        with pytest.raises(KernelFault, match=kind):
            reversed_rows[3, 32](x, syncs)
    with pytest.raises(KernelFault, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        reversed_rows[132 * 32 + 1, 32](x, 3)


def test_debug_raises_numbas_exceptions():
    @cuda.jit(device=True, debug=True, opt=False)
    def twice(a):
        return 2 * a

    @cuda.jit(debug=True, opt=False)
    def divided(x):
        x[cuda.grid(1)] = twice(6) // x[cuda.grid(1)]

    with pytest.raises(ZeroDivisionError, match=r"tid=\[0, 0, 2\]"):
        divided[1, 3](np.array([1, 2, 0]))
    divided[1, 3](x := np.array([1, 2, 3]))
    assert x.tolist() == [12, 6, 4]


def test_a_linked_variable_persists():
    source = """__device__ int calls;
    extern "C" __device__ int next(int* result) { *result = ++calls; return 0; }"""
    following = cuda.declare_device("next", "int32()", link=cuda.CUSource(source))

    @cuda.jit
    def counted(y):
        y[0] = following()

    y = np.zeros(1)
    for expected in (1, 2):
        counted[1, 1](y)
        assert y[0] == expected


def test_attributes_and_assembly_are_those_of_the_code_that_ships():
    @cuda.jit(max_registers=24)
    def staged(x):
        few, tile = cuda.local.array(2, float32), cuda.shared.array(100, float32)
        few[0] = tile[cuda.threadIdx.x] = x[0]
        cuda.syncthreads()
        x[1] = few[0] + tile[x.size - 2]

    kernel = staged.specialize(x := np.ones(2, np.float32))
    kernel[1, 1](x)
    assert (kernel.get_shared_mem_per_block(), kernel.get_local_mem_per_thread()) == (400, 0)
    assert 0 < kernel.get_regs_per_thread() <= 24
    assert "nbops." not in next(iter(kernel.inspect_asm().values()))
    with pytest.raises(KernelFault, match=r"CUDA_ERROR_INVALID_VALUE.*1025"):
        kernel[1, 1025](x)


def test_a_typing_error_names_the_line():
    @cuda.jit
    def wrong(x):
        x[0] = x[0] * None  # fault

    with pytest.raises(Exception, match="at {}:{}: ".format(*line_of(wrong, "fault"))):
        wrong[1, 1](np.ones(1))


def test_cpu_tensors_pass_for_device_arrays():
    x, y = torch.rand(5, 3).T, torch.zeros(3, 5)
    doubled[1, (3, 5)](x, cuda.as_cuda_array(y))
    assert torch.equal(y, 2 * x)
    assert (cuda.as_cuda_array(y).copy_to_host() == y.numpy()).all()
    assert not (x.is_cuda or torch.cuda.is_available())


def test_nbops_own_kernels_take_device_arrays():
    d_y = cuda.device_array((2, 2), np.float32)
    nbops.kernel(doubled)[1, (2, 2)](cuda.to_device(np.ones((2, 2), np.float32)), d_y)
    doubled[1, (2, 2)](d_y, d_y)
    assert (d_y.copy_to_host() == 4).all()


def test_threads():
    def work(value):
        doubled[1, (8, 8)](x := np.full((8, 8), value, np.float32), y := np.empty_like(x))
        return y.sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == [128 * value for value in range(20)]


def allocate_in_child(failed):
    try:
        cuda.device_array(1)
    except CudaDriverError as error:
        failed.value = "before forking" in str(error)


def test_a_forked_child_cannot_use_cuda_as_on_a_gpu():
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=allocate_in_child, args=[failed := fork.Value(ctypes.c_bool)])
    child.start()
    child.join()
    assert failed.value
