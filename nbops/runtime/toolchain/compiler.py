"""Compiling Python to PTX with numba.cuda. It needs no driver."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbops.errors import CompileError, MissingExtra
from nbops.runtime.toolchain.first_lines import tolerating_any_source

_lock = threading.RLock()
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

    major, minor = divmod(int(arch.removeprefix("sm_").rstrip("a")), 10)
    with _lock, _numpy_aliases(), _pretend_device((major, minor)), tolerating_any_source():
        try:
            yield (major, minor, "a") if arch.endswith("a") else (major, minor)
        except Exception as error:
            if isinstance(error, KeyError) and isinstance(ufunc := error.args[0], np.ufunc):
                lacked = f"numba.cuda lacks np.{ufunc.__name__}; use the math module"
                raise CompileError(f"kernel {name} does not compile: {lacked}") from error
            from_bindings = type(error).__module__.endswith("nvvm")
            if not (from_bindings or isinstance(error, NumbaError | CudaError | NvvmError)):
                raise
            reason = f"{error}\n{_nvvm_log(error)}".strip()
            raise CompileError(f"kernel {name} does not compile for {arch}:\n{reason}") from error


def with_entry_name(ptx: str, name: str) -> str:
    (mangled,) = _ENTRY.findall(ptx)
    ptx = _UNUSED_ENVIRONMENT.sub("", ptx)
    return re.sub(rf"(?<![\w$]){re.escape(mangled)}", name, ptx)


def _nvvm_log(error: Exception) -> str:
    """NVVM's bindings raise a bare status. The reason stays in the unit that was compiling."""
    from numba.cuda.cudadrv.nvvm import CompilationUnit

    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((owner.get_log() for owner in owners if isinstance(owner, CompilationUnit)), "")


@contextlib.contextmanager
def _numpy_aliases() -> Iterator[None]:
    """numba-cuda registers ``np.row_stack`` as its target loads, and NumPy 2.5 has none."""
    if "row_stack" in vars(np):
        yield
        return
    vars(np)["row_stack"] = functools.wraps(np.vstack)(lambda arrays: np.vstack(arrays))
    try:
        yield
    finally:
        del vars(np)["row_stack"]


@contextlib.contextmanager
def _pretend_device(capability: tuple[int, int]) -> Iterator[None]:
    """Compiling a device function asks the driver for the current device's capability."""
    from numba.cuda import dispatcher

    ask_driver = dispatcher.get_current_device
    compiling_thread = threading.get_ident()

    def current_device() -> Any:
        if threading.get_ident() == compiling_thread:
            return SimpleNamespace(compute_capability=capability)
        return ask_driver()

    dispatcher.get_current_device = current_device
    try:
        yield
    finally:
        dispatcher.get_current_device = ask_driver
