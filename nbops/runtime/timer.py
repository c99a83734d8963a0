"""Timing calls: the wall clock on ``cpu``, device events on ``cuda``."""

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nbops.errors import DeviceError
from nbops.runtime.devices import CPU, Device, get_device
from nbops.runtime.devices.cuda_device import on_stream

Calls = Sequence[Callable[[], object]]
Name = TypeVar("Name")
_Sampler = Callable[[], float]  # runs a batch of calls, and gives the seconds that each took

_SAMPLE_SECONDS = 2e-3  # far above the resolution of either clock
_MOST_CALLS_PER_SAMPLE = 256
_WAKING_SECONDS = 8e-3  # until then, threads that have slept run at as little as half their speed
_LONG_CALL_SECONDS = 0.05  # a cold start hardly shows in such a call
_IDLE_PROBE_SECONDS = 5e-3
_MOST_IDLE_PROBES = 50


class Timing(NamedTuple):
    seconds: float  # the median per call
    spread: float  # the samples' interquartile range, as a share of the median
    method: str = "wall clock"  # or "graph replay" or "device events"


def measure(device: str | Device, calls: Calls, *, repeats: int, capture: bool = True) -> Timing:
    """Warm up, then take ``repeats`` samples while rotating through ``calls``.

    Give each call buffers of its own, so that none finds its inputs in a cache. On a GPU the
    calls must use CuPy's or PyTorch's current stream. They are replayed from a CUDA graph, which
    leaves Python's overhead out, unless ``capture`` is false or they cannot be captured.
    """
    return measure_interleaved(device, {"": calls}, repeats=repeats, capture=capture)[""]


def measure_interleaved(
    device: str | Device, contenders: Mapping[Name, Calls], *, repeats: int, capture: bool = True
) -> dict[Name, Timing]:
    """``measure`` for several contenders, which take turns and are all timed by one method."""
    device = get_device(device)
    if device.name.startswith("emulator"):
        raise DeviceError("the emulator's time is no speed: time on 'cpu' or 'cuda'")
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    entries = list(contenders.values())
    if not entries or not all(entries):
        raise ValueError("there must be at least one call to time for each contender")
    if device is CPU:
        samplers = [_wall_clock(calls, takes_turns=len(entries) > 1) for calls in entries]
        timings = _take_turns(samplers, repeats, "wall clock")
    else:
        timings = _time_on_gpu(device, entries, repeats, capture)
    return dict(zip(contenders, timings, strict=True))


def _take_turns(samplers: list[_Sampler], repeats: int, method: str) -> list[Timing]:
    samples = np.empty((len(samplers), repeats))
    for repeat in range(repeats):
        for turn in range(len(samplers)):
            index = (repeat + turn) % len(samplers)  # nobody always goes first
            samples[index, repeat] = samplers[index]()
    quartiles = np.quantile(samples, [0.25, 0.5, 0.75], axis=1).T.tolist()
    return [Timing(median, (high - low) / median, method) for low, median, high in quartiles]


def _calls_per_sample(seconds_per_call: float, seconds: float = _SAMPLE_SECONDS) -> int:
    return min(math.ceil(seconds / max(seconds_per_call, 1e-9)), _MOST_CALLS_PER_SAMPLE)


def _run(calls: Calls) -> None:
    for call in calls:
        call()


def _wall_clock(calls: Calls, takes_turns: bool) -> _Sampler:
    rotation = itertools.cycle(calls)

    def time_calls(count: int) -> float:
        batch = list(itertools.islice(rotation, count))
        start = time.perf_counter()
        _run(batch)
        return (time.perf_counter() - start) / count

    time_calls(len(calls))  # compiles, and touches every buffer
    estimate = time_calls(1)
    if estimate < _SAMPLE_SECONDS:
        estimate = time_calls(_calls_per_sample(estimate))

    def sample() -> float:
        if takes_turns:
            wait_for_idle_threads()
            if estimate < _LONG_CALL_SECONDS:
                time_calls(_calls_per_sample(estimate, _WAKING_SECONDS))
        return time_calls(_calls_per_sample(estimate))

    return sample


def wait_for_idle_threads() -> None:
    """BLAS and OpenMP workers spin after a call, on the cores that the next contender needs."""
    for _ in range(_MOST_IDLE_PROBES):
        before = time.process_time()
        time.sleep(_IDLE_PROBE_SECONDS)
        if time.process_time() - before < _IDLE_PROBE_SECONDS / 4:
            return


def _time_on_gpu(device: Device, entries: list[Calls], repeats: int, capture: bool) -> list[Timing]:
    cuda = device.xp.cuda
    with device.activate(), _timing_stream(device) as stream:
        # Every warm-up comes before any capture: cuDNN's search empties PyTorch's memory pool,
        # and a graph would be left pointing at freed memory.
        batches = [_warm_batch(cuda, calls) for calls in entries]
        graphs = _captured(stream, batches) if capture else None
        if graphs is None:
            runs = [functools.partial(_run, batch) for batch in batches]
        else:
            runs = [graph.launch for graph in graphs]
        samplers: list[_Sampler] = [
            functools.partial(_time_with_events, cuda, run, len(batch))
            for run, batch in zip(runs, batches, strict=True)
        ]
        return _take_turns(samplers, repeats, "graph replay" if graphs else "device events")


@functools.cache
def _capturable_stream(device: Device) -> Any:
    """The default stream cannot be captured. Keep just one: memory pools are per stream."""
    return device.xp.cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def _timing_stream(device: Device) -> Iterator[Any]:
    """One stream as the current one of both CuPy and PyTorch, with the GPU idle around it."""
    synchronize = device.xp.cuda.runtime.deviceSynchronize
    synchronize()
    with contextlib.ExitStack() as entered:
        entered.callback(synchronize)
        stream = entered.enter_context(on_stream(_capturable_stream(device)))
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            same = torch.cuda.ExternalStream(stream.ptr, stream.device_id)
            entered.enter_context(torch.cuda.stream(same))
        yield stream


def _warm_batch(cuda: Any, calls: Calls) -> Calls:
    """Whole rotations of ``calls``, enough for one sample."""
    rotation = _time_with_events(cuda, functools.partial(_run, calls), 1)
    return list(calls) * _calls_per_sample(rotation)


def _captured(stream: Any, batches: list[Calls]) -> list[Any] | None:
    """A graph of each batch, or None if one of them waits for the GPU or reads from it."""
    graphs = []
    for batch in batches:
        stream.begin_capture()
        try:
            try:
                _run(batch)
            finally:
                graphs.append(stream.end_capture())
        except RuntimeError:  # any other cause raises again when the calls are run directly
            return None
    return graphs


def _time_with_events(cuda: Any, run: Callable[[], object], count: int) -> float:
    start, end = cuda.Event(), cuda.Event()
    run()  # warms up, and keeps the GPU busy while the timed run is queued behind it
    start.record()
    run()
    end.record()
    end.synchronize()
    return cuda.get_elapsed_time(start, end) / 1e3 / count
