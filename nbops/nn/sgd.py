"""Stochastic gradient descent with momentum, by PyTorch's formulas."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import apply, as_tensor, operand
from nbops.autodiff.state import MODE, no_grad
from nbops.autodiff.tensor import Tensor, tensor
from nbops.dtypes import BOOL
from nbops.ir import TraceError
from nbops.nn import checkpoints
from nbops.nn.loss_scale import LossScale
from nbops.ops.common import narrow
from nbops.ops.layers.optimiser import SGD_STEP, SGD_STEP_EACH, batches

Named = Mapping[str, Any]


def _checked(name: str, value: float) -> float:
    if not 0 <= value < np.inf:
        raise ValueError(f"{name} must be 0 or more, got {value}")
    return float(value)


def _zeros_like(param: Any) -> Tensor:
    if param.ndim != 4:
        return ops.zeros_like(param)
    return ops.zeros_like(ops.transpose(param, (0, 2, 3, 1))).transpose(0, 3, 1, 2)


def sgd_update(
    params: Named,
    grads: Named,
    velocity: Named | None,
    lr: Any,
    *,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    where: Any = None,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """One SGD step as a pure function: the new parameters and velocities. None is all zeros.

    ``lr`` may be traced. If ``where``, such as ``LossScale``'s ``finite``, is false, nothing moves.
    """
    attrs = {
        "momentum": _checked("momentum", momentum),
        "weight_decay": _checked("weight_decay", weight_decay),
    }
    params = {name: operand(param) for name, param in params.items()}
    velocity = (
        {name: _zeros_like(p) for name, p in params.items()} if velocity is None else velocity
    )
    checkpoints.check_fit(params, grads, "grads does not fit params")
    checkpoints.check_fit(params, velocity, "velocity does not fit params")
    lr = as_tensor(_checked("lr", lr) if isinstance(lr, int | float) else lr)
    condition = [] if where is None else [narrow(as_tensor(where), BOOL)]
    if any(scalar.shape for scalar in (lr, *condition)):
        raise ValueError("lr and where must each be one value, with no dimensions")

    rates: dict[Any, Tensor] = {}

    def scalars(param: Any) -> list[Tensor]:
        kind = param.dtype, param.device if type(param) is Tensor else "cpu"
        if kind not in rates:
            rates[kind] = lr.astype(kind[0]).to(kind[1])
        return [rates[kind], *condition]

    lists = [
        {name: narrow(named[name], param.dtype) for name, param in params.items()}
        for named in (params, grads, velocity)
    ]
    steps: dict[str, Any] = {}
    for names in batches(params):
        tensors, count = [each[name] for each in lists for name in names], len(names)
        results = apply(SGD_STEP_EACH, (*tensors, *scalars(tensors[0])), attrs | {"count": count})
        steps |= {name: results[i::count] for i, name in enumerate(names)}
    for name, param in params.items():
        if name not in steps:
            steps[name] = apply(SGD_STEP, (*(each[name] for each in lists), *scalars(param)), attrs)
    return {name: steps[name][0] for name in params}, {name: steps[name][1] for name in params}


class SGD:
    """The SGD optimiser. It updates ``params``, such as ``model.parameters()``, from ``.grad``.

    With a ``loss_scale``, call ``backward()`` on ``optimizer.loss_scale.scaled(loss)``. A step
    whose gradients overflowed is then skipped. ``lr`` may be changed at any time.
    """

    def __init__(
        self,
        params: Mapping[str, Tensor],
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        loss_scale: LossScale | None = None,
    ) -> None:
        if not isinstance(params, Mapping) or not all(type(x) is Tensor for x in params.values()):
            raise TypeError("params must be a dict of Tensors, such as model.parameters()")
        self.lr, self.momentum = _checked("lr", lr), _checked("momentum", momentum)
        self.weight_decay = _checked("weight_decay", weight_decay)
        self.loss_scale = loss_scale
        self._params = dict(params)
        self._velocity = {name: _zeros_like(param.detach()) for name, param in params.items()}

    def zero_grad(self) -> None:
        for param in self._params.values():
            param.grad = None

    def step(self) -> None:
        """Update the parameters in place. Those that have no gradient stay as they are."""
        if MODE.get().tracer is not None:
            raise TraceError.at_user_line("SGD.step cannot be traced; use nn.sgd_update")
        grads = {name: p.grad for name, p in self._params.items() if p.grad is not None}
        options: dict[str, Any] = {"momentum": self.momentum, "weight_decay": self.weight_decay}
        with no_grad():
            if self.loss_scale is not None:
                grads, options["where"] = self.loss_scale.unscaled(grads)
                self.loss_scale = self.loss_scale.updated(options["where"])
            params = {name: self._params[name] for name in grads}
            old = {name: self._velocity[name].to(params[name].device) for name in grads}
            params, velocity = sgd_update(params, grads, old, self.lr, **options)
            for name, param in params.items():
                self._params[name]._become(param)
        self._velocity |= velocity

    def state_dict(self) -> dict[str, Tensor]:
        """The velocities and the loss scale, for ``nn.save``."""
        state = {f"velocity.{name}": value.detach() for name, value in self._velocity.items()}
        if self.loss_scale is not None:
            state["loss_scale.scale"] = tensor(self.loss_scale.scale)
            state["loss_scale.good_steps"] = tensor(self.loss_scale.good_steps)
        return state

    def load_state_dict(self, arrays: Named) -> None:
        state = self.state_dict()
        checkpoints.restore(state, arrays, "the optimiser")
        self._velocity = {name: state[f"velocity.{name}"] for name in self._velocity}
        if self.loss_scale is not None:
            scale, good_steps = state["loss_scale.scale"], state["loss_scale.good_steps"]
            self.loss_scale = self.loss_scale._replace(scale=scale, good_steps=good_steps)
