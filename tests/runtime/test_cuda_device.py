"""The cuda device against a stand-in for CuPy, whose driver hands launches to the emulator.

This checks our side of the calls: argument bytes, streams and attributes. It is no GPU run.
"""

import contextlib
import ctypes
import operator
from types import SimpleNamespace

import numpy as np
import pytest

import nbops
from nbops import emulator
from nbops.errors import DeviceError
from nbops.kernels.backend import GemmProblem
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.gemm import plan_gemm
from nbops.kernels.cuda.plan import Plan, Prepared
from nbops.runtime import cuda_device
from nbops.runtime.devices import get_device, has_gpu
from nbops.runtime.dtypes import FLOAT16
from nbops.runtime.gpu import Address, TensorMap

H100 = {
    "name": b"NVIDIA H100 80GB HBM3",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 132,
    "sharedMemPerBlockOptin": 232448,
    "maxThreadsPerMultiProcessor": 2048,
    "l2CacheSize": 50 << 20,
}


class FakeCupy:
    def __init__(self, properties):
        self.memory, self.maps, self.codes, self.limits, self.streams = {}, {}, [], {}, []
        self.stream = SimpleNamespace(ptr=0)
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 1,
                getDevice=lambda: 0,
                driverGetVersion=lambda: 13000,
                setDevice=lambda index: None,
                getDeviceProperties=lambda index: properties,
            ),
            driver=SimpleNamespace(launchKernel=self.launch, funcSetAttribute=self.set_attribute),
            function=SimpleNamespace(Module=lambda: self),
            get_current_stream=lambda index: self.stream,
        )

    def send(self, host):
        self.memory[host.ctypes.data] = host
        return SimpleNamespace(data=SimpleNamespace(ptr=host.ctypes.data), itemsize=host.itemsize)

    def empty(self, shape, dtype):
        return self.send(np.full(shape, np.nan, dtype))

    def load(self, cubin):
        (self.loaded,) = [i for i, code in enumerate(self.codes) if code.cubin == cubin]

    def get_function(self, name):
        assert name == self.codes[self.loaded].name
        return SimpleNamespace(ptr=self.loaded)

    def set_attribute(self, function, attribute, value):
        self.limits[function, attribute] = value

    def encode(self, tensor_map, address, itemsize):
        token = bytes([len(self.maps) + 1]) * 128
        self.maps[token] = emulator.TensorMap(self.memory[address], *tensor_map[1:])
        return token

    def launch(self, function, *rest):
        *sizes, shared_bytes, stream, table, _ = rest
        code, arguments = self.codes[function], []
        assert shared_bytes <= self.limits[function, 8]
        pointers = (ctypes.c_void_p * len(code.parameters)).from_address(table)
        for pointer, parameter in zip(pointers, code.parameters, strict=True):
            raw = ctypes.string_at(pointer, parameter.size)
            number = int.from_bytes(raw, "little")
            arguments.append(
                {128: self.maps.get(raw), 8: self.memory.get(number), 4: number}[len(raw)]
            )
        emulator.run(code.ptx, tuple(sizes[:3]), tuple(sizes[3:]), arguments, None, shared_bytes)
        self.streams.append(stream)


def fake_gpu(monkeypatch, **properties):
    cupy = FakeCupy(H100 | properties)
    monkeypatch.setattr(cuda_device, "_cupy", lambda: cupy)
    monkeypatch.setattr(cuda_device, "_encode", cupy.encode)
    return cupy, cuda_device.CudaDevice(0)


@pytest.mark.parametrize(
    "config",
    [TileConfig((128, 128, 32), split_k=2), TileConfig((128, 256, 64), (8, 1), loop="wgmma")],
    ids=str,
)
def test_each_call_launches_on_its_own_arrays_and_the_current_stream(monkeypatch, config):
    cupy, device = fake_gpu(monkeypatch)
    plan = Plan(device.spec, lambda *_: config)
    views = plan.input("a", (40, 136), FLOAT16), plan.input("b", (136, 72), FLOAT16)
    result = plan_gemm(plan, GemmProblem((), 40, 72, 136, FLOAT16, FLOAT16), *views)
    cupy.codes = [step.code(device.spec) for step in plan.steps]
    prepared, rng = Prepared(device, plan, result), np.random.default_rng(0)
    for stream in (0, 0x7F00):
        cupy.stream, cupy.streams = SimpleNamespace(ptr=stream), []
        a, b = (rng.integers(-3, 4, view.shape).astype(FLOAT16) for view in views)
        with nbops.profile() as profile:
            out = prepared([cupy.send(a), cupy.send(b)])
        np.testing.assert_array_equal(cupy.memory[out.data.ptr], a.astype(int) @ b.astype(int))
        assert cupy.streams == [stream] * len(plan.steps)
        assert (profile.launches[0].device, profile.launches[0].report) == ("cuda:0", None)


def test_a_tensor_map_is_encoded_in_aligned_memory_with_the_drivers_codes(monkeypatch):
    from cuda.bindings import driver

    calls = []

    def encode(target, kind, rank, address, shape, strides, box, steps, *codes):
        where = ctypes.cast(target, ctypes.c_void_p).value
        ctypes.memmove(where, bytes(range(128)), 128)
        sizes = list(shape), list(strides)[: rank - 1], list(box), list(steps)
        calls.append((where % 64, kind, address.value, *sizes, *codes))
        return 0

    library = SimpleNamespace(cuTensorMapEncodeTiled=encode)
    monkeypatch.setattr(cuda_device, "_driver", lambda: library)
    tensor_map = TensorMap(Address(0, "a"), (72, 40, 1), (144, 5760), (64, 32, 1), 128)
    assert cuda_device._encode.__wrapped__(tensor_map, 1 << 40, 2) == bytes(range(128))
    assert calls == [
        (
            *(0, driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 1 << 40),
            *([72, 40, 1], [144, 5760], [64, 32, 1], [1, 1, 1]),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    ]


def test_a_side_stream_gives_back_the_one_that_the_caller_chose(monkeypatch):
    cupy, _ = fake_gpu(monkeypatch)
    events = []
    cupy.cuda.get_current_stream = lambda: SimpleNamespace(use=lambda: events.append("restored"))
    with pytest.raises(KeyError), cuda_device.on_stream(contextlib.nullcontext()):
        events.append("inside")
        raise KeyError
    assert events == ["inside", "restored"]


def test_limits_come_from_the_device_and_rates_from_its_nearest_kin(monkeypatch):
    _, device = fake_gpu(monkeypatch, name=b"NVIDIA H200", multiProcessorCount=66)
    assert (device.spec.arch, device.spec.sms) == ("sm_90", 66)
    assert (device.spec.bytes_per_second, device.spec.tensor_flops) == (4.3e12, 395e12)


def test_an_old_gpu_and_a_wrong_index_are_refused(monkeypatch):
    with pytest.raises(DeviceError, match=r"Tesla V100 has compute capability 7\.0.*7\.5"):
        fake_gpu(monkeypatch, name=b"Tesla V100", major=7)
    with pytest.raises(DeviceError, match="cuda:3"):
        cuda_device.CudaDevice(3)


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_an_absent_gpu_is_an_error_that_offers_the_other_devices():
    with pytest.raises(DeviceError, match="'emulator'"):
        get_device("cuda")


@pytest.mark.parametrize(
    "name",
    [
        *("driver.launchKernel", "driver.funcSetAttribute", "get_current_stream"),
        *("function.Module.load", "function.Module.get_function", "function.Function.ptr"),
        *("runtime.getDeviceProperties", "runtime.setDevice", "Stream.synchronize"),
        *("runtime.driverGetVersion", "using_allocator", "Stream.use", "UnownedMemory"),
    ],
)
def test_cupy_has_the_calls_that_we_make(name):
    assert operator.attrgetter(name)(cuda_device._cupy().cuda) is not None
