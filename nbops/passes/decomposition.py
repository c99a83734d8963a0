"""Rewriting composite and backward ops into primitives."""

import operator
from collections.abc import Iterable, Sequence

from nbops import flags
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import BOOL
from nbops.ir import Op, Program, TraceError, Value
from nbops.ir.op import Attrs, find
from nbops.ops.common import narrow
from nbops.passes.rewriting import Rewriter
from nbops.runtime.devices import Device

Names = str | Iterable[str]

_DEEPEST = 40  # decompositions within decompositions


class _Decomposer(Rewriter):
    """Expands each op as it is emitted, so one sweep reaches the fixed point."""

    def __init__(
        self, program: Program, sides: set[str], blacklist: set[str], whitelist: set[str]
    ) -> None:
        super().__init__(program)
        self.sides, self.blacklist, self.whitelist = sides, blacklist, whitelist
        self.took_a_rule_apart = False
        self._depth = 0

    def excuses(self, op: Op) -> bool:
        side = "backward" if op.gradient_of else "forward"
        return side not in self.sides or op.name in self.blacklist

    def emit(
        self, op: Op, inputs: Sequence[Value], attrs: Attrs, device: Device
    ) -> Sequence[Value]:
        return self.expand(op, inputs, attrs) or super().emit(op, inputs, attrs, device)

    def expand(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> list[Value] | None:
        """The results of the op's decomposition, or None if it stays whole."""
        if op.decomposition is None or self.excuses(op):
            return None
        if self.whitelist and op.name not in self.whitelist:
            return None
        if self._depth == _DEEPEST:
            raise ValueError(f"the decomposition of {op.name} never ends: it leads back to itself")
        start, captured = len(self.nodes), dict(self.captured) if not op.builtin else {}
        self._depth += 1
        try:
            results = op.decomposition(*[Tensor(x, x.device) for x in inputs], **attrs)
        except TraceError:
            if op.builtin:
                raise
            del self.nodes[start:]  # a user's function that leaves nbops can only be run whole
            self.captured = captured
            return None
        finally:
            self._depth -= 1
        self.took_a_rule_apart |= op.rule is not None
        results = results if op.multiple else [results]
        if op.builtin and any(x.dtype == BOOL for x in inputs):  # a literal 0 makes them int64
            pairs = zip(results, op.result_specs(inputs, attrs), strict=True)
            results = [narrow(result, spec.dtype) for result, spec in pairs]
        return [self.lift(result) for result in results]


def _op_names(names: Names) -> set[str]:
    return {find(name).name for name in flags.parse_op_names(names)}


def _index_range(count: int, start_index: int, end_index: int | None) -> range:
    start = operator.index(start_index)
    end = count if end_index is None or end_index == -1 else operator.index(end_index)
    if not 0 <= start <= end <= count:
        raise ValueError(
            f"start_index={start_index} and end_index={end_index} are not a range within the "
            f"program's {count} ops"
        )
    return range(start, end)


def decompose(
    program: Program,
    forward: bool = True,
    backward: bool = True,
    blacklist: Names = (),
    whitelist: Names = (),
    start_index: int = 0,
    end_index: int | None = None,
) -> Program:
    """Replace composites, if ``forward``, and ``*_grad`` ops, if ``backward``, with primitives.

    Only ops at positions from ``start_index`` up to ``end_index`` of ``op_names()`` are taken. An
    op stays whole if ``blacklist`` or a blacklist flag names it, or if there is a ``whitelist``
    that does not. Differentiating the result still uses the custom rules of the ops taken apart.
    """
    if not isinstance(program, Program):
        raise TypeError(f"decompose takes a program from nbops.trace, got {type(program).__name__}")
    chosen = _index_range(len(program.nodes), start_index, end_index)
    sides = {side for side, is_on in (("forward", forward), ("backward", backward)) if is_on}
    flagged = flags.blacklist("prim_forward_blacklist") + flags.blacklist("prim_backward_blacklist")
    decomposer = _Decomposer(
        program, sides, {*_op_names(blacklist), *flagged}, _op_names(whitelist)
    )

    with decomposer.active():
        for index, node in enumerate(program.nodes):
            inputs = [decomposer.current(value) for value in node.inputs]
            results = decomposer.expand(node.op, inputs, node.attrs) if index in chosen else None
            if results is None:
                decomposer.keep(node)
            else:
                decomposer.replace(node, results)

    if flags.value("prim_check_ops"):
        ops = {node.op for node in decomposer.nodes}
        left = sorted(op.name for op in ops if not (op.is_primitive or decomposer.excuses(op)))
        if left:
            raise ValueError(f"FLAGS_prim_check_ops: these are not primitives: {', '.join(left)}")
    return decomposer.result(source=program if decomposer.took_a_rule_apart else None)
