"""Pointing CuPy's CUDA calls at Python methods. This depends on the layout of its x86-64 wheel.

The CUDA runtime is linked into one extension, where each of its functions gets a jump written over
its start. The driver is called through pointers, which are set. Both are in the symbol table.
"""

import atexit
import ctypes
import functools
import inspect
import mmap
import platform
import re
import struct
from pathlib import Path

from cupy_backends.cuda.api import driver as driver_extension
from cupy_backends.cuda.api import runtime as runtime_extension

_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_SYMBOL_TABLE = 2
_RETURN_ZERO = b"\x31\xc0\xc3"  # xor eax, eax; ret
_NEEDS_NO_DRIVER = {"cudaRuntimeGetVersion"}
_libc = ctypes.CDLL(None, use_errno=True)


def redirect_runtime(runtime, answer):
    """Each function becomes ``answer(name, runtime's method or None, *arguments)``."""
    if platform.machine() != "x86_64":
        raise RuntimeError(f"the emulated GPU needs x86-64, not {platform.machine()}")
    found = _symbols(runtime_extension, r"(cuda[A-Z]\w+)")
    assert "cudaMalloc" in found, "this CuPy does not hold the CUDA runtime"
    for name in found.keys() - _NEEDS_NO_DRIVER:
        target = _address(_callback(runtime, name.removesuffix("_v2"), answer))
        _write_code(found[name], b"\x48\xb8" + struct.pack("<Q", target) + b"\xff\xe0")  # jmp rax
        # Destructors go on calling after Python can no longer answer.
        atexit.register(_write_code, found[name], _RETURN_ZERO)


def redirect_driver(driver, answer):
    """The same for the driver. Returns all of its functions, as ctypes would from a library."""
    found = _symbols(driver_extension, r"\w*__pyx_v_\w+6driver_(cu[A-Z]\w+|_L)")
    library = ctypes.c_void_p.from_address(found.pop("_L"))
    library.value = id(_immortal(object()))  # not None, so CuPy takes the driver for loaded
    names = {*found, *(name for name in dir(driver) if name.startswith("cu"))}
    callbacks = {name: _callback(driver, name, answer) for name in names}
    for name, address in found.items():
        pointer = ctypes.c_void_p.from_address(address)
        pointer.value = _address(callbacks[name])
        atexit.register(setattr, pointer, "value", _address(_libc.sched_yield))  # returns 0
    return callbacks


def image_size(address):
    """Of the ELF file at this address, whose tables come last."""
    header = struct.unpack("<32xQQ6xHHHH", ctypes.string_at(address, 62))
    segments, sections, segment_size, segment_count, section_size, section_count = header
    return max(segments + segment_size * segment_count, sections + section_size * section_count)


def _callback(owner, name, answer):
    """A parameter is a pointer or a size, unless its annotation gives another C type."""
    method = getattr(owner, name, None)
    parameters = inspect.signature(method).parameters.values() if method else ()
    types = [ctypes.c_size_t if p.annotation is p.empty else p.annotation for p in parameters]
    prototype = ctypes.CFUNCTYPE(ctypes.c_size_t, *types)
    return _immortal(prototype(functools.partial(answer, name, method)))


def _immortal(thing):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _symbols(extension, pattern):
    """Addresses in this process, by the pattern's group."""
    image = Path(extension.__file__).read_bytes()
    start, count = struct.unpack_from("<Q12xH", image, 40)
    sections = list(_SECTION.iter_unpack(image[start : start + count * _SECTION.size]))
    ((*_, offset, size, link, _, _, _),) = [each for each in sections if each[1] == _SYMBOL_TABLE]
    strings = sections[link][4]
    offsets = {
        image[strings + name : image.index(0, strings + name)].decode(): value
        for name, *_, value, _ in _SYMBOL.iter_unpack(image[offset : offset + size])
    }
    entry = f"PyInit_{extension.__name__.rpartition('.')[2]}"
    base = _address(ctypes.CDLL(extension.__file__)[entry]) - offsets[entry]
    matches = filter(None, map(re.compile(pattern).fullmatch, offsets))
    return {match[1]: base + offsets[match[0]] for match in matches}


def _write_code(address, code):
    page = address - address % mmap.PAGESIZE
    span = ctypes.c_void_p(page), ctypes.c_size_t(address + len(code) - page)
    if _libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "cannot make CuPy's code writable")
    ctypes.memmove(address, code, len(code))
