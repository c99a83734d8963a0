"""nbops inside other libraries. Each module loads on first use, and imports its library."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name != "torch":
        raise AttributeError(f"module 'nbops.interop' has no attribute {name!r}")
    return importlib.import_module("nbops.interop.torch")
