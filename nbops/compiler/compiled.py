"""``compile``: the one pipeline from a traced function to fused kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbops import flags, passes
from nbops.compiler.execution.executor import Executor
from nbops.compiler.execution.memory import MemoryPlan
from nbops.compiler.fusion import epilogues
from nbops.compiler.fusion.casts import gather_casts
from nbops.compiler.fusion.fusing import group
from nbops.compiler.recompute import recomputed
from nbops.compiler.staging import Pipeline
from nbops.compiler.static import Pass, StaticFunction, apply_passes
from nbops.ir import Node, Op, Program, Spec, Value, dims
from nbops.ops.layers.optimiser import BATCHED
from nbops.passes.simplification import simplify
from nbops.runtime.devices import CPU, Array, Device


def _run_alone(device: Device, *arrays: Array, **attrs: Any) -> Any:
    """Run one fused node, for a grouped program that is called as it stands."""
    inputs = tuple(Value(array.shape, array.dtype, device) for array in arrays)
    outputs = tuple(Value(spec.shape, spec.dtype, device) for spec in attrs["results"])
    return Executor(Program(inputs, (Node(FUSED, inputs, outputs, attrs),), outputs))(arrays)


FUSED = Op(
    "fused",
    infer=lambda *inputs, results, **attrs: results,
    forward=_run_alone,
    on_cpu=functools.partial(_run_alone, CPU),
    multiple=True,
    hidden=("results", "numbers"),
)


def _decompose(program: Program, whole: Sequence[str] = BATCHED) -> Program:
    """Activations go last, once those that follow a product have been absorbed by it."""
    program = simplify(passes.decompose(program, blacklist=(*epilogues.COMPOSITES, *whole)))
    program = epilogues.expand_degenerate_products(program)
    program = epilogues.fuse_epilogues(program, flags.blacklist("prim_forward_blacklist"))
    return passes.decompose(program, blacklist=whole)


def _pipeline(*stages: Pass) -> Pipeline:
    return Pipeline(
        transform=functools.partial(apply_passes, passes=stages),
        recompute=recomputed,
        lower=lambda program: group(gather_casts(program), FUSED),
        build=Executor,
    )


_WHOLE_PROGRAM_STAGES: dict[str, Pass] = {
    "fuse resunit": passes.fuse_resunit,
    "decompose": _decompose,
    "simplify": simplify,
}
_PIPELINE = _pipeline(*_WHOLE_PROGRAM_STAGES.values())
#: What ``fuse_resunit`` is measured against: batch norms keep kernels of their own, as in cuDNN.
UNFUSED = _pipeline(
    functools.partial(_decompose, whole=(*BATCHED, "batch_norm", "batch_norm_grad")), simplify
)


class CompiledFunction(StaticFunction):
    def stages(self, *args: Any, backward: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Return the program after each compiler stage, by the stage's name, for printing.

        Where a gradient is required, the stages before ``"group"`` hold forward and backward.
        """
        leaves, trace = self._lookup(args, kwargs)
        step, wanted = self._step(leaves, trace, backward)
        program = trace.staged.joint(wanted)[0] if any(wanted) else trace.staged.program
        found: dict[str, Any] = {"trace": program}
        for name, stage in _WHOLE_PROGRAM_STAGES.items():
            found[name] = program = stage(program)
        found["group"] = step.program
        found["plan memory"] = str(MemoryPlan(step.program))
        found["generate code"] = self.source(*args, backward=backward, **kwargs)
        return found

    def source(self, *args: Any, backward: bool = False, **kwargs: Any) -> str:
        """Return the generated Python source, for contiguous arguments. Nothing is compiled."""
        leaves, trace = self._lookup(args, kwargs)
        sizes = {}
        for value, leaf in zip(trace.staged.program.inputs, leaves, strict=False):
            for declared, size in zip(value.shape, getattr(leaf, "shape", ()), strict=False):
                for name in dims.symbols_of([declared]):
                    sizes[name] = size if type(size) is int else 1
        return Executor(self._step(leaves, trace, backward)[0].program).source(sizes)


def compile(f: Callable[..., Any], specs: Spec | Sequence[Any] | None = None) -> CompiledFunction:
    """Compile ``f``: trace it, decompose it into primitives and fuse those into kernels.

    ``specs`` has a ``Spec``, a nest of them or None for each leading argument. A size that a Spec
    names is symbolic, and one compile serves all its values. Otherwise this is as ``to_static``.
    """
    return CompiledFunction(f, _PIPELINE, specs)
