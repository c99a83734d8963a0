"""Named arrays in safetensors files, and checking them against the Tensors that will hold them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbops.autodiff.tensor import Tensor
from nbops.errors import import_extra
from nbops.ir.dtypes import is_float
from nbops.ir.execution import to_array
from nbops.runtime.devices import CPU
from nbops.runtime.store import write_atomically

Source = str | os.PathLike[str]

_VERSION_KEY, _VERSION = "nbops_format", "1"
_FILE_NAME = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz")
_PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's two formats


def save(path: Source, arrays: Mapping[str, Any]) -> None:
    """Write arrays or Tensors by name. If that fails, a file already at ``path`` is kept."""
    # safetensors would write a strided array's memory as it lies, in the wrong order.
    dense = {name: np.asarray(on_host(array), order="C") for name, array in arrays.items()}
    metadata = {"format": "pt", _VERSION_KEY: _VERSION}  # "pt": the layouts are PyTorch's
    data = import_extra("safetensors.numpy", "models").save(dense, metadata)
    write_atomically(Path(path).expanduser(), data)


def load(source: Source) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file, of a folder's ``model.safetensors``, or of a hub model."""
    import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)

    safetensors, path = import_extra("safetensors", "models"), _locate(source)
    with path.open("rb") as raw:
        is_pickle = raw.read(4) in _PICKLE_SIGNATURES
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, _VERSION)
            if version != _VERSION:
                raise ValueError(f"{path} has format {version!r}; this nbops reads {_VERSION}")
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        if is_pickle:
            raise ValueError(
                f"{path} is a zip or pickle file, which nbops does not open; write the state dict "
                "with safetensors.torch.save_file"
            ) from None
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{path} holds a type that NumPy lacks: {error}") from None


def _locate(source: Source) -> Path:
    path = Path(source).expanduser()
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    if path.exists() or not is_name or path.suffix in _FILE_SUFFIXES:
        return path / _FILE_NAME if path.is_dir() else path
    hub = import_extra("huggingface_hub", "models")
    try:
        return Path(hub.hf_hub_download(source, _FILE_NAME))
    except Exception as error:  # the client's exception types change with its version
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{source} is not a file, and the hub did not give a {_FILE_NAME} for it: {cause}"
        ) from error


def on_host(array: Any) -> np.ndarray:
    return array.numpy() if isinstance(array, Tensor) else CPU.to_numpy(to_array(array))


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
