"""What the optimisers share: each is a pure update function, and a class that keeps its state."""

import abc
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from nbops import ops
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.state import MODE, no_grad
from nbops.autodiff.tensor import Tensor, tensor
from nbops.dtypes import BOOL
from nbops.ir import TraceError
from nbops.nn import checkpoints
from nbops.nn.clipping import clip_grad_norm
from nbops.nn.loss_scale import LossScale
from nbops.ops.common import narrow

Named = Mapping[str, Any]


def not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be 0 or more, got {value}")
    return float(value)


def zeros_for(param: Any, dtype: Any = None) -> Tensor:
    """Laid out as the parameter is: a filter has its channels last."""
    if param.ndim != 4:
        return ops.zeros_like(param, dtype)
    return ops.zeros_like(ops.transpose(param, (0, 2, 3, 1)), dtype).transpose(0, 3, 1, 2)


def step_scalars(lr: Any, where: Any) -> tuple[Tensor, list[Tensor]]:
    """The learning rate, and a list of the condition if there is one."""
    lr = as_tensor(not_negative("lr", lr) if isinstance(lr, int | float) else lr)
    condition = [] if where is None else [narrow(as_tensor(where), BOOL)]
    if any(scalar.shape for scalar in (lr, *condition)):
        raise ValueError("lr and where must each be one value, with no dimensions")
    return lr, condition


class Optimiser(abc.ABC):
    _pure_twin: ClassVar[str]

    def __init__(
        self, params: Named, lr: float, weight_decay: float, loss_scale: LossScale | None
    ) -> None:
        if not isinstance(params, Mapping) or not all(type(x) is Tensor for x in params.values()):
            raise TypeError("params must be a dict of Tensors, such as model.parameters()")
        self.lr = not_negative("lr", lr)
        self.weight_decay = not_negative("weight_decay", weight_decay)
        self.loss_scale = loss_scale
        self._params = dict(params)

    @abc.abstractmethod
    def _update(self, params: Named, grads: Named, **options: Any) -> dict[str, Tensor]:
        """Move the state of these parameters on, and return their new values."""

    @abc.abstractmethod
    def _state(self) -> dict[str, Tensor]: ...

    @abc.abstractmethod
    def _adopt(self, state: Named) -> None: ...

    def zero_grad(self) -> None:
        for param in self._params.values():
            param.grad = None

    def step(self, *, max_grad_norm: float | None = None) -> None:
        """Update the parameters in place. Those that have no gradient stay as they are.

        ``max_grad_norm`` clips the gradients first, once any loss scale is taken off them.
        """
        if MODE.get().tracer is not None:
            name = type(self).__name__
            raise TraceError.at_user_line(f"{name}.step cannot be traced; use nn.{self._pure_twin}")
        grads = {name: p.grad for name, p in self._params.items() if p.grad is not None}
        options: dict[str, Any] = {"weight_decay": self.weight_decay}
        with no_grad():
            if self.loss_scale is not None:
                grads, options["where"] = self.loss_scale.unscaled(grads)
            if max_grad_norm is not None:
                grads, _ = clip_grad_norm(grads, max_grad_norm)
            moved = self._update({name: self._params[name] for name in grads}, grads, **options)
            for name, param in moved.items():
                self._params[name]._become(param)
            if self.loss_scale is not None:
                self.loss_scale = self.loss_scale.updated(options["where"])

    def state_dict(self) -> dict[str, Tensor]:
        """The optimiser's state and the loss scale, for ``nn.save``."""
        state = {name: value.detach() for name, value in self._state().items()}
        if self.loss_scale is not None:
            state["loss_scale.scale"] = tensor(self.loss_scale.scale)
            state["loss_scale.good_steps"] = tensor(self.loss_scale.good_steps)
        return state

    def load_state_dict(self, arrays: Named) -> None:
        state = self.state_dict()
        checkpoints.restore(state, arrays, "the optimiser")
        self._adopt(state)
        if self.loss_scale is not None:
            scale, good_steps = state["loss_scale.scale"], state["loss_scale.good_steps"]
            self.loss_scale = self.loss_scale._replace(scale=scale, good_steps=good_steps)
