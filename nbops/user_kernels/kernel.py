"""``nbops.kernel``: a user's kernel that launches on a GPU or on the emulator."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from nbops.runtime.devices.gpu import GpuDevice, Launch, Launcher
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.toolchain.compiler import accept_signatures_without_gpu
from nbops.user_kernels import placement
from nbops.user_kernels.arguments import arrays_among
from nbops.user_kernels.inspection import Inspection, inspect_launch
from nbops.user_kernels.languages.cuda_cpp import CudaCppSource
from nbops.user_kernels.languages.numba_cuda import NumbaSource, is_signature
from nbops.user_kernels.languages.source import LaunchShape, Source, Variant
from nbops.user_kernels.languages.triton_jit import TritonSource
from nbops.user_kernels.launcher import prepare

Function = Callable[..., None]

_REMEMBERED_LAUNCHES = 256
_FORALL_THREADS = 256

# Python looks up ``nbops.kernel`` before it applies a ``cuda.jit`` that stands below it.
with contextlib.suppress(ImportError):  # a launch says what to install
    accept_signatures_without_gpu()


class UserKernel:
    """A function under ``nbops.kernel``. Launch it as ``k[grid, block](*args)``."""

    __name__: str
    __wrapped__: Function

    def __init__(self, function: Any, device: str | None, strict: bool = False) -> None:
        self._source = _source_of(function)
        functools.update_wrapper(self, function, updated=())
        self.__name__ = self._source.name
        self._device, self._strict = device, strict
        self._prepared = functools.lru_cache(_REMEMBERED_LAUNCHES)(self._prepare)
        self._last_shape: Any = None

    def __repr__(self) -> str:
        return f"<nbops kernel {self.__name__}>"

    @property
    def device(self) -> str:
        """Where a launch on NumPy arrays would run now."""
        return placement.device_for(self._device, set()).name

    def __call__(self, *args: Any, **keywords: Any) -> None:
        raise TypeError(f"a kernel needs a grid and a block: {self.__name__}[grid, block](...)")

    def __getitem__(self, configuration: Any) -> "ConfiguredKernel":
        return ConfiguredKernel(self, *self._source.configure(configuration))

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Function:
        """Configure a 1-D launch of at least ``ntasks`` threads, ``tpb`` a block, as in Numba."""
        if ntasks == 0:
            return lambda *args: None
        threads = tpb or _FORALL_THREADS
        return self[-(-ntasks // threads), threads, stream, sharedmem]

    def inspect(self, /, *args: Any, arch: str = "sm_90", **keywords: Any) -> Inspection:
        """Resources and slow lines on ``arch``, found with no GPU and on copies of the arrays.

        The launch is taken to be like the last one. Name another as ``k[grid, block].inspect``.
        """
        return self._inspect(self._last_shape, args, keywords, arch)

    def _inspect(
        self, shape: Any, args: Sequence[Any], keywords: Mapping[str, Any], arch: str
    ) -> Inspection:
        spec = target_spec(arch)
        shape, arguments, settings, _ = self._source.bind(shape, args, keywords)

        def launch_with(shape: LaunchShape) -> Launch:
            return self._source.launch(Variant(shape, arguments.described, settings), spec.arch)

        return inspect_launch(launch_with, spec, shape, arguments)

    def _prepare(self, device: GpuDevice, *parts: Any) -> Launcher:
        variant = Variant(*parts)
        shipped = functools.partial(self._source.launch, variant, device.spec.arch)
        checked = functools.partial(shipped, True) if self._source.has_checked_build else None
        return prepare(shipped, checked, [*arrays_among(variant.described)], device, self._strict)


class ConfiguredKernel:
    """A kernel with its grid, block, stream and dynamic shared memory."""

    __slots__ = ("_kernel", "_shape", "_stream")

    def __init__(self, kernel: UserKernel, shape: Any, stream: Any) -> None:
        self._kernel, self._shape, self._stream = kernel, shape, stream

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        kernel = self._kernel
        kernel._last_shape = self._shape
        with placement.stream_of_arguments((*args, *keywords.values()) if keywords else args):
            shape, arguments, settings, afterwards = kernel._source.bind(
                self._shape, args, keywords
            )
            device: Any = placement.device_for(kernel._device, arguments.homes)
            if 0 in shape.grid:  # Triton allows that
                return
            launch = kernel._prepared(device, shape, arguments.described, settings)
            with device.activate(), placement.named_stream(self._stream, device):
                launch(arguments.arrays)
        for finish in afterwards:
            finish()

    def inspect(self, /, *args: Any, arch: str = "sm_90", **keywords: Any) -> Inspection:
        """``UserKernel.inspect`` for this grid and block."""
        return self._kernel._inspect(self._shape, args, keywords, arch)


def _source_of(function: Any) -> Source:
    """Triton and CuPy are slow to import, and whoever has one of their kernels has done so."""
    triton, cupy = sys.modules.get("triton"), sys.modules.get("cupy")
    if triton and isinstance(function, triton.KernelInterface):
        return TritonSource(function)
    if cupy and isinstance(function, cupy.RawKernel):
        return CudaCppSource(function)
    return NumbaSource(function)


@overload
def kernel(function: Any, device: str | None = None, *, strict: bool = False) -> UserKernel: ...
@overload
def kernel(*, device: str | None = None, strict: bool = False) -> Callable[[Any], UserKernel]: ...
def kernel(function: Any = None, device: str | None = None, *, strict: bool = False) -> Any:
    """Make a kernel launchable as ``k[grid, block]``, with a GPU or without.

    It is a numba.cuda function, plain or under ``cuda.jit``; a ``cupy.RawKernel``; or a
    ``triton.jit`` function, which is launched as ``k[grid](*args, **constexprs)``.

    It runs where its arrays are. NumPy arrays go to the GPU if there is one, and otherwise to the
    emulator, which raises ``KernelFault`` for a race or a bad address. ``device="emulator"`` asks
    for those checks anywhere. An index past one axis that stays inside its array is a warning
    there, or with ``strict`` a fault. Also a decorator, with or without these options and a
    signature like ``cuda.jit``'s.
    """
    if device is not None and not str(device).startswith(("cuda", "emulator")):
        raise ValueError(f"a kernel runs on device 'cuda' or 'emulator', got {device!r}")
    if function is None:
        return functools.partial(kernel, device=device, strict=strict)
    if is_signature(function):
        from numba import cuda

        return lambda plain: UserKernel(cuda.jit(function)(plain), device, strict)
    if isinstance(function, UserKernel):
        function, strict = function.__wrapped__, strict or function._strict
    return UserKernel(function, device, strict)
