"""A ``triton.jit`` function. Triton's own binder specialises it, as it would for a GPU."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops.dtypes import as_dtype
from nbops.errors import CompileError
from nbops.runtime.arrays import as_array, is_array
from nbops.runtime.devices.gpu import Launch
from nbops.runtime.devices.storage import address_of
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels.arguments import Arguments, Pointer
from nbops.user_kernels.languages.source import (
    Call,
    LaunchShape,
    Source,
    Variant,
    extents,
    parameters_of,
)

_KINDS = {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}


class _Tensor:
    """What Triton's binder reads of one."""

    def __init__(self, given: Any, name: str) -> None:
        array = as_array(given, name)
        self.given, self.dtype, self._address = given, array.dtype, address_of(array)

    def data_ptr(self) -> int:
        return self._address


class _Settings(NamedTuple):
    specialization: tuple[Any, ...]  # for each parameter, a type and a hint or a constant
    options: tuple[tuple[str, Any], ...]
    spelled: str  # as 1, 1.0 and True are equal


class TritonSource(Source):
    def __init__(self, function: Any) -> None:
        from triton.compiler import make_backend
        from triton.runtime.jit import JITFunction, create_function_from_signature

        if not isinstance(function, JITFunction):
            raise TypeError(
                f"nbops.kernel takes the triton.jit function, not a {type(function).__name__}: "
                "pass its .fn and one config's keywords, and leave TRITON_INTERPRET unset"
            )
        self._function, self.name = function, function.__name__
        signature, backend = function.signature, make_backend(_target("sm_80"))
        self._binder = create_function_from_signature(signature, function.params, backend)
        self._compiled = functools.cache(self._compile)

    def configure(self, configuration: Any) -> tuple[Any, Any]:
        return configuration, 0

    def bind(self, grid: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        if grid is None:
            raise TypeError(f"name the grid of a Triton kernel: {self.name}[grid].inspect(...)")
        names = [*self._function.arg_names, *[""] * len(args)]
        positional = map(_for_binder, args, names)
        named = {name: _for_binder(value, name) for name, value in keywords.items()}
        try:
            bound, specialization, options = self._binder(*positional, **named)
        except TypeError as error:
            raise TypeError(str(error).replace("dynamic_func()", f"kernel {self.name}")) from None
        if callable(grid):
            grid = grid({name: getattr(value, "given", value) for name, value in bound.items()})
        kinds = (kind for kind, _ in specialization)
        passed = dict(
            pair for row in zip(bound, bound.values(), kinds, strict=True) for pair in _passed(*row)
        )
        settings = tuple(specialization), tuple(sorted(options.items()))
        shape = LaunchShape(extents(grid, "grid", least=0), ())
        arguments = Arguments([*passed.values()], [*passed])
        return shape, arguments, _Settings(*settings, repr(settings)), ()

    def launch(self, variant: Variant, arch: str, checked: bool = False) -> Launch:
        shape, described, settings = variant
        code, needs = self._compiled(settings, arch)
        grid, parameters = (
            (shape.grid[0] * needs.num_ctas, *shape.grid[1:]),
            parameters_of(described),
        )
        scratch = (0,) * (len(code.parameters) - len(parameters))
        return Launch(code, grid, (32 * needs.num_warps,), needs.shared, parameters + scratch)

    def _compile(self, settings: _Settings, arch: str) -> tuple[Code, Any]:
        import triton
        from triton.compiler import ASTSource, make_backend
        from triton.experimental.gluon._runtime import GluonASTSource

        function, target = self._function, _target(arch)
        constants = dict(
            zip(function.arg_names, (x for _, x in settings.specialization), strict=True)
        )
        keywords = {"debug": function.debug, **dict(settings.options)}
        try:
            options, *described = function._pack_args(
                make_backend(target), keywords, constants, settings.specialization, None
            )
        except KeyError as error:
            raise TypeError(f"kernel {self.name}: {error.args[0]}") from None
        kind = GluonASTSource if function.is_gluon() else ASTSource
        try:
            compiled = triton.compile(kind(function, *described), target, vars(options))
        except triton.TritonError as error:
            raise CompileError(
                f"kernel {self.name} does not compile for {arch}:\n{error}"
            ) from error
        if compiled.metadata.global_scratch_size:
            raise CompileError(
                f"kernel {self.name} makes tensor descriptors, which is not supported"
            )
        ptx = compiled.asm["ptx"]
        own_arch = re.findall(r"\.target (\w+)", ptx)[0]
        return Code(compiled.metadata.name, own_arch, ptx), compiled.metadata


def _target(arch: str) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)


def _for_binder(value: Any, name: str) -> Any:
    if isinstance(value, tuple):
        parts = [_for_binder(part, name) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, np.generic):
        return value.item()
    return _Tensor(value, name) if is_array(value) else value


def _passed(name: str, value: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    """The kernel's parameters that come of one argument. A constant gives none."""
    if isinstance(kind, tuple):
        for position, pair in enumerate(zip(value, kind, strict=True)):
            yield from _passed(f"{name}[{position}]", *pair)
    elif kind.startswith("*"):
        yield name, Pointer(value.given)
    elif scalar := re.fullmatch(r"(i|u|fp|bf)(\d+)", kind):
        dtype = "bool" if scalar[2] == "1" else _KINDS[scalar[1]] + scalar[2]
        yield name, (as_dtype(dtype) if scalar[1] == "bf" else np.dtype(dtype)).type(value)
    elif kind != "constexpr":
        raise TypeError(f"{name} is a {type(value).__name__}, which nbops cannot pass to Triton")
