"""Calling an op's gradient rule (VJP): on arrays, on Tensors, or as the op ``<name>_grad``."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff.dispatch import apply
from nbops.autodiff.state import EAGER, MODE, in_mode
from nbops.autodiff.tape import Mask, Port, Record
from nbops.autodiff.tensor import Tensor, api
from nbops.dtypes import FLOAT32, FLOAT64, is_float
from nbops.ir import Node, Op, Spec
from nbops.ir.execution import unscalar
from nbops.ir.op import Attrs
from nbops.runtime.devices import CPU, Array, Device

Function = Callable[..., Any]


class Operands(NamedTuple):
    """A rule's arguments. Missing cotangents and unread results are None; unread inputs, Specs."""

    cotangents: Sequence[Any]
    results: Sequence[Any]
    inputs: Sequence[Any]
    wanted: Mask
    attrs: Attrs


class Rule:
    """One op's gradient rule, a vector-Jacobian product (VJP).

    ``vjp`` is either one function, ``vjp(g, y, *inputs, wanted, **attrs)``, that returns a gradient
    or None for each input, or a list of partials, ``partial(g, y, *inputs, **attrs)``, one for each
    input that has a gradient. For an op with several results, ``g`` and ``y`` are tuples. Gradients
    need not undo broadcasting or match the input's dtype: that is done here.

    ``reads`` names what the rule looks at, ``"x0 y0"`` for the first input and the first result,
    ``"x1:"`` for all inputs but the first: one string, or one for each input's gradient, or None
    for everything. Of the other inputs it may use only ``shape`` and ``dtype``.

    A built-in rule is handed bare arrays for float32 and float64 on the cpu, and Tensors otherwise,
    so it uses operators, NumPy's functions and ``dispatch.call``. ``kernel``, if given, replaces it
    on arrays: ``kernel(device, g, y, *inputs, wanted, **attrs)``.
    """

    def __init__(
        self,
        op: Op,
        vjp: Function | Sequence[Function] | None,
        reads: str | Sequence[str] | None = None,
        kernel: Function | None = None,
        inline: bool = False,
    ) -> None:
        self.op = op
        self.inline = inline  # a trace shows the rule's own ops, never ``<name>_grad``
        self.saves_arrays = reads is None or any(reads)
        self.kernel = kernel
        self.declared_reads = reads
        partials = tuple(vjp) if isinstance(vjp, Sequence) else None
        self.function: Any = functools.partial(_each_partial, partials) if partials else vjp
        self.partials = partials if kernel is None else None
        self.reads = functools.cache(self._reads)
        self.selectors: dict[Mask, Function] = {}
        self.grad_op = Op(
            f"{op.name}_grad",
            _gradient_specs,
            self._run_packed,
            functools.partial(self._run_packed, CPU),
            decomposition=self._decompose if vjp is not None else None,
            multiple=True,
            builtin=op.builtin,
            runs_decomposition=kernel is None,
            gradient_of=op,
            hidden=("given", "inputs"),  # they only say how the operands are packed
        )

    def _reads(self, wanted: Mask, result_count: int) -> tuple[Mask, Mask]:
        """Which results and which inputs the wanted gradients need."""
        declared = self.declared_reads
        if declared is not None and not isinstance(declared, str):
            pairs = zip(declared, wanted, strict=False)
            declared = " ".join(names for names, is_wanted in pairs if is_wanted)
        names = ("x0: y0:" if declared is None else declared).split()
        return _mentioned(names, "y", result_count), _mentioned(names, "x", len(wanted))

    def new_selector(self, wanted: Mask) -> Function:
        """A function that picks ``Record.saved`` out of ``(None, result, *inputs, *stand_ins)``."""
        (reads_result,), reads_input = self.reads(wanted, 1)
        inputs = [2 + at + (0 if read else len(wanted)) for at, read in enumerate(reads_input)]
        self.selectors[wanted] = operator.itemgetter(int(reads_result or self.op.multiple), *inputs)
        return self.selectors[wanted]

    def backward(self, record: Record, g: Any, wanted: Mask, followed: bool) -> Sequence[Any]:
        """The gradient of each operand of a record, or None. See ``tape.BackwardPass``."""
        saved, multiple = record.saved, self.op.multiple
        results = saved[0] if multiple else saved[:1]
        cotangents = [g.get(index) for index in range(len(results))] if multiple else [g]
        operands = Operands(cotangents, results, saved[1:], wanted, record.attrs)
        if not followed:
            with record.device.activate():
                return self.run(record.device, operands)
        operands = _back_on_the_tape(record, operands)
        if self.inline:
            return self.differentiate(operands)
        return spread(apply(self.grad_op, *self.pack(operands)), wanted)

    def run(self, device: Device, operands: Operands) -> list[Array | None]:
        """The gradients, from arrays and as arrays."""
        if self.kernel is not None:
            gradients = self._call(functools.partial(self.kernel, device), operands)
            gradients = [_wrap(gradient, device) for gradient in gradients]
        elif self.op.builtin and _takes_bare_arrays(device, operands.cotangents):
            gradients = self._call(self.function, operands)
        else:
            g, y, inputs = ([_wrap(part, device) for part in group] for group in operands[:3])
            wrapped = operands._replace(cotangents=g, results=y, inputs=inputs)
            gradients = self._call(self.function, wrapped)
        return [_unwrap(gradient) for gradient in self._conformed(gradients, operands)]

    def _call(self, function: Function, operands: Operands) -> Sequence[Any]:
        g, y, inputs, wanted, attrs = operands
        if self.op.multiple:
            return function(tuple(g), tuple(y), *inputs, wanted=wanted, **attrs)
        return function(g[0], y[0], *inputs, wanted=wanted, **attrs)

    def differentiate(self, operands: Operands) -> list[Tensor | None]:
        """The gradients, from Tensors and in ops that can be traced and differentiated."""
        return self._conformed(self._call(self.function, operands), operands)

    def _conformed(self, gradients: Sequence[Any], operands: Operands) -> list[Any]:
        triples = zip(gradients, operands.inputs, operands.wanted, strict=True)
        return [None if g is None or not want else self.conform(g, x) for g, x, want in triples]

    @staticmethod
    def conform(gradient: Any, like: Any) -> Any:
        """Undo broadcasting and promotion."""
        if gradient.shape != like.shape:
            gradient = api.unbroadcast(gradient, like.shape)
        return gradient if gradient.dtype == like.dtype else gradient.astype(like.dtype)

    def pack(self, operands: Operands) -> tuple[list[Any], Attrs]:
        """The inputs and attributes of the ``<name>_grad`` op."""
        cotangents, results, inputs, wanted, attrs = operands
        reads_result, reads_input = self.reads(wanted, len(results))
        packed = [g for g in cotangents if g is not None]
        pairs = zip((*results, *inputs), reads_result + reads_input, strict=True)
        packed += [part for part, is_read in pairs if is_read]
        return packed, {
            **attrs,
            "wanted": wanted,
            "given": tuple([g is not None for g in cotangents]),
            "inputs": tuple([x if x is None else Spec.of(x) for x in inputs]),
        }

    def unpack(self, packed: Sequence[Any], attrs: Attrs) -> Operands:
        """The inverse of ``pack``. It takes Values too, for passes that match backward ops."""
        attrs = dict(attrs)
        wanted, given, specs = attrs.pop("wanted"), attrs.pop("given"), attrs.pop("inputs")
        reads_result, reads_input = self.reads(wanted, len(given))
        rest = iter(packed)
        return Operands(
            spread(rest, given),
            spread(rest, reads_result),
            [next(rest) if read else spec for read, spec in zip(reads_input, specs, strict=True)],
            wanted,
            attrs,
        )

    def _run_packed(self, device: Device, /, *packed: Array, **attrs: Any) -> list[Array]:
        gradients = untraced(self.run)(device, self.unpack(packed, attrs))
        return _wanted_only(gradients, attrs, device.xp.zeros)

    def _decompose(self, /, *packed: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
        zeros = functools.partial(api.zeros, device=packed[0]._device)
        return tuple(_wanted_only(self.differentiate(self.unpack(packed, attrs)), attrs, zeros))


def _mentioned(names: list[str], letter: str, count: int) -> Mask:
    onward = [int(name[1:-1]) for name in names if name[0] == letter and name[-1] == ":"]
    first = min(onward, default=count)
    return tuple(index >= first or f"{letter}{index}" in names for index in range(count))


def _each_partial(partials: Any, /, *operands: Any, wanted: Mask, **attrs: Any) -> list[Any]:
    return [
        partials[position](*operands, **attrs) if is_wanted else None
        for position, is_wanted in enumerate(wanted)
    ]


def _gradient_specs(*packed: Any, wanted: Mask, inputs: Sequence[Spec], **attrs: Any) -> list[Spec]:
    return [spec for spec, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


def _wanted_only(gradients: Sequence[Any], attrs: Attrs, zeros: Function) -> list[Any]:
    triples = zip(gradients, attrs["inputs"], attrs["wanted"], strict=True)
    return [
        zeros(spec.shape, spec.dtype) if gradient is None else gradient
        for gradient, spec, is_wanted in triples
        if is_wanted
    ]


def _back_on_the_tape(record: Record, operands: Operands) -> Operands:
    """With the saved arrays as Tensors, so that the next derivative reaches what made them."""

    def restore(saved: Any, place: Record | None) -> Any:
        if saved is None or isinstance(saved, Spec | Record):
            return saved
        return Tensor(unscalar(saved), record.device, place if is_float(saved.dtype) else None)

    results = [
        restore(y, Port(record, index, y) if record.rule.op.multiple and y is not None else record)
        for index, y in enumerate(operands.results)
    ]
    inputs = list(map(restore, operands.inputs, record.parents))
    return operands._replace(results=results, inputs=inputs)


def spread(gradients: Iterable[Any], wanted: Mask) -> list[Any]:
    """One entry for each input: the next gradient where one is wanted, else None."""
    rest = iter(gradients)
    return [next(rest) if is_wanted else None for is_wanted in wanted]


def _takes_bare_arrays(device: Device, arrays: Sequence[Array | None]) -> bool:
    lead = next(array for array in arrays if array is not None)
    return device is CPU and lead.dtype in (FLOAT32, FLOAT64)


def _wrap(part: Any, device: Device) -> Any:
    part = unscalar(part)
    return Tensor(part, device) if isinstance(part, device.xp.ndarray) else part


def _unwrap(part: Any) -> Any:
    return part._data if type(part) is Tensor else part


def untraced(function: Function) -> Function:
    """Wrap a function so that it runs eagerly even during a trace."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if MODE.get().tracer is None:
            return function(*args, **kwargs)
        with in_mode(EAGER):
            return function(*args, **kwargs)

    return run


def run_decomposition(
    decomposition: Function, bare: bool, device: Device, /, *arrays: Array, **attrs: Any
) -> Any:
    """Run a decomposition on arrays. If ``bare``, it is handed cpu arrays as a rule is."""
    if not (bare and _takes_bare_arrays(device, arrays)):
        arrays = tuple(_wrap(array, device) for array in arrays)
    with np.errstate(all="ignore"):
        results = decomposition(*arrays, **attrs)
    return tuple(map(_unwrap, results)) if type(results) is tuple else _unwrap(results)


def gradient_operands(node: Node) -> Operands:
    """The cotangents, forward results and forward inputs that a ``<name>_grad`` node reads."""
    assert node.op.gradient_of is not None
    return node.op.gradient_of.rule.unpack(node.inputs, node.attrs)
