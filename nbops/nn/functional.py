"""Running a model as a pure function, for ``grad``, ``to_static`` and ``compile``."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from nbops.autodiff import tracing
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.state import MODE
from nbops.autodiff.tensor import Tensor
from nbops.nn.checkpoints import check_fit
from nbops.nn.module import Module

_SETTINGS = (Module, int, float, str)


def functional_call(
    model: Module, params: Mapping[str, Any], state: Mapping[str, Any], *args: Any, **kwargs: Any
) -> tuple[Any, dict[str, Tensor]]:
    """Call a model with these parameters and buffers, and return its result and the new buffers.

    Neither the model nor the arguments change. ``model.snapshot()`` gives a first pair.
    """
    substitutes: dict[int, Any] = {}
    for own, given, what in (
        (model.parameters(), params, "params"),
        (model.buffers(), state, "state"),
    ):
        tensors = {
            name: as_tensor(array, own[name]._device if name in own else None)._alias()
            for name, array in given.items()
        }
        check_fit(own, tensors, f"{what} does not fit the model")
        substitutes |= {id(own[name]): tensor for name, tensor in tensors.items()}

    modules = [module for _, module in model._modules()]
    substitutes |= {id(module): copy.copy(module) for module in modules}
    for module in modules:
        attributes = {name: substitutes.get(id(x), x) for name, x in vars(module).items()}
        vars(substitutes[id(module)]).update(attributes)
    if MODE.get().tracer is not None:  # so that eval(), for one, makes a program trace again
        settings = _settings(modules)
        tracing.assume(lambda: _settings(modules) == settings)

    stand_in = substitutes[id(model)]
    return stand_in(*args, **kwargs), stand_in.buffers()


def _settings(modules: list[Module]) -> list[Any]:
    """What a trace depends on, apart from the Tensors."""
    settings: list[Any] = [module.training for module in modules]
    for module in modules:
        attributes = (value for name, value in vars(module).items() if name != "training")
        settings += [value for value in attributes if isinstance(value, _SETTINGS)]
    return settings


class staged:
    """Run a model through ``stage``, such as ``nbops.compile``, and keep its buffers updated.

    A traced function cannot change running statistics itself, so this does it after each call.
    """

    def __init__(self, model: Module, stage: Callable[[Callable[..., Any]], Any]) -> None:
        self._model = model
        self._function = stage(
            lambda modes, *args, **kwargs: functional_call(model, *args, **kwargs)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if MODE.get().tracer is not None:
            return self._model(*args, **kwargs)
        result, state = self._function(*self._operands(), *args, **kwargs)
        for name, buffer in self._model.buffers().items():
            buffer._become(state[name].detach())
        return result

    def program(self, *args: Any, **kwargs: Any) -> Any:
        """What runs for these arguments. With ``backward=True``, what ``backward()`` then runs."""
        return self._function.program(*self._operands(), *args, **kwargs)

    def _operands(self) -> tuple[Any, ...]:
        # The modes are a fixed argument, so that training and inference each keep their trace.
        modes = tuple(module.training for _, module in self._model._modules())
        return modes, self._model.parameters(), self._model.buffers()
