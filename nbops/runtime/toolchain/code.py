"""A compiled kernel: its PTX, its machine code, and the disk cache of both."""

import base64
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbops.errors import CompileError
from nbops.runtime.cache.store import Store, digest
from nbops.runtime.toolchain import assembler
from nbops.runtime.toolchain.compiler import installed_versions

PTX_STORE = Store("ptx", version=1)
CUBIN_STORE = Store("cubin", version=1)

_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.(\w+)[^,\[]*(?:\[(\d+)\])?")
# ptxas only remarks that it made each wgmma wait for the last, or ignored setmaxnreg.
_SERIALISED = re.compile(r"C75\d\d|Potential Performance Loss")


class Parameter(NamedTuple):
    type: str  # as PTX spells it: "u64", "f32"
    size: int


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    spill_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True)
class Code:
    name: str
    arch: str
    ptx: str = field(repr=False)
    may_be_slow: bool = False  # a user's kernel runs even if ptxas serialises it

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        declared = self.ptx.partition(f".entry {self.name}(")[2].partition(")")[0]
        return [
            Parameter(kind, int(kind[1:]) // 8 * int(count or 1))
            for kind, count in _PARAMETER.findall(declared)
        ]

    @property
    def cubin(self) -> bytes:
        """Machine code. The driver never sees PTX, which may be newer than it can compile."""
        if self.is_serialised and not self.may_be_slow:
            raise CompileError(f"ptxas slowed kernel {self.name} down:\n{self.link_log}")
        return base64.b64decode(self._linked["cubin"])

    @property
    def is_serialised(self) -> bool:
        return bool(_SERIALISED.search(self.link_log))

    @property
    def flaw(self) -> str | None:
        """Why the machine code is slower than it was written to be, if it is."""
        if self.is_serialised:
            return "ptxas serialises its wgmma or ignores its setmaxnreg"
        spilled = self.resources.spill_bytes
        return f"it spills {spilled} bytes of registers" if spilled else None

    @property
    def link_log(self) -> str:
        return self._linked["log"]

    @property
    def resources(self) -> Resources:
        return resources_in(self.link_log, self.arch)

    @functools.cached_property
    def _linked(self) -> dict[str, str]:
        def link() -> dict[str, str]:
            cubin, log = assembler.assemble(self.name, self.ptx, self.arch)
            return {"cubin": base64.b64encode(cubin).decode(), "log": log}

        key = [self.name, self.arch, digest(self.ptx), installed_versions(assembler.TOOLS)]
        return CUBIN_STORE.compiled(key, link)


def with_plain_pseudo_files(ptx: str) -> str:
    """Compilers take a name such as <stdin> for a file in the current folder."""
    return re.sub(r'(\.file\s+\d+\s+")[^"<]*(<[^"]*>")', r"\1\2", ptx)


def resources_in(link_log: str, arch: str) -> Resources:
    def found(pattern: str) -> list[int]:
        return [int(number) for number in re.findall(pattern, link_log)]

    # Only the linker places ``cuda.shared.array``, and from sm_90 it adds the system's KiB.
    reserved = 1024 if int(arch.removeprefix("sm_").rstrip("a")) >= 90 else 0
    placed = [size - reserved for size in found(r"stack, (\d+) bytes smem")]
    return Resources(
        registers=max(found(r"[Uu]sed (\d+) registers")),
        stack_bytes=sum(found(r"(\d+) bytes stack frame")),
        spill_bytes=sum(found(r"(\d+) bytes spill stores")),
        static_shared_bytes=max([0, *placed, *found(r"ptxas.* (\d+) bytes smem")]),
    )


def cached_code(name: str, arch: str, identity: Any, generate: Callable[[], str]) -> Code:
    """The kernel's code from the disk cache, or else from ``generate``, which returns PTX.

    ``identity`` is any JSON that, with the source of nbops, determines the kernel.
    """
    key = [name, arch, identity, installed_versions()]
    return Code(name, arch, PTX_STORE.compiled(key, generate))
