"""Batch norm, ReLU and batch norm's backward, as per-channel functions of activations.

Each can run in an operand's loader, in an epilogue, or as a kernel of its own, with one expression
for all three: a ReLU's mask and its recomputed output never disagree about a sign.
"""

from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    device_function,
    fma,
    length,
    load_constant,
    relu,
    static_range,
    store,
    store_bytes,
    to_bits,
    where,
)


class ScaleBias(Struct):
    """``(x - mean) * scale + bias``. Folding the mean into the bias would lose its digits."""

    lanes: int
    mean: Pointer
    scale: Pointer
    bias: Pointer

    @device_function
    def factor(self, channel: Index) -> Vector:
        return load_constant(self.scale + channel, self.lanes)

    @device_function
    def centre(self, x: Vector, channel: Index) -> Vector:
        return x - load_constant(self.mean + channel, self.lanes)

    @device_function
    def apply(self, x: Vector, channel: Index) -> Vector:
        bias = load_constant(self.bias + channel, self.lanes)
        return fma(self.centre(x, channel), self.factor(channel), bias)


class SavedScaleBias(ScaleBias):
    """The same from a saved batch norm, whose ``scale`` is gamma."""

    inv_std: Pointer

    @device_function
    def factor(self, channel: Index) -> Vector:
        gamma = load_constant(self.scale + channel, self.lanes)
        return gamma * load_constant(self.inv_std + channel, self.lanes)


class Transform(Struct):
    """The base class changes nothing."""

    @property
    def vectors(self) -> int:
        """How many it reads for each channel."""
        return 0

    @device_function
    def apply(self, output: Index, inputs: tuple[Vector, ...], channel: Index) -> Vector:
        return inputs[0]


class Normalise(Transform):
    affine: ScaleBias

    @device_function
    def apply(self, output: Index, inputs: tuple[Vector, ...], channel: Index) -> Vector:
        return self.affine.apply(inputs[0], channel)


class ReluUnit(Transform):
    """The ReLU of a sum of branches, of which the first one or two are normalised."""

    affines: tuple[ScaleBias, ...]
    branches: int

    @property
    def vectors(self) -> int:
        return 3 * len(self.affines)

    @device_function
    def pre_activation(self, inputs: tuple[Vector, ...], channel: Index) -> Vector:
        z = self.affines[0].apply(inputs[0], channel)
        for branch in static_range(1, self.branches):
            x = inputs[branch]
            z += self.affines[branch].apply(x, channel) if branch < len(self.affines) else x
        return z

    @device_function
    def apply(self, output: Index, inputs: tuple[Vector, ...], channel: Index) -> Vector:
        return self.activate(self.pre_activation(inputs, channel))

    @device_function
    def activate(self, z: Vector) -> Vector:
        return relu(z)

    @device_function
    def is_flat(self, z: Vector) -> Vector:
        """Where the gradient is zero."""
        return z <= 0


class Relu6Unit(ReluUnit):
    @device_function
    def activate(self, z: Vector) -> Vector:
        return where(z > 6, 6, relu(z))

    @device_function
    def is_flat(self, z: Vector) -> Vector:
        return (z <= 0) | (z >= 6)


RELU_UNITS = {"relu": ReluUnit, "relu6": Relu6Unit}


class BatchNormGradient(Transform):
    """From the gradient at the output of batch norms, and their inputs, each input's gradient."""

    lanes: int
    coefficients: tuple[Pointer, ...]  # [4, channels] each, as in a PendingGradient
    channels: Index

    @property
    def vectors(self) -> int:
        return 4

    @device_function
    def apply(self, output: Index, inputs: tuple[Vector, ...], channel: Index) -> Vector:
        first = self.coefficients[output] + channel
        scale = load_constant(first, self.lanes)
        average = load_constant(first + self.channels, self.lanes)
        mean = load_constant(first + 2 * self.channels, self.lanes)
        slope = load_constant(first + 3 * self.channels, self.lanes)
        return scale * fma(mean - inputs[output + 1], slope, inputs[0] - average)


class Sink(Struct):
    """Where a fused transform's result goes, beside its own use: here, nowhere."""

    @device_function
    def put(self, offset: Index, values: Vector, valid: bool) -> None:
        return


class Keep(Sink):
    """Stores it, so that later kernels need not form it again."""

    out: Pointer

    @device_function
    def put(self, offset: Index, values: Vector, valid: bool) -> None:
        store(self.out + offset, values, valid)


class KeepWithMask(Keep):
    """Stores a ReLU's result and its mask: a byte a chunk, with a bit set where it is flat."""

    mask: Pointer
    unit: ReluUnit

    @device_function
    def put(self, offset: Index, values: Vector, valid: bool) -> None:
        store(self.out + offset, values, valid)
        store_bytes(self.mask + offset // length(values), to_bits(self.unit.is_flat(values)), valid)
