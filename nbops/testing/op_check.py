"""Checking a user's op in one call."""

import contextvars
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

import nbops.ops  # noqa: F401  (registers the ops that Tensors use)
from nbops.autodiff.custom import UserOp
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.foreign import as_list
from nbops.autodiff.functional import vjp
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import trace
from nbops.dtypes import FLOAT32, FLOAT64, is_float
from nbops.runtime.arrays import FILL_BYTE, as_array, home_of, is_array
from nbops.runtime.devices import CPU, Device, get_device
from nbops.testing import awkward
from nbops.testing.awkward import InputCase
from nbops.testing.gradients import gradcheck
from nbops.tuning.agreement import disagreement, first_index

Function = Callable[..., Any]
Outcome = dict[str, Tensor]  # results and gradients, by what a message calls them

_FILL, _OTHER_FILL = 0xFF, 0x5A  # a right value may equal one of them, but not both
_NOISE_MARGIN = 16


def check_op(
    op: Function,
    *args: Any,
    keywords: Mapping[str, Any] | None = None,
    reference: Function | None = None,
    keep: Collection[int] = (),
    order: int = 2,
    device: str | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> list[str]:
    """Check an op from ``define_op`` against its decomposition, or ``reference``, in float64.

    It runs on the example ``args``, then on random arrays in their ranges, at awkward sizes and
    strides. Equal sizes change together; those in ``keep`` stay. Every element of each result and
    gradient must be written and right, and the inputs unchanged. Last, ``gradcheck`` goes up to
    ``order``, which is 0 for an op with no gradient. Returns the cases that ran, or raises.
    """
    if reference is None and isinstance(op, UserOp):
        reference = op._decomposition
    if reference is None:
        raise TypeError(f"check_op: {op!r} has no decomposition to compare with; pass reference=")
    if order < 0:
        raise ValueError(f"check_op: order must be 0 or more, got {order}")
    check = _Check(op, reference, args, keywords or {}, device, order, rtol, seed)
    free = awkward.free_sizes(check.examples, keep)
    checked = [check.run(check.examples, "contiguous")]
    for case in awkward.cases(check.examples, free):
        checked.append(check.run(check.fitting_values(case), case.layout))
    if order:
        check.differences(check.fitting_values(awkward.smallest_case(free)))
    return checked


class _Check:
    def __init__(
        self,
        op: Function,
        reference: Function,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        device: str | None,
        order: int,
        rtol: float | None,
        seed: int,
    ) -> None:
        self.args, self.keywords = args, keywords
        self.positions = [position for position, arg in enumerate(args) if is_array(arg)]
        if not self.positions:
            raise TypeError("check_op needs example arrays, as positional arguments after the op")
        given = [args[position] for position in self.positions]
        arrays = [as_array(example, "an example") for example in given]
        self.examples = [CPU.to_numpy(array) for array in arrays]
        if any(example.size == 0 for example in self.examples):
            raise ValueError("check_op draws values from the examples, so none may be empty")
        self.device: Device = get_device(device) if device else home_of(given[0], arrays[0])
        self.op = functools.partial(self._call, op)
        self.reference = functools.partial(self._call, reference)
        self.order, self.rtol, self.seed = order, rtol, seed
        self.rng = np.random.default_rng(seed)

    def _call(self, function: Function, *inputs: Any) -> list[Tensor]:
        placed = dict(zip(self.positions, inputs, strict=True))
        args = [placed.get(position, arg) for position, arg in enumerate(self.args)]
        return [as_tensor(result) for result in as_list(function(*args, **self.keywords))]

    def fitting_values(self, case: InputCase) -> list[np.ndarray]:
        values = [awkward.values_like(x, case.shape(x), self.rng) for x in self.examples]
        try:
            self.reference(*(_on_cpu(x, FLOAT64) for x in values))
        except (ValueError, IndexError) as error:
            shapes = ", ".join(str(value.shape) for value in values)
            raise ValueError(
                f"check_op: the reference refuses the shapes {shapes} ({error}); "
                "name the examples' sizes that must not change in keep="
            ) from error
        return values

    def run(self, values: Sequence[np.ndarray], layout: str) -> str:
        name = f"{layout} {', '.join(f'{x.dtype}{list(x.shape)}' for x in values)}"
        try:
            self._compare([self._placed(x, layout) for x in values], layout)
        except AssertionError as error:
            raise AssertionError(f"on {name}: {error}") from None
        except Exception as error:
            error.add_note(f"check_op was trying {name}")
            raise
        return name

    def differences(self, values: Sequence[np.ndarray]) -> None:
        def on_cpu(*inputs: Tensor) -> list[Tensor]:
            return [y.to(self.device) for y in self.reference(*(x.to(CPU) for x in inputs))]

        inputs = [self._placed(x, "contiguous") for x in values]
        gradcheck(self.op, *inputs, order=self.order, reference=on_cpu, seed=self.seed)

    def _placed(self, values: np.ndarray, layout: str) -> Tensor:
        with self.device.activate():
            return Tensor(awkward.laid_out(values, layout, self.device), self.device)

    def _compare(self, inputs: list[Tensor], layout: str) -> None:
        promised = self.reference(*(Tensor(x.numpy(), CPU) for x in inputs))
        upstream = [
            self._placed(self.rng.standard_normal(y.shape).astype(y.dtype), layout)
            for y in promised
        ]
        before = [x.numpy().copy() for x in (*inputs, *upstream)]
        expected, rounded = (self._expected(before, dtype) for dtype in (FLOAT64, FLOAT32))
        self._require_specs(inputs, promised)
        found = self._filled_outcome(inputs, upstream, _FILL)
        for position, (x, values) in enumerate(zip((*inputs, *upstream), before, strict=True)):
            if x.numpy().tobytes() != values.tobytes():
                which = f"input {position}" if position < len(inputs) else "its upstream gradient"
                raise AssertionError(f"the op changed {which}")
        self._require_written(found, inputs, upstream)
        for name, tensor in found.items():
            atol = _rounding_noise(rounded[name], expected[name], tensor.dtype)
            if wrong := disagreement(tensor.numpy(), expected[name], self.rtol, atol):
                raise AssertionError(f"{name} {wrong}")

    def _expected(self, values: list[np.ndarray], dtype: np.dtype) -> dict[str, np.ndarray]:
        """``values`` are the inputs, then the upstream gradients."""
        tensors, count = [_on_cpu(x, dtype) for x in values], len(self.examples)
        with np.errstate(all="ignore"):
            outcome = self._outcome(self.reference, tensors[:count], tensors[count:])
        return {name: tensor.numpy() for name, tensor in outcome.items()}

    def _require_specs(self, inputs: list[Tensor], promised: list[Tensor]) -> None:
        """The passes put the decomposition in the op's place, and believe its shape rule."""
        declared: list[Tensor] = []
        trace(lambda *traced: declared.extend(self.op(*traced)), *inputs)
        if _specs(declared) != _specs(promised):
            raise AssertionError(
                f"the op's shape rule gives {_specs(declared)}, not {_specs(promised)}"
            )

    def _outcome(self, function: Function, inputs: list[Tensor], upstream: list[Tensor]) -> Outcome:
        # On its own: under a gradient, an op with no rule runs as its decomposition.
        results = function(*inputs)
        # The upstream gradients were made to match the reference's results.
        if function is self.op and _specs(results) != _specs(upstream):
            raise AssertionError(f"the op gives {_specs(results)}, not {_specs(upstream)}")
        outcome = {f"result {position}": y for position, y in enumerate(results)}
        if self.order:
            outcome |= _gradients(function, inputs, upstream)
        return {name: tensor.detach() for name, tensor in outcome.items()}

    def _filled_outcome(self, inputs: list[Tensor], upstream: list[Tensor], byte: int) -> Outcome:
        context = contextvars.copy_context()
        context.run(FILL_BYTE.set, byte)
        return context.run(self._outcome, self.op, inputs, upstream)

    def _require_written(
        self, found: Outcome, inputs: list[Tensor], upstream: list[Tensor]
    ) -> None:
        suspects = {name: _holds_only(tensor, _FILL) for name, tensor in found.items()}
        if not any(mask.any() for mask in suspects.values()):
            return
        for name, tensor in self._filled_outcome(inputs, upstream, _OTHER_FILL).items():
            unwritten = suspects[name] & _holds_only(tensor, _OTHER_FILL)
            if unwritten.any():
                raise AssertionError(
                    f"nothing wrote {np.count_nonzero(unwritten)} of the {unwritten.size} elements "
                    f"of {name}, the first at index {first_index(unwritten)}"
                )


def _gradients(function: Function, inputs: list[Tensor], upstream: list[Tensor]) -> Outcome:
    floats = [position for position, x in enumerate(inputs) if is_float(x.dtype)]

    def of_floats(*varied: Tensor) -> list[Tensor]:
        chosen = dict(zip(floats, varied, strict=True))
        return function(*(chosen.get(position, x) for position, x in enumerate(inputs)))

    _, pullback = vjp(of_floats, *(inputs[position] for position in floats))
    names = [f"the gradient of input {position}" for position in floats]
    return dict(zip(names, pullback(upstream), strict=True))


def _on_cpu(values: np.ndarray, floats_as: np.dtype) -> Tensor:
    return Tensor(values.astype(floats_as) if is_float(values.dtype) else values, CPU)


def _rounding_noise(in_float32: np.ndarray, in_float64: np.ndarray, dtype: np.dtype) -> float:
    """What cancellation may cost a right kernel, judged by what it costs the reference.

    A norm's gradient over a row of one, for example, is a difference of nearly equal terms.
    """
    with np.errstate(invalid="ignore"):
        errors = np.abs(in_float32.astype(FLOAT64) - in_float64)
    worst = float(np.max(errors, initial=0, where=np.isfinite(errors)))
    return _NOISE_MARGIN * worst * (2.0**-29 if dtype == FLOAT64 else 1)


def _specs(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{y.dtype}{list(y.shape)}" for y in tensors)


def _holds_only(tensor: Tensor, byte: int) -> np.ndarray:
    values = np.ascontiguousarray(tensor.numpy())
    in_bytes = values.reshape(-1).view(np.uint8).reshape(*tensor.shape, values.itemsize)
    return np.asarray((in_bytes == byte).all(axis=-1))
