"""Diagonals and triangles of matrices."""

from typing import Any

from nbops.autodiff import views
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ir.dims import Dim
from nbops.ops.common import one_axis
from nbops.ops.creation import IDENTITY, arange
from nbops.runtime.devices import Device


def above_diagonal(rows: Dim, columns: Dim, device: Device) -> Tensor:
    """For each element of a matrix, which diagonal it is on: its column less its row."""
    return arange(columns, device=device) - arange(rows, device=device)[:, None]


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonals of the matrices in two axes, along a new last axis."""
    a = as_tensor(a)
    axes = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    if axes[0] == axes[1]:
        raise ValueError(f"diagonal: axis1 and axis2 are both {axis1}")
    matrices = a.transpose(*[axis for axis in range(a.ndim) if axis not in axes], *axes)
    matrices = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = matrices.shape
    if dims.is_concrete((rows, columns)):
        flat = matrices.reshape(*batch, rows * columns)
        found = flat[..., : min(rows, columns) * columns : columns + 1].copy()
    else:  # a slice's step cannot be symbolic
        positions = arange(dims.smaller(rows, columns), device=a._device)
        found = matrices[..., positions, positions]
    return views.link(found, a, IDENTITY, {}, views.Sharing.UNKNOWN)
