"""Calling the functions that users give their own ops, and checking what comes back."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.rules import Function
from nbops.autodiff.tape import Mask
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import record
from nbops.dtypes import FLOAT64, is_float
from nbops.ir import Op, Spec, TraceError, Value, dims
from nbops.ir.execution import run_op, to_array
from nbops.ir.values import is_dynamic, resolve
from nbops.runtime.devices import CPU, Array, Device
from nbops.runtime.devices.storage import read_only

_PROBE_SIZES = (7, 11, 13, 17, 19, 23, 29, 31)  # primes, so that no product passes for a symbol


class StaticArguments(NamedTuple):
    """The static part of a call: the positional arguments that are not arrays, and the keywords."""

    positional: tuple[tuple[int, Any], ...]
    keywords: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return repr(dict(self.positional + self.keywords))

    def call(self, function: Function, inputs: Sequence[Any]) -> Any:
        args = list(inputs)
        for position, value in self.positional:
            args.insert(position, value)
        return function(*args, **dict(self.keywords))

    def gradients(self, who: str, rule: Function, inputs: Sequence[Any]) -> list[Any]:
        """Call a rule, and return its answers for the array inputs."""
        answers = as_list(self.call(rule, inputs))
        count = len(inputs) + len(self.positional)
        if len(answers) == count:
            static = dict(self.positional)
            return [answer for position, answer in enumerate(answers) if position not in static]
        if len(answers) != len(inputs):
            raise ValueError(
                f"{who} returned {len(answers)} gradient{'s' * (len(answers) != 1)} for {count} "
                f"input{'s' * (count != 1)}; return a tuple with one for each, or None in its place"
            )
        return answers


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def unwrapped(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def with_zeros(cotangents: Sequence[Any], results: Sequence[Any], zeros: Function) -> list[Any]:
    pairs = zip(cotangents, results, strict=True)
    return [zeros(y.shape, y.dtype) if g is None else g for g, y in pairs]


def _require_array(who: str, result: Any) -> None:
    if not (is_dynamic(result) or isinstance(result, int)):
        raise TypeError(f"{who} should return arrays, got {type(result).__name__}")


def as_tensors(who: str, results: Any, device: Device) -> tuple[Tensor, ...]:
    results = as_list(results)
    for result in results:
        _require_array(who, result)
    return tuple(as_tensor(result, device) for result in results)


def call_on_arrays(
    name: str,
    forward: Function,
    device: Device,
    arrays: Sequence[Array],
    arguments: StaticArguments,
) -> list[Array]:
    results = as_list(arguments.call(forward, [read_only(array) for array in arrays]))
    for position in range(len(results)):  # a name for the result would count as a reference
        _require_array(name, results[position])
    return take_over(name, results, device)


def _references(holder: list[Any], position: int) -> int:
    return sys.getrefcount(holder[position])


_ONLY_OURS = _references([object()], 0)


def take_over(who: str, results: list[Any], device: Device) -> list[Any]:
    """A user's results as arrays that will not change: a buffer that they kept is copied."""
    taken = []
    for position in range(len(results)):
        kept = _references(results, position) > _ONLY_OURS
        result = results[position]
        if type(result) is Tensor:
            result = device.asarray(result._unfollowed(who))
        elif result is not None:
            array = device.asarray(to_array(result))
            result = ownership.copy(array) if kept or array.base is not None else array
        taken.append(result)
    return taken


def checked_gradients(
    who: str, gradients: Sequence[Any], inputs: Sequence[Any], wanted: Mask
) -> Sequence[Any]:
    for position, (gradient, x) in enumerate(zip(gradients, inputs, strict=True)):
        if gradient is None or not wanted[position]:
            continue
        if not dims.may_equal(gradient.shape, x.shape):
            raise ValueError(
                f"{who} returned a gradient of shape {gradient.shape} for input {position}, "
                f"which has shape {x.shape}"
            )
        if gradient.dtype != x.dtype:
            raise TypeError(
                f"{who} returned a gradient of dtype {gradient.dtype} for input {position}, "
                f"which has dtype {x.dtype}"
            )
    return gradients


def same_gradient(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    first, second = (x.detach().numpy().astype(FLOAT64) for x in (a, b))
    return first.shape == second.shape and np.allclose(first, second, 1e-3, 0, equal_nan=True)


def is_followed(tensor: Tensor) -> bool:
    return tensor.requires_grad or type(tensor._data) is Value


def declared_specs(
    name: str, shape: Function, inputs: Sequence[Any], arguments: StaticArguments
) -> list[Spec]:
    """The result Specs from a user's shape rule. A bare shape takes the first input's dtype."""
    declared = arguments.call(shape, [Spec.of(x) for x in inputs])
    several = isinstance(declared, tuple | list) and any(
        isinstance(part, Spec | tuple | list) for part in declared
    )
    specs = []
    for part in declared if several else [declared]:
        if not isinstance(part, Spec | tuple | list):
            raise TypeError(f"the shape rule of {name} should give a Spec or a shape, got {part!r}")
        specs.append(part if isinstance(part, Spec) else Spec(part, inputs[0].dtype))
    return specs


def _device(inputs: Sequence[Any]) -> Device:
    return inputs[0].device if inputs and type(inputs[0]) is Value else CPU


def traced_specs(
    decomposition: Function, inputs: Sequence[Any], arguments: StaticArguments
) -> tuple[list[Spec], list[Tensor]]:
    """The result Specs from a trace of the decomposition, and the Tensors that it captures."""
    values = [Value(x.shape, x.dtype, _device(inputs)) for x in inputs]
    tracer, results, _ = record(lambda *x: decomposition(*x, arguments=arguments), values)
    return [Spec.of(y) for y in results], tracer.finish_nested(results)[1]


def _made_up(like: Any, sizes: dims.Sizes) -> np.ndarray:
    """Floats between 0.5 and 1, and integers that are valid as indices."""
    shape = resolve(like.shape, sizes)
    values = np.random.default_rng(0).uniform(0.5, 1, shape) if is_float(like.dtype) else 0
    return np.full(shape, values, like.dtype)


def trial_sizes(inputs: Sequence[Any], trial: int) -> dims.Sizes:
    symbols = dims.symbols_of(size for x in inputs for size in x.shape)
    return dict(zip(symbols, itertools.cycle(_PROBE_SIZES[trial:])))


def made_up_tensors(like: Sequence[Tensor]) -> list[Tensor]:
    sizes = trial_sizes(like, 0)
    return [Tensor(x._device.asarray(_made_up(x, sizes)), x._device) for x in like]


def _probe(
    op: Op, inputs: Sequence[Any], arguments: StaticArguments, sizes: dims.Sizes
) -> list[Spec]:
    device = _device(inputs)
    arrays = [device.asarray(_made_up(x, sizes)) for x in inputs]
    attrs = {"arguments": resolve(arguments, sizes)}
    try:
        with np.errstate(all="ignore"):
            return list(map(Spec.of, run_op(op, device, arrays, attrs)))
    except Exception as error:
        error.add_note(f"{op.name} was run on made-up arrays to learn its shapes; give it a rule")
        raise


def probed_specs(op: Op, inputs: Sequence[Any], arguments: StaticArguments) -> list[Spec]:
    """The result Specs from a run on made-up arrays, or two runs if some sizes are symbolic."""
    trials = [trial_sizes(inputs, trial) for trial in (0, 1)]
    specs = _probe(op, inputs, arguments, trials[0])
    if not trials[0]:
        return specs
    sizes = [size for x in inputs for size in x.shape]
    known = {tuple(dims.evaluate(size, trial) for trial in trials): size for size in sizes}

    def recognise(first: int, second: int) -> dims.Dim:
        if first != second and (first, second) not in known:
            raise TraceError.at_user_line(f"{op.name} needs a shape rule for symbolic sizes")
        return first if first == second else known[first, second]

    return [
        Spec.unchecked(tuple(map(recognise, first.shape, second.shape)), first.dtype)
        for first, second in zip(specs, _probe(op, inputs, arguments, trials[1]), strict=True)
    ]
