"""Descriptions of arrays: ``Spec`` for any array, ``Value`` for one place in a program."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbops.dtypes import as_dtype
from nbops.ir import dims
from nbops.ir.dims import Shape
from nbops.runtime.devices import Device, get_device


def _declared_dim(given: Any) -> dims.Dim:
    if isinstance(given, str):
        return dims.symbol(given)
    if given is None or (isinstance(given, int | np.integer) and given < 0):
        raise ValueError(
            f"a dimension is a size of 0 or more, or a name such as 'batch'; got {given}"
        )
    return dims.as_dim(given)


def describe(array: Any) -> str:
    """The dtype and the shape as text, such as ``float32[batch, 8]``."""
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


class Spec:
    """A shape and a dtype that stand for an array. A string in the shape is a symbolic size."""

    __slots__ = ("device", "dtype", "shape")

    def __init__(
        self, shape: Iterable[Any], dtype: Any = "float32", *, device: str | Device | None = None
    ) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            shape = (shape,)
        self.shape: Shape = tuple(map(_declared_dim, shape))
        self.dtype = as_dtype(dtype)
        self.device = None if device is None else get_device(device)

    @classmethod
    def unchecked(cls, shape: Shape, dtype: np.dtype) -> "Spec":
        """For shape rules and the tape, whose shapes and dtypes are already sound."""
        spec = cls.__new__(cls)
        spec.shape, spec.dtype, spec.device = shape, dtype, None
        return spec

    @classmethod
    def of(cls, array: Any) -> "Spec":
        return cls.unchecked(array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"Spec({describe(self)})"

    def _key(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.device


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """An array in a program. It does not know what makes it, so programs can share it.

    A ``weak`` value stands for a Python float, and takes the dtype of the array that it meets.
    """

    shape: Shape
    dtype: np.dtype
    device: Device
    weak: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Value({describe(self)} on {self.device.name})"


def is_dynamic(argument: Any) -> bool:
    """Whether an argument is an input of a program. The others are part of its structure."""
    return (
        isinstance(argument, float | np.ndarray | np.generic | Spec)
        or hasattr(argument, "_nbops_array")
        or hasattr(argument, "__dlpack__")
    )


def resolve(attribute: Any, sizes: dims.Sizes) -> Any:
    """An op's attribute with its symbolic sizes replaced by numbers; itself if it has none."""
    if isinstance(attribute, dims.Sym):
        return attribute.evaluate(sizes)
    if isinstance(attribute, Spec):
        shape = resolve(attribute.shape, sizes)
        return attribute if shape is attribute.shape else Spec.unchecked(shape, attribute.dtype)
    if isinstance(attribute, tuple):
        parts = tuple(resolve(part, sizes) for part in attribute)
        changed = any(new is not old for new, old in zip(parts, attribute, strict=True))
        return getattr(attribute, "_make", tuple)(parts) if changed else attribute
    return attribute


def symbolic_parts(attribute: Any) -> list[dims.Sym]:
    """The symbolic sizes that ``resolve`` would replace."""
    if isinstance(attribute, dims.Sym):
        return [attribute]
    parts = attribute.shape if isinstance(attribute, Spec) else attribute
    return [x for part in parts for x in symbolic_parts(part)] if isinstance(parts, tuple) else []
