"""Stored data: one JSON file per key, written by atomic rename."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbops import flags
from nbops.errors import NbopsWarning
from nbops.runtime import progress
from nbops.runtime.cache.files import parse_json, write_atomically
from nbops.version import source_version, was_edited

_unwritable: set[Path] = set()


def cache_dir() -> Path:
    return Path(os.path.expanduser(flags.value("cache_dir") or _user_cache_dir()))


def _user_cache_dir() -> str:
    # A checkout must run uninstalled on GPU images, which often have everything but this.
    try:
        import platformdirs
    except ImportError:
        return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nbops")
    return platformdirs.user_cache_dir("nbops")


def digest(value: Any) -> str:
    """A stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Store:
    """One folder of the cache. A damaged entry is a miss; a read-only folder is a warning."""

    def __init__(self, name: str, version: int, root: Path | None = None) -> None:
        self.name = name
        self.version = version
        self._root = root

    @property
    def folder(self) -> Path:
        return (self._root or cache_dir()) / self.name

    def get(self, key: Any) -> Any | None:
        entry = self._read(self._path(key))
        return None if entry is None else entry[1]

    def put(self, key: Any, value: Any) -> None:
        entry = {"format": self.version, "key": key, "value": value, "check": digest([key, value])}
        try:
            write_atomically(self._path(key), json.dumps(entry).encode())
        except OSError as error:
            if self.folder not in _unwritable:
                _unwritable.add(self.folder)
                message = f"cannot write to {self.folder} ({error.strerror}); set FLAGS_cache_dir"
                warnings.warn(message, NbopsWarning, stacklevel=2)

    def compiled(
        self, key: Any, build: Callable[[], Any], may_keep: Callable[[], bool] = lambda: True
    ) -> Any:
        """What ``build`` returns for ``key`` with this very source of nbops. It runs on a miss."""
        key = [key, source_version()]
        value = self.get(key)
        if value is None:
            with progress.compiling():
                value = build()
            if may_keep() and not was_edited():
                self.put(key, value)
        return value

    def has_compiled(self, key: Any) -> bool:
        return self._path([key, source_version()]).exists()

    def items(self) -> Iterator[tuple[Any, Any]]:
        return filter(None, map(self._read, self.files()))

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.json"))

    def _path(self, key: Any) -> Path:
        return self.folder / f"{digest(key)}.json"

    def _read(self, path: Path) -> tuple[Any, Any] | None:
        try:
            entry = parse_json(path.read_bytes())
            key, value = entry["key"], entry["value"]
            intact = entry["format"] == self.version and entry["check"] == digest([key, value])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return (key, value) if intact else None
