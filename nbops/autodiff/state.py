"""Grad mode: the levels of differentiation that are recording, and the current trace."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

#: Orders levels and tape records by age, across threads.
tick = itertools.count(1).__next__


class Level:
    """One call of ``grad`` or ``vjp``. Each record on the tape knows the levels that it serves."""

    __slots__ = ("age", "finished", "open")

    def __init__(self, age: int) -> None:
        self.age = age
        self.open = True  # its function is still running, so ops are recorded for it
        self.finished = False  # no backward pass can follow


#: The level of ``requires_grad`` and ``backward()``.
USER = Level(0)
NO_LEVELS: frozenset[Level] = frozenset()


class Mode(NamedTuple):
    tracer: Any = None
    floor: int = 0  # levels older than this are not recorded


EAGER = Mode()
# A context variable, so that each thread and each asyncio task has its own.
MODE: ContextVar[Mode] = ContextVar("nbops mode", default=EAGER)


@contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    token = MODE.set(mode)
    try:
        yield
    finally:
        MODE.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Record no gradients in this block or decorated function, on this thread.

    A ``grad`` called inside it still works.
    """
    with in_mode(Mode(MODE.get().tracer, tick())):
        yield


def live(levels: frozenset[Level], floor: int) -> frozenset[Level]:
    """The levels that an op must be recorded for."""
    for level in levels:
        if not level.open or level.age < floor:
            return frozenset([kept for kept in levels if kept.open and kept.age >= floor])
    return levels
