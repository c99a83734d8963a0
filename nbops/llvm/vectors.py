"""LLVM vectors with Python's operators, for writing primitives as ordinary arithmetic.

A vector of one lane stands for all lanes. No operation is contracted or reordered, so an expression
gives the same bits in every kernel that computes it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from nbops.llvm.instructions import Builder, assemble, call, convert, smaller, split
from nbops.llvm.scalars import BIT, DOUBLE, HALF_WORD, LONG, SINGLE, WORD, is_float, suffix


def _operator(on_integers: str, on_floats: str, reflected: bool = False) -> Callable:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = self.beside(other)[:: -1 if reflected else 1]
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.holding(emit(left.value, right.value))

    return method


def _comparison(symbol: str) -> Callable:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = self.beside(other)
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        compare = on_floats if self.is_float else self.builder.icmp_signed
        return self.holding(compare(symbol, left.value, right.value))

    return method


class Vector:
    """An LLVM vector value, with the builder that its operators emit into."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element, self.lanes = value.type.element, value.type.count
        self.is_float = is_float(self.element)

    @classmethod
    def of(cls, builder: Builder, scalars: Sequence[ir.Value]) -> "Vector":
        return cls(builder, assemble(builder, scalars))

    def holding(self, value: ir.Value) -> "Vector":
        return Vector(self.builder, value)

    def scalars(self) -> list[ir.Value]:
        return split(self.builder, self.value)

    def picked(self, lanes: Sequence[int]) -> "Vector":
        order = ir.VectorType(WORD, len(lanes))(list(lanes))
        return self.holding(self.builder.shuffle_vector(self.value, self.value, order))

    def spread(self, lanes: int) -> "Vector":
        return self if self.lanes == lanes else self.picked([0] * lanes)

    def like(self, number: Any) -> "Vector":
        """Splat a Python number or an LLVM scalar, in this vector's type."""
        if isinstance(number, Vector):
            return number
        if isinstance(number, ir.Value):
            scalar = convert(self.builder, number, self.element)
            return Vector.of(self.builder, [scalar]).spread(self.lanes)
        return self.holding(
            self.value.type([float(number) if self.is_float else number] * self.lanes)
        )

    def beside(self, *others: Any) -> list["Vector"]:
        """Broadcast this vector and the others to the same number of lanes."""
        vectors = [self, *map(self.like, others)]
        lanes = max(vector.lanes for vector in vectors)
        return [vector.spread(lanes) for vector in vectors]

    def converted(self, instruction: str, element: ir.Type) -> "Vector":
        kind = ir.VectorType(element, self.lanes)
        return self.holding(getattr(self.builder, instruction)(self.value, kind))

    def bits(self) -> "Vector":
        return self.converted("bitcast", LONG if self.element == DOUBLE else WORD)

    def as_float(self) -> "Vector":
        return self.converted("bitcast", DOUBLE if self.element == LONG else SINGLE)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        """Call ``llvm.<name>`` on this vector and the others."""
        values = [operand.value for operand in self.beside(*others)]
        kind = values[0].type
        return self.holding(call(self.builder, f"llvm.{name}.{suffix(kind)}", kind, *values))

    def polynomial(self, coefficients: Sequence[Any]) -> "Vector":
        """Evaluate by Horner's rule, with FMAs if there are any. The constant term is first."""
        result = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = result.intrinsic("fmuladd", self, coefficient)
        return result

    def __neg__(self) -> "Vector":
        return (self.bits() ^ self.sign_bit).as_float() if self.is_float else 0 - self

    def __abs__(self) -> "Vector":
        if self.is_float:
            return (self.bits() & ~self.sign_bit).as_float()
        return where(self < 0, -self, self)

    def __invert__(self) -> "Vector":
        return self ^ (1 if self.element == BIT else -1)

    @property
    def sign_bit(self) -> int:
        return -(1 << (63 if self.element == DOUBLE else 31))

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __and__, __or__, __xor__ = _operator("and_", ""), _operator("or_", ""), _operator("xor", "")
    __lshift__, __rshift__ = _operator("shl", ""), _operator("ashr", "")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")


def where(condition: Vector, yes: Any, no: Any) -> Vector:
    model = yes if isinstance(yes, Vector) else no
    condition, yes, no = condition.beside(model.like(yes), model.like(no))
    return condition.holding(condition.builder.select(condition.value, yes.value, no.value))


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger of each pair of lanes, or NaN if either is."""
    larger = where(a > b, a, b)
    return where(a.differs(a), a, larger) if a.is_float else larger


def minimum(a: Vector, b: Vector) -> Vector:
    least = where(a < b, a, b)
    return where(a.differs(a), a, least) if a.is_float else least


def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def cast(x: Vector, element: ir.Type) -> Vector:
    """Convert to another element type, as NumPy's ``astype`` does."""
    if element == BIT and x.element != BIT:
        return x.differs(0)
    converted = x.holding(convert(x.builder, x.value, ir.VectorType(element, x.lanes)))
    if converted.is_float or not x.is_float:
        return converted
    limit = 1 << (element.width - 1)  # LLVM leaves NaN and overflow undefined; x86 gives -limit
    return where(abs(x) < limit, converted, -limit)


def from_bfloat16(bits: Vector) -> Vector:
    return (bits.converted("zext", WORD) << 16).as_float()


def to_bfloat16(x: Vector) -> Vector:
    bits = x.bits()
    to_nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return where(x.differs(x), 0x7FFF, to_nearest_even).converted("trunc", HALF_WORD)


def live_lanes(builder: Builder, live: Any, lanes: int) -> Vector:
    """A mask of the first ``live`` lanes."""
    count = builder.trunc(smaller(builder, live, lanes), WORD)
    return Vector(builder, ir.VectorType(WORD, lanes)(list(range(lanes)))) < count
