"""Elementwise kernels that take many float tensors in a launch, on a GPU device.

Tensors have at least one element and fewer than ``MOST_ELEMENTS``. Those of a list share a dtype.
Each result is laid out as its tensor of the first list is.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops.dtypes import is_float
from nbops.runtime.devices import Array
from nbops.runtime.devices.storage import aligned, is_aligned, memory_order, steps_of

Arrays = Sequence[Array]

MOST_ELEMENTS = 2**30
FEWEST_TENSORS = 4  # that are worth one more kernel's compile


def takes(x: Any) -> bool:
    """Whether an array, or a traced value, suits these kernels."""
    is_known = all(type(size) is int for size in x.shape)
    return is_known and is_float(x.dtype) and 0 < math.prod(x.shape) < MOST_ELEMENTS


def convert(device: Any, sources: Arrays, dtype: np.dtype) -> list[Array]:
    layout = _Layouts(device, sources)
    targets = layout.empty(dtype)
    _launch(device, "plan_convert", (layout.dense(sources), targets))
    return layout.restored(targets)


def copy(device: Any, targets: Arrays, sources: Arrays) -> None:
    """Into dense ``targets``. Any that the kernel does not take go one by one."""
    alike: dict[Any, list[tuple[Array, Array]]] = {}
    for source, target in zip(sources, targets, strict=True):
        suits = takes(source) and steps_of(source) == steps_of(target) and is_aligned(source)
        alike.setdefault(source.dtype.name * suits, []).append((source, target))
    for dtype, pairs in alike.items():
        if dtype and len(pairs) >= FEWEST_TENSORS:
            _launch(device, "plan_convert", tuple(zip(*pairs, strict=True)))
        else:
            for source, target in pairs:
                device.xp.copyto(target, source)


def unscale(device: Any, grads: Arrays, scale: Array) -> list[Array]:
    """The gradients over the scale, and then whether all of those are finite."""
    layout = _Layouts(device, grads)
    true = layout.empty(grads[0].dtype)
    finite = _launch(device, "plan_unscale", (layout.dense(grads), true), (scale,))
    return [*layout.restored(true), finite]


def sgd_step(
    device: Any, params: Arrays, grads: Arrays, velocities: Arrays, *scalars: Array, **rates: float
) -> list[Array]:
    """The new parameters, then the new velocities. ``scalars`` are ``lr``, and any condition."""
    layout = _Layouts(device, params)
    stepped, new_velocities = layout.empty(params[0].dtype), layout.empty(params[0].dtype)
    params, grads, velocities = map(layout.dense, (params, grads, velocities))
    lists = params, stepped, grads, velocities, new_velocities
    _launch(device, "plan_sgd_step", lists, scalars, **rates)
    return [*layout.restored(stepped), *layout.restored(new_velocities)]


class _Layouts:
    """The order in memory of some tensors' axes, in which others are then read and written."""

    def __init__(self, device: Any, tensors: Arrays) -> None:
        self._device, self._orders = device, list(map(memory_order, tensors))
        self._shapes = [[x.shape[i] for i in o] for x, o in zip(tensors, self._orders, strict=True)]

    def dense(self, tensors: Arrays) -> list[Array]:
        pairs, xp = zip(tensors, self._orders, strict=True), self._device.xp
        return [xp.ascontiguousarray(aligned(x).transpose(order)) for x, order in pairs]

    def empty(self, dtype: np.dtype) -> list[Array]:
        return [self._device.empty(tuple(shape), dtype) for shape in self._shapes]

    def restored(self, tensors: Arrays) -> list[Array]:
        pairs = zip(tensors, self._orders, strict=True)
        return [x.transpose(np.argsort(order).tolist()) for x, order in pairs]


def _launch(
    device: Any, planner: str, lists: Sequence[Arrays], scalars: Arrays = (), **options: float
) -> Any:
    sizes, dtypes = tuple([x.size for x in lists[0]]), tuple([each[0].dtype for each in lists])
    kinds = tuple([scalar.dtype for scalar in scalars])
    compiled = _compiled(device, planner, sizes, dtypes, kinds, **options)
    return compiled([*itertools.chain(*lists), *scalars])


@functools.lru_cache(256)
def _compiled(
    device: Any, planner: str, sizes: Any, dtypes: Any, scalar_dtypes: Any, **options: float
) -> Any:
    from nbops.kernels.cuda.host import foreach, plan  # they load Numba
    from nbops.kernels.search import cost

    made = plan.Plan(device.spec, cost.best_by_model)
    lists = [[made.input("tensor", (size,), dtype) for size in sizes] for dtype in dtypes]
    scalars = [made.input("scalar", (), dtype) for dtype in scalar_dtypes]
    result = getattr(foreach, planner)(made, lists, scalars, **options)
    return plan.CompiledPlan(device, made, result)
