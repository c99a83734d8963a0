"""Running plain numba.cuda functions, and scraps of PTX, on the emulator."""

import inspect
from functools import cache

import numba
import numpy as np

from nbops.emulator import run
from nbops.runtime.toolchain.compiler import compile_ptx


@cache
def _compile(function, signature):
    return compile_ptx(function.__name__, function, signature, "sm_80")


def launch(function, grid, block, *values, **options):
    """Launch with Numba's convention: an array is five parameters, its shape and its strides."""
    args, names = [], []
    for name, value in zip(inspect.signature(function).parameters, values, strict=True):
        parts = [value]
        if isinstance(value, np.ndarray):
            parts = [0, 0, value.size, value.itemsize, value, *value.shape, *value.strides]
        args += parts
        names += [name] * len(parts)
    ptx = _compile(function, tuple(map(numba.typeof, values)))
    return run(ptx, grid, block, args, names=names, **options)


def line_of(function, marker):
    """The file and line of a function's statement that holds the marker."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (number for number, line in enumerate(lines) if marker in line)
    return inspect.getsourcefile(function), first + offset


def kernel_text(body, pointers=1, target="sm_80", header=""):
    """A kernel whose body finds pointer i in %pi, its thread in %t and its block in %b."""
    params = ", ".join(f".param .u64 arg{i}" for i in range(pointers))
    loads = "".join(f"ld.param.u64 %p{i}, [arg{i}];" for i in range(pointers))
    return f""".version 8.0
        .target {target}
        .address_size 64
        .extern .shared .align 1024 .b8 dynamic[];
        {header}
        .visible .entry scrap({params}) {{
        .reg .pred %q<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %b, %s; .reg .b64 %d<8>, %p<8>;
        {loads} mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %s, dynamic;
        {body}
        ret;
        }}"""


def run_text(body, *args, grid=1, block=32, target="sm_80", header="", shared=4096, **options):
    ptx = kernel_text(body, len(args), target, header)
    return run(ptx, grid, block, args, shared_bytes=shared, **options)
