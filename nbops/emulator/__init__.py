"""Runs PTX on the CPU, and reports races, bad addresses, bytes moved and bank conflicts."""

from nbops.emulator.counters import Report as Report
from nbops.emulator.execution.launch import run
from nbops.emulator.faults import KernelFault, Unsupported
from nbops.emulator.memory.global_memory import Unwritten
from nbops.emulator.memory.tensor_map import TensorMap

__all__ = ["KernelFault", "TensorMap", "Unsupported", "Unwritten", "run"]
