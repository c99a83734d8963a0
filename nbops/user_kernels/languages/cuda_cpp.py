"""A ``cupy.RawKernel``. NVRTC compiles its source, which takes no driver."""

import functools
import linecache
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbops.errors import import_extra
from nbops.runtime.arrays import is_array
from nbops.runtime.devices.gpu import Argument, Launch
from nbops.runtime.toolchain.code import Code, Parameter
from nbops.runtime.toolchain.cuda_cpp import compile_cuda_cpp
from nbops.user_kernels.arguments import Arguments, ArrayArgument, Pointer
from nbops.user_kernels.languages.source import Call, LaunchShape, Source, Variant, parameters_of


class CudaCppSource(Source):
    def __init__(self, kernel: Any) -> None:
        self.name, self._text, self._options = kernel.name, kernel.code, tuple(kernel.options)
        if not self._text:
            raise TypeError(f"the RawKernel {self.name} has no source, only machine code")
        self._file = f"<{re.sub(r'[^A-Za-z0-9_]', '_', self.name)}>"
        self._names = _parameter_names(self._text, self.name)
        self._compiled = functools.cache(self._compile)

    def bind(self, shape: LaunchShape, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        if keywords:
            self.refuse(keywords)
        linecache.cache[self._file] = (0, None, self._lines, self._file)  # which faults quote
        names = (
            self._names
            if len(self._names) == len(args)
            else map("args[{}]".format, range(len(args)))
        )
        return shape, Arguments(list(map(_passed, args)), list(names)), (), ()

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def launch(self, variant: Variant, arch: str, checked: bool = False) -> Launch:
        shape, described, _ = variant
        code = self._compiled(arch)
        if len(described) != (count := len(code.parameters)):
            raise TypeError(f"kernel {self.name} takes {count} arguments, got {len(described)}")
        return Launch(code, *shape, tuple(map(_fitted, described, code.parameters)))

    def _compile(self, arch: str) -> Code:
        headers = Path(import_extra("cupy", "cu13").__path__[0], "_core", "include")
        options = (*self._options, "-ftz=true", f"-I{headers}")  # which CuPy adds too
        return compile_cuda_cpp(self._text, self._file, self.name, arch, options)


def _parameter_names(text: str, kernel: str) -> list[str]:
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)
    header = re.search(rf"\b{re.escape(kernel.partition('<')[0])}\s*\(([^)]*)\)", code)
    return re.findall(r"(\w+)\s*(?:\[[^\]]*\]\s*)*(?:,|$)", header[1]) if header else []


def _passed(value: Any) -> Any:
    """C++ takes a complex number or a record whole, as bytes."""
    if isinstance(value, np.void | np.complexfloating | complex):
        return np.bytes_(np.asarray(value).tobytes())
    return Pointer(value) if is_array(value) else 0 if value is None else value


def _fitted(argument: Any, parameter: Parameter) -> Argument:
    """A 64-bit number, as Python's are, takes its parameter's type. Any other must have it."""
    is_float = parameter.type.startswith("f")
    if isinstance(argument, ArrayArgument):
        given, fits = "an array", parameter == ("u64", 8) or parameter == ("b64", 8)
    elif (dtype := getattr(argument, "dtype", None)) is None:
        raise TypeError("a RawKernel takes arrays, numbers, records and None")
    elif dtype == np.int64 or (dtype == np.float64 and is_float):
        number = np.frombuffer(argument.bits, dtype).item()
        if is_float or -(1 << 8 * parameter.size - 1) <= number < 1 << 8 * parameter.size:
            return float(number) if is_float else number
        given, fits = str(number), False
    else:
        is_wide_float = dtype in (np.float32, np.float64)
        given, fits = (
            f"a {dtype}",
            len(argument.bits) == parameter.size and is_wide_float == is_float,
        )
    if not fits:
        wanted = "a float" if is_float else "an integer, a pointer or a struct"
        found = f"{argument.name} is {given}"
        raise TypeError(f"{found}, but the kernel takes {wanted} of {parameter.size} bytes")
    return parameters_of([argument])[0]
