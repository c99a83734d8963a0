"""Modules that hold others, named 0, 1 and so on."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from nbops.nn.module import Module


class _Numbered(Module):
    def _append(self, modules: Iterable[Module]) -> None:
        for index, module in enumerate(list(modules), sum(1 for _ in self)):
            if not isinstance(module, Module):
                raise TypeError(f"{type(self).__name__} takes modules, got {type(module).__name__}")
            setattr(self, str(index), module)

    def __iter__(self) -> Iterator[Module]:
        return (module for name, module in vars(self).items() if name.isdecimal())

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class Sequential(_Numbered):
    """Modules applied in turn."""

    def __init__(self, *modules: Module) -> None:
        self._append(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleList(_Numbered):
    """A list of modules, whose parameters are trained and saved."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._append(modules)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def append(self, module: Module) -> Self:
        self._append([module])
        return self
