"""The path of every kernel call: validate, plan, launch."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbops import flags
from nbops.kernels.cpu import config as configs
from nbops.kernels.operations.call import Call, is_free
from nbops.kernels.operations.schema import Arrays, Operation
from nbops.kernels.search import policy
from nbops.runtime.devices import CPU, Array, Device, get_device, is_cupy
from nbops.runtime.devices.gpu_specs import CHUNK
from nbops.runtime.devices.storage import address_of
from nbops.runtime.profiling import record_launch

Planned = Callable[[Arrays, list[Array]], Any]  # takes the arrays by name, and in a flat list

_PLANS_KEPT = 4096

# By the signature of calls that passed every check and needed no conversion.
_repeats: dict[tuple[Any, ...], Planned] = {}


def run(operation: Operation, given: dict[str, Any]) -> Any:
    """Run an operation on all the arguments of its public function."""
    device = None if given["device"] is None else get_device(given["device"])
    key, inputs = _signature(operation, given, device)
    if planned := _repeats.get(key):
        return planned(given, inputs)

    call = Call(operation, given, device)
    with call.running():
        key_of_views, inputs = _signature(operation, call.views, call.device)
        if call.shares_memory and (planned := _repeats.get(key_of_views)):
            return call.receive(planned(call.views, inputs))

        problem = call.validate()
        sent, plan = call.send(), functools.partial(_plan_for, call, bool(key_of_views))
        if call.is_empty:
            return call.receive(_run_empty(call, sent, plan))
        planned, inputs = plan(problem, sent)
        result = planned(sent, inputs)
        if key_of_views and all(_is_same(call.views[name], sent[name]) for name in sent):
            if len(_repeats) >= _PLANS_KEPT:
                _repeats.clear()
            _repeats.update(dict.fromkeys(filter(None, (key, key_of_views)), planned))
        return call.receive(result)


def forget_plans() -> None:
    _repeats.clear()
    _plan.cache_clear()


def _run_empty(call: Call, sent: Arrays, plan: Callable[..., tuple[Planned, Any]]) -> Any:
    def compute(problem: Any, stand_ins: Arrays) -> Any:
        planned, inputs = plan(problem, stand_ins)
        return planned(stand_ins, inputs)

    def zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return call.device.xp.zeros(shape, call.device.held_as(dtype))

    special = call.operation.if_empty
    if special is None:
        return zeros(call.result_shape, call.problem.dtype)
    return special(call.problem, sent, zeros, compute)


def _plan_for(call: Call, keep: bool, problem: Any, arrays: Arrays) -> tuple[Planned, list[Array]]:
    operation, device, given = call.operation, call.device, call.views
    inputs: list[Array] = []
    layouts = tuple([x if x is None else _layout(x, device, inputs) for x in arrays.values()])
    search, config = bool(given.get("exhaustive_search")), given.get("config")
    plan = _plan if keep else _plan.__wrapped__
    return plan(operation, device, problem, layouts, search, config, policy.epoch(search)), inputs


@functools.lru_cache(_PLANS_KEPT)
def _plan(
    operation: Operation,
    device: Device,
    problem: Any,
    layouts: tuple[Any, ...],
    search: bool,
    config: Any,
    epoch: policy.Epoch | None,  # new flags or tuning results call for a new plan
) -> Planned:
    by_name = dict(zip(operation.arrays, layouts, strict=True))
    if device is not CPU:
        from nbops.kernels.gpu_plans import compile_plan  # it loads Numba

        compiled = compile_plan(operation, device, problem, by_name, search, config)
        return lambda arrays, inputs: compiled(inputs)

    def config_for(problem: Any) -> configs.CpuConfig:
        chosen = config
        if chosen is None and epoch:
            from nbops.kernels.search import cpu_choice  # the search is slow to import

            chosen = cpu_choice.for_call(operation, problem, by_name, search, epoch)
        return configs.default(problem) if chosen is None else configs.checked(chosen, problem)

    by_generation: dict[int, Callable[[Arrays], Any]] = {}  # flags have a say in the config

    def launch(given: Arrays, inputs: list[Array]) -> Any:
        generation = flags.generation()
        if (planned := by_generation.get(generation)) is None:
            planned = operation.cpu(problem, config_for, {x: given.get(x) for x in by_name})
            by_generation.clear()
            by_generation[generation] = planned
        result = planned(given)
        record_launch(operation.function, "cpu")
        return result

    return launch


def _signature(
    operation: Operation, given: dict[str, Any], device: Device | None
) -> tuple[tuple[Any, ...], list[Array]]:
    """All that validation and planning read, or () if it cannot be a key; and the arrays."""
    inputs: list[Array] = []
    arrays, epoch = operation.arrays, policy.epoch(given.get("exhaustive_search", False))
    key: list[Any] = [operation, device, epoch]
    try:
        for name in arrays:
            value = given.get(name)
            key.append(value if value is None else _layout(value, device, inputs))
        for name, value in given.items():
            if value is not None and name not in arrays:
                # With its type, as 1, 1.0 and True are equal but not equally valid.
                key += name, type(value), repr(value) if type(value) in (tuple, list) else value
                hash(key[-1])
    except TypeError:
        return (), inputs
    if given.get("out") is not None:  # which is the last array
        key.append(is_free(inputs[-1], inputs[:-1]))
    return tuple(key), inputs


def _layout(value: Any, device: Device | None, inputs: list[Array]) -> tuple[Any, ...]:
    """An array's shape, strides, dtype and offset in a chunk; or a record of these."""
    if type(value) is np.ndarray:
        inputs.append(value)
        on_cpu = device is None or device is CPU  # where only misalignment counts
        offset = not value.flags.aligned if on_cpu else address_of(value) % CHUNK
        return value.shape, value.strides, value.dtype, offset, None
    if is_cupy(value):
        inputs.append(value)
        return value.shape, value.strides, value.dtype, value.data.ptr % CHUNK, value.device.id
    if hasattr(value, "_fields"):
        return value._make([_layout(member, device, inputs) for member in value])
    if type(value) is tuple:
        return tuple([_layout(member, device, inputs) for member in value])
    raise TypeError("neither a NumPy nor a CuPy array")


def _is_same(given: Any, sent: Any) -> bool:
    return all(map(operator.is_, given, sent)) if isinstance(given, tuple) else given is sent
