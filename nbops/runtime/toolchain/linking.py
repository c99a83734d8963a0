"""A kernel's LLVM code, and the files that it links, as one PTX text."""

import base64
import re
from collections.abc import Sequence

from nbops.emulator.instructions.calls import SYSTEM_CALLS
from nbops.errors import CompileError, import_extra
from nbops.runtime.cache.store import Store, digest
from nbops.runtime.toolchain import assembler, marks, numba_internals
from nbops.runtime.toolchain.code import with_plain_pseudo_files
from nbops.runtime.toolchain.compiler import capability_of, installed_versions
from nbops.runtime.toolchain.numba_internals import LinkedFile, Lowered

_OBJECT_STORE = Store("objects", version=1)
_EXTERNAL = re.compile(r"\.extern\s+\.func\s*(?:\([^)]*\))?\s*([\w$]+)")
_DEFINED = re.compile(r"^(?:\.(?:visible|weak)\s+)\.func\s*(?:\([^)]*\))?\s*([\w$]+)", re.MULTILINE)
_PRIVATE = re.compile(
    r"^\.(?:func\s*(?:\([^)]*\))?|(?:global|const|shared)(?:\s+\.\w+|\s+\d+)*)\s*([\w$]+)",
    re.MULTILINE,
)


def whole_ptx(name: str, kernel: Lowered, arch: str, checked: bool) -> str:
    """``checked`` makes instructions of the marks, which only the emulator can run."""
    llvm = list(map(marks.activated, kernel.llvm)) if checked else kernel.llvm
    capability, is_debug = capability_of(arch), "g" in kernel.options
    for file in kernel.files:
        if file.kind == "machine code":
            raise CompileError(f"kernel {name} links {file.name}, but only source can be emulated")

    def nvvm(modules: Sequence[str], **options: None) -> bytes:
        return numba_internals.run_nvvm(modules, capability, kernel.options | options)

    sources = [file for file in kernel.files if file.kind != "ptx"]
    if is_debug:  # NVVM takes such modules one at a time, and they cannot be optimised as they link
        parts = [nvvm([module]) for module in llvm]
        parts += [_compiled(file, arch, ltoir=False) for file in sources]
    elif sources:
        own = nvvm(llvm, **{"gen-lto": None})
        objects = [own, *(_compiled(file, arch, ltoir=True) for file in sources)]
        parts = [link_ltoir(name, objects, arch, kernel.options.get("fastmath", False))]
    else:
        parts = [nvvm(llvm)]
    ptx = joined([*parts, *(file.data for file in kernel.files if file.kind == "ptx")])
    if undefined := sorted({*_EXTERNAL.findall(ptx)} - {*_DEFINED.findall(ptx), *SYSTEM_CALLS}):
        raise CompileError(f"kernel {name} calls {', '.join(undefined)}, which nothing defines")
    return with_plain_pseudo_files(ptx) + marks.note_on_shared_arrays(llvm)


def _compiled(file: LinkedFile, arch: str, ltoir: bool) -> bytes:
    def build() -> str:
        try:
            code = numba_internals.run_nvrtc(file, capability_of(arch), ltoir)
        except Exception as error:  # cuda.core raises each back end's own type
            raise CompileError(f"{file.name} does not compile:\n{error}") from error
        return base64.b64encode(code).decode()

    if file.kind == "ltoir":
        if not ltoir:
            raise CompileError(f"{file.name} is LTO-IR, which a kernel with debug=True cannot link")
        return file.data
    if not file.is_numbas:
        return base64.b64decode(build())
    versions = installed_versions(), installed_versions(assembler.TOOLS)
    key = [file.name, digest(_text(file.data)), arch, ltoir, versions]
    return base64.b64decode(_OBJECT_STORE.compiled(key, build))


def link_ltoir(name: str, objects: Sequence[bytes], arch: str, fastmath: bool = False) -> bytes:
    core = import_extra("cuda.core", "cu13")
    options = core.LinkerOptions(
        arch=arch, link_time_optimization=True, ptx=True, lineinfo=True,
        ftz=fastmath, prec_div=not fastmath, prec_sqrt=not fastmath,
    )  # fmt: skip
    try:
        linker = core.Linker(*map(core.ObjectCode.from_ltoir, objects), options=options)
        return bytes(linker.link("ptx").code)
    except Exception as error:
        reason = str(error).replace("\0", "")
        raise CompileError(f"kernel {name} does not link for {arch}: {reason}") from error


def joined(modules: Sequence[bytes | str]) -> str:
    """Modules one after another. Private names that an earlier one has are changed."""
    texts, taken = [], set[str]()
    for number, module in enumerate(modules):
        text = _text(module).rstrip("\0")
        private = set(_PRIVATE.findall(text)) if len(modules) > 1 else set()
        for name in private & taken:
            text = re.sub(rf"(?<![\w$]){re.escape(name)}(?![\w$])", f"{name}_{number}", text)
        taken |= private
        texts.append(text)
    return "\n".join(texts)


def _text(data: bytes | str) -> str:
    return data if isinstance(data, str) else data.decode()
