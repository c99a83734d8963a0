"""Python imports this as it starts, under ``nbops emulate``. So child processes get the GPU too.

It waits until numba.cuda is imported, so that other programs start as they always do.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)


class _AfterNumbaCuda:
    """Stands first among the finders, and lets the others do the finding."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != "numba.cuda":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        run_module = spec.loader.exec_module

        def run_and_emulate(module: ModuleType) -> None:
            run_module(module)
            sys.modules["numba"].cuda = module  # type: ignore[attr-defined]
            importlib.import_module("nbops.emulation.session").join()

        spec.loader.exec_module = run_and_emulate
        return spec


def _run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterNumbaCuda())
    _run_the_one_that_this_hides()
