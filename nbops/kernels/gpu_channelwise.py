"""Batch norm and max pooling on a GPU device, with the functions of ``cpu.channelwise``."""

import math
from typing import Any

from nbops.kernels.dispatch import run
from nbops.kernels.geometry import Padding, Shape4
from nbops.kernels.operations import table
from nbops.kernels.operations.schema import Operation
from nbops.kernels.problems import INDEX_LIMIT
from nbops.kernels.records import SavedBatchNorm
from nbops.runtime.devices import Array, Device
from nbops.runtime.devices.gpu_specs import CHUNK
from nbops.runtime.devices.storage import address_of, byte_bounds

Pair = tuple[int, int]


def can_index(x: Array) -> bool:
    low, high = byte_bounds(x)
    padded = math.prod(x.shape[:-1]) * _in_chunks(x)
    return max(padded, (high - low) // x.itemsize) < INDEX_LIMIT


def _in_chunks(x: Array) -> int:
    """Its channels, rounded up."""
    return x.shape[-1] + -x.shape[-1] % (CHUNK // x.itemsize)


class Channelwise:
    def __init__(self, device: Device) -> None:
        self._device = device

    def statistics(self, x: Array) -> tuple[Array, Array]:
        return self._run(table.STATISTICS, x=x)

    def normalise(self, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
        return self._run(table.NORMALISE, x=x, mean=mean, scale=scale, bias=bias)

    def batch_norm_backward(
        self, dy: Array, x: Array, mean: Array, inv_std: Array, gamma: Array
    ) -> tuple[Array, Array, Array]:
        bn = SavedBatchNorm(x, mean, inv_std, gamma, beta=gamma)  # which only a ReLU would read
        return self._run(table.NORM_BACKWARD, grad_output=dy, bn=bn, relu=False)[1:4]

    def max_pool(
        self, x: Array, shape: Shape4, size: Pair, stride: Pair, padding: Padding, **norm: Any
    ) -> list[Array]:
        """Given a ``mean``, a ``scale`` and a ``bias``, it pools their ReLU."""
        y, won, picked = self._run(
            table.MAX_POOL, x=x, size=size, stride=stride, padding=padding, **norm
        )
        return [y, won[..., : shape[3]], *([] if picked is None else [picked])]

    def max_unpool(
        self,
        dy: Array,
        won: Array,
        shape: Shape4,
        size: Pair,
        stride: Pair,
        padding: Padding,
        **norm: Array,
    ) -> Array:
        """Given a batch norm's ``input`` and ``coefficients``, it goes on through that."""
        if shape[3] < _in_chunks(dy) or not won.flags.c_contiguous or address_of(won) % CHUNK:
            loose, won = won, self._device.xp.zeros((*won.shape[:3], _in_chunks(dy)), won.dtype)
            won[..., : shape[3]] = loose
        window = {"size": size, "stride": stride, "padding": padding, "input_shape": shape}
        return self._run(table.MAX_UNPOOL, grad_output=dy, winners=won, **window, **norm)

    def _run(self, operation: Operation, **given: Any) -> Any:
        return run(operation, given | {"device": self._device.name})
