"""Which device, and which stream, a user's kernel runs on."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from nbops.runtime.arrays import has_own_stream, stream_of
from nbops.runtime.devices import CPU, Device, get_device, has_gpu
from nbops.runtime.devices.base import ACTIVE_EMULATOR
from nbops.runtime.devices.cuda_device import on_stream

_CURRENT_STREAM = contextlib.nullcontext()


def device_for(named: str | None, homes: set[Device]) -> Device:
    """The device named, else that of the arrays, else that of the running op, else the best."""
    homes = homes - {CPU}
    if len(homes) > 1:
        listed = " and ".join(sorted(home.name for home in homes))
        raise ValueError(f"a kernel's arrays must be on one device, got {listed}")
    home = homes.pop() if homes else None
    if named is None:
        return home or ACTIVE_EMULATOR.get() or get_device(_best_device())
    if named == "cuda" and home is not None and home.name.startswith("cuda"):
        return home
    return get_device(named)


@functools.cache
def _best_device() -> str:
    if has_gpu():
        gpu: Any = get_device("cuda")
        print(f"nbops: kernels run on the GPU ({gpu.spec.name})", file=sys.stderr)
        return "cuda"
    get_device("emulator")  # or else say what to install
    print("nbops: no GPU, so kernels run on the emulator, with every check on", file=sys.stderr)
    return "emulator"


def stream_of_arguments(args: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """PyTorch's current stream, if it owns one of the arguments."""
    if torch := sys.modules.get("torch"):
        for argument in args:
            if isinstance(argument, torch.Tensor) and has_own_stream(argument):
                return stream_of(argument)
    return _CURRENT_STREAM


def named_stream(stream: Any, device: Device) -> contextlib.AbstractContextManager[Any]:
    """Makes a handle, or CuPy's, PyTorch's or Numba's stream, current. The emulator has none."""
    if stream is None or (type(stream) is int and stream == 0):
        return _CURRENT_STREAM
    if type(stream) is int:
        protocol = 0, stream
        stream = SimpleNamespace(__cuda_stream__=lambda: protocol)
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"stream must be a CUDA stream, its handle or 0, got {stream!r}")
    if not device.name.startswith("cuda"):
        return _CURRENT_STREAM
    return on_stream(device.xp.cuda.Stream.from_external(stream))
