"""Reading files with a size limit, and writing them atomically."""

import contextlib
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LOCK = ".nbops-{}.lock"


def read_at_most(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(size + 1)
    if len(data) > size:
        raise ValueError(f"{path} is larger than {size >> 20} MiB, the most that is read")
    return data


def parse_json(data: bytes) -> Any:
    """Raises ``ValueError`` for all that cannot be parsed."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that readers see the old one or the new, even if this process is killed.

    A link is followed, a file keeps its mode and owner, and a pipe or a device is just written to.
    """
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:  # which names the temporary file, or none
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _replace(path: Path, data: bytes) -> None:
    with _temporary_in(path.parent) as temporary, temporary.open("xb") as file:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            old, new = path.stat(), temporary.stat()
            temporary.chmod(stat.S_IMODE(old.st_mode))
            if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
                os.chown(temporary, old.st_uid, old.st_gid)
        file.write(data)
        file.flush()
        os.fsync(file)
        file.close()
        os.replace(temporary, path)


@contextlib.contextmanager
def _temporary_in(folder: Path) -> Iterator[Path]:
    """A new name, with a lock beside it that says that its writer is alive."""
    from filelock import FileLock  # slow to import, and most processes only read

    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    lock = folder / _LOCK.format(uuid.uuid4().hex)
    with contextlib.ExitStack() as held:
        held.callback(_remove, lock)
        lock.touch()  # FileLock would wait for ever in a folder that takes no files, such as /proc
        with contextlib.suppress(NotImplementedError):  # some clusters' file systems have no locks
            held.enter_context(FileLock(lock))
        yield lock.with_suffix(".tmp")


def remove_abandoned(folder: Path) -> None:
    """Delete the temporary files of writers that were killed."""
    from filelock import FileLock

    for lock in folder.glob(_LOCK.format("*")):
        with contextlib.suppress(OSError, NotImplementedError), FileLock(lock, timeout=0):
            _remove(lock)


def _remove(lock: Path) -> None:
    for path in (lock.with_suffix(".tmp"), lock):
        with contextlib.suppress(OSError):
            path.unlink()


def require_room(folder: Path, size: int = 4096) -> None:
    """Raises ``OSError`` unless so many bytes can be stored. An empty file nearly always can."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(size))
    except OSError as error:
        raise type(error)(f"cannot write to {folder} ({error.strerror})") from None
