"""Adam with decoupled weight decay, by PyTorch's formulas."""

import math
from collections.abc import Mapping
from typing import Any

from nbops import ops
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import INT64, wide
from nbops.nn import checkpoints
from nbops.nn.loss_scale import LossScale
from nbops.nn.optimiser import Named, Optimiser, not_negative, step_scalars, zeros_for
from nbops.ops.common import narrow

_PARTS = ("step", "exp_avg", "exp_avg_sq")


def _checked_betas(betas: tuple[float, float]) -> tuple[float, float]:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 up to 1, got {betas}")
    return float(betas[0]), float(betas[1])


def _first_state(params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The averages are float32 or wider, as squares of gradients vanish in float16."""
    state = {}
    for name, param in params.items():
        state[f"step.{name}"] = ops.zeros((), INT64, device=param.device)
        state |= {f"{part}.{name}": zeros_for(param, wide(param.dtype)) for part in _PARTS[1:]}
    return state


def _bias_correction(beta: float, step: Tensor) -> Tensor:
    """``1 - beta ** step``."""
    return -ops.expm1(step * (math.log(beta) if beta else -math.inf))


def adamw_update(
    params: Named,
    grads: Named,
    state: Named | None,
    lr: Any,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    where: Any = None,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """One AdamW step as a pure function: the new parameters and state. None is the first state.

    ``lr`` may be traced. If ``where``, such as ``LossScale``'s ``finite``, is false, nothing moves.
    """
    (first, second), eps = _checked_betas(betas), not_negative("eps", eps)
    decay = not_negative("weight_decay", weight_decay)
    params = {name: as_tensor(param) for name, param in params.items()}
    state = _first_state(params) if state is None else state
    checkpoints.check_fit(params, grads, "grads does not fit params")
    likes = {f"{part}.{name}": param for name, param in params.items() for part in _PARTS}
    likes |= {f"step.{name}": as_tensor(0) for name in params}
    checkpoints.check_fit(likes, state, "state does not fit params")
    lr, condition = step_scalars(lr, where)

    new_params, new_state = dict[str, Tensor](), dict[str, Tensor]()
    for name, param in params.items():
        dtype, device = wide(param.dtype), param._device
        old = [as_tensor(state[f"{part}.{name}"], device) for part in _PARTS]
        g, mean, square = (narrow(as_tensor(x, device), dtype) for x in (grads[name], *old[1:]))
        step, rate = old[0] + 1, lr.to(device)
        mean, square = mean * first + g * (1 - first), square * second + g * g * (1 - second)
        spread = ops.sqrt(square) * narrow(ops.rsqrt(_bias_correction(second, step)), dtype) + eps
        stride = narrow(rate / _bias_correction(first, step), dtype)
        moved = narrow(param, dtype) * narrow(1 - rate * decay, dtype) - stride * (mean / spread)
        new = [narrow(moved, param.dtype), step, mean, square]
        if condition:
            new = [ops.where(condition[0], *pair) for pair in zip(new, (param, *old), strict=True)]
        new_params[name] = new[0]
        new_state |= {f"{part}.{name}": x for part, x in zip(_PARTS, new[1:], strict=True)}
    return new_params, new_state


class AdamW(Optimiser):
    """The AdamW optimiser. It is used as ``SGD`` is."""

    _pure_twin = "adamw_update"

    def __init__(
        self,
        params: Mapping[str, Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        loss_scale: LossScale | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, loss_scale)
        self.betas, self.eps = _checked_betas(betas), not_negative("eps", eps)
        self._averages = _first_state({name: param.detach() for name, param in params.items()})

    def _update(self, params: Named, grads: Named, **options: Any) -> dict[str, Tensor]:
        old = {
            f"{part}.{name}": self._averages[f"{part}.{name}"].to(param.device)
            for name, param in params.items()
            for part in _PARTS
        }
        options |= {"betas": self.betas, "eps": self.eps}
        params, state = adamw_update(params, grads, old, self.lr, **options)
        self._averages |= state
        return params

    def _state(self) -> dict[str, Tensor]:
        return self._averages

    def _adopt(self, state: Named) -> None:
        self._averages = {name: state[name] for name in self._averages}
