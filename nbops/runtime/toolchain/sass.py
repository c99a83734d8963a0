"""Disassembling cubins to SASS, and counting the instructions and stall clocks of their loops."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from nbops.errors import MissingExtra

_LINE = re.compile(
    r"^(?P<label>\.L_\w+):|^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(?P<opcode>[\w.]+)(?P<rest>.*);"
    r".*\n\s*/\* (?P<control>0x[0-9a-f]{16}) \*/",
    re.MULTILINE,
)
_TARGET = re.compile(r"\.L_\w+")
_MULTIPLIES = ("HGMMA", "QGMMA", "IGMMA", "HMMA", "QMMA", "IMMA", "DFMA", "FFMA")
_STALL_SHIFT = 41  # in an instruction's second word


class Instruction(NamedTuple):
    opcode: str
    stall: int  # clocks before its warp may issue the next


Loop = list[Instruction]


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [_disassembler(), "--print-code", "--print-instruction-encoding", str(path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def loops(sass: str) -> list[Loop]:
    """What each backward branch spans, shortest first."""
    listing: Loop = []
    labels: dict[str, int] = {}
    found = []
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(listing)
            continue
        listing.append(Instruction(line["opcode"], int(line["control"], 16) >> _STALL_SHIFT & 15))
        target = _TARGET.search(line["rest"])
        if line["opcode"].startswith("BRA") and target and target[0] in labels:
            found.append(listing[labels[target[0]] :])
    return sorted(found, key=len)


def opcodes(loop: Loop) -> Counter[str]:
    return Counter(each.opcode.partition(".")[0] for each in loop)


def main_loop(sass: str) -> Counter[str]:
    """How often each opcode appears in the smallest loop that holds the most multiplies."""
    return max(map(opcodes, loops(sass)), key=lambda loop: [loop[name] for name in _MULTIPLIES])


def _disassembler() -> str:
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    in_wheels = (path for folder in folders for path in Path(folder).glob("*/bin/nvdisasm*"))
    found = next(in_wheels, None) or shutil.which("nvdisasm")
    if found is None:
        raise MissingExtra(
            "nvdisasm is not installed: run pip install '.[bench]' in a clone of nbops"
        )
    return str(found)
