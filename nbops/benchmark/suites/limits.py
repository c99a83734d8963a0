"""Measure the device's memory bandwidth and peak FLOP/s: the roofs of the roofline."""

import functools
from collections.abc import Iterator

import numpy as np

from nbops.benchmark.cases import Case, Settings, check_and_time, deferred, to_host
from nbops.benchmark.results import OURS, Row
from nbops.benchmark.suites import gemm
from nbops.runtime.cpu import threads
from nbops.runtime.devices import Array

_MIB = 1 << 20


def cases(settings: Settings) -> Iterator[Case]:
    """Limits of this device"""
    if settings.on_emulator:
        return  # it has no speed
    mebibytes = settings.pick(cpu=128, cuda=512, emulator=1)
    yield Case(f"copy {mebibytes} MiB", functools.partial(_copy_rate, settings, mebibytes))
    size = settings.pick(cpu=1024 if settings.quick else 2048, cuda=8192, emulator=128)
    yield Case(
        f"GEMM {gemm.square(size)}", functools.partial(gemm.run, settings, gemm.square(size))
    )


def _copy_rate(settings: Settings, mebibytes: int) -> Row:
    shape = (mebibytes * _MIB // settings.dtype.itemsize,)
    source = settings.random(np.random.default_rng(0), shape)

    def error_of(copied: Array) -> float:
        return float(np.mean(to_host(copied).view(np.uint64) != to_host(source).view(np.uint64)))

    copy = deferred(_copy_on_gpu if settings.on_gpu else _copy_on_threads)
    buffers = source, settings.device.xp.zeros_like(source)
    return check_and_time(
        settings, {OURS: copy}, buffers, error_of, flops=0, nbytes=2 * source.nbytes
    )


def _copy_on_gpu(source: Array, target: Array) -> Array:
    target.data.copy_from_device_async(source.data, source.nbytes)
    return target


def _copy_on_threads(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    pieces = (np.array_split(array.view(np.uint8), threads.count()) for array in (target, source))
    threads.run(lambda pair: np.copyto(*pair), list(zip(*pieces, strict=True)))
    return target
