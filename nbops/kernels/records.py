"""The groups of arrays that the fused ResNet kernels take and return."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nbops.runtime.devices import Array


class SavedBatchNorm(NamedTuple):
    """What a training-mode batch norm keeps for its backward."""

    input: Array
    mean: Array
    inv_std: Array
    gamma: Array
    beta: Array


class Affine(NamedTuple):
    """Per channel, ``(x - mean) * scale + bias``."""

    mean: Array
    scale: Array
    bias: Array

    @classmethod
    def among(cls, vectors: Mapping[str, Array], suffix: str = "") -> Any:
        """From arguments such as ``mean2``, ``scale2`` and ``bias2``; None if they are absent."""
        affine = cls(*[vectors.get(name + suffix) for name in cls._fields])
        return None if affine.scale is None else affine


class PendingGradient(NamedTuple):
    """A batch norm's input gradient, left for the kernels that read it to form as they load.

    With ``scale, average, mean, slope = coefficients``, it stands for
    ``scale * ((masked - average) - (input - mean) * slope)``.
    """

    masked: Array  # the gradient at the batch norm's output
    input: Array
    coefficients: Array  # [4, C]


class FusedGradients(NamedTuple):
    """The results of ``fused_dconv_drelu_dbn``; None where the mode has no such input."""

    weight: Array
    input: Array
    gamma: Array
    beta: Array
    residual: Array | None = None
    input2: Array | None = None
    gamma2: Array | None = None
    beta2: Array | None = None


class ConvBatchNorm(NamedTuple):
    """A convolution's output, not normalised, with its batch statistics."""

    output: Array
    mean: Array
    var: Array  # biased
    inv_std: Array
    scale: Array  # gamma * inv_std; normalise with (output - mean) * scale + beta
    running_mean: Array
    running_var: Array  # from the unbiased variance


class Kept(NamedTuple):
    """A forward kernel's result, with what it stored of its ReLU for others to read."""

    result: Any
    activation: Array
    mask: Array | None  # a byte for each chunk of channels, with a bit set where the ReLU is flat


class Moments(NamedTuple):
    mean: Array
    var: Array  # biased


class Pooled(NamedTuple):
    output: Array
    winners: Array  # the tap of each maximum, with the channels padded to whole chunks
    picked: Array | None  # the winners before their batch norm and ReLU
