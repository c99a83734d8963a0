"""CUDA C++ to PTX with line information, by NVRTC. cuda.core's wrapper of it wants a driver."""

from collections.abc import Sequence
from typing import Any

from nbops.errors import CompileError, import_extra
from nbops.runtime.toolchain.code import Code, with_plain_pseudo_files


def compile_cuda_cpp(text: str, file: str, kernel: str, arch: str, options: Sequence[str]) -> Code:
    """``kernel`` is its name as C++ spells it, with any template arguments."""
    nvrtc, finder = (import_extra(f"cuda.{x}", "cu13") for x in ("bindings.nvrtc", "pathfinder"))
    headers = filter(None, map(finder.find_nvidia_header_directory, ("cudart", "cccl")))
    flags = [f"-arch={arch.replace('sm', 'compute')}", "-lineinfo", *options]
    flags += [f"-I{folder}" for folder in headers]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), file.encode(), 0, [], [])

    def fetched(size_of: Any, get: Any) -> str:
        get(program, buffer := b" " * size_of(program)[1])
        return buffer.decode(errors="replace").rstrip("\0")

    try:
        nvrtc.nvrtcAddNameExpression(program, kernel.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(str.encode, flags)])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(f"kernel {kernel} does not compile for {arch}:\n{log}")
        entry = nvrtc.nvrtcGetLoweredName(program, kernel.encode())[1].decode()
        ptx = fetched(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Code(entry, arch, with_plain_pseudo_files(ptx))
