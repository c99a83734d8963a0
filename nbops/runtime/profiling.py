"""``nbops.profile``: a record of the kernels launched inside a ``with`` block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbops.emulator import Report
    from nbops.runtime.toolchain.code import Code


@dataclass(frozen=True)
class LaunchRecord:
    name: str
    device: str
    code: "Code | None" = field(default=None, repr=False)
    report: "Report | None" = field(default=None, repr=False)

    @property
    def ptx(self) -> str | None:
        return None if self.code is None else self.code.ptx


@dataclass
class Profile:
    launches: list[LaunchRecord] = field(default_factory=list)
    _wants_reports: bool = field(default=True, repr=False, compare=False)


_open_profiles: ContextVar[tuple[Profile, ...]] = ContextVar("open_profiles", default=())


def profile() -> contextlib.AbstractContextManager[Profile]:
    """Collect this thread's kernel launches, in order, in ``.launches``."""
    return _open(Profile())


def list_launches() -> contextlib.AbstractContextManager[Profile]:
    """A profile for which a user's kernel is not run a second time, to be counted."""
    return _open(Profile(_wants_reports=False))


def wants_reports() -> bool:
    return any(opened._wants_reports for opened in _open_profiles.get())


@contextlib.contextmanager
def _open(opened: Profile) -> Iterator[Profile]:
    token = _open_profiles.set((*_open_profiles.get(), opened))
    try:
        yield opened
    finally:
        _open_profiles.reset(token)


def record_launch(
    name: str, device: str, code: "Code | None" = None, report: "Report | None" = None
) -> None:
    for opened in _open_profiles.get():
        opened.launches.append(LaunchRecord(name, device, code, report))
