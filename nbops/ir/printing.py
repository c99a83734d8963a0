"""The text of a program."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbops.ir.values import Value, describe
from nbops.runtime.devices import CPU

if TYPE_CHECKING:
    from nbops.ir.program import Node, Program


def format_program(program: "Program", notes: Mapping[Value, str] | None = None) -> str:
    """``notes`` are put after the types of their values."""
    names: dict[Value, str] = {}

    def declare(values: Iterable[Value]) -> str:
        declared = []
        for value in values:
            names[value] = f"%{len(names)}"
            place = "" if value.device is CPU else f"@{value.device.name}"
            note = f" {notes[value]}" if notes and value in notes else ""
            declared.append(f"{names[value]}: {describe(value)}{place}{note}")
        return ", ".join(declared)

    def mention(values: Iterable[Value]) -> list[str]:
        return [names.get(value, "%?") for value in values]

    lines = [f"program({declare(program.inputs)}):"]
    lines += [f"    require {constraint}" for constraint in program.constraints]
    for value, array in program.constants.items():
        lines.append(f"    {declare([value])} = {array if value.shape == () else 'constant'}")
    for node in program.nodes:
        arguments = ", ".join(mention(node.inputs) + _attributes(node))
        lines.append(f"    {declare(node.outputs)} = {node.op.name}({arguments})")
    lines.append(f"    return {', '.join(mention(program.outputs))}")
    return "\n".join(lines)


def _attributes(node: "Node") -> list[str]:
    # These two only say how a backward op's operands are packed.
    hidden = ("given", "inputs") if node.op.gradient_of else node.op.hidden
    return [f"{name}={_literal(value)}" for name, value in node.attrs.items() if name not in hidden]


def _literal(value: Any) -> str:
    return str(value) if isinstance(value, np.dtype) else repr(value)
