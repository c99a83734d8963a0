"""Loads, stores and copies. Global addresses are pointers; shared ones are byte indices.

A global access takes a ``valid`` predicate instead of sitting in a branch, so that loads can be
issued early. Where it is false, a load gives zeros and touches no memory.
"""

import numpy as np
from llvmlite import ir

from nbops.kernels.isa.lowering import Pointer, Value, asm, braces, primitive
from nbops.kernels.isa.packing import pack, unpack
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import WORD, word
from nbops.runtime.devices.gpu_specs import CHUNK

Place = tuple[ir.Value, Value]  # an element's offset, and whether it exists

_SHARED_SPACE = 3
_SUFFIXES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


@primitive
def shared_memory(builder: Builder) -> ir.Value:
    """The address of dynamic shared memory, aligned for the widest swizzle."""
    memory = builder.module.globals.get("nbops_shared")
    if memory is None:
        kind = ir.ArrayType(ir.IntType(8), 0)
        memory = ir.GlobalVariable(builder.module, kind, "nbops_shared", addrspace=_SHARED_SPACE)
        memory.linkage, memory.align = "external", 1024
    return builder.ptrtoint(memory, WORD)


def _vector(first: int, count: int) -> str:
    return f"${first}" if count == 1 else braces(first, count)


def _read(builder: Builder, address: Value, size: int, valid: Value) -> list[ir.Value]:
    """The words of ``size`` bytes, in as few instructions as can hold them."""
    piece = min(size, CHUNK)
    count = max(piece // 4, 1)
    words = []
    for offset in range(0, size, piece):
        operands = f"{_SUFFIXES[piece]} {_vector(0, count)}, [${count}+{offset}];"
        if not isinstance(address, Pointer):
            words += asm(builder, f"ld.shared.{operands}", [address], [WORD] * count)
        elif valid is True:
            words += asm(builder, f"ld.global.{operands}", [address.value], [WORD] * count)
        else:
            text, zeros = f"ld.global.{operands}", [WORD(0)] * count
            words += asm(builder, text, [address.value], updated=zeros, guard=valid)
    return words


def _write(
    builder: Builder, address: Value, words: list[ir.Value], size: int, valid: Value
) -> None:
    piece = min(size, CHUNK)
    count = max(piece // 4, 1)
    space, where = (
        ("global", address.value) if isinstance(address, Pointer) else ("shared", address)
    )
    for offset in range(0, size, piece):
        text = f"st.{space}.{_SUFFIXES[piece]} [$0+{offset}], {_vector(1, count)};"
        asm(builder, text, [where, *words[offset // 4 :][:count]], guard=valid)


@primitive
def load_words(builder: Builder, pointer: Pointer, lanes: int, valid: Value = True) -> ir.Value:
    """Load ``lanes`` elements from global memory, still packed in words."""
    return assemble(builder, _read(builder, pointer, lanes * pointer.dtype.itemsize, valid))


@primitive
def load(builder: Builder, pointer: Pointer, lanes: int, valid: Value = True) -> ir.Value:
    return unpack(builder, load_words(builder, pointer, lanes, valid), pointer.dtype)


@primitive
def load_constant(builder: Builder, pointer: Pointer, lanes: int) -> ir.Value:
    """Load read-only memory (``ld.global.nc``), so repeated loads are merged and hoisted."""
    size = lanes * pointer.dtype.itemsize
    count = min(size, CHUNK) // 4
    words = []
    for offset in range(0, size, 4 * count):
        text = f"ld.global.nc.{_SUFFIXES[4 * count]} {_vector(0, count)}, [${count}+{offset}];"
        words += asm(builder, text, [pointer.value], [WORD] * count, pure=True)
    return unpack(builder, assemble(builder, words), pointer.dtype)


@primitive
def load_shared(builder: Builder, address: ir.Value, dtype: np.dtype, lanes: int) -> ir.Value:
    words = assemble(builder, _read(builder, address, lanes * dtype.itemsize, True))
    return assemble(builder, split(builder, unpack(builder, words, dtype))[:lanes])


@primitive
def store_words(builder: Builder, address: Value, words: ir.Value, valid: Value = True) -> None:
    _write(builder, address, split(builder, words), 4 * words.type.count, valid)


@primitive
def store(builder: Builder, pointer: Pointer, values: ir.Value, valid: Value = True) -> None:
    store_words(builder, pointer, pack(builder, values, pointer.dtype), valid)


@primitive
def store_shared(
    builder: Builder, address: ir.Value, dtype: np.dtype, values: ir.Value, valid: Value = True
) -> None:
    store_words(builder, address, pack(builder, values, dtype), valid)


@primitive
def load_bytes(builder: Builder, pointer: Pointer, lanes: int, valid: Value = True) -> ir.Value:
    """Load ``lanes`` unsigned bytes, each into a lane of its own."""
    words = _read(builder, pointer, lanes, valid)
    shifted = [builder.lshr(words[i // 4], WORD(8 * (i % 4))) for i in range(lanes)]
    return assemble(builder, [builder.and_(bits, WORD(0xFF)) for bits in shifted])


@primitive
def store_bytes(builder: Builder, pointer: Pointer, values: ir.Value, valid: Value = True) -> None:
    """Store each lane, which is below 256, as a byte."""
    words = [WORD(0)] * -(-values.type.count // 4)
    for i, lane in enumerate(split(builder, values)):
        words[i // 4] = builder.or_(words[i // 4], builder.shl(lane, WORD(8 * (i % 4))))
    _write(builder, pointer, words, values.type.count, valid)


@primitive
def gather(builder: Builder, array: Pointer, places: tuple[Place, ...]) -> ir.Value:
    """Load elements one by one, and pack them in words."""
    size = array.dtype.itemsize
    words = [WORD(0)] * (len(places) * size // 4)
    for lane, (offset, valid) in enumerate(places):
        position, byte = divmod(lane * size, 4)
        for extra, bits in enumerate(_read(builder, array.moved(builder, offset), size, valid)):
            placed = builder.shl(bits, WORD(8 * byte))
            words[position + extra] = builder.or_(words[position + extra], placed)
    return assemble(builder, words)


@primitive
def scatter(builder: Builder, array: Pointer, places: tuple[Place, ...], packed: ir.Value) -> None:
    """Store the elements that are packed in words one by one."""
    size = array.dtype.itemsize
    words = split(builder, packed)
    for lane, (offset, valid) in enumerate(places):
        position, byte = divmod(lane * size, 4)
        bits = [builder.lshr(part, WORD(8 * byte)) for part in words[position:]]
        _write(builder, array.moved(builder, offset), bits, size, valid)


@primitive
def prefetch(builder: Builder, pointer: Pointer, valid: ir.Value) -> None:
    """Start bringing a cache line into L2."""
    asm(builder, "prefetch.global.L2 [$0];", [pointer.value], guard=valid)


@primitive
def cp_async(
    builder: Builder, target: ir.Value, source: Pointer, valid: ir.Value, size: Value = CHUNK
) -> None:
    """Start filling a chunk of shared memory: with ``size`` bytes if ``valid``, and then zeros."""
    size = builder.select(valid, word(size), WORD(0))
    asm(builder, "cp.async.cg.shared.global [$0], [$1], 16, $2;", [target, source.value, size])


@primitive
def cp_async_commit(builder: Builder) -> None:
    asm(builder, "cp.async.commit_group;")


@primitive
def cp_async_wait(builder: Builder, pending: int) -> None:
    """Wait for all but this thread's newest ``pending`` groups of copies."""
    asm(builder, f"cp.async.wait_group {pending};")
