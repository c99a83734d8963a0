"""Random arguments for a request, and what the result of any correct kernel must then be.

The reference is NumPy's, on the host. It stays cheap at any size by covering a sample: of a GEMM's
rows and columns, or of the channels that a convolution's results do not sum over.
"""

import contextvars
import math
from dataclasses import replace
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT32, FLOAT64, INT8, INT32, element_type
from nbops.kernels.backend import backend_for
from nbops.kernels.cpu.config import BLAS
from nbops.kernels.search.requests import ConvRequest, GemmRequest, Request
from nbops.runtime.devices import CPU, Array, Device
from nbops.tuning.search import Rejected

Sample = dict[int, np.ndarray]  # the positions kept along some axes

_PERIOD = 262139  # a prime, so that no two rows of a matrix are alike
_SAMPLED_LINES = 128
_SAMPLED_CHANNELS = 8
_CANCELLATION = 8  # a few per-channel totals may all happen to be small beside their terms


class Scratch:
    def __init__(self, request: Request, device: Device, sampled: bool = True) -> None:
        self._sampled = sampled  # or else the reference covers every element
        self.request = request
        self.device = device
        self.arrays: list[Array] = []  # dense, in the order that the request asks for them
        self._random = np.random.default_rng(0)
        self.arguments = request.arguments(self._make)
        if isinstance(request, GemmRequest):
            self._sample, self._expected = self._gemm_reference(request)
        else:
            self._sample, self._expected = self._conv_reference(request)

    def verify(self, outputs: list[Array]) -> None:
        """``outputs`` have their channels last."""
        for position, (output, expected) in enumerate(zip(outputs, self._expected, strict=True)):
            found = self._on_host(output, self._sample).astype(FLOAT64)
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
        """Floats are sixty-fourths: exact in every type, so a ReLU's sign is never in doubt."""
        size = math.prod(shape)
        numbers = self._random.integers(-128, 128, min(size, _PERIOD))
        values = (numbers if dtype == INT8 else numbers // 2 / 64).astype(dtype)
        period = self.device.asarray(bits(values))
        repeated = self.device.xp.tile(period, -(-size // len(values)))[:size]
        self.arrays.append(repeated.reshape(shape).view(dtype))
        return self.arrays[-1]

    def _on_host(self, array: Array, sample: Sample) -> np.ndarray:
        taken = bits(array)
        for axis, positions in sample.items():
            taken = taken[(slice(None),) * (axis % array.ndim) + (self.device.asarray(positions),)]
        return self.device.to_numpy(taken).view(array.dtype)

    def _spread(self, size: int, count: int) -> np.ndarray:
        """One position from each of ``count`` equal stretches, and both ends."""
        if size <= count or not self._sampled:
            return np.arange(size)
        edges = np.linspace(0, size, count + 1).astype(int)
        positions = self._random.integers(edges[:-1], edges[1:])
        positions[[0, -1]] = 0, size - 1
        return positions

    def _gemm_reference(self, request: GemmRequest) -> tuple[Sample, list[np.ndarray]]:
        rows, columns = (self._spread(size, _SAMPLED_LINES) for size in (request.m, request.n))
        batch = {0: self._spread(request.batches, 4)} if request.batches > 1 else {}
        a = self._on_host(self.arguments["a"], batch | {-2: rows}).astype(FLOAT64)
        b = self._on_host(self.arguments["b"], batch | {-1: columns}).astype(FLOAT64)
        return batch | {-2: rows, -1: columns}, [a @ b]

    def _conv_reference(self, request: ConvRequest) -> tuple[Sample, list[np.ndarray]]:
        forward = request.operation in ("conv2d", "conv_bn")
        axis = "k" if forward else "c"
        channels = self._spread(getattr(request.geometry, axis), _SAMPLED_CHANNELS)
        whole = ("x", "prologue") if forward else ("grad_output",)
        wide = FLOAT32 if request.dtype.itemsize < 4 else FLOAT64

        def narrowed(value: Any, sample: Sample) -> Any:
            if isinstance(value, tuple):
                return type(value)(*(narrowed(member, sample) for member in value))
            return self._on_host(value, sample).astype(wide) if hasattr(value, "shape") else value

        samples: dict[str, Sample] = {name: {} for name in whole}
        samples["weight"] = {0 if forward else 1: channels}
        arguments = {
            name: narrowed(value, samples.get(name, {-1: channels}))
            for name, value in self.arguments.items()
        }
        arguments["geometry"] = replace(request.geometry, **{axis: len(channels)})  # type: ignore[arg-type]
        unprofiled = contextvars.Context()  # a GPU call's profile must not show a cpu launch
        return {-1: channels}, unprofiled.run(run_on_cpu, request, arguments, BLAS)


def bits(array: Array) -> Array:
    """The same memory as unsigned integers, which any array library can move and compare."""
    return array.view(f"u{array.itemsize}")


def arrays_of(result: Any) -> list[Any]:
    members = result if isinstance(result, tuple) else (result,)
    return [member for member in members if member is not None]


def run_on_cpu(request: Request, arguments: dict[str, Any], config: Any) -> list[np.ndarray]:
    """The results, with their channels last."""
    method = getattr(backend_for(CPU), request.operation)
    never_search = {} if isinstance(request, GemmRequest) else {"search": False}
    outputs = arrays_of(method(**arguments, **never_search, config=config))
    if request.operation in ("conv2d_wgrad", "fused_backward"):
        outputs[0] = outputs[0].transpose(0, 2, 3, 1)
    return outputs
