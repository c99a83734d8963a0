"""The ``emulator`` device: NumPy arrays, and the GPU's own PTX run with every check on."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbops import emulator
from nbops.dtypes import is_float
from nbops.emulator.execution.launch import MAX_STEPS, run_with
from nbops.emulator.memory.allocations import POISON, poisoned_bytes
from nbops.emulator.memory.tensor_map import Im2colMap
from nbops.emulator.state import LaunchOptions
from nbops.runtime.devices.base import ACTIVE_EMULATOR
from nbops.runtime.devices.gpu import Address, Argument, GpuDevice, Launch, Launcher, TmaDescriptor
from nbops.runtime.devices.gpu_specs import target_spec
from nbops.runtime.profiling import record_launch
from nbops.runtime.toolchain.compiler import require_toolchain


class EmulatorDevice(GpuDevice):
    def __init__(self, arch: str) -> None:
        self.spec = target_spec(arch)
        require_toolchain()
        super().__init__("emulator" if arch == "sm_80" else f"emulator:{arch}")
        self._unwritten: dict[int, emulator.Unwritten] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = ACTIVE_EMULATOR.set(self)
        try:
            yield
        finally:
            ACTIVE_EMULATOR.reset(token)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Storage full of NaNs, whose every byte a kernel must write before one reads it."""
        memory = poisoned_bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        array = memory.view(dtype).reshape(shape)
        self._unwritten[id(array)] = emulator.Unwritten(memory)
        weakref.finalize(array, self._unwritten.pop, id(array), None)
        return array

    def note_host_writes(self, arrays: Sequence[np.ndarray]) -> None:
        """Count as written whatever a user's own code may have stored in arrays from ``empty``.

        Only in a float is the poison no value that anyone would store.
        """
        for array in arrays:
            if (tracked := self._unwritten.get(id(array))) is None:
                continue
            elements = tracked.array.reshape(-1, array.itemsize)
            stored = (elements != POISON).any(axis=1) | (not is_float(array.dtype))
            tracked.written |= np.repeat(stored, array.itemsize)

    def prepare(self, launch: Launch) -> Launcher:
        def run(arrays: Sequence[np.ndarray]) -> None:
            code, (args, names, unwritten) = launch.code, self._bind(launch, arrays)
            report = emulator.run(
                *(code.ptx, launch.grid, launch.block, args),
                entry=code.name,
                shared_bytes=launch.shared_bytes,
                arch=self.spec.arch,
                names=names,
                unwritten=unwritten,
            )
            record_launch(code.name, self.name, code, report)

        return run

    def run(self, launch: Launch, arrays: Sequence[np.ndarray], **options: Any) -> emulator.Report:
        """Launch with these `LaunchOptions`, and leave no record in a profile."""
        code, (args, names, unwritten) = launch.code, self._bind(launch, arrays)
        chosen = LaunchOptions(names, unwritten, MAX_STEPS, **options)
        shape = launch.grid, launch.block, launch.shared_bytes
        return run_with(chosen, code.ptx, code.name, *shape, args, self.spec.arch)

    def _bind(
        self, launch: Launch, arrays: Sequence[np.ndarray]
    ) -> tuple[list[Any], list[str], list[emulator.Unwritten]]:
        tracked = {id(array) for array in arrays} & self._unwritten.keys()
        return (
            [_resolve(argument, arrays) for argument in launch.arguments],
            [_name(argument) for argument in launch.arguments],
            [self._unwritten[key] for key in tracked],
        )


def _resolve(argument: Argument, arrays: Sequence[np.ndarray]) -> Any:
    if isinstance(argument, Address):
        return arrays[argument.position]
    if not isinstance(argument, TmaDescriptor):
        return argument
    address, shape, strides, box, swizzle, pixels = argument
    if pixels is None:
        return emulator.TensorMap(arrays[address.position], shape, strides, box, swizzle)
    walk = pixels.lower, pixels.upper, box[0], box[1], swizzle, (1, *pixels.steps, 1)
    return Im2colMap(arrays[address.position], shape, strides, *walk)


def _name(argument: Argument) -> str:
    if isinstance(argument, TmaDescriptor):
        return argument.array.name
    return argument.name if isinstance(argument, Address) else "scalar"
