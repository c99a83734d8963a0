"""Copies of arrays, on any device, that keep their strides, their alignment and their overlaps."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from nbops.runtime.devices import Array, Device, device_of, is_cupy

_ALIGNMENT = 16  # of the widest access


class _Span(NamedTuple):
    """The bytes from the first to the last of some arrays that overlap."""

    home: Device
    low: int
    high: int
    members: list[int]


class Mirror:
    def __init__(self, originals: Sequence[Array], device: Device) -> None:
        self._originals = originals
        self._stretches: list[tuple[_Span, Array]] = []
        self.arrays = list(originals)
        with device.activate():
            for position, original in enumerate(originals):
                if original.size == 0:
                    self.arrays[position] = device.xp.empty(original.shape, original.dtype)
            for span in _spans(originals):
                self._copy(span, device)

    def _copy(self, span: _Span, device: Device) -> None:
        lead = span.low % _ALIGNMENT
        stretch = device.xp.empty(lead + span.high - span.low, np.uint8)[lead:]
        stretch[...] = device.asarray(_bytes_of(span, self._originals[span.members[0]]))
        self._stretches.append((span, stretch))
        for position in span.members:
            original = self._originals[position]
            copy = self.arrays[position] = _view(stretch, span, original)
            if not (is_cupy(copy) or _is_writable(original)):
                copy.flags.writeable = False

    def write_back(self) -> None:
        """Update the originals' own elements, and nothing that lies between them."""
        for span, stretch in self._stretches:
            originals = [self._originals[position] for position in span.members]
            if writable := list(filter(_is_writable, originals)):
                with span.home.activate():
                    returned = span.home.asarray(stretch)
                    for original in writable:
                        original[...] = _view(returned, span, original)


def _is_writable(array: Array) -> bool:
    return is_cupy(array) or array.flags.writeable


def _address(array: Array) -> int:
    return array.data.ptr if is_cupy(array) else array.__array_interface__["data"][0]


def _spans(arrays: Sequence[Array]) -> list[_Span]:
    singles = []
    for position, array in enumerate(arrays):
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = _address(array) + sum(reach for reach in reaches if reach < 0)
        high = _address(array) + sum(reach for reach in reaches if reach > 0) + array.itemsize
        if array.size:
            singles.append(_Span(device_of(array), low, high, [position]))
    merged: list[_Span] = []
    for span in sorted(singles, key=lambda span: (span.home.name, span.low)):
        if merged and merged[-1].home is span.home and span.low < merged[-1].high:
            last = merged.pop()
            span = last._replace(
                high=max(last.high, span.high), members=last.members + span.members
            )
        merged.append(span)
    return merged


def _bytes_of(span: _Span, member: Array) -> Array:
    shape = (span.high - span.low,)
    if is_cupy(member):
        return span.home.xp.ndarray(shape, np.uint8, member.data + (span.low - member.data.ptr))
    interface = {"data": (span.low, True), "shape": shape, "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _view(stretch: Array, span: _Span, like: Array) -> Array:
    """The array that lies in ``stretch`` as ``like`` does in ``span``."""
    offset = _address(like) - span.low
    if is_cupy(stretch):
        cupy = device_of(stretch).xp
        return cupy.ndarray(like.shape, like.dtype, stretch.data + offset, like.strides)
    return np.ndarray(like.shape, like.dtype, stretch, offset, like.strides)
