"""Scratch data for tuning: random arguments, and the reference that results are checked against.

The reference is NumPy's, on the host. It stays cheap at any size by covering a sample: of a GEMM's
rows and columns, or of the groups or channels that a convolution's results do not sum over.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT32, FLOAT64, INT8, INT32, element_type, from_cupy
from nbops.kernels.cpu.config import BLAS, CpuConfig
from nbops.kernels.operations.schema import ArrayParameter, Arrays
from nbops.kernels.operations.table import OPERATIONS
from nbops.kernels.search.requests import ConvRequest, GemmRequest, Request
from nbops.runtime.devices import Array, Device
from nbops.tuning.search import Rejected

Sample = dict[int, np.ndarray]  # the positions kept along some axes

_PERIOD = 262139  # a prime, so that no two rows of a matrix are alike
_SAMPLED_LINES = 128
_SAMPLED_CHANNELS = 8
_SAMPLED_GROUPS = 4
_CANCELLATION = 8  # a few per-channel totals may all happen to be small beside their terms


class Scratch:
    def __init__(self, request: Request, device: Device, sampled: bool = True) -> None:
        self._sampled = sampled  # or else the reference covers every element
        self.request = request
        self.device = device
        self.arrays: list[Array] = []  # dense, in the order that the request asks for them
        self._random = np.random.default_rng(0)
        self.arguments = request.arrays(self._make)
        if isinstance(request, GemmRequest):
            self._samples, self._expected = self._gemm_reference(request)
        else:
            self._samples, self._expected = self._conv_reference(request)

    def verify(self, outputs: list[Array]) -> None:
        """Raises ``Rejected`` if an output is wrong."""
        for position, (output, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            found = self._on_host(output, self._samples[position]).astype(FLOAT64)
            if output.dtype != INT32:  # a long sum may rightly overflow float16
                largest = float(np.nextafter(*np.array([np.inf, 0], output.dtype)))
                found, expected = (np.clip(x, -largest, largest) for x in (found, expected))
            error, scale = np.abs(found - expected).max(), np.abs(expected).max()
            slack = _CANCELLATION if expected.ndim == 1 else 1
            allowed = element_type(self.request.dtype).tolerance.known_answer
            if not error <= allowed * slack * scale:
                raise Rejected(
                    f"result {position} is off by {error:.3g}, in values of up to {scale:.3g}"
                )

    def _make(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """Floats are sixty-fourths: exact in 16 bits, so a ReLU's sign is never in doubt."""
        size = math.prod(shape)
        numbers = self._random.integers(-128, 128, min(size, _PERIOD))
        values = (numbers if dtype == INT8 else numbers // 2 / 64).astype(dtype)
        period = self.device.asarray(bits(values))
        repeated = self.device.xp.tile(period, -(-size // len(values)))[:size]
        self.arrays.append(repeated.reshape(shape).view(self.device.held_as(dtype)))
        return self.arrays[-1]

    def _on_host(self, array: Array, sample: Sample) -> np.ndarray:
        taken = bits(array)
        for axis, positions in sample.items():
            taken = taken[(slice(None),) * (axis % array.ndim) + (self.device.asarray(positions),)]
        return self.device.to_numpy(taken).view(from_cupy(array.dtype))

    def _spread(self, size: int, count: int) -> np.ndarray:
        """One position from each of ``count`` equal stretches, and both ends."""
        if size <= count or not self._sampled:
            return np.arange(size)
        edges = np.linspace(0, size, count + 1).astype(int)
        positions = self._random.integers(edges[:-1], edges[1:])
        positions[[0, -1]] = 0, size - 1
        return positions

    def _gemm_reference(self, request: GemmRequest) -> tuple[list[Sample], list[np.ndarray]]:
        rows, columns = (self._spread(size, _SAMPLED_LINES) for size in (request.m, request.n))
        batch = {0: self._spread(request.batches, 4)} if request.batches > 1 else {}
        a = self._on_host(self.arguments["a"], batch | {-2: rows}).astype(FLOAT64)
        b = self._on_host(self.arguments["b"], batch | {-1: columns}).astype(FLOAT64)
        return [batch | {-2: rows, -1: columns}], [a @ b]

    def _conv_reference(self, request: ConvRequest) -> tuple[list[Sample], list[np.ndarray]]:
        operation = OPERATIONS[request.operation]
        g, axis = request.geometry, "k" if operation.result == "npqk" else "c"
        if g.groups == 1:
            kept = {axis: self._spread(getattr(g, axis), _SAMPLED_CHANNELS)}
            kept |= {"i": kept["c"]} if "c" in kept else {}
        else:
            groups = self._spread(g.groups, _SAMPLED_GROUPS)
            kept = {x: np.arange(getattr(g, x)).reshape(g.groups, -1)[groups].ravel() for x in "ck"}
            g = replace(g, groups=len(groups))
        wide = FLOAT32 if request.dtype.itemsize < 4 else FLOAT64

        def sample(axes: str | None) -> Sample:
            return {place: kept[each] for place, each in enumerate(axes or "") if each in kept}

        def narrowed(name: str, parameter: ArrayParameter, array: Array) -> np.ndarray:
            return self._on_host(array, sample(parameter.axes)).astype(wide)

        c, k = (len(kept[x]) if x in kept else getattr(g, x) for x in "ck")
        small = replace(request, geometry=replace(g, c=c, k=k), precision=wide.name)
        expected = run_on_cpu(small, operation.map(narrowed, self.arguments), BLAS)
        return [sample(operation.result), *[{-1: kept[axis]}] * (len(expected) - 1)], expected


def bits(array: Array) -> Array:
    """The same memory as unsigned integers, which any array library can move and compare."""
    return array.view(f"u{array.itemsize}")


def arrays_of(result: Any) -> list[Any]:
    members = result if isinstance(result, tuple) else (result,)
    return [member for member in members if member is not None]


def run_on_cpu(request: Request, arrays: Arrays, config: CpuConfig) -> list[np.ndarray]:
    return arrays_of(call_on_cpu(request, arrays, config)())


def call_on_cpu(request: Request, arrays: Arrays, config: CpuConfig) -> Callable[[], Any]:
    plan = OPERATIONS[request.operation].cpu(request.problem, lambda _: config, arrays)
    return functools.partial(plan, arrays)
