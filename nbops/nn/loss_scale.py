"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.tensor import Tensor
from nbops.ops.common import widen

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
        true = {name: ops.divide(g, self.scale).astype(g.dtype) for name, g in grads.items()}
        checks = [ops.all(abs(g) < math.inf) for g in true.values()]
        return true, functools.reduce(operator.and_, checks, as_tensor(True))

    def updated(self, finite: Any) -> "LossScale":
        """The scale for the next step."""
        good_steps = ops.where(finite, ops.add(self.good_steps, 1), 0)
        grows = good_steps >= self.growth_interval
        scale = as_tensor(self.scale)
        scale = ops.where(finite, ops.where(grows, scale * 2, scale), scale / 2)
        scale, good_steps = ops.clip(scale, _LEAST, _MOST), ops.where(grows, 0, good_steps)
        return self._replace(scale=scale, good_steps=good_steps)
