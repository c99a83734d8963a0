"""Disassembling cubins to SASS, and counting the instructions of a main loop."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from nbops.errors import MissingExtra

_LINE = re.compile(
    r"^(?P<label>\.L_\w+):|^\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(?P<opcode>[\w.]+)(?P<rest>.*);",
    re.MULTILINE,
)
_TARGET = re.compile(r"\.L_\w+")
_MULTIPLIES = ("HGMMA", "IGMMA", "HMMA", "IMMA", "DFMA", "FFMA")


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [_disassembler(), "--print-code", str(path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main_loop(sass: str) -> Counter[str]:
    """How often each opcode appears in the smallest loop that holds the most multiplies."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(opcodes)
            continue
        opcodes.append(line["opcode"].partition(".")[0])
        target = _TARGET.search(line["rest"])
        if opcodes[-1] == "BRA" and target and target[0] in labels:
            loops.append(Counter(opcodes[labels[target[0]] :]))
    return max(loops, key=lambda loop: ([loop[name] for name in _MULTIPLIES], -loop.total()))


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
