"""The ops of an optimiser's step. On a GPU, those named ``*_each`` take many tensors a launch."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, as_tensor
from nbops.autodiff.tensor import Tensor, api
from nbops.dtypes import BOOL
from nbops.ir import Spec
from nbops.ops.common import spec, widen
from nbops.ops.elementwise.logic import where as select
from nbops.runtime.devices import CPU, Array, Device


def _kernels() -> Any:
    from nbops.kernels import gpu_foreach  # late, as the kernels take as long to load as NumPy

    return gpu_foreach


def batches(tensors: Mapping[str, Any]) -> list[list[str]]:
    """The names of each group of tensors that one ``*_each`` op should take."""
    alike: dict[Any, list[str]] = {}
    for name, x in tensors.items():
        if type(x) is Tensor and x._device is not CPU and _kernels().takes(x):
            alike.setdefault((x._device, x.dtype), []).append(name)
    return [names for names in alike.values() if len(names) >= _kernels().FEWEST_TENSORS]


def _formula(param: Any, grad: Any, velocity: Any, lr: Any, *where: Any, **attrs: float) -> Any:
    new_velocity = velocity * attrs["momentum"] + grad
    if attrs["weight_decay"]:
        new_velocity = new_velocity + param * attrs["weight_decay"]
    new_param = param - new_velocity * lr
    if where:
        return select(where[0], new_param, param), select(where[0], new_velocity, velocity)
    return new_param, new_velocity


def _step(
    device: Device,
    param: Array,
    grad: Array,
    velocity: Array,
    lr: Array,
    *where: Array,
    **attrs: float,
) -> list[Array]:
    """The formula with no temporaries, and with both results laid out as ``param`` is."""
    xp, number = device.xp, param.dtype.type
    new_param, new_velocity = xp.empty_like(param), xp.empty_like(param)
    xp.multiply(velocity, number(attrs["momentum"]), out=new_velocity)
    new_velocity += grad
    if attrs["weight_decay"]:
        new_velocity += xp.multiply(param, number(attrs["weight_decay"]), out=new_param)
    xp.multiply(new_velocity, lr, out=new_param)
    xp.subtract(param, new_param, out=new_param)
    if where:
        skipped = ~where[0]
        xp.copyto(new_param, param, where=skipped)
        xp.copyto(new_velocity, velocity, where=skipped)
    return [new_param, new_velocity]


SGD_STEP = define(
    "sgd_step",
    lambda param, *others, **attrs: (Spec.of(param),) * 2,
    _step,
    decomposition=_formula,
    multiple=True,
)


def _lists(operands: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """The parameters, their gradients, their velocities, and the scalars."""
    return [*(operands[i * count : (i + 1) * count] for i in range(3)), operands[3 * count :]]


def _formula_for_each(*operands: Any, count: int, **attrs: float) -> list[Any]:
    *lists, scalars = _lists(operands, count)
    steps = [apply(SGD_STEP, (*each, *scalars), attrs) for each in zip(*lists, strict=True)]
    return [step[result] for result in range(2) for step in steps]


def _step_each(device: Device, *operands: Array, count: int, **attrs: float) -> list[Array]:
    *lists, (lr, *where) = _lists(operands, count)
    return _kernels().sgd_step(device, *lists, widen(lr), *map(device.asarray, where), **attrs)


SGD_STEP_EACH = define(
    "sgd_step_each",
    lambda *operands, count, **attrs: [*map(Spec.of, operands[:count])] * 2,
    _step_each,
    decomposition=_formula_for_each,
    multiple=True,
)


def unscale(scale: Any, *grads: Any) -> list[Tensor]:
    """The gradients over the scale, and then whether all of those are finite."""
    true = [api.divide(g, scale).astype(g.dtype) for g in grads]
    checks = [api.all(abs(g) < math.inf) for g in true]
    return [*true, functools.reduce(operator.and_, checks, as_tensor(True))]


UNSCALE_EACH = define(
    "unscale_each",
    lambda scale, *grads: [*map(Spec.of, grads), spec((), BOOL)],
    lambda device, scale, *grads: _kernels().unscale(device, grads, scale),
    decomposition=unscale,
    multiple=True,
)

#: Only ``compile`` makes it, from casts that would each be a launch.
CAST_EACH = define(
    "cast_each",
    lambda *tensors, dtype: [spec(x.shape, dtype) for x in tensors],
    lambda device, *tensors, dtype: _kernels().convert(device, tensors, dtype),
    multiple=True,
)

#: Decomposed, these would be a launch for each tensor.
BATCHED = SGD_STEP_EACH.name, UNSCALE_EACH.name
