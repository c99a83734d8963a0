"""PTX to machine code, with the libraries that come with numba-cuda."""

import io
import re

from nbops.errors import CompileError, import_extra

TOOLS = (
    "cuda-core",
    "nvidia-nvjitlink",
    "nvidia-nvjitlink-cu12",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
)
TILES_NOTE = "// nbops tiles"  # starts the PTX of a user's kernel that has tiles
_TOO_NEW = re.compile(r"Unsupported \.version \S+ current version is '([\d.]+)'")
_HEADER = re.compile(r"^\.(version|target|address_size).*\n", re.MULTILINE)


def assemble(name: str, ptx: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report on it."""
    core = import_extra("cuda.core", "cu13")
    options = {
        "arch": arch,
        "ptxas_options": "-v",
        "no_cache": True,
    }  # a cached build has no report
    try:
        if "setmaxnreg" in ptx or ptx.startswith(TILES_NOTE):
            log = io.StringIO()
            program = core.Program(_as_cuda_source(ptx), "c++", core.ProgramOptions(**options))
            return bytes(program.compile("cubin", logs=log).code), log.getvalue()
        linker_options = core.LinkerOptions(verbose=True, **options)
        linker = core.Linker(core.ObjectCode.from_ptx(ptx.encode()), options=linker_options)
        return bytes(linker.link("cubin").code), linker.get_info_log()
    except Exception as error:  # cuda.core raises each back end's own type
        # An NVVM newer than nvJitLink labels the same instructions with a later PTX version.
        if (newest := _TOO_NEW.search(str(error))) and f".version {newest[1]}" not in ptx:
            return assemble(
                name, re.sub(r"\.version \S+", f".version {newest[1]}", ptx, count=1), arch
            )
        raise CompileError(f"kernel {name} does not assemble for {arch}: {error}") from error


def _as_cuda_source(ptx: str) -> str:
    """nvJitLink always assembles relocatable code, in which ptxas ignores ``setmaxnreg``, and
    spills a tile's registers around the library calls that it keeps for a divergent shuffle.

    NVRTC assembles whole programs but takes only C++, so the module rides through it as inline
    assembly that closes one empty kernel and opens another.
    """
    module = _HEADER.sub("", ptx)
    text = f"ret; }}\n{module}\n.entry nbops_after() {{"
    return f'extern "C" __global__ void nbops_before() {{ asm volatile(R"nbops({text})nbops"); }}'
