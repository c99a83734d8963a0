"""A traced program made ready to run, as one op that the tape can differentiate to any order."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from nbops.autodiff import ownership
from nbops.autodiff.dispatch import followers, leaked_value
from nbops.autodiff.functional import linearize
from nbops.autodiff.rules import Rule, spread
from nbops.autodiff.state import MODE
from nbops.autodiff.tape import Mask, Port, record_op
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import Tracer, replay
from nbops.dtypes import BOOL, is_float
from nbops.ir import REGISTRY, Node, Op, Program, Value, dims
from nbops.ir.execution import unscalar
from nbops.ir.program import needed_nodes
from nbops.runtime.devices import CPU, Array, Device

#: Maps a program's inputs to its outputs. It changes no input and no earlier result.
Executable = Callable[[Sequence[Array]], Sequence[Array]]
Recompute = Callable[[Sequence[Node], set[Value], set[Value]], Sequence[Node]]


class Pipeline(NamedTuple):
    """The stages from a traced program to a runnable one, for ``to_static`` or ``compile``."""

    #: The passes. For training they see forward and backward together, before the two are split.
    transform: Callable[[Program], Program]
    #: Makes a transformed program, or one half of it, runnable.
    build: Callable[[Program], Executable] = lambda program: program.interpreter
    #: Passes that must not see across the split. They run on each half, before ``build``.
    lower: Callable[[Program], Program] = lambda program: program
    #: Picks the forward nodes that the backward may run again, instead of saving their results.
    #: It gets those nodes, the values that exist anyway, and those that the backward reads.
    recompute: Recompute = lambda forward, kept, read: ()


class LazyProgram:
    """A transformed program, built when it first runs."""

    def __init__(self, program: Program, pipeline: Pipeline) -> None:
        self.transformed = program
        self._pipeline = pipeline

    @cached_property
    def program(self) -> Program:
        return self._pipeline.lower(self.transformed)

    @cached_property
    def run(self) -> Executable:
        return self._pipeline.build(self.program)


class Training(NamedTuple):
    """The forward and backward programs of a training step.

    ``forward`` gives the outputs and then the residuals. ``backward`` takes the residuals and
    then the cotangents of the outputs in ``given``, and gives the wanted gradients.
    """

    forward: LazyProgram
    backward: LazyProgram
    differentiable: Mask
    given: Mask


class Staged:
    """Runs a program, and builds its variants for training as they are needed."""

    def __init__(self, program: Program, pipeline: Pipeline) -> None:
        self.program = program
        self.pipeline = pipeline
        self._trainings: dict[tuple[Mask, Mask], Training] = {}
        self._pullbacks: dict[tuple[Mask, Mask], Staged] = {}
        # The outputs that the last backward pass used. Zeros for the others would turn into NaN
        # wherever their derivative is infinite, so each choice has a program of its own.
        self._last_given: Mask = (True,) * len(program.outputs)

    @cached_property
    def inference(self) -> LazyProgram:
        return LazyProgram(self.pipeline.transform(self.program), self.pipeline)

    def joint(self, wanted: Mask) -> tuple[Program, Mask, Mask]:
        return _joint(self.program, wanted, self._last_given)

    def training(self, wanted: Mask) -> Training:
        key = wanted, self._last_given
        if key not in self._trainings:
            joint, differentiable, given = self.joint(wanted)
            halves = _split(self.pipeline.transform(joint), self.program, self.pipeline.recompute)
            forward, backward = (LazyProgram(half, self.pipeline) for half in halves)
            self._trainings[key] = Training(forward, backward, differentiable, given)
            self._trainings.setdefault((wanted, given), self._trainings[key])
        return self._trainings[key]

    def pullback(self, wanted: Mask, given: Mask) -> "Staged":
        """From the inputs and the given cotangents to the gradients, running the forward again."""
        if (wanted, given) not in self._pullbacks:
            joint = _joint(self.program, wanted, given)[0]
            gradients = joint.outputs[len(self.program.outputs) :]
            program = replace(joint, outputs=gradients)
            self._pullbacks[wanted, given] = Staged(program.pruned(), self.pipeline)
        return self._pullbacks[wanted, given]

    def __call__(
        self, tensors: Sequence[Tensor], borrowed: ownership.Borrowed = ownership.NOTHING_BORROWED
    ) -> list[Tensor]:
        tracer, floor = MODE.get()
        if tracer is not None:
            return replay(self.program, tensors)
        arrays = [tensor._data for tensor in tensors]
        if Value in map(type, arrays):
            raise leaked_value()
        levels, parents, wanted = followers(tensors, floor)
        if not levels:
            results = self.inference.run(arrays)
            return self._outputs(ownership.all_unshared(results, borrowed))

        arrays = [ownership.snapshot(array) if id(array) in borrowed else array for array in arrays]
        training = self.training(wanted)
        results = training.forward.run(arrays)
        outputs = self._outputs(results)
        count = len(outputs)
        saved = (None,) * count + tuple(results[count:])
        attrs = {"staged": self, "training": training, "recorded": wanted}
        device = _main_device(tensors)
        record = record_op(_CALL, levels, parents, wanted, saved, (*arrays,), attrs, device, {})
        for index, output in enumerate(outputs):
            if training.differentiable[index]:
                output._record = Port(record, index, output)
        return outputs

    def _outputs(self, results: Sequence[Array]) -> list[Tensor]:
        pairs = zip(results, self.program.outputs, strict=False)
        return [Tensor(result, value.device) for result, value in pairs]


def _main_device(tensors: Sequence[Tensor]) -> Device:
    return next((tensor._device for tensor in tensors if tensor._device is not CPU), CPU)


def _given(staged: Staged, cotangents: Sequence[Any]) -> tuple[Mask, list[Any]]:
    given = tuple([g is not None for g in cotangents[: len(staged.program.outputs)]])
    return given, [g for g in cotangents if g is not None]


def _first_order(device: Device, g: Any, y: Any, *inputs: Array, **attrs: Any) -> list[Any]:
    staged, training, recorded = attrs["staged"], attrs["training"], attrs["recorded"]
    given, cotangents = _given(staged, g)
    cotangents = list(map(unscalar, cotangents))  # the tape's own arithmetic leaves NumPy scalars
    if given == training.given:
        return spread(training.backward.run([*y[len(given) :], *cotangents]), recorded)
    staged._last_given = given
    return spread(staged.pullback(recorded, given).inference.run([*inputs, *cotangents]), recorded)


def _any_order(g: Any, y: Any, *inputs: Tensor, wanted: Mask, **attrs: Any) -> list[Any]:
    """The residuals are constants, so this starts from the inputs."""
    given, cotangents = _given(attrs["staged"], g)
    pullback = attrs["staged"].pullback(wanted, given)
    pairs = zip((*inputs, *cotangents), pullback.program.inputs, strict=True)
    return spread(pullback([Tensor(x._data, at.device, x._record) for x, at in pairs]), wanted)


def _never_applied(*args: Any, **attrs: Any) -> Any:
    raise AssertionError("Staged makes this op's records itself")


_CALL = Op("the static function", _never_applied, _never_applied, _never_applied, multiple=True)
_CALL.rule = Rule(_CALL, _any_order, kernel=_first_order, inline=True)


def _joint(program: Program, wanted: Mask, expected: Mask) -> tuple[Program, Mask, Mask]:
    """One program from the inputs and cotangents to the outputs and gradients.

    Also says which outputs are differentiable, and which of those have a cotangent.
    """
    tracer = Tracer(program.inputs)
    with tracer.active():
        inputs = tuple(Tensor(value, value.device) for value in program.inputs)
        positions = [position for position, is_wanted in enumerate(wanted) if is_wanted]
        run = linearize(lambda *x: replay(program, x), inputs, {}, positions)
        differentiable = tuple(run.depends(y) and is_float(y.dtype) for y in run.results)
        given = tuple(a and b for a, b in zip(differentiable, expected, strict=True))
        cotangents = [
            tracer.new_input(y, y._device) if is_given else None
            for y, is_given in zip(run.results, given, strict=True)
        ]
        outputs = [tracer.lift(y) for y in (*run.results, *run.pull_back(cotangents, keep=False))]
    tracer.freeze_captured()
    return tracer.finish(outputs), differentiable, given


def _split(joint: Program, original: Program, recompute: Recompute) -> tuple[Program, Program]:
    """The nodes that the outputs need, and the rest."""
    input_count, output_count = len(original.inputs), len(original.outputs)
    inputs, cotangents = joint.inputs[:input_count], joint.inputs[input_count:]
    outputs, gradients = joint.outputs[:output_count], joint.outputs[output_count:]
    forward, _ = needed_nodes(joint.nodes, outputs)
    done = set(map(id, forward))
    backward, read = needed_nodes([node for node in joint.nodes if id(node) not in done], gradients)
    again = recompute(forward, {*inputs, *joint.constants, *outputs}, read)
    backward, read = needed_nodes([*again, *backward], gradients)
    read -= {value for node in again for value in node.outputs}

    available = (*inputs, *(value for node in forward for value in node.outputs))
    residuals = tuple(value for value in available if value in read)
    symbols = dims.symbols_of(size for value in inputs for size in value.shape)
    if symbols:  # an empty array, whose shape hands the sizes on
        sizes = Value((0, *map(dims.symbol, symbols)), BOOL, CPU)
        attrs = {"shape": sizes.shape, "value": False, "dtype": BOOL}
        forward += (Node(REGISTRY["full"], (), (sizes,), attrs),)
        residuals = (sizes, *residuals)
    return (
        Program(
            inputs,
            forward,
            outputs + residuals,
            joint.constants,
            joint.constraints,
            original.in_tree,
        ).pruned(),
        Program(residuals + cotangents, backward, gradients, joint.constants).pruned(),
    )
