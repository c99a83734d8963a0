"""The VJP table: each op's gradient rule, its ``<name>_grad`` op, and the custom-VJP trait."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.state import EAGER, MODE, in_mode
from nbops.autodiff.tensor import Tensor, api
from nbops.dtypes import FLOAT32, FLOAT64
from nbops.ir import Kind, Node, Op, Spec
from nbops.ir.execution import unscalar
from nbops.ir.op import Attrs, find, register
from nbops.runtime.devices import CPU, Array, Device

Function = Callable[..., Any]
Mask = tuple[bool, ...]


class Operands(NamedTuple):
    """What a rule sees. Missing cotangents and unread results are None; unread inputs, Specs."""

    cotangents: Sequence[Any]
    results: Sequence[Any]
    inputs: Sequence[Any]
    wanted: Mask
    attrs: Attrs


class Rule:
    """How to differentiate one op.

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
        self._reads: dict[tuple[Mask, int], tuple[Mask, Mask]] = {}
        if partials and len(partials) <= 2:
            self.quick_reads = self._reads_by_bitmask(len(partials))
        self.grad_op = Op(
            f"{op.name}_grad",
            _gradient_specs,
            self._run_packed,
            functools.partial(self._run_packed, CPU),
            decomposition=self._decompose if vjp is not None else None,
            multiple=True,
            builtin=op.builtin,
            gradient_of=op,
        )

    def reads(self, wanted: Mask, result_count: int) -> tuple[Mask, Mask]:
        """Which results and which inputs the wanted gradients need."""
        found = self._reads.get((wanted, result_count))
        if found is None:
            declared = self.declared_reads
            if declared is not None and not isinstance(declared, str):
                pairs = zip(declared, wanted, strict=False)
                declared = " ".join(names for names, is_wanted in pairs if is_wanted)
            names = ("x0: y0:" if declared is None else declared).split()
            found = _mentioned(names, "y", result_count), _mentioned(names, "x", len(wanted))
            self._reads[wanted, result_count] = found
        return found

    def _reads_by_bitmask(self, count: int) -> list[Mask]:
        masks = [tuple(bool(bits >> at & 1) for at in range(count)) for bits in range(1 << count)]
        return [sum(self.reads(wanted, 1), ()) for wanted in masks]

    def select(
        self,
        parents: Sequence[Any],
        results: Sequence[Any],
        inputs: Sequence[Any],
        borrowed: ownership.Borrowed,
    ) -> tuple[Any, ...]:
        """What the tape keeps of one application: see ``Record.saved``."""
        wanted = tuple([parent is not None for parent in parents])
        reads_result, reads_input = self.reads(wanted, len(results))
        kept = [y if is_read else None for y, is_read in zip(results, reads_result, strict=True)]
        saved = [tuple(kept) if self.op.multiple else kept[0]]
        for x, parent, is_read in zip(inputs, parents, reads_input, strict=True):
            if not is_read:
                x = parent or Spec.of(x)
            elif id(x) in borrowed:
                x = ownership.snapshot(x)
            saved.append(x)
        return tuple(saved)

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
        return [_unwrap(gradient) for gradient in _conform(gradients, operands)]

    def _call(self, function: Function, operands: Operands) -> Sequence[Any]:
        g, y, inputs, wanted, attrs = operands
        if self.op.multiple:
            return function(tuple(g), tuple(y), *inputs, wanted=wanted, **attrs)
        return function(g[0], y[0], *inputs, wanted=wanted, **attrs)

    def differentiate(self, operands: Operands) -> list[Tensor | None]:
        """The gradients, from Tensors and in ops that can be traced and differentiated."""
        return _conform(self._call(self.function, operands), operands)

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
            [next(rest) if is_given else None for is_given in given],
            [next(rest) if is_read else None for is_read in reads_result],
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


def _conform(gradients: Sequence[Any], operands: Operands) -> list[Any]:
    triples = zip(gradients, operands.inputs, operands.wanted, strict=True)
    return [conform(g, x) if is_wanted and g is not None else None for g, x, is_wanted in triples]


def conform(gradient: Any, like: Any) -> Any:
    """Undo broadcasting and promotion."""
    if gradient.shape != like.shape:
        gradient = api.unbroadcast(gradient, like.shape)
    return gradient if gradient.dtype == like.dtype else gradient.astype(like.dtype)


def _takes_bare_arrays(device: Device, arrays: Sequence[Array | None]) -> bool:
    lead = next(array for array in arrays if array is not None)
    return device is CPU and lead.dtype in (FLOAT32, FLOAT64)


def _wrap(part: Any, device: Device) -> Any:
    part = unscalar(part)
    return Tensor(part, device) if isinstance(part, device.xp.ndarray) else part


def _unwrap(part: Any) -> Any:
    return part._data if type(part) is Tensor else part


def untraced(function: Function) -> Function:
    """For code that works on arrays through Tensors, and may be called during a trace."""

    def run(*args: Any, **kwargs: Any) -> Any:
        if MODE.get().tracer is None:
            return function(*args, **kwargs)
        with in_mode(EAGER):
            return function(*args, **kwargs)

    return run


def _run_decomposition(
    decomposition: Function, bare: bool, device: Device, /, *arrays: Array, **attrs: Any
) -> Any:
    if not (bare and _takes_bare_arrays(device, arrays)):
        arrays = tuple(_wrap(array, device) for array in arrays)
    with np.errstate(all="ignore"):
        results = decomposition(*arrays, **attrs)
    return tuple(map(_unwrap, results)) if type(results) is tuple else _unwrap(results)


def define(
    name: str,
    infer: Function,
    forward: Function | None = None,
    *,
    on_cpu: Function | None = None,
    kind: Kind = Kind.OPAQUE,
    decomposition: Function | None = None,
    bare: bool = False,
    vjp: Function | Sequence[Function] | None = None,
    reads: str | Sequence[str] | None = None,
    grad_kernel: Function | None = None,
    **traits: Any,
) -> Op:
    """Register an op, and its ``<name>_grad`` op if it has a rule. See ``Op`` and ``Rule``.

    With no ``forward`` it runs its decomposition: on bare cpu arrays, as a rule does, if ``bare``.
    """
    if forward is None:
        assert decomposition is not None
        forward = untraced(functools.partial(_run_decomposition, decomposition, bare))
    on_cpu = on_cpu or functools.partial(forward, CPU)
    op = register(Op(name, infer, forward, on_cpu, kind, decomposition, **traits))
    if vjp is not None or grad_kernel is not None:
        op.rule = Rule(op, vjp, reads, grad_kernel)
        register(op.rule.grad_op)
    return op


def gradient_operands(node: Node) -> Operands:
    """The cotangents, forward results and forward inputs that a ``<name>_grad`` node reads."""
    assert node.op.gradient_of is not None
    return node.op.gradient_of.rule.unpack(node.inputs, node.attrs)


def has_custom_vjp(op: Any) -> bool:
    """Whether an op is more than a primitive and has a gradient rule of its own.

    Takes a name, a function of ``nbops.ops``, a user's op or a program's node.
    """
    op = getattr(op, "op", op)
    if not isinstance(op, Op):
        name = op if isinstance(op, str) else getattr(op, "__name__", None)
        if name is None or not getattr(op, "__module__", "nbops.ops").startswith("nbops.ops"):
            raise TypeError(f"expected an op, its name or a program's node, got {op!r}")
        op = find(name)
    return op.rule is not None and not op.is_primitive
