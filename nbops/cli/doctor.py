"""List the devices, versions and cache, run a small kernel, and say how to mend what is missing.

The exit status is 1 if something that is installed does not work.
"""

import argparse
import importlib.util
import os
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from nbops.benchmark import environment, runner
from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.results import OURS
from nbops.benchmark.suites import gemm
from nbops.errors import DeviceError, MissingExtra
from nbops.runtime.cache.files import require_room
from nbops.runtime.cache.store import cache_dir
from nbops.runtime.devices import cuda_device, get_device
from nbops.runtime.toolchain.compiler import require_toolchain

_OK, _ABSENT, _BROKEN = "ok", "absent", "BROKEN"
_EXTRAS = {
    "models": ("safetensors", "huggingface_hub", "PIL"),
    "bench": ("matplotlib",),
}
_CACHE_FOLDERS = ("ptx", "cubin", "cpu", "tuning")
_KERNEL_BYTES = 1 << 20  # the entry of a large one
_REINSTALL = "reinstall with pip install --force-reinstall '.[cu13]' (or '.[cu12]') in a clone"


class Finding(NamedTuple):
    subject: str
    state: str
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(args: argparse.Namespace) -> int:
    print(", ".join(f"{name} {version}" for name, version in environment.versions().items()))
    print()
    is_broken = False
    for check in (_cpu, _emulator, _gpus, _cache, _extras):
        for finding in check():
            print(f"{finding.subject:<9} {finding.state:<7} {finding.detail}", flush=True)
            is_broken |= finding.state == _BROKEN
    return int(is_broken)


def _cpu() -> Iterator[Finding]:
    described = environment.hardware(environment.host())
    yield _try_kernel("cpu", described, "reinstall numpy and numba")


def _emulator() -> Iterator[Finding]:
    try:
        require_toolchain()
    except MissingExtra as missing:
        yield Finding("emulator", _ABSENT, str(missing))
    else:
        yield _try_kernel("emulator", "sm_80", _REINSTALL)


def _gpus() -> Iterator[Finding]:
    if {"cupy-cuda12x", "cupy-cuda13x"} <= environment.versions().keys():
        advice = "two builds of CuPy overwrite each other: uninstall both, then install one"
        yield Finding("cuda", _BROKEN, advice)
    try:
        cuda_device.current_index()
    except (DeviceError, MissingExtra) as error:
        yield _no_gpu(error)
    for name in (f"cuda:{index}" for index in range(cuda_device.count())):
        try:
            described = ", ".join(environment.gpu(get_device(name)).values())
        except DeviceError as too_old:
            yield Finding(name, _BROKEN, str(too_old))
        else:
            yield _try_kernel(name, described, "choose the extra that matches the driver's CUDA")


def _no_gpu(error: Exception) -> Finding:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    if hidden in ("", "-1"):
        return Finding("cuda", _ABSENT, f"CUDA_VISIBLE_DEVICES={hidden!r} hides every GPU")
    if shutil.which("nvidia-smi") is None:
        return Finding("cuda", _ABSENT, "no NVIDIA driver; cpu and emulator need none")
    if isinstance(error, MissingExtra):
        return Finding("cuda", _ABSENT, f"there is an NVIDIA driver, but {error}")
    advice = "nvidia-smi must list a GPU; the cu13 extra needs driver 580 or later, else use cu12"
    return Finding("cuda", _BROKEN, f"{error.__cause__ or error}: {advice}")


def _try_kernel(device: str, described: str, advice: str) -> Finding:
    settings = Settings(device, peers=False, timed=False)
    shape = gemm.square(512 if device == "cpu" else 128)  # less would not compile anything on cpu
    row = runner.run_case(Case("", lambda: gemm.run(settings, shape)), settings)
    if row.failures:
        reason = row.failures[0].splitlines()[0].removeprefix(f"{OURS}: ")
        return Finding(device, _BROKEN, f"a small GEMM failed ({reason}): {advice}")
    detail = f"{described}; a {settings.dtype} GEMM is right to {row.errors[OURS]:.0e}"
    return Finding(device, _OK, detail)


def _cache() -> Iterator[Finding]:
    folder = cache_dir()
    try:
        for part in _CACHE_FOLDERS:
            require_room(folder / part if (folder / part).exists() else folder, _KERNEL_BYTES)
        sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    except OSError as error:
        advice = "every process will compile afresh; set FLAGS_cache_dir to a writable folder"
        yield Finding("cache", _BROKEN, f"{error}, so {advice}")
    else:
        yield Finding("cache", _OK, f"{folder}: {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB")


def _extras() -> Iterator[Finding]:
    for extra, modules in _EXTRAS.items():
        if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
            advice = f"run pip install '.[{extra}]' in a clone of nbops"
            yield Finding(extra, _ABSENT, f"no {', '.join(missing)}: {advice}")
        else:
            yield Finding(extra, _OK, ", ".join(modules))
    if importlib.util.find_spec("torch") is None:
        yield Finding("torch", _ABSENT, "nbops bench compares with it: run pip install torch")
