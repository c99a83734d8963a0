"""What suites are built from: a run's settings, a case, and checking and timing one."""

import functools
import importlib.util
import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nbops.benchmark import main_loops, steadiness
from nbops.benchmark.results import OURS, Row
from nbops.dtypes import as_dtype, element_type
from nbops.runtime import timer
from nbops.runtime.arrays import as_array, as_kind_of
from nbops.runtime.devices import CPU, Array, Device, get_device
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import is_emulated
from nbops.runtime.profiling import LaunchRecord, profile

Choice = TypeVar("Choice")

_CPU_CACHE_BYTES = 32 << 20
_MOST_COPIES = 64
_RANDOM_PERIOD = 1_000_003  # a prime, so no stride or tile lines up with it


@dataclass(frozen=True)
class Settings:
    """The device, dtype and sizes of a benchmark run."""

    device_name: str
    quick: bool = False
    dtype_name: str | None = None  # None: float32 on cpu, else float16
    batch: int | None = None  # None: the suite's choice
    peers: bool = True  # whether to run contenders other than ours
    timed: bool = True  # if not, each contender just runs once
    repeats: int | None = None  # samples of each contender; None: the suite's choice

    @property
    def device(self) -> Device:
        return get_device(self.device_name)

    @property
    def dtype(self) -> np.dtype:
        usual = "float32" if self.device_name == "cpu" else "float16"
        return as_dtype(self.dtype_name or usual)

    @property
    def on_emulator(self) -> bool:
        return self.device_name.startswith("emulator")

    @property
    def on_gpu(self) -> bool:
        return self.device_name.startswith("cuda")

    @property
    def is_emulated(self) -> bool:
        """Whether the emulator runs the kernels, as a device or behind a GPU's driver."""
        return self.on_emulator or (self.on_gpu and is_emulated(cast(Any, self.device).spec.name))

    def pick(self, *, cpu: Choice, cuda: Choice, emulator: Choice) -> Choice:
        return emulator if self.is_emulated else cuda if self.on_gpu else cpu

    def random(self, rng: np.random.Generator, shape: tuple[int, ...], scale: float = 1) -> Array:
        """Make random normal data on the device. A large array repeats one block, for speed."""
        size = math.prod(shape)
        block = scale * rng.standard_normal(min(size, _RANDOM_PERIOD))
        on_device = self.device.asarray(block.astype(self.dtype))
        return self.device.xp.tile(on_device, -(-size // block.size))[:size].reshape(shape)

    def copies(self, nbytes: int) -> int:
        """How many sets of buffers to rotate through, so that none stays in the last cache."""
        if self.is_emulated or not self.timed:
            return 1
        device = self.device
        cache = device.spec.l2_bytes if isinstance(device, GpuDevice) else _CPU_CACHE_BYTES
        return min(-(-2 * cache // nbytes), _MOST_COPIES)

    def measure(
        self, contenders: Mapping[str, timer.Calls], repeats: int, capture: bool = True
    ) -> dict[str, timer.Timing]:
        """Time the contenders in turns. An emulated GPU runs the timer, but keeps no time."""
        if self.on_emulator or not (self.timed and contenders):
            return {}
        repeats = 1 if self.is_emulated else self.repeats or repeats
        options: dict[str, Any] = {"repeats": repeats, "capture": capture}
        measure = functools.partial(timer.measure_interleaved, self.device, contenders, **options)
        if not self.on_gpu:
            return steadiness.steadiest(measure, 1 if self.quick else steadiness.ATTEMPTS)
        found = measure()
        return {} if self.is_emulated else found

    def torch(self) -> ModuleType | None:
        """PyTorch, set up for speed, if it is wanted and can work on this device's arrays."""
        if not self.peers or importlib.util.find_spec("torch") is None:
            return None
        import torch

        if self.on_gpu and not torch.cuda.is_available():
            return None
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # our float32 is exact too
        return torch


class Case(NamedTuple):
    """One row of a benchmark's table, and the function that measures it."""

    name: str
    run: Callable[[], Row]


# A suite. The first line of its docstring is its table's title.
Cases = Callable[[Settings], Iterable[Case]]

# Given one set of inputs, a contender does its set-up and returns the call to check and time.
Contender = Callable[[Any], Callable[[], Any]]


def check_and_time(
    settings: Settings,
    contenders: Mapping[str, Contender],
    inputs: Any,
    error_of: Callable[[Any], float],
    *,
    flops: int,
    nbytes: int,
) -> Row:
    """Check each contender's result, then time those that are right, taking turns.

    ``inputs`` is an array, or nested tuples of them. On the emulator nothing is timed, and the row
    gets the counts of our launches.
    """
    row = Row(flops=flops, bytes=nbytes)
    copies = range(settings.copies(nbytes) - 1)
    rotation = [inputs, *(map_arrays(lambda x: x.copy(order="K"), inputs) for _ in copies)]
    correct = {}
    for name, contender in contenders.items():
        if name != OURS and not settings.peers:
            continue
        try:
            calls = [contender(buffers) for buffers in rotation]
            with profile() as recorded:
                result = calls[0]()
            error = row.errors[name] = error_of(result)
        except Exception as raised:  # one contender's fault must not lose the others' figures
            row.failures.append(describe_failure(name, raised))
            continue
        if name == OURS and settings.on_emulator:
            row.facts |= _counts(recorded.launches, nbytes)
        if name == OURS and settings.on_gpu and (loops := main_loops.describe(recorded.launches)):
            row.facts["loop"] = loops
        if error <= (allowed := element_type(settings.dtype).tolerance.benchmark):
            correct[name] = calls
        else:
            row.failures.append(f"{name}: error {error:.2g}, over {allowed:g}")
    row.timings = settings.measure(correct, 15 if settings.on_gpu else 5 if settings.quick else 7)
    return row


def describe_failure(who: str, error: BaseException) -> str:
    """Format an exception as a summary line, then its traceback."""
    summary = str(error).strip().partition("\n")[0]
    trace = "".join(traceback.format_exception(error))
    return f"{who}: {type(error).__name__}: {summary}\n{trace}"


def deferred(function: Callable[..., Any], **options: Any) -> Contender:
    """Make a contender that calls ``function(*inputs, **options)``."""
    return lambda inputs: functools.partial(function, *inputs, **options)


def to_torch(array: Array) -> Any:
    """A PyTorch tensor on the same memory."""
    import torch

    return as_kind_of(torch.empty(0), array)


def to_host(result: Any) -> np.ndarray:
    """A NumPy, CuPy or PyTorch array as a NumPy array."""
    return CPU.to_numpy(as_array(result, "result"))


def map_arrays(function: Callable[[Array], Array], inputs: Any) -> Any:
    """Apply a function to an array, or to each one in nested tuples."""
    if not isinstance(inputs, tuple):
        return None if inputs is None else function(inputs)
    return getattr(inputs, "_make", tuple)(map_arrays(function, each) for each in inputs)


def _counts(launches: Sequence[LaunchRecord], least_bytes: int) -> dict[str, Any]:
    resources = [launch.code.resources for launch in launches if launch.code]
    reports = [launch.report for launch in launches if launch.report]
    if not reports:
        return {}
    footprint = sum(report.footprint_bytes for report in reports)
    return {
        "launches": len(launches),
        "registers": max(used.registers for used in resources),
        "spill bytes": sum(used.spill_bytes for used in resources),
        "bank conflicts": sum(report.bank_conflicts for report in reports),
        "footprint bytes": footprint,
        "of least": footprint / least_bytes,
    }
