"""Saving and loading checkpoints as safetensors files, and checking that they fit a model."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff.tensor import Tensor
from nbops.dtypes import is_float
from nbops.errors import import_extra
from nbops.ir.execution import to_array
from nbops.runtime.cache.files import parse_json, read_at_most, write_atomically
from nbops.runtime.devices import CPU

Source = str | os.PathLike[str]
Fetch = Callable[[str], Path]

_VERSION_KEY, _VERSION = "nbops_format", "1"
_FILE_NAMES = ("model.safetensors", "model.safetensors.index.json")
_LARGEST_INDEX = 64 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_FILE_SUFFIXES = (".safetensors", ".json", ".npz", *_PICKLE_SUFFIXES)
_PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's two formats
_NO_PICKLE = "which nbops does not open; write the state dict with safetensors.torch.save_file"
_LFS_POINTER = b"version https://git-lfs"


class Checkpoint(NamedTuple):
    """The contents of a safetensors file."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    @property
    def tied(self) -> dict[str, np.ndarray]:
        """Tied weights: the further names of shared arrays, which writers put in the metadata."""
        notes = {name: kept for name, kept in self.metadata.items() if isinstance(kept, str)}
        return {name: self.arrays[kept] for name, kept in notes.items() if kept in self.arrays}


def save(path: Source, arrays: Mapping[str, Any]) -> None:
    """Save arrays or Tensors by name, as safetensors. If that fails, the old file is kept."""
    # safetensors would write a strided array's memory as it lies, in the wrong order.
    dense = {name: np.asarray(on_host(array), order="C") for name, array in arrays.items()}
    metadata = {"format": "pt", _VERSION_KEY: _VERSION}  # "pt": the layouts are PyTorch's
    data = import_extra("safetensors.numpy", "models").save(dense, metadata)
    write_atomically(Path(path).expanduser(), data)


def load(source: Source) -> dict[str, np.ndarray]:
    """Load the arrays of a safetensors file, an index of shards, a folder or a hub model."""
    return read(source).arrays


def read(source: Source) -> Checkpoint:
    path, fetch = _locate(source)
    return _read_shards(path, fetch) if path.suffix.lower() == ".json" else _read_file(path)


def _read_file(path: Path) -> Checkpoint:
    import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)

    safetensors = import_extra("safetensors", "models")
    with path.open("rb") as raw:
        start = raw.read(len(_LFS_POINTER))
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get(_VERSION_KEY, _VERSION)
            if version != _VERSION:
                raise ValueError(f"{path} has format {version!r}; this nbops reads {_VERSION}")
            return Checkpoint({name: file.get_tensor(name) for name in file.keys()}, metadata)  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise _foreign(path, start, f"is not a whole safetensors file: {error}") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{path} holds a type that NumPy lacks: {error}") from None


def _read_shards(index: Path, fetch: Fetch) -> Checkpoint:
    data = read_at_most(index, _LARGEST_INDEX)
    try:
        document = parse_json(data)
        shard_of, metadata = dict(document["weight_map"]), dict(document.get("metadata") or {})
        shards = {shard: Path(shard) for shard in shard_of.values()}
    except (ValueError, KeyError, TypeError) as error:
        reason = f"is not an index of shards, with a weight_map from names to files: {error}"
        raise _foreign(index, data, reason) from None
    parts = {}
    for shard, path in shards.items():
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{index} names {shard}, which is outside its folder")
        parts[shard] = _read_file(fetch(shard))
        metadata |= parts[shard].metadata
    for name, shard in shard_of.items():
        if name not in parts[shard].arrays:
            raise ValueError(f"{index} says that {name} is in {shard}, which lacks it")
    return Checkpoint(
        {name: parts[shard].arrays[name] for name, shard in shard_of.items()}, metadata
    )


def _foreign(path: Path, start: bytes, otherwise: str) -> ValueError:
    """An error that names what a file is, where its first bytes or its name tell."""
    if start.startswith(_LFS_POINTER):
        return ValueError(f"{path} is a Git LFS pointer, not the file itself; run git lfs pull")
    if start.startswith(_PICKLE_SIGNATURES) or path.suffix in _PICKLE_SUFFIXES:
        return ValueError(f"{path} is a zip or pickle file by its start or its name, {_NO_PICKLE}")
    return ValueError(f"{path} {otherwise}")


def _locate(source: Source) -> tuple[Path, Fetch]:
    """The file or the index, and how to get the files beside it."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path), path.joinpath
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    if path.exists() or not is_name or path.suffix in _FILE_SUFFIXES:
        return path, path.parent.joinpath
    hub = import_extra("huggingface_hub", "models")

    def download(name: str, *alternatives: str) -> Path:
        try:
            return Path(hub.hf_hub_download(source, name))
        except Exception as error:  # the client's exception types change with its version
            cause = str(error).strip().partition("\n")[0]
            if alternatives and isinstance(error, hub.errors.EntryNotFoundError):
                with contextlib.suppress(FileNotFoundError):
                    return download(*alternatives)
                cause += f" (nor is there an index; a .bin would be a pickle, {_NO_PICKLE})"
            raise FileNotFoundError(
                f"{source} is not a file, and the hub did not give a {name} for it: {cause}"
            ) from error

    return download(*_FILE_NAMES), download


def _in_folder(folder: Path) -> Path:
    for name in _FILE_NAMES:
        if (folder / name).exists():
            return folder / name
    pickles = sorted(path.name for path in folder.iterdir() if path.suffix in _PICKLE_SUFFIXES)
    found = f"; {pickles[0]} is a pickle file, {_NO_PICKLE}" if pickles else ""
    raise FileNotFoundError(f"{folder} has no {' or '.join(_FILE_NAMES)}{found}")


def on_host(array: Any) -> np.ndarray:
    return array.numpy() if isinstance(array, Tensor) else CPU.to_numpy(to_array(array))


def are_equal(first: Any, second: Any) -> bool:
    return np.array_equal(on_host(first), on_host(second), equal_nan=True)


def check_fit(expected: Mapping[str, Any], given: Mapping[str, Any], what: str) -> None:
    """Raise an error that lists every name which is missing, unexpected or of the wrong kind."""
    shared = [(name, given[name], expected[name]) for name in expected if name in given]
    problems = {
        "missing": [name for name in expected if name not in given],
        "unexpected": [str(name) for name in given if name not in expected],
        "misshapen": [
            f"{name} is {tuple(found.shape)}, not {wanted.shape}"
            for name, found, wanted in shared
            if tuple(found.shape) != wanted.shape
        ],
        "not floating-point": [
            name for name, found, wanted in shared if is_float(wanted.dtype) > is_float(found.dtype)
        ],
    }
    lines = [f"\n  {kind}: {'; '.join(names)}" for kind, names in problems.items() if names]
    if lines:
        raise ValueError(f"{what}:{''.join(lines)}")


def restore(tensors: Mapping[str, Tensor], arrays: Mapping[str, Any], what: str) -> None:
    """Give each Tensor a copy of its array, in its own dtype and layout: all of them, or none."""
    given = {name: on_host(array) for name, array in arrays.items()}
    check_fit(tensors, given, f"the arrays do not fit {what}, which is unchanged")
    copies = {name: stored(given[name], x.dtype, x._device) for name, x in tensors.items()}
    for name, tensor in tensors.items():
        tensor._data = copies[name]


def stored(array: np.ndarray, dtype: np.dtype, device: Any) -> Any:
    """A copy on the device. A filter is laid out channels-last, as the kernels read it."""
    if array.ndim != 4:
        return device.asarray(np.array(array, dtype, order="C"))
    channels_last = np.array(array.transpose(0, 2, 3, 1), dtype, order="C")
    return device.asarray(channels_last).transpose(0, 3, 1, 2)
