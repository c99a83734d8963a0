"""Copies of arrays, on any device, that keep their strides, their alignment and their overlaps."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from nbops.runtime.devices import Array, Device, device_of, is_cupy
from nbops.runtime.devices.storage import address_of, assign, byte_bounds, is_writable, read_only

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
            copy = _view(stretch, span, original)
            self.arrays[position] = copy if is_writable(original) else read_only(copy)

    def has_changed(self) -> bool:
        """Whether the copies, on the originals' device, now differ from them."""
        return any(
            (stretch != _bytes_of(span, self._originals[span.members[0]])).any()
            for span, stretch in self._stretches
        )

    def write_back(self) -> None:
        """Update the originals' own elements, and nothing that lies between them."""
        for span, stretch in self._stretches:
            originals = [self._originals[position] for position in span.members]
            if writable := list(filter(is_writable, originals)):
                with span.home.activate():
                    returned = span.home.asarray(stretch)
                    for original in writable:
                        assign(original, _view(returned, span, original))


def _spans(arrays: Sequence[Array]) -> list[_Span]:
    singles = [
        _Span(device_of(array), *byte_bounds(array), [position])
        for position, array in enumerate(arrays)
        if array.size
    ]
    merged: list[_Span] = []
    for span in sorted(singles, key=lambda span: (span.home.name, span.low)):
        if merged and merged[-1].home is span.home and span.low < merged[-1].high:
            last = merged.pop()
            high = max(last.high, span.high)
            span = last._replace(high=high, members=last.members + span.members)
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
    offset = address_of(like) - span.low
    if is_cupy(stretch):
        cupy = device_of(stretch).xp
        return cupy.ndarray(like.shape, like.dtype, stretch.data + offset, like.strides)
    return np.ndarray(like.shape, like.dtype, stretch, offset, like.strides)
