"""A call worked out once from shapes and strides: what to allocate, and what to launch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nbops.kernels import isa
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.divisor import Divisor, ceil_div, round_up
from nbops.kernels.cuda.elementwise import ROWS_PER_THREAD, ChannelMap, Repack, RepackAxis
from nbops.kernels.cuda.epilogues import lanes_of
from nbops.kernels.cuda.transforms import Transform
from nbops.kernels.cuda.views import View, dense_strides
from nbops.kernels.isa.structs import StructType, entry_point, run_time_values, type_of
from nbops.runtime import compiler
from nbops.runtime.code import Code, cached_code, source_hash
from nbops.runtime.gpu import Address, Launch
from nbops.runtime.gpu_specs import GpuSpec

if TYPE_CHECKING:
    from nbops.kernels.cuda.product import Product

INDEX_LIMIT = 2**31
_FEWEST_REPACK_AXES = 4  # so that every rank up to this shares one compiled kernel

Chooser = Callable[["Product", GpuSpec], TileConfig]


def kernel_version() -> str:
    """Changes with any source that a GPU kernel is compiled from."""
    return source_hash(Path(__file__).parent, Path(isa.__file__).parent, Path(compiler.__file__))


@dataclass(frozen=True)
class Step:
    """One launch of a struct that has ``run``, ``blocks``, ``threads`` and ``shared_bytes``."""

    name: str
    kernel: Any
    product: "Product | None" = None
    config: TileConfig | None = None

    def code(self, spec: GpuSpec) -> Code:
        return _compile(self.name, type_of(self.kernel), spec.arch, self.kernel.threads)

    def launch(self, spec: GpuSpec) -> Launch:
        arguments = [
            Address(value.index, value.name) if isinstance(value, View) else value
            for value in run_time_values(self.kernel)
        ]
        grid, block = (self.kernel.blocks,), (self.kernel.threads,)
        return Launch(self.code(spec), grid, block, self.kernel.shared_bytes, tuple(arguments))


@functools.cache
def _compile(name: str, kind: StructType, arch: str, threads: int) -> Code:
    def generate() -> str:
        return compiler.compile_ptx(name, *entry_point(kind), arch, launch_bounds=threads)

    return cached_code(name, arch, [kind.description, kernel_version()], generate)


@dataclass
class Plan:
    """Built up by a planning function. It compiles nothing and touches no device."""

    spec: GpuSpec
    choose: Chooser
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

    def launch(self, name: str, kernel: Any) -> None:
        self.steps.append(Step(name, kernel))

    def packed(self, view: View, shape: tuple[int, ...]) -> View:
        """``view`` dense, aligned and padded with zeros to ``shape``: itself if it already is."""
        if view.shape == shape and view.is_dense:
            return view
        packed = self.allocate(f"packed {view.name}", shape, view.dtype)
        self.launch("repack", _repack(view, packed, packing=True))
        return packed

    def with_channels(self, view: View, channels: int) -> View:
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
        self, name: str, transform: Transform, inputs: tuple[View, ...], outputs: tuple[View, ...]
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


def padded(size: int, dtype: np.dtype) -> int:
    return round_up(size, lanes_of(dtype))


def _repack(loose: View, packed: View, packing: bool) -> Repack:
    lanes = lanes_of(packed.dtype)
    *leading, last = zip(packed.shape, packed.strides, loose.shape, loose.strides, strict=True)
    chunks = last[0] // lanes
    axes = [RepackAxis(Divisor.of(size), *rest, 0) for size, *rest in leading if size > 1]
    axes.append(
        RepackAxis(Divisor.of(chunks), lanes, chunks, last[3] * lanes * (chunks > 1), lanes)
    )
    axes.sort(key=lambda axis: abs(axis.loose_stride))
    axes += [RepackAxis(Divisor.of(1), 0, 1, 0, 0)] * (_FEWEST_REPACK_AXES - len(axes))
    count = math.prod(packed.shape) // lanes
    return Repack(count, lanes, loose, packed, tuple(axes), last[2], last[3], packing)
