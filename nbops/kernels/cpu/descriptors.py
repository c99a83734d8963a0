"""The arguments of the native kernels: records that Python fills in and native code reads.

Sizes, steps and pitches count elements. Everything here is a run-time value, so one compiled
kernel for each dtype serves every shape, geometry and fusion.
"""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple

#: An array, a LaunchArgument or None. Native code sees a pointer, which may be null.
ArrayField = Any
Stored = Annotated[ArrayField, "stored"]  # in the operands' type
Wide = Annotated[ArrayField, "wide"]  # float32, or float64 for float64 operands
Summed = Annotated[ArrayField, "summed"]  # the same, but int32 for int8 operands
Rounded = Annotated[ArrayField, "rounded"]  # in the result's type

BLOCK_ROWS = 48  # the most of A in a step: whole tiles, and whole cache lines if A is transposed
DIRECT_TILE = 9  # sums in the direct kernel's registers: as many as a 3x3 filter has taps
STAGED_ROWS = 18  # of sums that wait for their epilogue: whole tiles of every kernel
WINOGRAD_TILE, PLANES = 4, 6  # its pixels along each axis, before and after the transform


class LaunchArgument(NamedTuple):
    """An address inside one of the arrays that a launch is given each time it runs."""

    position: int
    skipped_bytes: int = 0


class Formula(IntEnum):
    """How an operand's elements come from its arrays and its per-channel vectors."""

    STORED = 0
    PENDING = 1  # a PendingGradient; vectors: scale, average, mean, slope
    NORM = 2  # relu(affine(first)); vectors: mean, scale, bias
    SHORTCUT = 3  # second is added before the ReLU
    DUAL = 4  # and has three vectors of its own


class EpilogueKind(IntEnum):
    NONE = 0
    MASK = 1  # the backward of a ReLU, with the sums of its batch norms
    MOMENTS = 2
    LINEAR = 3  # scales, a bias and rounding
    RELU = 4  # after LINEAR
    GELU = 5


class Transform(IntEnum):
    """Of Winograd, between six planes and the values along one axis of a tile."""

    OF_INPUTS = 0
    OF_OUTPUTS = 1
    OF_TAPS = 2
    OF_FLIPPED_TAPS = 3
    TO_OUTPUTS = 4
    TO_TAPS = 5


#: One thread runs a task that has these, as their sums must be added in one order.
SUMMING_EPILOGUES = (EpilogueKind.MASK, EpilogueKind.MOMENTS)


class Values(NamedTuple):
    formula: int = Formula.STORED
    first: Stored = None
    second: Stored = None
    vectors: Wide = None
    pitch: int = 0  # from one vector to the next
    ceiling: int = 0  # of the ReLU; 0 for none


class WindowAxis(NamedTuple):
    """One axis of a sliding window: tap t of pixel i is at ``start + i * step + t * tap_step``."""

    pixels: int = 1
    step: int = 0
    start: int = 0
    taps: int = 1
    tap_step: int = 0
    limit: int = 1  # outside 0 <= position < limit is padding, which reads as zero


class InputMatrix(NamedTuple):
    """An implicit im2col matrix: a row for each pixel, holding a run of elements for each tap.

    Positions along ``y`` count lines, and along ``x`` elements, so that neighbouring taps can
    be one run. A plain matrix is a batch of one-pixel images, and alone has no line pitch.
    """

    values: Values
    image_pitch: int
    line_pitch: int
    y: WindowAxis
    x: WindowAxis
    run: int
    transposed: int = False  # whether this is the transpose of the product's operand


class Linear(NamedTuple):
    row_scales: Wide = None
    column_scales: Wide = None
    bias: Wide = None


class OutputMatrix(NamedTuple):
    """Images written as a matrix, a row for each pixel. The epilogue's arrays lie the same way.

    The epilogue takes the ``sums`` to the ``result``, which may be the same array. With no array
    for them, the sums must be made in one pass, and wait in scratch memory.
    """

    sums: Summed
    result: Rounded
    start: int
    height: int
    width: int
    image_pitch: int
    line_pitch: int
    pixel_pitch: int
    epilogue: int = EpilogueKind.NONE
    values: Values = Values()
    addend: Stored = None
    linear: Linear = Linear()


class Transforms(NamedTuple):
    """Winograd's ``Transform`` for each operand, and for the product."""

    a: int = 0
    b: int = 0
    output: int = 0
    output_size: int = 0
    spoilt: Wide = None  # one element, which becomes 1 if a result is not finite


class Groups(NamedTuple):
    """Each ``outputs`` columns of a direct convolution read ``inputs`` channels of their own."""

    inputs: int = 0
    outputs: int = 0
    share_vectors: int = False  # whether a register holds several whole groups
    vector: int = 0  # the columns that are summed together: one register's, or two


class Matmul(NamedTuple):
    """The operands of ``output = a @ b``."""

    a: InputMatrix
    b: InputMatrix
    output: OutputMatrix
    transforms: Transforms = Transforms()
    groups: Groups = Groups()
    dot: Annotated[Any, "dot"] = None  # native code sees the kernel's own DotProduct, if it has one


class SizedMatmul(NamedTuple):
    """A matmul and its sizes, for planning."""

    matmul: Matmul
    m: int
    n: int
    k: int


class MatmulTask(NamedTuple):
    """One thread's block of a matmul. A step of it is ``row_block`` x ``depth_block``."""

    row: int
    rows: int
    column: int
    columns: int
    depth: int = 0
    depths: int = 0
    row_block: int = 0
    depth_block: int = 0
    shift: int = 0  # of the output, to this part of a split depth
    sums: int = 0  # where the epilogue's [4, pitch] sums for these rows start


# A launch is a cache line that holds COUNT, a line of these for each task, and then the matmuls.
COUNT = 0
MATMUL = 0  # which word of the launch it starts at
TASK, SUMS = 1, 2  # addresses
CLOSED = 3  # whether no other thread may help with the task
CLAIMED, FINISHED = 4, 5  # steps


def fields(record: tuple) -> list[Any]:
    """Flatten a record into its fields, in the order that native code reads them."""
    flat: list[Any] = []
    for field in record:
        kind = type(field)
        if kind in _FLAT:
            flat += field
        elif kind in _NESTED:
            flat += fields(field)
        else:
            flat.append(field)
    return flat


_FLAT = frozenset({Values, WindowAxis, Linear, Transforms, Groups})
_NESTED = frozenset({InputMatrix, OutputMatrix})
