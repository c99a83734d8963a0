"""From a batch norm's per-channel totals to its statistics, or to its gradients."""

import numpy as np

from nbops.kernels.cuda.device.monoids import State
from nbops.kernels.cuda.device.reduce import Finisher
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    device_function,
    length,
    load_constant,
    rsqrt,
    static_range,
    store,
)


class NormGradients(Struct):
    mean: Pointer
    inv_std: Pointer
    gamma: Pointer
    grad_gamma: Pointer
    grad_beta: Pointer
    coefficients: Pointer


class BatchNormBackward(Finisher):
    """From the sums of ``g`` and ``g * (x - mean)``: dgamma, dbeta, and dx's coefficients."""

    norms: tuple[NormGradients, ...]
    channels: Index
    pixels: np.floating

    @device_function
    def finish(self, channel: Index, total: State) -> None:
        for i in static_range(length(self.norms)):
            norm, lanes = self.norms[i], length(total[0])
            mean = load_constant(norm.mean + channel, lanes)
            inv_std = load_constant(norm.inv_std + channel, lanes)
            grad_beta, grad_gamma = total[0], total[i + 1] * inv_std
            store(norm.grad_beta + channel, grad_beta)
            store(norm.grad_gamma + channel, grad_gamma)
            first = norm.coefficients + channel
            store(first, load_constant(norm.gamma + channel, lanes) * inv_std)
            store(first + self.channels, grad_beta / self.pixels)
            store(first + 2 * self.channels, mean)
            store(first + 3 * self.channels, grad_gamma * inv_std / self.pixels)


class MeanAndVariance(Finisher):
    mean: Pointer
    var: Pointer

    @device_function
    def finish(self, channel: Index, total: State) -> None:
        count, mean, spread = total
        store(self.mean + channel, mean)
        store(self.var + channel, spread / count)


class BatchStatistics(Finisher):
    gamma: Pointer
    old_mean: Pointer
    old_var: Pointer
    eps: np.floating
    momentum: np.floating
    mean: Pointer
    var: Pointer
    inv_std: Pointer
    scale: Pointer
    running_mean: Pointer
    running_var: Pointer

    @device_function
    def finish(self, channel: Index, total: State) -> None:
        count, mean, spread = total
        var = spread / count
        inv_std = rsqrt(var + self.eps)
        store(self.mean + channel, mean)
        store(self.var + channel, var)
        store(self.inv_std + channel, inv_std)
        store(self.scale + channel, load_constant(self.gamma + channel, length(mean)) * inv_std)
        self.blend(self.running_mean + channel, self.old_mean + channel, mean)
        self.blend(self.running_var + channel, self.old_var + channel, spread / (count - 1))

    @device_function
    def blend(self, new: Pointer, old: Pointer, batch: Vector) -> None:
        previous = load_constant(old, length(batch))
        store(new, previous - previous * self.momentum + batch * self.momentum)
