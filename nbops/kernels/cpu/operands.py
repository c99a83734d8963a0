"""The operands and extra results of a convolution that has a batch norm or a ReLU fused in."""

from typing import NamedTuple

import numpy as np

from nbops.kernels.records import Affine, PendingGradient
from nbops.runtime.devices import Array

# Overflow and NaN travel in the results, as they do on a GPU, without NumPy's warnings.
quietly = np.errstate(all="ignore")


class FusedRelu(NamedTuple):
    """The operand ``relu(affine1(x1) + affine2(x2))``, computed as it is loaded."""

    x1: np.ndarray
    affine1: Affine
    x2: np.ndarray | None = None
    affine2: Affine | None = None
    ceiling: int = 0  # the most that it can be; 0 for no limit


ConvOperand = np.ndarray | FusedRelu | PendingGradient


class MaskedGradient(NamedTuple):
    """A data gradient after the ReLU's mask, with the batch norms' sums in float64."""

    gradient: np.ndarray  # in the accumulator's dtype
    sums: np.ndarray  # [3, C]: of gradient, and of gradient * (x - mean) for x1 and for x2


class ChannelMoments(NamedTuple):
    """The count, mean and sum of squared deviations of each channel, in float64."""

    size: int
    mean: np.ndarray
    squared_deviations: np.ndarray

    @classmethod
    def merged(
        cls, sizes: np.ndarray, means: np.ndarray, deviations: np.ndarray
    ) -> "ChannelMoments":
        """Combine the moments of parts, along the first axis, with no cancellation."""
        weights = sizes[:, None]
        mean = means[0] + (weights * (means - means[0])).sum(0) / sizes.sum()
        between = weights * (means - mean) ** 2
        return cls(int(sizes.sum()), mean, (deviations + between).sum(0))


def leading_array(operand: ConvOperand) -> np.ndarray:
    """The array whose shape and dtype the operand has."""
    return operand if isinstance(operand, np.ndarray) else operand[0]


def norm_gradients(
    g: Array, x: Array, mean: Array, inv_std: Array, scale: Array, sums: Array
) -> tuple[PendingGradient, np.ndarray, np.ndarray]:
    """Batch norm's dx, dgamma and dbeta, from the sums of ``g`` and of ``g * (x - mean)``."""
    dbeta, dgamma, count = sums[0], sums[1] * inv_std, x.size // len(mean)
    coefficients = np.array([scale, dbeta / count, mean, dgamma * inv_std / count], mean.dtype)
    return PendingGradient(g, x, coefficients), dgamma.astype(mean.dtype), dbeta.astype(mean.dtype)
