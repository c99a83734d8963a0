"""Building a program from another, node by node, with replacements written in ordinary ops."""

from collections.abc import Callable, Sequence

from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import Tracer
from nbops.ir import Node, Program, Value
from nbops.ir.program import agrees
from nbops.ir.values import describe

#: ``rule(node, tensor)`` gives the node's results, or None to keep the node. ``tensor(value)`` is
#: what now stands for any earlier value of the old program.
RewriteRule = Callable[[Node, Callable[[Value], Tensor]], Sequence[Tensor] | None]


class Rewriter(Tracer):
    """A tracer that starts from a program's inputs, constants and constraints."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.inputs)
        self.program = program
        self.constraints.update((each.key, each) for each in program.constraints)
        self._replaced: dict[Value, Value] = {}
        for value, array in program.constants.items():
            self.adopt_constant(value, array)

    def current(self, value: Value) -> Value:
        return self._replaced.get(value, value)

    def tensor(self, value: Value) -> Tensor:
        return Tensor(self.current(value), value.device)

    def keep(self, node: Node) -> None:
        inputs = tuple([self.current(value) for value in node.inputs])
        self.append(node if inputs == node.inputs else node._replace(inputs=inputs))

    def replace(self, node: Node, results: Sequence[Value]) -> None:
        if len(results) != len(node.outputs) or not all(map(agrees, results, node.outputs)):
            raise ValueError(
                f"the replacement for {node.op.name} gives {', '.join(map(describe, results))}, "
                f"but the op gives {', '.join(map(describe, node.outputs))}"
            )
        self._replaced.update(zip(node.outputs, results, strict=True))

    def result(self, source: Program | None = None) -> Program:
        self.freeze_captured()
        old = self.program
        return self.finish(
            map(self.current, old.outputs),
            in_tree=old.in_tree,
            out_tree=old.out_tree,
            source=old.source or source,
        )


def rewrite(program: Program, rule: RewriteRule) -> Program:
    """Offer each node to ``rule``, in order. What falls out of use stays: see ``pruned``."""
    rewriter = Rewriter(program)
    with rewriter.active():
        for node in program.nodes:
            results = rule(node, rewriter.tensor)
            if results is None:
                rewriter.keep(node)
            else:
                rewriter.replace(node, [rewriter.lift(result) for result in results])
    return rewriter.result()
