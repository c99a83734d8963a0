"""The cuda device through real CuPy: streams, threads, two GPUs and other libraries' arrays."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbops
from nbops import kernels
from nbops.errors import DeviceError
from nbops.kernels.cuda.config import TileConfig
from nbops.runtime import timer
from nbops.runtime.devices import cuda_device, get_device, has_gpu
from tests.kernels.reference import misaligned, placed

H100 = {
    "name": b"NVIDIA H100 80GB HBM3",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 132,
    "sharedMemPerBlockOptin": 232448,
    "maxThreadsPerMultiProcessor": 2048,
    "l2CacheSize": 50 << 20,
}


def small_integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float16)


def product(a, b):
    return a.astype(int) @ b.astype(int)


@pytest.mark.parametrize(
    "config",
    [TileConfig((64, 64, 32), split_k=2), TileConfig((128, 64, 64), (8, 1), loop="wgmma")],
    ids=str,
)
def test_each_call_launches_on_its_own_arrays_and_the_current_stream(machine, config):
    import cupy

    for seed, stream in enumerate([cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]):
        a, b = small_integers(40, 136, seed=seed), small_integers(136, 72, seed=seed)
        with stream, nbops.profile() as profile:
            out = kernels.gemm(cupy.asarray(a) + 1, cupy.asarray(b), config=config)
            queued = len(machine.launches)
            assert_array_equal(out.get(), product(a + 1, b))
        assert "gemm" in machine.launches[queued:]  # so the call itself did not wait for it
        assert (profile.launches[0].device, profile.launches[0].report) == ("cuda:0", None)


def test_the_emulated_gpu_shows_a_missing_wait_and_a_bad_address(machine):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(4) + 6
    assert not (x.get() == 6).any()
    stream.synchronize()
    assert (x.get() == 6).all()
    cupy.ndarray(4, np.float32, x.data + 1).fill(0.5)
    with pytest.raises(RuntimeError, match="misaligned"):
        x.get()


def test_a_new_thread_can_launch(gpu):
    a = gpu.asarray(small_integers(16, 16))
    out = kernels.gemm(a, a)
    out.fill(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernels.gemm, a, a, out=out).result()
    assert_array_equal(out.get(), product(a.get(), a.get()))


def test_a_side_stream_gives_back_the_one_that_the_caller_chose(gpu):
    cuda = gpu.xp.cuda
    chosen = cuda.Stream().use()
    try:
        with pytest.raises(KeyError), gpu.side_stream():
            assert cuda.get_current_stream() != chosen
            raise KeyError
        assert cuda.get_current_stream() == chosen
    finally:
        cuda.Stream.null.use()


def test_a_call_runs_on_the_gpu_of_its_arrays(machine):
    a = small_integers(16, 16)
    out = kernels.gemm(*map(get_device("cuda:1").asarray, (a, a)))
    assert (out.device.id, get_device("cuda").index) == (1, 0)
    assert_array_equal(out.get(), product(a, a))


@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, :, ::2], np.s_[:0]], ids=str)
def test_a_copy_between_gpus_keeps_channels_last_and_waits_for_both_streams(machine, view):
    first, second = get_device("cuda:0"), get_device("cuda:1")
    weight = small_integers(4, 3, 3, 8).transpose(0, 3, 1, 2)
    with second.activate():
        theirs = second.xp.cuda.Stream(non_blocking=True).use()
    try:
        with first.xp.cuda.Stream(non_blocking=True):
            source = first.asarray(weight)
            source += 1
            moved = second.asarray(source[view])
            source.fill(0)
            first.synchronize()
        assert_array_equal(second.to_numpy(moved), weight[view] + 1)
    finally:
        with second.activate():
            theirs.null.use()
    assert (moved.device.id, moved.transpose(0, 2, 3, 1).flags.c_contiguous) == (1, True)


def test_a_misaligned_array_can_be_read_back_and_converted(gpu):
    values = small_integers(8, 8)
    odd = placed(misaligned(values), "cuda")
    assert_array_equal(gpu.to_numpy(odd[::2]), values[::2])
    assert_array_equal((nbops.tensor(odd) + 1).numpy(), values + 1)
    assert_array_equal(kernels.gemm(odd, odd, odd[0]).get(), product(values, values) + values[0])


class Foreign:
    """A GPU array of a library that offers only DLPack. Each import of it is a stranger to CuPy."""

    def __init__(self, array):
        self.array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("imported", [False, True])
def test_out_may_overlap_another_view_of_the_same_memory(gpu, imported):
    values, b = small_integers(320, 256), small_integers(256, 256)
    memory = gpu.asarray(values)
    a, out = Foreign(memory[:256]), Foreign(memory[64:])
    if imported:
        a, out = gpu.xp.from_dlpack(a), gpu.xp.from_dlpack(out)
    kernels.gemm(a, gpu.asarray(b), out=out)
    assert_array_equal(memory.get()[64:], product(values[:256], b))


@pytest.fixture
def fake_torch(machine, monkeypatch):
    """The little of a CUDA build of PyTorch that nbops calls, on a stream that is not CuPy's."""
    import cupy

    stream, allocated = cupy.cuda.Stream(non_blocking=True), []

    class Tensor(Foreign):
        is_cpu, is_cuda, requires_grad, layout, dtype = False, True, False, "strided", None
        device = SimpleNamespace(index=0)
        detach = resolve_neg = lambda self: self
        data_ptr = lambda self: self.array.data.ptr  # noqa: E731

    def empty(size, dtype, device):
        with cupy.cuda.using_allocator(None):
            allocated.append(Tensor(cupy.empty(size, dtype)))
        return allocated[-1]

    def from_dlpack(array):
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
        return Tensor(array)

    torch = SimpleNamespace(
        Tensor=Tensor,
        empty=empty,
        from_dlpack=from_dlpack,
        strided="strided",
        uint8=np.uint8,
        bfloat16=object(),
        stream=stream,
        allocated=allocated,
        cuda=SimpleNamespace(current_stream=lambda device: stream),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


def test_results_for_pytorch_come_from_its_allocator_on_its_stream(fake_torch):
    values = small_integers(16, 16)
    with fake_torch.stream:
        x = fake_torch.Tensor(get_device("cuda").asarray(values) + 1)
    made = [nbops.empty_like(x), kernels.gemm(x, x)]
    assert [each.data_ptr() for each in made] == [each.data_ptr() for each in fake_torch.allocated]
    with fake_torch.stream:
        assert_array_equal(made[1].array.get(), product(values + 1, values + 1))


@pytest.mark.parametrize(("waits", "method"), [(False, "graph replay"), (True, "device events")])
def test_the_timer_replays_a_graph_unless_a_call_waits(gpu, waits, method):
    x, calls = gpu.xp.zeros(4), []

    def call():
        calls.append(gpu.xp.add(x, 1, out=x))
        return waits and gpu.synchronize()

    assert timer.measure(gpu, [call], repeats=2).method == method
    assert (x.get()[0] > len(calls)) == (method == "graph replay")


def test_limits_come_from_the_device_and_rates_from_its_nearest_kin():
    spec = cuda_device._spec(H100 | {"name": b"NVIDIA H200", "multiProcessorCount": 66})
    assert (spec.arch, spec.sms) == ("sm_90", 66)
    assert (spec.bytes_per_second, spec.tensor_flops) == (4.3e12, 395e12)


def test_an_old_gpu_and_a_wrong_index_are_refused(gpu):
    with pytest.raises(DeviceError, match=r"Tesla V100 has compute capability 7\.0.*7\.5"):
        cuda_device._spec(H100 | {"name": b"Tesla V100", "major": 7})
    with pytest.raises(DeviceError, match="cuda:99"):
        get_device("cuda:99")


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_an_absent_gpu_is_an_error_that_offers_the_other_devices():
    with pytest.raises(DeviceError, match="'emulator'"):
        get_device("cuda")
