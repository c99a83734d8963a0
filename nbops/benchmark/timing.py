"""The benchmarks' timer and table, for a user's own functions."""

import contextvars
from collections.abc import Callable, Mapping, Sequence

from tabulate import tabulate

from nbops.benchmark.report import significant
from nbops.errors import DeviceError
from nbops.runtime.devices import get_device
from nbops.runtime.profiling import profile
from nbops.runtime.timer import Calls, Timing, measure_interleaved

Call = Callable[[], object]


def measure(
    device: str, contenders: Mapping[str, Call | Sequence[Call]], *, repeats: int = 20
) -> dict[str, Timing]:
    """Time functions of no arguments on ``"cpu"`` or ``"cuda"``, in turns and after a warm-up.

    A contender may be a list of calls on different buffers, which then do not stay in cache.
    """
    if not isinstance(contenders, Mapping):
        raise TypeError(f"contenders must be a dict of functions by name, got {contenders!r}")
    calls = {name: [given] if callable(given) else given for name, given in contenders.items()}
    if not device.startswith("emulator"):  # which the timer refuses
        for name, own in calls.items():
            contextvars.copy_context().run(_require_device, name, own, get_device(device).name)
    return measure_interleaved(device, calls, repeats=repeats)


def _require_device(name: str, calls: Calls, device: str) -> None:
    """The wall clock would time the emulator, or only the queueing of a GPU's work."""
    with profile() as launched:
        for call in calls[:1]:
            call()
    if others := {launch.device for launch in launched.launches} - {device}:
        raise DeviceError(f"{name} runs a kernel on {others.pop()}, so it has no time on {device}")


def table(timings: Mapping[str, Timing], *, flops: int = 0, bytes: int = 0) -> str:
    """Format timings as a table, with each speed as a multiple of the first contender's.

    ``flops`` and ``bytes`` are the work of one call, and add the rates.
    """
    if not timings:
        raise ValueError("there are no timings to show")
    first = next(iter(timings.values()))
    rows = []
    for name, timing in timings.items():
        row = {"": name, "time ms": significant(1e3 * timing.seconds)}
        row["spread"] = f"{timing.spread:.0%}"
        for unit, work in (("GFLOP/s", flops), ("GB/s", bytes)):
            if work:
                row[unit] = significant(work / timing.seconds / 1e9)
        rows.append(row | {"speed": f"{first.seconds / timing.seconds:.2f}x"})
    alignment = ["left", *["right"] * (len(rows[0]) - 1)]
    body = tabulate(rows, "keys", disable_numparse=True, colalign=alignment)
    return f"{body}\nTimed by {first.method}."
