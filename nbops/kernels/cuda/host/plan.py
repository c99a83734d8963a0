"""The launch plan of a call: its allocations and kernels, worked out from shapes and strides."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.elementwise import ROWS_PER_THREAD, ChannelMap, Repack, RepackAxis
from nbops.kernels.cuda.device.epilogues import lanes_of
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.transforms import Keep, Transform
from nbops.kernels.cuda.host.code import code_of
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.views import View, dense_strides, padded
from nbops.kernels.isa.structs import run_time_values
from nbops.kernels.problems import INDEX_LIMIT
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import GpuDevice, Launch, Launcher, TmaDescriptor
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.toolchain.code import Code

_FEWEST_REPACK_AXES = 4  # so that every rank up to this shares one compiled kernel

Chooser = Callable[[Product, GpuSpec], TileConfig]


@dataclass(frozen=True)
class Step:
    """One launch."""

    name: str
    kernel: Any  # a Kernel
    product: Product | None = None
    config: TileConfig | None = None
    tensor_maps: tuple[TmaDescriptor, ...] = ()

    def code(self, spec: GpuSpec) -> Code:
        return code_of(self.kernel, self.name, spec.arch)

    def launch(self, spec: GpuSpec) -> Launch:
        values = run_time_values(self.kernel)
        arguments = [value.address if isinstance(value, View) else value for value in values]
        grid, block = (self.kernel.blocks,), (self.kernel.threads,)
        shared_bytes = self.kernel.shared_bytes
        return Launch(self.code(spec), grid, block, shared_bytes, (*arguments, *self.tensor_maps))


@dataclass
class Plan:
    """Allocations and launches, which a planner builds up with no arrays and no device."""

    spec: GpuSpec
    choose: Chooser
    patience: int = 0  # nanoseconds after which a wait inside a kernel gives up; 0 for never
    inputs: list[View] = field(default_factory=list)
    allocations: list[View] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def input(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
        aligned: bool = True,
    ) -> View:
        """Declare the call's next array. All come before the first allocation."""
        strides = dense_strides(shape) if strides is None else strides
        self.inputs.append(View(len(self.inputs), name, shape, strides, dtype, aligned))
        return self.inputs[-1]

    def allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> View:
        if math.prod(shape) >= INDEX_LIMIT:
            raise ValueError(
                f"{name} would need the shape {shape}; GPU kernels index fewer than 2**31 elements"
            )
        position = len(self.inputs) + len(self.allocations)
        self.allocations.append(View(position, name, shape, dense_strides(shape), dtype))
        return self.allocations[-1]

    def launch(self, name: str, kernel: Kernel) -> None:
        self.steps.append(Step(name, kernel))

    def launchers(self, device: GpuDevice) -> list[Launcher]:
        """Compiles and loads the steps."""
        return [device.prepare(step.launch(device.spec)) for step in self.steps]

    def packed(self, view: View, shape: tuple[int, ...]) -> View:
        """``view`` dense, aligned and padded with zeros to ``shape``: itself if it already is."""
        if view.shape == shape and view.is_dense:
            return view
        packed = self.allocate(f"packed {view.name}", shape, view.dtype)
        self.launch("repack", _repack(view, packed, packing=True))
        return packed

    def in_chunks(self, view: View, dtype: np.dtype | None = None) -> View:
        """Packed, with its last axis padded as that of an array of ``dtype`` would be."""
        channels = padded(view.shape[-1], view.dtype if dtype is None else dtype)
        return self.packed(view, (*view.shape[:-1], channels))

    def trimmed(self, view: View, shape: tuple[int, ...]) -> View:
        """The first ``shape`` of a padded result, dense."""
        if view.shape == shape:
            return view
        return self.unpack(view, self.allocate(view.name, shape, view.dtype))

    def unpack(self, packed: View, loose: View) -> View:
        self.launch("repack", _repack(loose, packed, packing=False))
        return loose

    def map(
        self, name: str, transform: Transform, inputs: tuple[View, ...], outputs: tuple[Keep, ...]
    ) -> None:
        """Apply a transform to packed arrays of one shape."""
        *leading, channels = inputs[0].shape
        lanes = lanes_of(inputs[0].dtype)
        rows, chunks = math.prod(leading), channels // lanes
        count = ceil_div(rows, ROWS_PER_THREAD) * chunks
        kernel = ChannelMap(
            count, lanes, transform, inputs, outputs, Divisor.of(chunks), rows * chunks
        )
        self.launch(name, kernel)


class CompiledPlan:
    """A plan compiled for one device."""

    def __init__(self, device: GpuDevice, plan: Plan, result: Any) -> None:
        self.device = device
        self.result = result
        self.allocations = [(view.shape, view.dtype) for view in plan.allocations]
        self.launchers = plan.launchers(device)

    def __call__(self, inputs: list[Array]) -> Any:
        with self.device.activate():
            arrays = inputs + [self.device.empty(*allocation) for allocation in self.allocations]
            for launch in self.launchers:
                launch(arrays)
        return with_arrays(self.result, arrays)


def with_arrays(result: Any, arrays: list[Array]) -> Any:
    """A planner's result, with arrays in place of its views."""
    if isinstance(result, View):
        return arrays[result.index].transpose(result.axes) if result.axes else arrays[result.index]
    return result and type(result)(*[with_arrays(member, arrays) for member in result])


def _repack(loose: View, packed: View, packing: bool) -> Repack:
    lanes = lanes_of(packed.dtype)
    *leading, last = zip(packed.shape, packed.strides, loose.shape, loose.strides, strict=True)
    chunks = last[0] // lanes
    axes = [RepackAxis(Divisor.of(axis[0]), *axis[1:], 0) for axis in leading if axis[0] > 1]
    axes.append(
        RepackAxis(Divisor.of(chunks), lanes, chunks, last[3] * lanes * (chunks > 1), lanes)
    )
    axes.sort(key=lambda axis: abs(axis.loose_stride))
    axes += [RepackAxis(Divisor.of(1), 0, 1, 0, 0)] * (_FEWEST_REPACK_AXES - len(axes))
    count = math.prod(packed.shape) // lanes
    return Repack(count, lanes, loose, packed, packing, tuple(axes), last[2], last[3])
