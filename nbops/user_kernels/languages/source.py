"""What ``nbops.kernel`` needs from a kernel in any language."""

import abc
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from nbops.runtime.devices.gpu import Launch
from nbops.user_kernels.arguments import Arguments, Description


class LaunchShape(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int = 0


# A call's shape and arguments, all else that its code depends on, and what to do after the launch.
Call = tuple[LaunchShape, Arguments, Hashable, Sequence[Callable[[], Any]]]


class Variant(NamedTuple):
    """All of a `Call` but the arrays' addresses."""

    shape: LaunchShape
    described: tuple[Description, ...]
    settings: Any


class Source(abc.ABC):
    name: str
    has_checked_build = False  # other code for the emulator, in which indices are checked

    def configure(self, configuration: Any) -> tuple[Any, Any]:
        """The shape that ``bind`` takes, and the stream, from what is between the brackets."""
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError(
                f"launch as {self.name}[grid, block] or [grid, block, stream, shared_bytes], "
                f"got {configuration!r}"
            )
        grid, block, stream, shared_bytes = (*configuration, 0, 0)[:4]
        if operator.index(shared_bytes) < 0:
            raise ValueError(f"shared_bytes must not be negative, got {shared_bytes}")
        return LaunchShape(
            extents(grid, "grid"), extents(block, "block"), int(shared_bytes)
        ), stream

    def refuse(self, keywords: Mapping[str, Any]) -> NoReturn:
        raise TypeError(f"kernel {self.name} takes its arguments by position, got {[*keywords]}")

    @abc.abstractmethod
    def bind(self, shape: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Call: ...

    @abc.abstractmethod
    def launch(self, variant: Variant, arch: str, checked: bool = False) -> Launch:
        """Its launch, whose code is compiled if it is new."""


def extents(given: Any, name: str, least: int = 1) -> tuple[int, ...]:
    if type(given) is int and given > 0:
        return (given,)
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a tuple of them, got {given!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ValueError(f"{name} must be one to three positive sizes, got {given!r}")
    return sizes


def parameters_of(described: Sequence[Description]) -> tuple[Any, ...]:
    return tuple(part for argument in described for part in argument.parameters())
