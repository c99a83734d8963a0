"""Warp-wide matrix instructions: ldmatrix, stmatrix and mma.sync.

All of them use one layout, a tile of 8 rows of 16 bytes in one register of a warp: lane l holds
the 4 bytes at column 4 * (l % 4) of row l // 4. A warp's register, read in lane order, is therefore
the tile in row-major order.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from nbops.emulator.checks.site import WINDOW_SHIFT, WINDOWS
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.warp import converge_whole
from nbops.emulator.lanes import WARP, Lanes, pack, spread
from nbops.emulator.ptx.types import TYPES, UNITS, Array
from nbops.emulator.state import Batch, Group

ELEMENT_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "s8": 1, "u8": 1, "e4m3": 1, "e5m2": 1}
FLOAT8S = ("e4m3", "e5m2")  # their sums are float32's here, though a GPU keeps fewer bits
_REMEMBERED_FRAGMENTS = 64


@cache
def _half_table() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def elements(words: Array, type_name: str) -> Array:
    """Contiguous packed operands as float32, which holds all of them exactly."""
    if type_name == "f16":
        return _half_table().take(words.view(np.uint16))
    if type_name == "tf32":
        return (words.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return words.view(TYPES[type_name]).astype(np.float32)


def tiles(parts: list[Array], shape: tuple[int, int], type_name: str) -> Array:
    """Registers that hold tiles along K, as (warps, 8 rows, K)."""
    words = np.empty((shape[0] * shape[1] // 4, len(parts), 4), np.uint32)
    for position, part in enumerate(parts):
        words[:, position] = spread(part, shape).reshape(-1, 4)
    return elements(words, type_name).reshape(shape[0] * shape[1] // WARP, 8, -1)


def a_fragment(parts: list[Array], shape: tuple[int, int], type_name: str) -> Array:
    """mma's A as (2 halves, warps, 8 rows, K). Registers alternate between the halves."""
    return np.stack([tiles(parts[half::2], shape, type_name) for half in range(2)])


def b_fragment(parts: list[Array], shape: tuple[int, int], type_name: str) -> Array:
    """mma's B as (warps, K, 8 columns). A tile's rows are B's columns."""
    return np.ascontiguousarray(tiles(parts, shape, type_name).transpose(0, 2, 1))


def accumulator_parts(product: Array, shape: tuple[int, int]) -> list[Array]:
    """mma's D, (2, warps, 8, 8), as registers: 2h + e has row 8h + l // 4, column 2(l % 4) + e."""
    pairs = product.reshape(2, *shape, 2)
    return [pairs[0, ..., 0], pairs[0, ..., 1], pairs[1, ..., 0], pairs[1, ..., 1]]


def transposed(rows: Array) -> Array:
    """Transpose 8x8 matrices of 16-bit elements, given as consecutive 16-byte rows."""
    matrices = rows.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1)
    return np.ascontiguousarray(matrices).reshape(len(rows), -1).view(rows.dtype)


class _Fragments:
    """Unpacked operands, by the identity of their registers: each feeds several instructions."""

    def __init__(self, batch: Batch) -> None:
        self.shape = (batch.blocks, batch.width)
        self._known: dict[tuple[object, ...], tuple[list[Array], Array]] = {}

    def get(self, unpack: Callable[..., Array], parts: list[Array], type_name: str) -> Array:
        key = (unpack, type_name, *map(id, parts))
        if key not in self._known:
            if len(self._known) >= _REMEMBERED_FRAGMENTS:
                del self._known[next(iter(self._known))]
            self._known[key] = (parts, unpack(parts, self.shape, type_name))
        return self._known[key][1]


@instruction("mma.sync.aligned")
def multiply(op: Decoder) -> Step:
    depth = int(op.require("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")[6:])
    if (op.require("row", "col"), op.require("row", "col")) != ("row", "col"):
        op.refuse()
    saturates = op.take("satfinite")
    result, a_type, b_type, c_type = (op.take_type() for _ in range(4))
    results = {"f16": ("f32", "f16"), "s8": ("s32",), "u8": ("s32",)}.get(a_type, ("f32",))
    if {a_type, b_type} - set(ELEMENT_BYTES) or result != c_type or result not in results:
        op.refuse()
    op.needs(75 if (a_type, depth) == ("f16", 8) else 89 if a_type in FLOAT8S else 80)
    d = [op.target(item, "b32") for item in op.vector(op.operands[0])]
    a, b, c = ([op.source(item, "b32") for item in op.vector(x)] for x in op.operands[1:])
    count, outputs = depth * ELEMENT_BYTES[a_type] // 16, 2 if result == "f16" else 4
    if (len(a), len(b), len(c), len(d)) != (2 * count, count, outputs, outputs):
        op.refuse()
    accumulate = _accumulation(result, bool(saturates))

    def step(registers: Registers, group: Group) -> None:
        converge_whole(group)
        fragments = group.batch.unit(_Fragments)
        left = fragments.get(a_fragment, [registers[slot] for slot in a], a_type)
        right = fragments.get(b_fragment, [registers[slot] for slot in b], b_type)
        parts = accumulator_parts(left @ right, fragments.shape)
        for slot, value in zip(d, accumulate(parts, [registers[slot] for slot in c]), strict=True):
            registers[slot] = value

    return step


def _accumulation(
    result: str, saturates: bool
) -> Callable[[list[Array], list[Array]], list[Array]]:
    def add_float(product: Array, old: Array) -> Array:
        return (product + old.view(np.float32)).view(np.uint32)

    def add_integer(product: Array, old: Array) -> Array:
        total = product.astype(np.int64) + old.view(np.int32)
        return (total.clip(-(2**31), 2**31 - 1) if saturates else total).astype(np.uint32)

    def add_halves(parts: list[Array], olds: list[Array]) -> list[Array]:
        totals = [
            pack(parts[2 * h : 2 * h + 2]) + olds[h][..., None].view(np.float16) for h in (0, 1)
        ]
        return [total.astype(np.float16).view(np.uint32)[..., 0] for total in totals]

    add = add_float if result == "f32" else add_integer
    return add_halves if result == "f16" else lambda parts, olds: list(map(add, parts, olds))


class _RowTransfer:
    """What ldmatrix and stmatrix share: lanes 8j to 8j + 7 address the rows of matrix j."""

    def __init__(self, op: Decoder, place: int) -> None:
        op.require("m8n8")
        op.require("b16")
        op.expect_operands(2)
        self.count = int(op.require("x1", "x2", "x4")[1:])
        self.transposes = op.take("trans")
        self.space = op.take_space()
        self.address = op.address(op.operands[place], self.space)
        self.site = op.site(op.operands[place], "shared", writes=place == 0)
        self.slots = [op.source(item, "b32") for item in op.vector(op.operands[1 - place])]
        if len(self.slots) != self.count or self.space not in ("shared", "generic"):
            op.refuse()

    def rows(self, registers: Registers, group: Group) -> tuple[Array, Lanes]:
        converge_whole(group)
        address, lanes = self.address(registers), group.lanes
        if self.space == "generic":
            address = address - (WINDOWS["shared"] << WINDOW_SHIFT)
        if self.count == 4:
            return address, lanes
        addressing = lanes.where(np.arange(lanes.width)[None] % WARP < 8 * self.count)
        assert addressing is not None
        return address, addressing


@instruction("ldmatrix.sync.aligned")
def load_matrix(op: Decoder) -> Step:
    transfer = _RowTransfer(op, 1)

    def step(registers: Registers, group: Group) -> None:
        batch = group.batch
        address, lanes = transfer.rows(registers, group)
        rows = batch.shared.load(batch.clocks, transfer.site, address, 16, lanes)
        words = (transposed(rows) if transfer.transposes else rows).view(np.uint32)
        by_matrix = words.reshape(-1, 4, WARP).transpose(1, 0, 2).reshape(4, batch.blocks, -1)
        for slot, value in zip(transfer.slots, by_matrix, strict=False):
            registers[slot] = value

    return step


@instruction("stmatrix.sync.aligned")
def store_matrix(op: Decoder) -> Step:
    op.needs(90)
    transfer = _RowTransfer(op, 0)

    def step(registers: Registers, group: Group) -> None:
        batch = group.batch
        address, lanes = transfer.rows(registers, group)
        shape = (batch.blocks, batch.width)
        words = np.zeros((shape[0] * shape[1] // WARP, 4, WARP), np.uint32)
        for matrix, slot in enumerate(transfer.slots):
            words[:, matrix] = spread(registers[slot], shape).reshape(-1, WARP)
        rows = words.reshape(batch.blocks, -1).view(UNITS[16])
        rows = transposed(rows) if transfer.transposes else rows
        batch.shared.store(batch.clocks, transfer.site, address, rows, lanes)

    return step
