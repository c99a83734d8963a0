"""Replaying a function's launches from a CUDA graph."""

import contextvars
import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbops.errors import NbopsWarning
from nbops.runtime import profiling
from nbops.runtime.devices import Array
from nbops.runtime.devices.cuda_device import on_stream
from nbops.runtime.devices.storage import steps_of

Function = Callable[[Sequence[Array], Mapping[str, int]], Sequence[Array]]
Copy = Callable[[Any, Sequence[Array], Sequence[Array]], None]  # on a device: targets, sources

_GRAPHS_KEPT = 16  # each holds its own memory; further shapes are launched directly
_LAYOUTS_KEPT = 1024
# Rough costs in microseconds, which decide only whether a graph is worth its copies.
_LAUNCH_COST = 12
_COPY_COST = 5
_BATCHED_COPY_COST = 2
_UNBATCHED_COPIES = 8
_BYTES_COPIED_PER_MICROSECOND = 500_000


class Replayer:
    """Calls ``function``, which only queues work on the device, through a graph where that pays.

    The first call with a layout runs directly, so that kernels are compiled and tuned. The second
    is captured.
    """

    def __init__(self, device: Any, function: Function, launches: int, copy: Copy) -> None:
        self._device, self._function, self._launches, self._copy = device, function, launches, copy
        self._worthwhile: dict[Any, bool] = {}
        self._graphs: dict[Any, _Graph] = {}
        self._lock = threading.Lock()

    def __call__(self, arrays: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        stream = self._device.xp.cuda.get_current_stream(self._device.index)
        # A graph's memory is safe to use again only in the order of one stream.
        key = stream.ptr, *sizes.values(), *[(array.shape, steps_of(array)) for array in arrays]
        with self._device.activate(), self._lock:
            if not stream.is_capturing() and (graph := self._graph(key, arrays, sizes)):
                return graph.replay(arrays, stream, functools.partial(self._copy, self._device))
        if key in self._worthwhile or len(self._worthwhile) >= _LAYOUTS_KEPT:
            return self._function(arrays, sizes)
        with profiling.profile() as recorded:
            results = self._function(arrays, sizes)
        launches = max(self._launches, len(recorded.launches))  # a fused op makes several
        self._worthwhile.setdefault(key, _pays([*arrays, *results], launches))
        return results

    def _graph(
        self, key: Any, arrays: Sequence[Array], sizes: Mapping[str, int]
    ) -> "_Graph | None":
        if (
            key not in self._graphs
            and self._worthwhile.get(key)
            and len(self._graphs) < _GRAPHS_KEPT
        ):
            try:
                self._graphs[key] = _Graph(self._device, lambda x: self._function(x, sizes), arrays)
            except RuntimeError as error:  # a real fault raises again when it is run directly
                self._worthwhile[key] = False
                message = f"a compiled function runs without a CUDA graph: {error}"
                warnings.warn(message, NbopsWarning, stacklevel=2)
        return self._graphs.get(key)


def _pays(copied: Sequence[Array], launches: int) -> bool:
    alone = min(len(copied), _UNBATCHED_COPIES)
    copying = alone * _COPY_COST + (len(copied) - alone) * _BATCHED_COPY_COST
    copying += sum(x.nbytes for x in copied) // _BYTES_COPIED_PER_MICROSECOND
    return copying < _LAUNCH_COST * (launches - 1)


class _Graph:
    """A graph holds addresses. So it reads copies of the inputs, allocates from a pool that nothing
    else uses, and hands out copies of results that the next replay will overwrite.
    """

    def __init__(self, device: Any, function: Callable[..., Any], arrays: Sequence[Array]) -> None:
        self._cupy = device.xp
        cuda = self._cupy.cuda
        self._inputs = [array.copy(order="K") for array in arrays]
        # A copy's strides may need other kernels. A new context hides this from a profile.
        self._launches = contextvars.Context().run(_launches_of, function, self._inputs)
        self._pool, self._function = cuda.MemoryPool(), function
        self._stream = cuda.Stream(non_blocking=True)  # the default stream cannot be captured
        with on_stream(self._stream), cuda.using_allocator(self._pool.malloc):
            self._stream.begin_capture()
            try:
                self._outputs = contextvars.Context().run(function, self._inputs)
            finally:
                self._graph = self._stream.end_capture()

    def replay(
        self, arrays: Sequence[Array], stream: Any, copy: Callable[..., None]
    ) -> list[Array]:
        copy(self._inputs, arrays)
        self._graph.launch(stream)
        for launch in self._launches:
            profiling.record_launch(launch.name, launch.device, launch.code)
        results = list(map(self._cupy.empty_like, self._outputs))
        copy(results, self._outputs)
        return results


def _launches_of(
    function: Callable[..., Any], arrays: Sequence[Array]
) -> list[profiling.LaunchRecord]:
    with profiling.profile() as recorded:
        function(arrays)
    return recorded.launches
