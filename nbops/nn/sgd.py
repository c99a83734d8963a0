"""Stochastic gradient descent with momentum, by PyTorch's formulas."""

from collections.abc import Mapping
from typing import Any

from nbops.autodiff.dispatch import apply, operand
from nbops.autodiff.tensor import Tensor
from nbops.nn import checkpoints
from nbops.nn.loss_scale import LossScale
from nbops.nn.optimiser import Named, Optimiser, not_negative, step_scalars, zeros_for
from nbops.ops.common import narrow
from nbops.ops.layers.optimiser import SGD_STEP, SGD_STEP_EACH, batches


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
        "momentum": not_negative("momentum", momentum),
        "weight_decay": not_negative("weight_decay", weight_decay),
    }
    params = {name: operand(param) for name, param in params.items()}
    velocity = {name: zeros_for(p) for name, p in params.items()} if velocity is None else velocity
    checkpoints.check_fit(params, grads, "grads does not fit params")
    checkpoints.check_fit(params, velocity, "velocity does not fit params")
    lr, condition = step_scalars(lr, where)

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


class SGD(Optimiser):
    """The SGD optimiser. It updates ``params``, such as ``model.parameters()``, from ``.grad``.

    With a ``loss_scale``, call ``backward()`` on ``optimizer.loss_scale.scaled(loss)``. A step
    whose gradients overflowed is then skipped. ``lr`` may be changed at any time.
    """

    _pure_twin = "sgd_update"

    def __init__(
        self,
        params: Mapping[str, Tensor],
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        loss_scale: LossScale | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, loss_scale)
        self.momentum = not_negative("momentum", momentum)
        self._velocity = {name: zeros_for(param.detach()) for name, param in params.items()}

    def _update(self, params: Named, grads: Named, **options: Any) -> dict[str, Tensor]:
        old = {name: self._velocity[name].to(param.device) for name, param in params.items()}
        params, velocity = sgd_update(
            params, grads, old, self.lr, momentum=self.momentum, **options
        )
        self._velocity |= velocity
        return params

    def _state(self) -> dict[str, Tensor]:
        return {f"velocity.{name}": value for name, value in self._velocity.items()}

    def _adopt(self, state: Named) -> None:
        self._velocity = {name: state[f"velocity.{name}"] for name in self._velocity}
