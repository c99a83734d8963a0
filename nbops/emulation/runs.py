"""An emulated run: its settings and its log, which child processes share through a folder."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from nbops.emulation import log, startup
from nbops.emulation.suppressions import Suppression, read_suppressions
from nbops.errors import DeviceError
from nbops.runtime.cache.files import write_atomically
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.toolchain.compiler import require_supported_numba

SIMULATOR_IS_ON = "NUMBA_ENABLE_CUDASIM is set, so Numba's simulator would run instead: unset it"
_FOLDER_VARIABLE = "NBOPS_EMULATE_FOLDER"

_known: dict[str, "Run"] = {}  # by folder


class Settings(NamedTuple):
    arch: str
    keep_going: bool
    suppressions: list[Suppression]
    cpu_tensors: bool

    def suppress(self, kind: str, file: str, line: int) -> bool:
        return any(rule.covers(kind, file, line) for rule in self.suppressions)


def settings_of(arch: str | None, keep_going: bool, suppress: Any, cpu_tensors: bool) -> Settings:
    """Check what a user asks for, and that it can be done here."""
    rules = [] if suppress is None else read_suppressions(Path(suppress))
    arch = target_spec(arch or "sm_80").arch
    require_supported_numba()
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        raise DeviceError(SIMULATOR_IS_ON)
    return Settings(arch, bool(keep_going), rules, bool(cpu_tensors))


class Run:
    def __init__(self, folder: Path, settings: Settings, owner: int | None = None) -> None:
        self.folder, self.settings, self.log = folder, settings, log.FaultLog(folder / "log")
        self.gpu: Any = None  # once this process's numba.cuda has it
        self._owner = owner

    @property
    def is_own(self) -> bool:
        """Whether this very process began it."""
        return self._owner == os.getpid()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make a Python process part of this run."""
        hook, before = os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH", "")
        others = (part for part in before.split(os.pathsep) if part not in ("", hook))
        return {_FOLDER_VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join([hook, *others])}

    def change(self, settings: Settings) -> None:
        write_atomically(self.folder / "settings", json.dumps(settings).encode())
        self.settings = settings

    def has_failed(self) -> bool:
        """Whether it went on from a fault that is not suppressed."""
        return self.settings.keep_going and not all(x.suppressed for x in self.log.read()[1])

    def report(self, in_full: bool = False) -> str:
        """A fault that stopped its launch has been shown already, as an exception."""
        launches, faults = self.log.read()
        listed = faults if in_full or self.settings.keep_going else []
        shown = [f"{fault}\n" for fault in listed if not fault.suppressed]
        summary = log.summary(self.settings.arch, launches, faults)
        return "\n".join([*shown, f"nbops emulate: {summary}"])

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), log.as_json(self.settings.arch, *self.log.read()))

    def _end(self) -> None:
        if self.is_own:
            shutil.rmtree(self.folder, ignore_errors=True)


def begin(settings: Settings) -> Run:
    run = Run(Path(tempfile.mkdtemp(prefix="nbops-emulate-")), settings, os.getpid())
    atexit.register(run._end)
    run.change(settings)
    (run.folder / "log").touch()
    _known[str(run.folder)] = run
    return run


def current() -> Run | None:
    """The run that this process is part of."""
    if not (folder := os.environ.get(_FOLDER_VARIABLE)):
        return next((run for run in _known.values() if run.gpu is not None), None)
    if folder not in _known:
        try:
            arch, keep_going, rules, tensors = json.loads(Path(folder, "settings").read_bytes())
        except FileNotFoundError:
            raise DeviceError("the nbops emulate that started this process has ended") from None
        suppressions = [Suppression(*rule) for rule in rules]
        _known[folder] = Run(Path(folder), Settings(arch, keep_going, suppressions, tensors))
    return _known[folder]
