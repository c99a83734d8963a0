"""The offline tuning file: looking up a GEMM, and adding rows under a lock."""

import functools
import itertools
import math
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from nbops.kernels.search.offline.parsing import FORMAT, parse
from nbops.kernels.search.offline.rows import FIELDS, OfflineRow, Origin
from nbops.kernels.search.requests import GemmRequest
from nbops.runtime.cache.files import read_at_most, write_atomically
from nbops.tuning import results

_LARGEST_FILE = 16 << 20  # some 300,000 rows


class OfflineFile:
    def __init__(self, path: Path, rows: list[OfflineRow], comments: list[str]) -> None:
        self.path = path
        self.rows = rows
        self.comments = comments
        self._families: dict[tuple[str, str, int, int], list[OfflineRow]] = defaultdict(list)
        for row in rows:
            self._families[row.family].append(row)

    def lookup(self, request: GemmRequest, here: Origin) -> OfflineRow | None:
        """The smallest M not below the request's, else the largest; of those, the fastest.

        Rows made for another device or kernel version count only if there are no others.
        """
        rows = self._families.get((request.precision, request.layout, request.k, request.n))
        if not rows:
            return None
        nearest = min(_distance(row.origin, here) for row in rows)
        rows = [row for row in rows if _distance(row.origin, here) == nearest]
        sizes = [row.m for row in rows]
        m = min((size for size in sizes if size >= request.m), default=max(sizes))
        duplicates = (row for row in rows if row.m == m)
        return min(duplicates, key=lambda row: row.milliseconds or math.inf)


def _distance(origin: Origin | None, here: Origin) -> tuple[bool, bool, bool]:
    origin = origin or here
    architectures = [re.findall(r"sm_\d+", place.device) for place in (origin, here)]
    return architectures[0] != architectures[1], origin.device != here.device, origin != here


def read(path: str | os.PathLike[str]) -> OfflineFile:
    """Read an offline file. It is parsed again only when it has changed."""
    path = Path(os.path.expanduser(path)).absolute()
    status = path.stat()
    return _read_once(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(8)
def _read_once(path: Path, version: tuple[int, ...]) -> OfflineFile:
    return _read(path)


def _read(path: Path) -> OfflineFile:
    return OfflineFile(path, *parse(read_at_most(path, _LARGEST_FILE), str(path)))


def to_update(path: Path) -> OfflineFile:
    """What the file holds so far."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is read and rewritten for each row, so it must be a plain file")
    return _read(path) if path.exists() else OfflineFile(path, [], [])


def add(path: str | os.PathLike[str], row: OfflineRow) -> bool:
    """Put ``row`` in place of the old rows for its shape. False if one of them outranks it."""
    from filelock import FileLock  # slow to import, and every kernel call needs this module

    path = Path(os.path.realpath(os.path.expanduser(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        old = to_update(path)
        rivals = [other for other in old.rows if _competes(other, row)]
        if not row.milliseconds and any(_is_timed(other, row.origin) for other in rivals):
            return False
        note = next((other.note for other in rivals if other.note), "")
        rows = [other for other in old.rows if not _competes(other, row)]
        write_atomically(path, _text([*rows, replace(row, note=note)], old.comments).encode())
    results.announce_change()
    return True


def _competes(old: OfflineRow, new: OfflineRow) -> bool:
    devices = {row.origin.device for row in (old, new) if row.origin}
    return old.m == new.m and old.family == new.family and len(devices) < 2


def _is_timed(row: OfflineRow, here: Origin | None) -> bool:
    return row.milliseconds > 0 and row.origin in (None, here)


def _text(rows: list[OfflineRow], comments: list[str]) -> str:
    """Rows of no known origin come first, as an origin holds for all the rows below it."""
    lines = [f"# {comment}".rstrip() for comment in comments]
    lines += [f"# nbops format: {FORMAT}", f"# {','.join(FIELDS)}"]
    ordered = sorted(rows, key=lambda row: (row.origin or (), row.m, row.family))
    for origin, section in itertools.groupby(ordered, key=lambda row: row.origin):
        if origin is not None:
            lines.append(f"# nbops device: {origin.device}")
            lines.append(f"# nbops kernel version: {origin.kernel_version}")
        lines += map(str, section)
    return "\n".join(lines) + "\n"
