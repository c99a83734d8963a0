"""Running a grouped program: generated code for its segments, ordinary ops for the rest."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from nbops import flags
from nbops.compiler.execution.cpu_runner import CpuRunner
from nbops.compiler.execution.gpu_runner import GpuRunner
from nbops.compiler.execution.layouts import keeps_axes
from nbops.compiler.execution.memory import KernelSegment, MemoryPlan
from nbops.compiler.execution.planning import SegmentPlan
from nbops.compiler.fusion import rules
from nbops.ir import Node, Program, Value, dims
from nbops.ir.execution import check_results, device_of_node, resolve_attrs, run_op
from nbops.runtime.devices import CPU, Array, Device
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.graphs import Replayer

_PLANS_KEPT = 256  # for each segment
# These read an index on the host or move data, which waits for the GPU and cannot be captured.
_WAITING: tuple[str, ...]
_WAITING = ("gather", "index_add", "take_along_axis", "scatter_add", "check_labels", "to_device")
# So do Thrust and cuSOLVER.
_WAITING += ("argsort", "last_writes", "solve", "pinv", "check_cutoff", "cholesky", "eigh", "svd")
_WAITING += ("det", "slogdet", "cofactors")

Run = Callable[[Sequence[Array], dims.Sizes], Sequence[Array]]


class _Runnable(NamedTuple):
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Run
    launches: int = 0
    captured_on: Any = None  # the GPU on which it may be part of a graph
    is_pure: bool = False  # a user's op may have effects, so it keeps its place


def _remembered(cache: dict[Any, Any], key: Any, make: Callable[[], Any]) -> Any:
    found = cache.get(key)
    if found is None:
        if len(cache) >= _PLANS_KEPT:
            cache.clear()
        found = cache[key] = make()
    return found


class Executor:
    """Runs a fused program on arrays. It changes no input and no earlier result."""

    def __init__(self, program: Program) -> None:
        self._signature = program.signature
        checked = flags.value("cinn_check_jit_instruction_shape")
        self._plan = MemoryPlan(program, apart=checked)
        steps = [_step(each, checked) for each in self._plan.steps]
        steps = _with_graphs(_waits_first(steps), program)
        self._run = _sequence(program.inputs, steps, program.outputs, program.constants)
        self._sizes: dict[Any, dims.Sizes] = {}

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        sizes = _remembered(self._sizes, key, lambda: self._signature.bind(arrays))
        with np.errstate(all="ignore"):
            return self._run(arrays, sizes)

    def source(self, sizes: dims.Sizes) -> str:
        segments = [step for step in self._plan.steps if isinstance(step, KernelSegment)]
        calls = [call for segment in segments for call in SegmentPlan(segment, sizes, None).calls]
        return "\n\n".join(dict.fromkeys(call.source.text for call in calls))


def _sequence(
    inputs: Sequence[Value],
    steps: Sequence[_Runnable],
    outputs: Sequence[Value],
    constants: Mapping[Value, Array],
) -> Run:
    """Chain steps into one function, which frees each array after its last use."""
    used, schedule = set(outputs), []
    for step in reversed(steps):
        last_used = tuple({*step.inputs, *step.outputs} - used)
        used.update(last_used)
        schedule.append((step, last_used))
    schedule.reverse()

    def run(arrays: Sequence[Array], sizes: dims.Sizes) -> list[Array]:
        held = {**constants, **dict(zip(inputs, arrays, strict=True))}
        for step, last_used in schedule:
            results = step.run([held[value] for value in step.inputs], sizes)
            held.update(zip(step.outputs, results, strict=True))
            del results
            for value in last_used:
                del held[value]
        return [held[value] for value in outputs]

    return run


def _step(part: KernelSegment | Node, checked: bool) -> _Runnable:
    nodes = part.nodes if isinstance(part, KernelSegment) else (part,)
    device = device_of_node(nodes[0])
    run = _SegmentRun(part) if isinstance(part, KernelSegment) else _op_run(part, device)
    if checked or not nodes[0].op.builtin:
        run = _checking(nodes[0], run)
    is_pure = all(node.op.builtin for node in nodes)
    may_capture = is_pure and getattr(device, "is_hardware", False) and not checked
    may_capture &= not any(node.name.startswith(_WAITING) for node in nodes)
    launches = sum(node.name not in rules.VIEWS for node in nodes)
    return _Runnable(
        part.inputs, part.outputs, run, launches, device if may_capture else None, is_pure
    )


def _op_run(node: Node, device: Device) -> Run:
    resolved: dict[Any, Any] = {}

    def run(arrays: Sequence[Array], sizes: dims.Sizes) -> Sequence[Array]:
        attrs = _remembered(
            resolved, tuple(sizes.values()), lambda: resolve_attrs(node.attrs, sizes)
        )
        return run_op(node.op, device, arrays, attrs)

    return run


def _checking(node: Node, run: Run) -> Run:
    def checked(arrays: Sequence[Array], sizes: dims.Sizes) -> Sequence[Array]:
        results = run(arrays, sizes)
        check_results(node, results, sizes)
        return results

    return checked


class _SegmentRun:
    """Plans once for each set of sizes and strides. A new plan rarely needs new code."""

    def __init__(self, segment: KernelSegment) -> None:
        self._segment = segment
        self._runners: dict[Any, Any] = {}
        reshaped = {n.inputs[0] for n in segment.nodes if n.name == "reshape" and not keeps_axes(n)}
        for node in reversed(segment.nodes):
            if node.name == "reshape" and node.outputs[0] in reshaped:
                reshaped.add(node.inputs[0])
        self._is_reshaped = [value in reshaped for value in segment.inputs]

    def __call__(self, arrays: Sequence[Array], sizes: dims.Sizes) -> Sequence[Array]:
        arrays = list(map(self._addressable, arrays, self._is_reshaped))
        key = *sizes.values(), *[(array.shape, array.strides, array.dtype) for array in arrays]
        return _remembered(self._runners, key, lambda: self._runner(arrays, sizes))(arrays)

    def _addressable(self, array: Array, is_reshaped: bool) -> Array:
        """Native code is handed the array's address. ``SegmentPlan`` checks its shape and dtype."""
        device = self._segment.device
        if not isinstance(array, device.xp.ndarray):
            found = f"{type(array).__module__}.{type(array).__name__}"
            raise TypeError(f"compiled code on {device.name} needs an array there, got {found}")
        is_aligned = getattr(array.flags, "aligned", True)  # a field of a packed record is not
        if is_aligned and (array.flags.c_contiguous or not is_reshaped):
            return array
        with device.activate():
            return array.copy(order="C")

    def _runner(self, arrays: Sequence[Array], sizes: dims.Sizes) -> Any:
        plan, device = SegmentPlan(self._segment, sizes, arrays), self._segment.device
        if device is CPU:
            return CpuRunner(plan, len(arrays))
        assert isinstance(device, GpuDevice)
        return GpuRunner(plan, device)


def _waits_first(steps: Sequence[_Runnable]) -> list[_Runnable]:
    """A step that cannot be captured splits a graph, unless it can go before all that can."""
    first, rest, late = list[_Runnable](), list[_Runnable](), set[Value]()
    for step in steps:
        if step.captured_on is None and (
            not rest or (step.is_pure and late.isdisjoint(step.inputs))
        ):
            first.append(step)
        else:
            rest.append(step)
            late.update(step.outputs)
    return first + rest


def _with_graphs(steps: Sequence[_Runnable], program: Program) -> list[_Runnable]:
    """Replace each run of capturable steps with one step that replays a CUDA graph."""
    last_read = {value: position for position, step in enumerate(steps) for value in step.inputs}
    last_read |= dict.fromkeys(program.outputs, len(steps))
    joined, end = [], 0
    for device, alike in groupby(steps, lambda step: step.captured_on):
        run = list(alike)
        end += len(run)
        if device is None:
            joined += run
            continue
        made = dict.fromkeys(chain.from_iterable(step.outputs for step in run))
        read = dict.fromkeys(chain.from_iterable(step.inputs for step in run))
        inputs = tuple(x for x in read if x not in made and x not in program.constants)
        outputs = tuple(value for value in made if last_read.get(value, 0) >= end)
        function = _sequence(inputs, run, outputs, program.constants)
        launches = sum(step.launches for step in run)
        joined.append(_Runnable(inputs, outputs, Replayer(device, function, launches, _copy_each)))
    return joined


def _copy_each(device: Device, targets: Sequence[Array], sources: Sequence[Array]) -> None:
    from nbops.kernels import gpu_foreach  # late, as the kernels are slow to import

    gpu_foreach.copy(device, targets, sources)
