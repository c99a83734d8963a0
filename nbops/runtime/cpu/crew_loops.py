"""The native side of ``crew``, for Numba to compile."""

from typing import Any

from nbops.runtime.cpu.crew import (
    ARGUMENT,
    BUSY,
    DEPARTED,
    DISMISSED,
    FAILED,
    FINISHED,
    KERNEL,
    LINGER_MICROSECONDS,
    SEATS,
    STATE,
    STAY_MICROSECONDS,
)
from nbops.runtime.cpu.intrinsics import (
    call_at,
    exchange,
    fetch_add,
    give_way,
    microseconds,
    peek,
    wait_for,
)


def lead(board: Any, kernel: int, argument: int, seats: int, scratch: int) -> None:
    """Offer seats, work, withdraw those still empty, and wait for whoever took one."""
    board[KERNEL], board[ARGUMENT], board[FINISHED], board[FAILED] = kernel, argument, 0, 0
    exchange(board, SEATS, seats)
    returned = call_at(kernel, (argument, 0, scratch))
    taken = seats - max(exchange(board, SEATS, 0), 0)
    wait_for(board, FINISHED, taken)
    if board[FAILED] or not returned:
        raise RuntimeError


def assist(board: Any, scratch: int) -> None:
    arrived = last_busy = microseconds()
    while True:
        seat = fetch_add(board, SEATS, -1) if peek(board, SEATS) > 0 else 0
        if seat > 0:  # the leader now waits for this thread, so the kernel and its memory stay
            if not call_at(board[KERNEL], (board[ARGUMENT], seat, scratch)):
                fetch_add(board, FAILED, 1)
            fetch_add(board, FINISHED, 1)
        now, state = microseconds(), peek(board, STATE)
        if state == BUSY or seat > 0:
            last_busy = now
        is_due = now - last_busy > LINGER_MICROSECONDS or now - arrived > STAY_MICROSECONDS
        if state != BUSY and (is_due or state == DISMISSED):
            fetch_add(board, DEPARTED, 1)
            if peek(board, STATE) != BUSY:
                return
            fetch_add(board, DEPARTED, -1)  # the leader may have counted this thread just before
        give_way()
