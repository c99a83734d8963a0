"""A numba.cuda function: its arguments' types, and its PTX for them through the disk cache."""

import enum
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from nbops.runtime.arrays import is_array
from nbops.runtime.cache.fingerprint import compiled_fingerprint
from nbops.runtime.devices.gpu import Launch
from nbops.runtime.toolchain.code import Code, cached_code
from nbops.runtime.toolchain.compiler import require_supported_numba
from nbops.user_kernels.arguments import Arguments, Description, Pointer, Typed, as_typed
from nbops.user_kernels.languages import tiled_launch
from nbops.user_kernels.languages.source import Call, LaunchShape, Source, Variant, parameters_of


class NumbaSource(Source):
    has_checked_build = True

    def __init__(self, function: Any) -> None:
        self._function, self._plain = function, getattr(function, "py_func", function)
        self._options: Mapping[str, Any] = getattr(function, "targetoptions", {})  # cuda.jit's
        self._extensions = self._options.get("extensions")
        self._require_kernel()
        self.name = function.__name__
        self._signature = inspect.signature(self._plain)
        self._names = tuple(self._signature.parameters)
        self._declared: list[tuple[Any, ...]] = []
        if hasattr(function, "compile_device"):
            from nbops.runtime.toolchain.numba_internals import declared_signatures

            self._declared = declared_signatures(function)
        # An IntEnum passes as a plain integer, which every operation takes, if that will do.
        self._reads_values = "value" in self._plain.__code__.co_names
        self._codes: dict[Any, Code] = {}

    def _require_kernel(self) -> None:
        if not isinstance(plain := self._plain, FunctionType):
            kinds = "a Python or a cuda.jit function, a triton.jit one or a cupy.RawKernel"
            raise TypeError(f"nbops.kernel takes {kinds}, got {self._function!r}")
        if self._options.get("device"):
            raise TypeError(f"{plain.__name__} is a device function; call it from a kernel")
        for parameter in inspect.signature(plain).parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                found = f"{plain.__name__} has {parameter}"
                raise TypeError(f"a kernel's parameters are positional; {found}")

    def bind(self, shape: LaunchShape, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        if keywords:
            self.refuse(keywords)
        if len(args) != len(self._names):
            try:
                bound = self._signature.bind(*args)
            except TypeError as error:
                raise TypeError(f"kernel {self.name}{self._signature}: {error}") from None
            bound.apply_defaults()
            args = bound.args
        afterwards: list[Callable[[], Any]] = []
        if self._declared:
            args = _as_declared(args, self._declared)
        if self._reads_values:
            args = [as_typed(x) if isinstance(x, enum.Enum) else x for x in args]
        if extensions := self._extensions:
            args = [_extended(value, extensions, afterwards) for value in args]
        return shape, Arguments(args, self._names), (), afterwards

    def launch(self, variant: Variant, arch: str, checked: bool = False) -> Launch:
        shape, described, _ = variant
        key = arch, checked, *(argument.kind for argument in described)
        for block in (None, shape.block):  # only code with tiles is compiled for each block
            if (key, block) not in self._codes:
                target = tiled_launch.Target(shape.block, arch)
                self._codes[key, block] = self._compile(described, target, checked, block)
            if tiled_launch.suits(code := self._codes[key, block], shape.block):
                break
        return tiled_launch.completed(Launch(code, *shape, parameters_of(described)), described)

    def _compile(
        self,
        arguments: Sequence[Description],
        target: tiled_launch.Target,
        checked: bool,
        block: tuple[int, ...] | None,
    ) -> Code:
        arch = target.arch
        name = re.sub(r"\W", "_", self.name, flags=re.ASCII).lstrip("_0123456789").rstrip("_")
        name = name or "kernel"

        def generate() -> str:
            if checked:
                require_supported_numba()
            from nbops.runtime.toolchain.user_compiler import compile_user_kernel

            signature = [argument.numba_type() for argument in arguments]
            given = name, self._plain, signature, arch, self._options, checked
            return tiled_launch.compiled_for(target, lambda: compile_user_kernel(*given))

        # No key covers the headers that linked source includes, or an extension's types.
        if self._options.get("link") or self._extensions:
            return Code(name, arch, generate())
        identity = [
            compiled_fingerprint(self._function),
            repr([argument.kind for argument in arguments]),
            {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")},
            checked,
            block,
        ]
        return cached_code(name, arch, identity, generate)


def is_signature(given: Any) -> bool:
    """Whether it is what ``cuda.jit`` takes before a function: a signature, or a list of them."""
    if isinstance(given, str):
        return "(" in given
    return isinstance(given, list | tuple) or hasattr(given, "return_type")


def _as_declared(args: Sequence[Any], signatures: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """Numbers and pointers in the types of a ``cuda.jit`` signature that fits the arrays."""

    def fits(value: Any, kind: Any) -> bool:
        dtype = str(getattr(getattr(value, "value", value), "dtype", ""))  # through cuda.In
        return not hasattr(kind, "ndim") or dtype.endswith(str(kind.dtype))

    for signature in signatures:
        if all(map(fits, args, signature)):
            return list(map(_converted, args, signature))
    return args


def _converted(value: Any, kind: Any) -> Any:
    from numba.cuda import types

    if isinstance(kind, types.CPointer):
        return Typed(kind, Pointer(value) if is_array(value) else value)
    if isinstance(kind, types.Number | types.Boolean) and isinstance(
        value, int | float | np.number
    ):
        return np.dtype(str(kind)).type(value)
    return value


def _extended(value: Any, extensions: Sequence[Any], afterwards: list[Any]) -> Any:
    """An argument as ``cuda.jit``'s extensions pass it, which may ask for work afterwards."""
    from numba.cuda.typing.typeof import typeof

    kind = passed_as = typeof(value)
    passed = value
    for extension in reversed(extensions):
        passed_as, passed = extension.prepare_args(passed_as, passed, stream=0, retr=afterwards)
    return value if passed is value else Typed(kind, _converted(passed, passed_as))
