"""Compiling Python to PTX with numba.cuda. It needs no driver."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbops.errors import CompileError, MissingExtra, TileError, quoted

SUPPORTED_NUMBA_CUDA = ("0.30.4", "0.31")  # from, and up to
_NVVM_WHEELS = ("nvidia-nvvm", "nvidia-cuda-nvcc-cu12")
_TOOLS = ("numba", "numba-cuda", "llvmlite", *_NVVM_WHEELS)
_UNUSED_ENVIRONMENT = re.compile(r"^.*\.common \.global .*NumbaEnv.*\n", re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)")


def require_toolchain() -> None:
    # Numba ships an older numba.cuda of its own, so a successful import proves nothing.
    if importlib.util.find_spec("numba_cuda") is None:
        raise MissingExtra(
            "GPU kernels need numba-cuda, on the emulator too: "
            "run pip install '.[cu13]' (or '.[cu12]') in a clone of nbops"
        )
    _find_toolkit()


def is_numba_supported() -> bool:
    """Whether numba-cuda is of a version whose private names `numba_internals` knows."""
    versions = installed_versions().get("numba-cuda", "0"), *SUPPORTED_NUMBA_CUDA
    found, oldest, too_new = ([*map(int, re.findall(r"\d+", text)[:3])] for text in versions)
    return oldest <= found < too_new


def require_supported_numba() -> None:
    require_toolchain()
    if not is_numba_supported():
        wanted = "numba-cuda>={},<{}".format(*SUPPORTED_NUMBA_CUDA)
        raise MissingExtra(
            f"checking Numba's kernels needs {wanted}, not "
            f"{installed_versions().get('numba-cuda')}: run pip install '{wanted}'"
        )


def accept_signatures_without_gpu() -> None:
    """Let ``cuda.jit`` take a signature on a machine with no driver, where it would raise."""
    require_supported_numba()
    from numba import cuda

    if not cuda.config.ENABLE_CUDASIM:
        from nbops.runtime.toolchain import numba_internals

        numba_internals.defer_compiles_without_driver()


@functools.cache
def _find_toolkit() -> None:
    """Without NVVM's wheel, Numba finds the CUDA toolkit's only through ``CUDA_HOME``."""
    is_told = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if is_told or installed_versions(_NVVM_WHEELS) or not (nvcc := shutil.which("nvcc")):
        return
    # It has to be asked: the one on the path may be a script that starts the real one.
    settings = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True)
    if top := re.search(r"^#\$ TOP=(.+)$", settings.stderr, re.MULTILINE):
        os.environ["CUDA_HOME"] = os.path.realpath(top[1])


@functools.cache
def installed_versions(packages: tuple[str, ...] = _TOOLS) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def compile_ptx(
    name: str,
    function: Callable[..., None],
    signature: Sequence[Any],
    arch: str,
    **options: Any,
) -> str:
    """PTX for ``arch`` (``"sm_80"``, ``"sm_90a"``) whose entry point is called ``name``."""
    with compiling(name, arch) as capability:
        from numba import cuda

        ptx, _ = cuda.compile_ptx(
            function, tuple(signature), cc=capability, lineinfo=True, **options
        )
    return with_entry_name(ptx, name)


@contextlib.contextmanager
def compiling(name: str, arch: str) -> Iterator[tuple[Any, ...]]:
    """Lets Numba compile with no driver, and turns its failures into ``CompileError``.

    Gives ``arch`` as Numba spells it.
    """
    require_toolchain()
    from numba.core.errors import NumbaError
    from numba.cuda.core.errors import NumbaError as CudaError
    from numba.cuda.cudadrv.error import NvvmError

    from nbops.runtime.toolchain import numba_internals

    with numba_internals.without_driver(capability_of(arch)):
        try:
            yield capability_of(arch)
        except Exception as error:
            place = numba_internals.place_of(error)
            failure = f"kernel {name} does not compile for {arch}"
            failure += f", at {quoted(place)}" if place else ":"
            if isinstance(error, KeyError) and isinstance(ufunc := error.args[0], np.ufunc):
                lacked = f"numba.cuda lacks np.{ufunc.__name__}; use the math module"
                raise CompileError(f"{failure}\n{lacked}") from error
            if isinstance(error, TileError):
                raise CompileError(f"{failure}\n{error}") from None
            from_bindings = type(error).__module__.endswith("nvvm")
            if not (from_bindings or isinstance(error, NumbaError | CudaError | NvvmError)):
                if place:
                    error.add_note(failure)
                raise
            reason = f"{error}\n{numba_internals.nvvm_log(error)}".strip()
            raise CompileError(f"{failure}\n{reason}") from error


def with_entry_name(ptx: str, name: str) -> str:
    (mangled,) = _ENTRY.findall(ptx)
    ptx = _UNUSED_ENVIRONMENT.sub("", ptx)
    return re.sub(rf"(?<![\w$]){re.escape(mangled)}", name, ptx)


def capability_of(arch: str) -> tuple[Any, ...]:
    """An architecture as Numba spells it."""
    major, minor = divmod(int(arch.removeprefix("sm_").rstrip("a")), 10)
    return (major, minor, "a") if arch.endswith("a") else (major, minor)
