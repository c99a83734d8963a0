"""The path of every kernel call: validate, plan, launch."""

import functools
import operator
from typing import Any

import numpy as np

from nbops.kernels.cpu import config as configs
from nbops.kernels.operations.call import Call, is_free
from nbops.kernels.operations.schema import Arrays, Operation
from nbops.kernels.search import policy
from nbops.runtime.devices import CPU, Device, get_device, is_cupy
from nbops.runtime.profiling import record_launch

_MOST_VALIDATED = 4096

# Calls that passed every check and needed no conversion, so that the next like them skips both.
_validated: dict[tuple[Any, ...], tuple[Any, Device]] = {}


def run(
    operation: Operation,
    device: Any,
    exhaustive_search: bool = False,
    config: Any = None,
    **settings: Any,
) -> Any:
    """Takes all the arguments of the operation's public function."""
    given = {name: settings.pop(name) for name in operation.arrays}
    device = None if device is None else get_device(device)
    key: tuple[Any, ...] | None
    try:
        key = (operation, device, *_layouts(given), *map(_typed, settings.values()))
        known = _validated.get(key)
    except TypeError:  # another library's array, or an unhashable option
        key = known = None
    if known is not None:
        problem, device = known
        with device.activate():
            return _launch(operation, device, exhaustive_search, config, problem, given)

    call = Call(operation, given, settings, device)
    launch = functools.partial(_launch, operation, call.device, exhaustive_search, config)
    with call.running():
        arrays, zeros = call.send(), call.device.xp.zeros
        if call.is_empty and operation.if_empty:
            return call.receive(operation.if_empty(call.problem, arrays, zeros, launch))
        if call.is_empty:
            return call.receive(zeros(call.result_shape, call.problem.dtype))
        if key is not None and all(map(_is_same, given.values(), arrays.values())):
            if len(_validated) >= _MOST_VALIDATED:
                _validated.clear()
            _validated[key] = call.problem, call.device
        return call.receive(launch(call.problem, arrays))


def _launch(
    operation: Operation, device: Device, search: bool, config: Any, problem: Any, arrays: Arrays
) -> Any:
    epoch = policy.epoch(search)
    if device is not CPU:
        return _gpu_plans(device).launch(operation, problem, arrays, search, config, epoch)

    def choose(problem: Any) -> configs.CpuConfig:
        chosen = config
        if chosen is None and epoch:
            from nbops.kernels.search import cpu_choice  # the search is slow to import

            chosen = cpu_choice.for_call(operation, problem, arrays, search, epoch)
        return configs.default(problem) if chosen is None else configs.checked(chosen, problem)

    result = operation.cpu(problem, choose, **arrays)
    record_launch(operation.function, "cpu")
    return result


@functools.cache
def _gpu_plans(device: Any) -> Any:
    from nbops.kernels import gpu_plans  # it loads Numba

    return gpu_plans.of(device)


def _layouts(given: Arrays) -> list[Any]:
    layouts: list[Any] = [None if value is None else _layout(value) for value in given.values()]
    if (out := given.get("out")) is not None:
        layouts.append(is_free(out, [x for name, x in given.items() if name != "out"]))
    return layouts


def _layout(value: Any) -> tuple[Any, ...]:
    """All that validation reads of an array, or of a record of them."""
    if type(value) is np.ndarray:
        return value.shape, value.strides, value.dtype
    if is_cupy(value):
        return value.shape, value.strides, value.dtype, value.device.id
    if hasattr(value, "_fields"):
        return type(value), *map(_layout, value)
    raise TypeError("neither a NumPy nor a CuPy array")


def _typed(setting: Any) -> Any:
    """1, 1.0 and True are equal, but not equally valid."""
    if setting is None:
        return None
    return tuple(map(_typed, setting)) if type(setting) is tuple else (type(setting), setting)


def _is_same(given: Any, sent: Any) -> bool:
    return all(map(operator.is_, given, sent)) if isinstance(given, tuple) else given is sent
