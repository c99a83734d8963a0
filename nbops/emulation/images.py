"""The checked PTX of Numba's kernels, through the disk cache. A hit skips Numba's compiler."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numba.cuda import types

from nbops.errors import DeviceError
from nbops.runtime.cache.fingerprint import compiled_fingerprint
from nbops.runtime.toolchain import linking, numba_internals
from nbops.runtime.toolchain.code import PTX_STORE
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.runtime.toolchain.numba_internals import LazyKernel

_NAMED_IN_FULL = (types.Number, types.Boolean, types.NPDatetime, types.NPTimedelta, types.Record)


@dataclass
class Image:
    """A module before it is loaded."""

    ptx: str
    link_inputs: Callable[[], tuple[Sequence[Any], Any]]  # of the machine code that a GPU would get
    entry: str = ""  # of Numba's one kernel
    name: str = ""  # of that kernel in Python
    captured: Mapping[str, Any] = field(default_factory=dict)


def image_of(kernel: LazyKernel, arch: str) -> Image:
    function, name = kernel.py_func, kernel.py_func.__name__
    captured: dict[str, Any] = {}
    is_repeatable = False

    def build() -> list[str]:
        nonlocal is_repeatable
        with warnings.catch_warnings(record=True, action="always") as warned:
            translation = kernel.translate()
        for each in warned or ():
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        is_repeatable = translation.stands_alone and not warned
        captured.update((_name_of(array, function), array) for array in translation.captured)
        return [linking.whole_ptx(name, translation.code, arch, checked=True), translation.entry]

    def may_keep() -> bool:
        """Not if compiling has changed what it read, or that hashes differently each time."""
        return is_repeatable and _key(kernel, arch) == key

    key = _key(kernel, arch)
    ptx, entry = build() if key is None else PTX_STORE.compiled(key, build, may_keep)
    return Image(ptx, kernel.link_inputs, entry, name, captured)


def image_of_objects(objects: Sequence[Any], options: Any, arch: str) -> Image:
    """Of cuda.core's ``ObjectCode``s, which a program has loaded or linked by hand."""
    if kinds := {each.code_type for each in objects} - {"ptx", "ltoir"}:
        raise DeviceError(f"the emulated GPU runs PTX, and cannot load a {kinds.pop()}")
    parts = [each.code for each in objects if each.code_type == "ptx"]
    if ltoir := [each.code for each in objects if each.code_type == "ltoir"]:
        parts.append(linking.link_ltoir("of a module", ltoir, arch))
    return Image(linking.joined(parts), lambda: (objects, options))


def _key(kernel: LazyKernel, arch: str) -> Any:
    """All that the code depends on, or None if that is not known."""
    settings, options = numba_internals.settings(), kernel.options
    is_watched = any(
        value not in ("0", "False") for name, value in settings.items() if name.startswith("DUMP")
    )
    kinds = _spelled(kernel.argtypes)
    if kinds is None or is_watched or options.get("link") or options.get("extensions"):
        return None
    identity = compiled_fingerprint(kernel.py_func), kinds, repr(sorted(options.items())), settings
    return ["numba", arch, identity, installed_versions()]


def _spelled(kind: Any) -> str | None:
    """Numba's names leave out the fields of a named tuple, and all of an extension's type."""
    parts: Sequence[Any] = ()
    if isinstance(kind, tuple | types.BaseTuple):
        parts = list(kind)
    elif type(kind) in (types.Array, types.CPointer, types.EnumMember, types.IntEnumMember):
        parts = [kind.dtype]
    elif not isinstance(kind, _NAMED_IN_FULL):
        return None
    inner = list(map(_spelled, parts))
    fields = getattr(kind, "fields", ()) if isinstance(kind, types.BaseTuple) else ()
    return None if None in inner else f"{kind}{fields}{inner}"


def _name_of(array: Any, function: Callable[..., Any]) -> str:
    scopes = inspect.getclosurevars(function)
    named = {**function.__globals__, **scopes.nonlocals}
    unnamed = f"the captured array at {array.__cuda_array_interface__['data'][0]:#x}"
    return next((name for name, value in named.items() if value is array), unnamed)
