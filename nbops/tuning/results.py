"""Stored tuning results, with every trial, so that a search can resume."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nbops.runtime.cache.files import require_room
from nbops.runtime.cache.store import Store

Settings = dict[str, Any]  # one candidate, in JSON's types
Config = TypeVar("Config")

FOLDER = "tuning"
_FORMAT = 1
_STORE = Store(FOLDER, _FORMAT)


class Key(NamedTuple):
    """The key of a result: one problem, on one device, with one version of the device code."""

    problem: str
    device: str
    version: str


@dataclass(frozen=True)
class Trial:
    settings: Settings
    seconds: float | None = None  # None if it was only checked, or failed
    repeats: int = 0
    failure: str | None = None

    @property
    def standing(self) -> tuple[int, float]:
        """Lower is better. A time from a later, longer round beats a lucky early one."""
        return -self.repeats, self.seconds or 0.0


@dataclass
class Result:
    trials: dict[str, Trial] = field(default_factory=dict)
    finished: bool = False

    @property
    def best(self) -> Trial | None:
        passed = (trial for trial in self.trials.values() if trial.failure is None)
        return min(passed, key=lambda trial: trial.standing, default=None)

    @property
    def measured(self) -> Trial | None:
        """The best trial, if it was timed."""
        best = self.best
        return best if best is not None and best.seconds is not None else None

    def get(self, settings: Settings) -> Trial | None:
        return self.trials.get(name_of(settings))

    def add(self, trial: Trial) -> None:
        """Of two trials of one candidate, keep a failure, or else the better one."""
        rivals = filter(None, (self.get(trial.settings), trial))
        kept = min(rivals, key=lambda rival: (rival.failure is None, rival.standing))
        self.trials[name_of(trial.settings)] = kept


def name_of(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)


_generations = itertools.count(1)
_generation = 0
# Results that a read-only cache refused, so that this process does not search for them again.
_unsaved: dict[tuple[Path, Key], Any] = {}


def generation() -> int:
    """A number that changes when this process changes a result, for caches to compare."""
    return _generation


def announce_change() -> None:
    global _generation
    _generation = next(_generations)


def load(key: Key) -> Result:
    return _decode(_unsaved.get((_STORE.folder, key)) or _STORE.get(key))


def hints(key: Key, parse: Callable[[Settings], Config]) -> Iterator[Config]:
    """The winners for this problem and device under other versions of the code.

    Those that ``parse`` refuses are left out.
    """
    for version, settings in _winners(_STORE.folder).get(key[:2], {}).items():
        with contextlib.suppress(TypeError, ValueError):
            if version != key.version:
                yield parse(settings)


@functools.cache
def _winners(folder: Path) -> dict[tuple[str, str], dict[str, Settings]]:
    """Read once: no call of this version adds to the results of another."""
    found: dict[tuple[str, str], dict[str, Settings]] = {}
    for key, result in stored(folder.parent):
        if best := result.measured:
            found.setdefault(key[:2], {})[key.version] = best.settings
    return found


def save(key: Key, result: Result, *, replace: bool = False) -> None:
    """Store a result. Unless it is to ``replace`` them, merge it with those of other processes."""
    with _locked():
        merged = result if replace else _merged(load(key), result)
        trials = [asdict(trial) for trial in merged.trials.values()]
        value = json.loads(json.dumps({"trials": trials, "finished": merged.finished}))
        _STORE.put(key, value)
        _unsaved.pop((_STORE.folder, key), None)
        if _STORE.get(key) != value:
            _unsaved[_STORE.folder, key] = value
    announce_change()


def require_writable() -> None:
    """Raise if results cannot be stored. For ``nbops tune``: a kernel call only warns."""
    try:
        require_room(_STORE.folder)
    except OSError as error:
        raise type(error)(f"{error}; set FLAGS_cache_dir") from None


def require_saved() -> None:
    if any(folder == _STORE.folder for folder, _ in _unsaved):
        raise OSError(f"a result could not be stored in {_STORE.folder}; set FLAGS_cache_dir")


def stored(cache: Path | None = None) -> Iterator[tuple[Key, Result]]:
    """The results in the cache folder, or in another one."""
    for key, value in Store(FOLDER, _FORMAT, cache).items():
        yield Key(*key), _decode(value)


def clear() -> int:
    """Forget every result. Returns how many there were."""
    files = _STORE.files()
    for file in files:
        file.unlink(missing_ok=True)
    _unsaved.clear()
    _winners.cache_clear()
    announce_change()
    return len(files)


def _merged(first: Result, second: Result) -> Result:
    both = Result()
    for trial in (*first.trials.values(), *second.trials.values()):
        both.add(trial)
    # A finished check does not finish a timed search that was cut short.
    both.finished = any(
        part.finished and (part.measured or not both.measured) for part in (first, second)
    )
    return both


def _decode(value: Any) -> Result:
    if value is None:
        return Result()
    result = Result(finished=value["finished"])
    for trial in value["trials"]:
        result.add(Trial(**trial))
    return result


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    from filelock import FileLock  # slow to import, and every kernel call needs this module

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # a read-only cache, of which the store warns
            _STORE.folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(_STORE.folder / ".lock"))
        yield
