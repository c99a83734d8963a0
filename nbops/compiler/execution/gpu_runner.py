"""Compiling and launching a segment's kernels on ``cuda`` or ``emulator``."""

import functools
from collections.abc import Sequence

import numpy as np

from nbops.compiler.codegen.text import KernelSource
from nbops.compiler.execution.calls import KernelCall
from nbops.compiler.execution.planning import SegmentPlan
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import Address, Argument, GpuDevice, Launch, Launcher
from nbops.runtime.toolchain import compiler
from nbops.runtime.toolchain.code import Code, cached_code

_WARP = 32


@functools.cache
def _code(source: KernelSource, entries: int, arch: str) -> Code:
    def generate() -> str:
        from numba import types

        from nbops.compiler.codegen.gpu_dialect import binding

        function = binding().function(source.name, source.text)
        table = types.UniTuple(types.int64, entries)
        return compiler.compile_ptx(
            source.name, function, [table], arch, launch_bounds=(source.threads,)
        )

    identity = [source.text, entries]
    return cached_code(source.name, arch, identity, generate)


def _prepare(device: GpuDevice, call: KernelCall) -> Launcher | None:
    source = call.source
    arguments: list[Argument] = [*call.table()]
    for position, (entry, buffer) in enumerate(call.buffers()):
        arguments[entry] = Address(buffer, f"operand {position}")
    code = _code(source, len(arguments), device.spec.arch)
    if not call.tiles:
        return None
    grid, shared_bytes = (-(-call.tiles // source.teams),), 8 * (source.threads // _WARP)
    return device.prepare(Launch(code, grid, (source.threads,), shared_bytes, tuple(arguments)))


class GpuRunner:
    """Allocates a segment's buffers from the device's pool, and launches its kernels."""

    def __init__(self, plan: SegmentPlan, device: GpuDevice) -> None:
        self._device, self._outputs, self._workspace = device, plan.outputs, plan.workspace
        self._launchers = [each for call in plan.calls if (each := _prepare(device, call))]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        device = self._device
        with device.activate():
            outputs = [device.empty(shape, dtype) for shape, dtype, _ in self._outputs]
            workspace = [device.empty((size,), np.uint8) for size in self._workspace]
            arrays = [*inputs, *outputs, *workspace]
            for launch in self._launchers:
                launch(arrays)
        pairs = zip(outputs, self._outputs, strict=True)
        return [array if axes is None else array.transpose(axes) for array, (*_, axes) in pairs]
