"""A module's global and constant variables, which keep their values from launch to launch."""

import re
from collections.abc import Mapping

from nbops.emulator.faults import Unsupported
from nbops.emulator.memory.arguments import aligned_bytes
from nbops.emulator.memory.global_memory import GlobalBuffer
from nbops.emulator.ptx.parser import Variable
from nbops.emulator.ptx.types import Array, literal_bits, storage

_ADDRESS = re.compile(r"(?:generic\()?([a-zA-Z_$][\w$]*)\)?(?:\+(\d+))?")


class Variables(dict[str, Array]):
    """The bytes of each, by name. They get their initial values when first asked for."""

    def __init__(self, declared: Mapping[str, Variable]) -> None:
        self.declared = declared

    def __missing__(self, name: str) -> Array:
        variable = self.declared[name]
        self[name] = data = aligned_bytes(variable.size, max(variable.align, 16))
        try:
            values = [self._bits(text, variable.type) for text in variable.initializer]
        except (ValueError, KeyError):
            del self[name]
            raise Unsupported(f"the initializer of {name} is not modelled") from None
        data.view(storage(variable.type))[: len(values)] = values
        return data

    def buffer(self, name: str) -> GlobalBuffer:
        """As a kernel sees it: only the host may write constant memory."""
        data = self[name].view()
        data.flags.writeable = self.declared[name].space == "global"
        return GlobalBuffer(name, data, is_argument=False)

    def _bits(self, text: str, type_name: str) -> int:
        if address := _ADDRESS.fullmatch(text):
            return self[address[1]].ctypes.data + int(address[2] or 0)
        return literal_bits(text, type_name)
