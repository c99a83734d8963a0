"""Gathering a GPU program's lone casts, such as those of all its weights, into few launches."""

from dataclasses import replace
from typing import Any

from nbops.compiler.fusion import rules
from nbops.ir import Node, Program
from nbops.ops.layers.optimiser import BATCHED, CAST_EACH
from nbops.runtime.devices import CPU


def gather_casts(program: Program) -> Program:
    casts = [n for n in program.nodes if n.name == "cast" and n.inputs[0].device is not CPU]
    if not casts:
        return program
    from nbops.kernels import gpu_foreach

    producers, readers = program.producers(), program.consumers()
    groups: dict[Any, list[Node]] = {}
    for node in casts:
        (source,), (target,) = node.inputs, node.outputs
        before, after = producers.get(source), readers.get(target, [])
        is_lone = not any(map(rules.is_fusible, filter(None, (before, *after))))
        suits = all(gpu_foreach.takes(x) and x.dtype.itemsize <= 4 for x in (source, target))
        # Only these can all run at one time: at the start, or just before their one reader.
        is_last = len(after) <= 1 and all(reader.name in BATCHED for reader in after)
        if is_lone and suits and (before is None or is_last):
            when = "first" if before is None else tuple(map(id, after))
            groups.setdefault((when, source.device, source.dtype, target.dtype), []).append(node)

    replaced: dict[int, list[Node]] = {}
    for (when, *_, dtype), nodes in groups.items():
        if len(nodes) >= gpu_foreach.FEWEST_TENSORS:
            sources, targets = zip(*((*n.inputs, *n.outputs) for n in nodes), strict=True)
            replaced |= {id(node): [] for node in nodes}
            gathered = Node(CAST_EACH, sources, targets, {"dtype": dtype})
            replaced[id(nodes[0 if when == "first" else -1])] = [gathered]
    kept = tuple(new for node in program.nodes for new in replaced.get(id(node), [node]))
    return replace(program, nodes=kept, source=program.source or program) if replaced else program
