"""A compile-time loop, and the tensor cores' instructions one by one.

An ``index`` is an integer or a tuple with one for each axis, as in ``cuda.atomic``, but a negative
one does not wrap.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.extending import _intrinsic

from nbops.dtypes import INT8, TABLE
from nbops.kernels.isa import loops, memory, tensor_cores
from nbops.kernels.isa.for_users import checked
from nbops.kernels.isa.lowering import Pointer
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import LONG, WORD

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_MMA_DTYPES = {
    getattr(types, name): TABLE[name] for name in ("float16", "bfloat16", "float32", "int8")
}

# numba.cuda's own ``intrinsic`` is this decorator with no way to ask for literals.
_instruction = _intrinsic(target="cuda", prefer_literal=True)


def static_range(*bounds: int) -> range:
    """``range`` for a ``for`` loop that is unrolled whole, given bounds known at compile time.

    A local array that is indexed only by such counters stays in registers.
    """
    return range(*bounds)


loops.unroll_over_integers(static_range)


@_instruction
def cp_async(
    typing: Any, target: Any, target_index: Any, source: Any, source_index: Any, valid: Any = True
) -> Any:
    """Start copying 16 bytes from a global to a shared array, or zeros where not ``valid``.

    Both elements must lie on multiples of 16 bytes, with the rest of the 16 behind them.
    """
    _require_element("cp_async", target, target_index)
    _require_element("cp_async", source, source_index)
    if target.dtype.bitwidth != source.dtype.bitwidth:
        raise TypingError(f"cp_async cannot convert {source.dtype} to {target.dtype}")

    def emit(context: Any, builder: Builder, called: Any, values: Any) -> None:
        shared, shared_index, array, array_index, _ = zip(called.args, values, strict=True)
        to = _address(context, builder, shared, shared_index, _SHARED_SPACE)
        start = _address(context, builder, array, array_index, _GLOBAL_SPACE)
        memory.cp_async(builder, to, Pointer(start, None), values[4])

    return types.none(target, target_index, source, source_index, types.boolean), emit


@_instruction
def cp_async_commit(typing: Any) -> Any:
    """Close the group of the copies that this thread has started since the last one."""
    return types.none(), lambda context, builder, *_: memory.cp_async_commit(builder)


@_instruction
def cp_async_wait(typing: Any, pending: Any) -> Any:
    """Wait for all but this thread's newest ``pending`` groups. Others need a barrier too."""
    count = _constant("cp_async_wait", "pending", pending)
    return types.none(pending), lambda context, builder, *_: memory.cp_async_wait(builder, count)


@_instruction
def ldmatrix(typing: Any, tile: Any, index: Any, transpose: Any = False) -> Any:
    """A warp loads four matrices of 8 rows of 16 bytes from a shared array, as four words a lane.

    Lanes 8j to 8j + 7 give the indices of the rows of matrix j. ``transpose`` is a constant, and
    suits 16-bit types only.
    """
    _require_element("ldmatrix", tile, index)
    transposed = _constant("ldmatrix", "transpose", transpose)
    if transposed and tile.dtype.bitwidth != 16:
        raise TypingError(f"ldmatrix can transpose only 16-bit types, got {tile.dtype}")

    def emit(context: Any, builder: Builder, called: Any, values: Any) -> ir.Value:
        array, position, _ = zip(called.args, values, strict=True)
        address = _address(context, builder, array, position, _SHARED_SPACE)
        words = split(builder, tensor_cores.ldmatrix(builder, address, transposed))
        return context.make_tuple(builder, called.return_type, words)

    return types.UniTuple(types.uint32, 4)(tile, index, types.literal(transposed)), emit


@_instruction
def mma(typing: Any, sums: Any, a: Any, b: Any, dtype: Any) -> Any:
    """A warp adds ``a @ b`` to ``sums``, for 16 rows, 8 columns and 32 bytes of depth.

    ``sums`` is this lane's array of 4 float32, or int32 for int8. ``a`` and ``b`` are tuples of 4
    and 2 words, which hold ``dtype``: float16, bfloat16, int8, or float32 to be rounded to TF32.
    """
    element = _mma_dtype(dtype)
    total = types.int32 if element == INT8 else types.float32
    if not (isinstance(sums, types.Array) and (sums.dtype, sums.ndim) == (total, 1)):
        raise TypingError(f"mma on {element} adds to a 1-D array of 4 {total}, got {sums}")
    for name, words, count in (("a", a, 4), ("b", b, 2)):
        if words not in (types.UniTuple(word, count) for word in (types.uint32, types.int32)):
            raise TypingError(f"mma takes {name} as a tuple of {count} uint32, got {words}")

    def emit(context: Any, builder: Builder, called: Any, values: Any) -> None:
        array = context.make_array(sums)(context, builder, values[0])
        places = [
            cgutils.get_item_pointer(context, builder, sums, array, [LONG(i)]) for i in range(4)
        ]
        words = [cgutils.unpack_tuple(builder, each) for each in values[1:3]]
        has_room = builder.icmp_signed(">=", array.nitems, LONG(4))  # no part of an array's type
        words[1][0] = checked(builder, words[1][0], has_room, "mma needs an array of 4 sums")
        fragments = [assemble(builder, each) for each in words]
        left, right = (tensor_cores.round_for_mma(builder, each, element) for each in fragments)
        before = assemble(builder, [builder.load(place) for place in places])
        after = tensor_cores.mma(builder, left, right, before, (element, element))
        for value, place in zip(split(builder, after), places, strict=True):
            builder.store(value, place)

    return types.none(sums, a, b, dtype), emit


def _require_element(who: str, array: Any, index: Any) -> None:
    axes = index.types if isinstance(index, types.BaseTuple) else (index,)
    fits = isinstance(array, types.Array) and array.ndim == len(axes)
    if not fits or not all(isinstance(axis, types.Integer) for axis in axes):
        raise TypingError(
            f"{who} takes an array and an integer for each axis, got {array}, {index}"
        )


def _address(context: Any, builder: Builder, array: Any, index: Any, space: int) -> ir.Value:
    """``array`` and ``index`` are pairs of a type and a value."""
    (array_type, array_value), (index_type, index_value) = array, index
    if isinstance(index_type, types.BaseTuple):
        axes = list(zip(cgutils.unpack_tuple(builder, index_value), index_type, strict=True))
    else:
        axes = [(index_value, index_type)]
    indices = [context.cast(builder, value, kind, types.intp) for value, kind in axes]
    view = context.make_array(array_type)(context, builder, array_value)
    generic = cgutils.get_item_pointer(context, builder, array_type, view, indices)
    placed = builder.addrspacecast(generic, ir.PointerType(generic.type.pointee, space))
    return builder.ptrtoint(placed, WORD if space == _SHARED_SPACE else LONG)


def _constant(who: str, name: str, given: Any) -> Any:
    """An argument that was left out comes as its default, not as a type."""
    if isinstance(given, types.Literal):
        return given.literal_value
    if isinstance(given, types.Type):
        raise TypingError(f"{who} needs {name} to be known at compile time")
    return given


def _mma_dtype(given: Any) -> np.dtype:
    """From ``np.float16``, Numba's ``float16`` or an array's ``.dtype``."""
    named = getattr(given, "dtype", None) if isinstance(given, types.DTypeSpec) else None
    if named not in _MMA_DTYPES:
        raise TypingError(f"mma's dtype is float16, bfloat16, float32 or int8, got {given}")
    return _MMA_DTYPES[named].dtype
