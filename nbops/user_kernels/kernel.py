"""``nbops.kernel``: a numba.cuda function that launches on a GPU or on the emulator."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, overload

import numpy as np

from nbops.runtime.devices.gpu import GpuDevice, Launcher
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels import placement
from nbops.user_kernels.arguments import Arguments, Description
from nbops.user_kernels.compilation import code_for, options_of
from nbops.user_kernels.inspection import Inspection, inspect_code
from nbops.user_kernels.launcher import LaunchShape, prepare

Function = Callable[..., None]

_REMEMBERED_LAUNCHES = 256
_FORALL_THREADS = 256


class UserKernel:
    """A function under ``nbops.kernel``. Launch it as ``k[grid, block](*args)``."""

    __name__: str
    __wrapped__: Function

    def __init__(self, function: Function, device: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._device = device
        self._signature = inspect.signature(getattr(function, "py_func", function))
        self._names = tuple(self._signature.parameters)
        self._codes: dict[Any, Code] = {}
        self._prepared = functools.lru_cache(_REMEMBERED_LAUNCHES)(self._prepare)
        self._last_shape: LaunchShape | None = None

    def __repr__(self) -> str:
        return f"<nbops kernel {self.__name__}>"

    @property
    def device(self) -> str:
        """Where a launch on NumPy arrays would run now."""
        return placement.device_for(self._device, set()).name

    def __call__(self, *args: Any) -> None:
        raise TypeError(f"a kernel needs a grid and a block: {self.__name__}[grid, block](...)")

    def __getitem__(self, configuration: tuple[Any, ...]) -> "ConfiguredKernel":
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError(
                f"launch as {self.__name__}[grid, block] or [grid, block, stream, shared_bytes], "
                f"got {configuration!r}"
            )
        grid, block, stream, shared_bytes = (*configuration, 0, 0)[:4]
        if operator.index(shared_bytes) < 0:
            raise ValueError(f"shared_bytes must not be negative, got {shared_bytes}")
        shape = LaunchShape(_extents(grid, "grid"), _extents(block, "block"), int(shared_bytes))
        return ConfiguredKernel(self, shape, stream)

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Function:
        """Configure a 1-D launch of at least ``ntasks`` threads, ``tpb`` a block, as in Numba."""
        if ntasks == 0:
            return lambda *args: None
        threads = tpb or _FORALL_THREADS
        return self[-(-ntasks // threads), threads, stream, sharedmem]

    def inspect(self, *args: Any, arch: str = "sm_90") -> Inspection:
        """Resources and slow lines on ``arch``, found with no GPU and on copies of the arrays.

        The launch is taken to be like the last one. Name another as ``k[grid, block].inspect``.
        """
        return self._inspect(self._last_shape, args, arch)

    def _inspect(self, shape: LaunchShape | None, args: Sequence[Any], arch: str) -> Inspection:
        spec, arguments = target_spec(arch), self._bind(args)
        return inspect_code(self._code(arguments.described, spec.arch), spec, shape, arguments)

    def _bind(self, args: Sequence[Any]) -> Arguments:
        if len(args) != len(self._names):
            try:
                bound = self._signature.bind(*args)
            except TypeError as error:
                raise TypeError(f"kernel {self.__name__}{self._signature}: {error}") from None
            bound.apply_defaults()
            args = bound.args
        if not getattr(self.__wrapped__, "_can_compile", True):
            args = _as_declared(args, self.__wrapped__.signatures)  # type: ignore[attr-defined]
        return Arguments(args, self._names)

    def _code(self, described: tuple[Description, ...], arch: str) -> Code:
        key = arch, *(argument.kind for argument in described)
        if key not in self._codes:
            self._codes[key] = code_for(self.__wrapped__, described, arch)
        return self._codes[key]

    def _prepare(
        self, device: GpuDevice, shape: LaunchShape, described: tuple[Description, ...]
    ) -> Launcher:
        return prepare(self._code(described, device.spec.arch), shape, described, device)


class ConfiguredKernel:
    """A kernel with its grid, block, stream and dynamic shared memory."""

    __slots__ = ("_kernel", "_shape", "_stream")

    def __init__(self, kernel: UserKernel, shape: LaunchShape, stream: Any) -> None:
        self._kernel, self._shape, self._stream = kernel, shape, stream

    def __call__(self, *args: Any) -> None:
        kernel = self._kernel
        kernel._last_shape = self._shape
        with placement.stream_of_arguments(args):
            arguments = kernel._bind(args)
            device: Any = placement.device_for(kernel._device, arguments.homes)
            launch = kernel._prepared(device, self._shape, arguments.described)
            with device.activate(), placement.named_stream(self._stream, device):
                launch(arguments.arrays)

    def inspect(self, *args: Any, arch: str = "sm_90") -> Inspection:
        """``UserKernel.inspect`` for this grid and block."""
        return self._kernel._inspect(self._shape, args, arch)


def _extents(given: Any, name: str) -> tuple[int, ...]:
    if type(given) is int and given > 0:
        return (given,)
    try:
        extents = tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a tuple of them, got {given!r}") from None
    if not 1 <= len(extents) <= 3 or min(extents) < 1:
        raise ValueError(f"{name} must be one to three positive sizes, got {given!r}")
    return extents


def _as_declared(args: Sequence[Any], signatures: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Python's numbers in the types of a ``cuda.jit`` signature that fits the arrays."""

    def fits(value: Any, kind: Any) -> bool:
        dtype = str(getattr(value, "dtype", ""))
        return not hasattr(kind, "ndim") or dtype.endswith(str(kind.dtype))

    for signature in signatures:
        if all(map(fits, args, signature)):
            return [
                np.dtype(str(kind)).type(value) if type(value) in (int, float) else value
                for value, kind in zip(args, signature, strict=True)
            ]
    return args


@overload
def kernel(function: Function, device: str | None = None) -> UserKernel: ...
@overload
def kernel(*, device: str | None = None) -> Callable[[Function], UserKernel]: ...
def kernel(function: Function | None = None, device: str | None = None) -> Any:
    """Make a numba.cuda function, plain or under ``cuda.jit``, launchable as ``k[grid, block]``.

    It runs where its arrays are. NumPy arrays go to the GPU if there is one, and otherwise to the
    emulator, which raises ``KernelFault`` for a race or a bad address. ``device="emulator"`` asks
    for those checks anywhere. Also a decorator, with or without ``device=``.
    """
    if device is not None and not str(device).startswith(("cuda", "emulator")):
        raise ValueError(f"a kernel runs on device 'cuda' or 'emulator', got {device!r}")
    if function is None:
        return functools.partial(kernel, device=device)
    if isinstance(function, UserKernel):
        function = function.__wrapped__
    _require_kernel(function)
    return UserKernel(function, device)


def _require_kernel(function: Function) -> None:
    plain = getattr(function, "py_func", function)
    if not isinstance(plain, FunctionType):
        raise TypeError(f"nbops.kernel takes a Python or a cuda.jit function, got {function!r}")
    if options_of(function).get("device"):
        raise TypeError(f"{plain.__name__} is a device function; call it from a kernel")
    if options_of(function).get("extensions"):
        raise ValueError(f"{plain.__name__} has argument extensions, which nbops does not run")
    for parameter in inspect.signature(plain).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            found = f"{plain.__name__} has {parameter}"
            raise TypeError(f"a kernel's parameters are positional; {found}")
