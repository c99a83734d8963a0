"""Checking a program's arguments against the shapes and dtypes that it was traced with."""

from collections.abc import Sequence
from typing import Any

from nbops.ir import dims, trees
from nbops.ir.values import Value, describe, is_dynamic


class Signature:
    """Checks the arguments of a program, and reads the symbolic sizes off them."""

    def __init__(
        self,
        inputs: Sequence[Value],
        constraints: Sequence[dims.Constraint],
        tree: trees.Tree | None,
    ) -> None:
        self.inputs = inputs
        self.constraints = constraints
        self.tree = tree or trees.sequence(len(inputs))
        self.names = [f"argument {path[1:].replace(']', '', 1)}" for path in self.tree.paths()]

    def leaves(self, args: tuple[Any, ...]) -> list[Any]:
        """The inputs, from arguments nested as when traced, or from the arrays alone."""
        try:
            return self.tree.leaves_of(args, "args")
        except TypeError as error:
            if len(args) == len(self.inputs) and all(map(is_dynamic, args)):
                return list(args)
            raise TypeError(f"the program was traced with other arguments: {error}") from None

    def bind(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The size of each symbol. Errors name the argument and the dimension at fault."""
        sizes: dict[str, Any] = {}
        origins: dict[str, str] = {}
        derived = []
        for name, value, array in zip(self.names, self.inputs, arrays, strict=True):
            if array.dtype != value.dtype:
                raise TypeError(f"{name} should be {describe(value)}, got {describe(array)}")
            if len(array.shape) != len(value.shape):
                raise ValueError(f"{name} should be {describe(value)}, got {describe(array)}")
            if array.shape == value.shape and dims.is_concrete(value.shape):
                continue
            for axis, (declared, size) in enumerate(zip(value.shape, array.shape, strict=True)):
                where = f"dimension {axis} of {name}"
                symbol = declared.name if isinstance(declared, dims.Sym) else None
                if symbol is not None and symbol not in sizes:
                    sizes[symbol], origins[symbol] = size, where
                else:
                    derived.append((where, declared, size))
        self._check(sizes, origins, derived)
        return sizes

    def _check(self, sizes: dims.Sizes, origins: dict[str, str], derived: list[Any]) -> None:
        def explain(*mentioned: dims.Dim) -> str:
            symbols = dims.symbols_of(mentioned)
            return "".join(f"; {name} is {sizes[name]}, from {origins[name]}" for name in symbols)

        # Inside another trace the sizes may be symbols again, and that trace takes the constraints.
        for constraint in self.constraints:
            relation, left, right, reason = constraint
            found = dims.evaluate(left, sizes), dims.evaluate(right, sizes)
            if not dims.is_concrete(found):
                dims.require(found[0], relation, found[1], reason)
            elif not dims.RELATIONS[relation](*found):
                raise ValueError(
                    f"the program needs that {constraint} ({reason}){explain(left, right)}"
                )
        for where, declared, size in derived:
            expected = dims.evaluate(declared, sizes)
            if not dims.is_concrete((size, expected)):
                dims.require(size, "equals", expected, f"{where} should be {expected}")
            elif size != expected:
                raise ValueError(f"{where} should be {declared}, got {size}{explain(declared)}")
