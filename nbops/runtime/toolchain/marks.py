"""Marks in a kernel's LLVM code: what its arrays are called, and where it indexes them.

A mark is a comment in inline assembly with no effect, which NVVM deletes. So marked code that Numba
keeps and uses elsewhere does no harm. `activated` turns marks into the emulator's own instructions,
for a checked build.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_MARK = re.compile(r'asm +"// (nbops\.(index|local) [^"]*)"(.*) nounwind readnone')
_SHARED = re.compile(r"// nbops\.shared (\w+) x(\w*) (\d+) ([\d ]*)")
_NOTE = "// nbops shared array "


class SharedArray(NamedTuple):
    name: str  # of the Python variable
    shape: tuple[int, ...]
    itemsize: int


class Axis(NamedTuple):
    """An integer index into an axis. All but the number are LLVM values."""

    number: int
    position: Any
    size: Any
    stride: Any


def mark_index(builder: Any, data: Any, axes: Sequence[Axis]) -> None:
    spelled = (f"{a.number}, ${3 * i + 1}, ${3 * i + 2}, ${3 * i + 3}" for i, a in enumerate(axes))
    operands = [value for axis in axes for value in axis[1:]]
    _mark(builder, f"index $0, {', '.join(spelled)}", data, *operands)


def mark_local_array(builder: Any, data: Any, name: str, size: int) -> None:
    _mark(builder, f"local $0, {size}, x{name.encode().hex()}", data)


def mark_shared_array(builder: Any, symbol: str, array: SharedArray) -> None:
    shape = " ".join(map(str, array.shape))
    _mark(builder, f"shared {symbol} x{array.name.encode().hex()} {array.itemsize} {shape}")


def _mark(builder: Any, text: str, *operands: Any) -> None:
    from llvmlite import ir

    long = ir.IntType(64)
    values = [builder.ptrtoint(x, long) if x.type.is_pointer else x for x in operands]
    kind = ir.FunctionType(ir.VoidType(), [long] * len(values))
    comment = ir.InlineAsm(kind, f"// nbops.{text}", ",".join("l" * len(values)))
    builder.call(comment, values, attrs=("nounwind", "readnone"))


def activated(llvm: str) -> str:
    """An index touches no memory, so loads and stores move past it as in the code that ships.

    A local array's mark may, which keeps NVVM from folding away reads of what was never written.
    """

    def instruction(mark: re.Match[str]) -> str:
        effects = "nounwind inaccessiblememonly" if mark[2] == "index" else "nounwind"
        return f'asm sideeffect "{mark[1]};"{mark[3]} {effects}'

    return _MARK.sub(instruction, llvm)


def note_on_shared_arrays(llvm: Iterable[str]) -> str:
    """A last line for the PTX, which `shared_arrays` reads."""
    arrays = {
        symbol: (bytes.fromhex(name).decode(), [*map(int, shape.split())], int(itemsize))
        for text in llvm
        for symbol, name, itemsize, shape in _SHARED.findall(text)
    }
    return f"\n{_NOTE}{json.dumps(arrays)}\n"


def shared_arrays(ptx: str) -> dict[str, SharedArray]:
    """What the Python source calls each symbol in shared memory."""
    _, has_note, note = ptx.rpartition(_NOTE)
    noted = json.loads(note) if has_note else {}
    return {symbol: SharedArray(*fields) for symbol, fields in noted.items()}
