"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import apply, as_tensor
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import wide
from nbops.ops.common import widen
from nbops.ops.layers.optimiser import UNSCALE_EACH, batches, unscale

_LEAST, _MOST = 2.0**-14, 2.0**64  # a scale of 0 or infinity could never recover


class LossScale(NamedTuple):
    """The state of dynamic loss scaling, like PyTorch's GradScaler, as a value that can be traced.

    The scale halves after a step that overflowed, and doubles after ``growth_interval`` good ones.
    """

    scale: Any = np.float32(2**16)
    good_steps: Any = np.int64(0)
    growth_interval: int = 2000

    def scaled(self, loss: Any) -> Tensor:
        """The loss times the scale, which is what to differentiate."""
        return widen(as_tensor(loss)) * self.scale

    def unscaled(self, grads: Mapping[str, Any]) -> tuple[dict[str, Tensor], Tensor]:
        """The true gradients, and whether all of them are finite."""
        true: dict[str, Tensor] = {}
        checks = []
        for names in batches(grads):
            first = grads[names[0]]
            scale = as_tensor(self.scale).astype(wide(first.dtype)).to(first.device)
            *results, finite = apply(UNSCALE_EACH, (scale, *(grads[n] for n in names)), {})
            true.update(zip(names, results, strict=True))
            checks.append(finite)
        rest = {name: g for name, g in grads.items() if name not in true}
        if rest or not checks:
            *results, finite = unscale(self.scale, *rest.values())
            true.update(zip(rest, results, strict=True))
            checks.append(finite)
        return {name: true[name] for name in grads}, functools.reduce(operator.and_, checks)

    def updated(self, finite: Any) -> "LossScale":
        """The scale for the next step."""
        good_steps = ops.where(finite, ops.add(self.good_steps, 1), 0)
        grows = good_steps >= self.growth_interval
        scale = as_tensor(self.scale)
        scale = ops.where(finite, ops.where(grows, scale * 2, scale), scale / 2)
        scale, good_steps = ops.clip(scale, _LEAST, _MOST), ops.where(grows, 0, good_steps)
        return self._replace(scale=scale, good_steps=good_steps)
