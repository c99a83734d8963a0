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
_validated: dict[tuple[Any, ...], tuple[Device, Any]] = {}


def run(operation: Operation, given: dict[str, Any]) -> Any:
    """Run an operation on ``given``, all the arguments of its public function, and use that up."""
    device, config = given.pop("device"), given.pop("config", None)
    search = given.pop("exhaustive_search", False)
    device = None if device is None else get_device(device)
    key: tuple[Any, ...] | None
    try:
        key = operation, device, *_signature(operation, given)
        known = _validated.get(key)
    except TypeError:  # another library's array, or an unhashable option
        key = known = None
    arrays = {name: given.pop(name) for name in operation.arrays}
    if known is not None:
        return _launch(operation, known[0], search, config, known[1], arrays)

    call = Call(operation, arrays, given, device)
    launch = functools.partial(_launch, operation, call.device, search, config)
    with call.running():
        sent = call.send()
        if call.is_empty:
            zeros = call.device.xp.zeros
            if operation.if_empty:
                return call.receive(operation.if_empty(call.problem, sent, zeros, launch))
            return call.receive(zeros(call.result_shape, call.problem.dtype))
        if key is not None and all(map(_is_same, arrays.values(), sent.values())):
            if len(_validated) >= _MOST_VALIDATED:
                _validated.clear()
            _validated[key] = call.device, call.problem
        return call.receive(launch(call.problem, sent))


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


def _signature(operation: Operation, given: dict[str, Any]) -> list[Any]:
    """All that validation reads. It holds types, as 1, 1.0 and True are not equally valid."""
    parts: list[Any] = []
    for name, value in given.items():
        if value is None:
            parts.append(None)
        elif name in operation.arrays:
            parts.append(_layout(value))
        else:
            parts.append(repr(value) if type(value) is tuple else (type(value), value))
    if (out := given.get("out")) is not None:
        parts.append(is_free(out, [given[name] for name in operation.arrays if name != "out"]))
    return parts


def _layout(value: Any) -> tuple[Any, ...]:
    if type(value) is np.ndarray:
        return value.shape, value.strides, value.dtype
    if is_cupy(value):
        return value.shape, value.strides, value.dtype, value.device.id
    if hasattr(value, "_fields"):
        return type(value), *map(_layout, value)
    raise TypeError("neither a NumPy nor a CuPy array")


def _is_same(given: Any, sent: Any) -> bool:
    return all(map(operator.is_, given, sent)) if isinstance(given, tuple) else given is sent
