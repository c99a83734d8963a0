"""Users' own ops: ``custom_vjp`` for a function of Tensors, ``define_op`` for one of arrays."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbops.autodiff import foreign, ownership
from nbops.autodiff.dispatch import apply, as_tensor, operand, weak_dtype
from nbops.autodiff.foreign import StaticArguments
from nbops.autodiff.functional import decomposition_vjp
from nbops.autodiff.rules import Function, Rule, untraced
from nbops.autodiff.state import MODE, USER
from nbops.autodiff.tape import Mask
from nbops.autodiff.tensor import Tensor, api
from nbops.autodiff.traits import GradientError
from nbops.dtypes import is_float
from nbops.ir import Op, Spec, TraceError, trees
from nbops.ir.op import is_reserved, register
from nbops.ir.values import is_dynamic, resolve
from nbops.runtime.devices import CPU, Array, Device
from nbops.runtime.devices.storage import read_only

_PERTURBATION = 1 / 16


class UserOp:
    """A user's op, from ``custom_vjp`` or ``define_op``. Call it like any in ``nbops.ops``.

    Positional arrays are its inputs. Numbers and keywords are passed on as they are.
    """

    def __init__(
        self,
        name: str,
        *,
        forward: Function | None = None,
        shape: Function | None = None,
        decomposition: Function | None = None,
    ) -> None:
        self.__name__ = name
        self._forward, self._shape, self._decomposition = forward, shape, decomposition
        self._vjp: Function | None = None
        self._grad_kernel: Function | None = None
        self._is_pure = False  # whether the rule is known to read only its arguments
        run = untraced(self._run)
        self.op = register(
            Op(
                name,
                self._infer,
                run,
                functools.partial(run, CPU),
                decomposition=self._decompose if decomposition else None,
                multiple=True,
                builtin=False,
                runs_decomposition=forward is None,
            )
        )

    def __repr__(self) -> str:
        return f"<nbops op {self.op.name}>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        inputs, static = [], []
        for position, argument in enumerate(args):
            if is_dynamic(argument) and type(argument) is not float:
                inputs.append(operand(argument))
            else:
                static.append((position, self._static(argument, f"argument {position}")))
        options = tuple((name, self._static(value, name)) for name, value in keywords.items())
        arguments = StaticArguments(tuple(static), options)
        results = apply(self.op, _without_weak_floats(inputs), {"arguments": arguments})
        return results[0] if len(results) == 1 else results

    def _static(self, value: Any, name: str) -> Any:
        held, _ = trees.flatten(value, lambda leaf: type(leaf) is Tensor)
        if held:
            raise TypeError(
                f"{self.op.name}: {name} holds a Tensor, which would get no gradient and could "
                "not be traced; pass each array as a positional argument of its own"
            )
        return ownership.snapshot(value) if isinstance(value, np.ndarray) else value

    def defvjp(self, rule: Function) -> Function:
        """Set the backward. ``rule(grad, output, *inputs)`` gives a gradient or None per input."""
        if not callable(rule):
            raise TypeError(f"{self.op.name}: a rule must be callable, got {rule!r}")
        self._vjp, self._is_pure = rule, False
        self._install_rule()
        return rule

    def _install_rule(self) -> None:
        vjp: Function | None = None
        if self._vjp is not None:
            vjp = self._apply_vjp
        elif self._decomposition is not None:
            vjp = functools.partial(decomposition_vjp, self.op)
        kernel = self._apply_grad_kernel if self._grad_kernel else None
        self.op.rule = Rule(self.op, vjp, kernel=kernel)
        register(self.op.rule.grad_op)

    # The op

    def _run(self, device: Device, /, *arrays: Array, arguments: StaticArguments) -> list[Array]:
        if self._forward is not None:
            return foreign.call_on_arrays(self.op.name, self._forward, device, arrays, arguments)
        results = self._decompose(*[Tensor(x, device) for x in arrays], arguments=arguments)
        if any(result._levels() for result in results):
            raise self._captures_followed()
        return [result._data for result in results]

    def _decompose(self, /, *inputs: Tensor, arguments: StaticArguments) -> tuple[Tensor, ...]:
        assert self._decomposition is not None
        results = arguments.call(self._decomposition, [x._alias() for x in inputs])
        return foreign.as_tensors(self.op.name, results, inputs[0]._device if inputs else CPU)

    def _captures_followed(self) -> GradientError:
        return GradientError(
            f"{self.op.name} captures a Tensor that is being differentiated or traced, and its "
            "rule cannot give that a gradient; pass the Tensor as an argument"
        )

    def _infer(self, /, *inputs: Any, arguments: StaticArguments) -> Sequence[Spec]:
        if self._shape is not None:
            return foreign.declared_specs(self.op.name, self._shape, inputs, arguments)
        if self._decomposition is not None:
            try:
                specs, captured = foreign.traced_specs(self._decompose, inputs, arguments)
            except TraceError:
                pass  # it leaves nbops, so it can only be run
            else:
                if self.op.rule and any(map(foreign.is_followed, captured)):
                    raise self._captures_followed()
                return specs
        return foreign.probed_specs(self.op, inputs, arguments)

    # Its rule

    def _apply_vjp(self, g: Any, y: Any, /, *inputs: Tensor, wanted: Mask, **attrs: Any) -> Any:
        arguments = attrs["arguments"]
        tracer = MODE.get().tracer
        followed = any(x._levels() for x in inputs)
        if tracer is None and followed:
            self._check_purity([x.detach() for x in inputs], arguments)
        outside = tracer and tracer.outside_reads
        gradients = self._call_vjp(g, y, inputs, arguments)
        if tracer is not None and tracer.outside_reads > outside:  # they are about to be frozen
            sizes = foreign.trial_sizes(inputs, 0)
            untraced(self._check_purity)(foreign.made_up_tensors(inputs), resolve(arguments, sizes))
        if not followed and not any(part is not None and part._levels() for part in g):
            lost = (part._levels() - {USER} for part in gradients if part is not None)
            if any(lost):
                raise self._captures_followed()
        return foreign.checked_gradients(f"the rule of {self.op.name}", gradients, inputs, wanted)

    def _call_vjp(
        self, g: Any, y: Any, inputs: Sequence[Tensor], arguments: StaticArguments
    ) -> Any:
        assert self._vjp is not None
        device = y[0]._device
        g = foreign.with_zeros(g, y, functools.partial(api.zeros, device=device))
        g, y, inputs = ([x._alias() for x in group] for group in (g, y, inputs))
        rule = functools.partial(self._vjp, foreign.unwrapped(g), foreign.unwrapped(y))
        gradients = arguments.gradients(f"the rule of {self.op.name}", rule, inputs)
        return [None if part is None else as_tensor(part, device) for part in gradients]

    def _check_purity(self, inputs: Sequence[Tensor], arguments: StaticArguments) -> None:
        """A value that the forward pass stashed for the rule would be a constant to the next order.

        Such a rule gives another answer after the forward pass has run on other inputs.
        """
        if self._is_pure:
            return
        moved = [x + (abs(x) + 1) * _PERTURBATION if is_float(x.dtype) else x for x in inputs]
        run = functools.partial(apply, self.op, attrs={"arguments": arguments})
        try:
            y = run(inputs)
            g = foreign.made_up_tensors(y)
            before = self._call_vjp(g, y, inputs, arguments)
            run(moved)
            after = self._call_vjp(g, y, inputs, arguments)
        except (ArithmeticError, ValueError):
            return  # those inputs are outside the function's domain
        finally:
            with contextlib.suppress(ArithmeticError, ValueError):
                run(inputs)
        if not all(map(foreign.same_gradient, before, after)):
            raise TraceError(
                f"the rule of {self.op.name} reads something that its forward pass stashed, so "
                "it cannot be traced or differentiated again; return that as a further result, "
                "or compute it again in the rule"
            )
        self._is_pure = True

    def _apply_grad_kernel(
        self, device: Device, g: Any, y: Any, /, *inputs: Array, wanted: Mask, **attrs: Any
    ) -> Any:
        assert self._grad_kernel is not None
        who = f"the grad_kernel of {self.op.name}"
        g = foreign.with_zeros(g, y, device.xp.zeros)
        lent = [foreign.unwrapped([read_only(part) for part in group]) for group in (g, y)]
        kernel = functools.partial(self._grad_kernel, *lent)
        gradients = attrs["arguments"].gradients(who, kernel, [read_only(x) for x in inputs])
        gradients = foreign.take_over(who, gradients, device)
        return foreign.checked_gradients(who, gradients, inputs, wanted)


def _without_weak_floats(inputs: list[Any]) -> list[Any]:
    """A traced Python float takes the dtype of the arrays, as the float itself would."""
    weak = [weak_dtype(x) is not None for x in inputs]
    pairs = list(zip(inputs, weak, strict=True))
    dtype = next((x.dtype for x, is_weak in pairs if not is_weak and is_float(x.dtype)), None)
    return [x.astype(dtype) if is_weak and dtype is not None else x for x, is_weak in pairs]


def _missing_rule(name: str) -> Function:
    def rule(*args: Any, **keywords: Any) -> None:
        raise GradientError(f"{name} has no gradient rule; give it one with {name}.defvjp(rule)")

    return rule


def custom_vjp(function: Callable[..., Any]) -> UserOp:
    """Make a function of Tensors one op, whose gradient is the rule given to its ``defvjp``."""
    if not callable(function):
        raise TypeError(f"custom_vjp takes a function, got {function!r}")
    name = re.sub(r"\W", "", getattr(function, "__name__", "")) or "function"
    if name.endswith("_grad"):
        name += "_op"
    if is_reserved(name):
        name = f"custom_{name}"
    op = UserOp(name, decomposition=function)
    op.__doc__ = function.__doc__
    op.defvjp(_missing_rule(name))
    return op


def define_op(
    name: str,
    forward: Callable[..., Any],
    shape: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    grad_kernel: Callable[..., Any] | None = None,
    decomposition: Callable[..., Any] | None = None,
) -> UserOp:
    """Make ``forward(*arrays, **static)`` an op that the tape and the passes treat as their own.

    ``shape(*specs, **static)`` gives the result's Spec or shape. ``vjp(grad, output, *inputs,
    **static)`` gives the gradients from Tensors, and ``grad_kernel`` the same from arrays, for
    first derivatives. ``decomposition(*tensors, **static)`` is the op in terms of others. The
    arrays handed to ``forward`` and ``grad_kernel`` are read-only.
    """
    if not isinstance(name, str) or not name.isidentifier() or name.endswith("_grad"):
        raise ValueError(f"an op's name must be an identifier not ending in _grad, got {name!r}")
    optional = {"shape": shape, "vjp": vjp, "grad_kernel": grad_kernel}
    for role, given in {"forward": forward, "decomposition": decomposition, **optional}.items():
        if not callable(given) and (given is not None or role == "forward"):
            raise TypeError(f"{name}: {role} must be callable, got {given!r}")
    op = UserOp(name, forward=forward, shape=shape, decomposition=decomposition)
    op._vjp, op._grad_kernel = vjp, grad_kernel
    if vjp is not None or grad_kernel is not None:
        op._install_rule()
    return op
