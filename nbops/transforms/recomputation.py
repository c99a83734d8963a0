"""``checkpoint``: a function as one op, which saves its inputs and nothing else."""

import functools
from typing import Any, NamedTuple

from nbops.autodiff import tracing
from nbops.autodiff.dispatch import apply
from nbops.autodiff.functional import decomposition_vjp
from nbops.autodiff.rules import Function, Rule, run_decomposition, untraced
from nbops.autodiff.tape import Mask
from nbops.autodiff.tensor import Tensor
from nbops.ir import Op, Program, Spec, dims, trees
from nbops.ir.values import resolve, symbolic_parts
from nbops.ops.creation import BARRIER
from nbops.runtime.devices import CPU

#: The symbols that a program mentions, each with what it stands for where the op is applied.
Sizes = tuple[tuple[str, dims.Dim], ...]


def _symbols(program: Program) -> Sizes:
    mentioned = [value.shape for value in program.inputs]
    mentioned += [tuple(node.attrs.values()) for node in program.nodes]
    names = dims.symbols_of(symbolic_parts(tuple(mentioned)))
    return tuple((name, dims.symbol(name)) for name in names)


def _specs(*inputs: Any, program: Program, sizes: Sizes) -> list[Spec]:
    return [resolve(Spec.of(value), dict(sizes)) for value in program.outputs]


def _run(*inputs: Tensor, program: Program, sizes: Sizes) -> tuple[Tensor, ...]:
    """An op is on one device, but a program may be on several."""
    placed = [x.to(value.device) for x, value in zip(inputs, program.inputs, strict=True)]
    return tuple(y.to(inputs[0]._device) for y in tracing.evaluate(program, placed, dict(sizes)))


def _run_again(g: Any, y: Any, /, *inputs: Tensor, wanted: Mask, **attrs: Any) -> Any:
    hidden = [apply(BARRIER, (x,)) for x in inputs]
    return decomposition_vjp(CHECKPOINT, g, y, *hidden, wanted=wanted, **attrs)


_forward = untraced(functools.partial(run_decomposition, _run, False))
CHECKPOINT = Op(
    "checkpoint",
    _specs,
    _forward,
    functools.partial(_forward, CPU),
    decomposition=_run,
    multiple=True,
    builtin=False,  # it may hold users' ops
    runs_decomposition=True,
    hidden=("sizes",),
)
CHECKPOINT.rule = Rule(CHECKPOINT, _run_again, reads="x0:")


class _Update(NamedTuple):
    state: Tensor
    data: Any  # what it held before
    refusal: str


class _StateTracer(tracing.Tracer):
    """Lets layers change their buffers, so that the new values can be results of the program."""

    def __init__(self) -> None:
        super().__init__(())
        self.updates: list[_Update] = []

    def update_state(self, state: Tensor, value: Tensor, refusal: str) -> None:
        if not self.knows(state):
            self.updates.append(_Update(state, state._data, refusal))
        state._become(value)


def checkpoint(f: Function) -> Function:
    """Make ``f`` keep none of its intermediates: the backward pass computes them again.

    Gradients reach the Tensors that ``f`` captures too. It is traced at each call and its Python
    runs once, so it cannot branch on a Tensor's values, and draws the same random numbers.
    """

    @functools.wraps(f, updated=())
    def forgetful(*args: Any, **kwargs: Any) -> Any:
        tracer = _StateTracer()
        try:
            with tracer.active():
                leaves, tree = trees.flatten(f(*args, **kwargs), lambda x: type(x) is Tensor)
                outputs = list(map(tracer.lift, leaves + [each.state for each in tracer.updates]))
        finally:
            for update in tracer.updates:
                update.state._data = update.data
        program, inputs = tracer.finish_nested(outputs)
        if inputs and outputs:
            device = next((x._device for x in inputs if x._device is not CPU), CPU)
            attrs = {"program": program, "sizes": _symbols(program)}
            results = apply(CHECKPOINT, inputs, attrs, device)
        else:
            results = tracing.evaluate(program, inputs, {})
        results = [y.to(value.device) for y, value in zip(results, outputs, strict=True)]
        for update, value in zip(tracer.updates, results[len(leaves) :], strict=True):
            tracing.update_state(update.state, value.detach(), update.refusal)
        return tree.build(results)

    return forgetful
