"""Planning the three convolutions as products. Channels are first padded to whole chunks."""

import math
from dataclasses import dataclass, replace

from nbops.kernels.cuda.device.epilogues import Epilogue, lanes_of
from nbops.kernels.cuda.device.layouts import Layout, Matrix, Patches
from nbops.kernels.cuda.device.phases import GradientPatches, PhaseFilter, PhasePixels, only_phase
from nbops.kernels.cuda.device.reduce import Finisher
from nbops.kernels.cuda.device.transforms import BatchNormGradient, Keep, Sink, Transform
from nbops.kernels.cuda.host.pixel_groups import PixelGroups
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.product import Operand, Product
from nbops.kernels.cuda.host.space import has_wgmma
from nbops.kernels.cuda.host.tiled import multiply
from nbops.kernels.cuda.host.views import View, padded
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.problems import INDEX_LIMIT, ConvProblem
from nbops.kernels.records import PendingGradient


@dataclass(frozen=True)
class Activation:
    """An NHWC array, or a transform of several that a loader evaluates."""

    data: tuple[View, ...]
    transform: Transform | None = None
    keep: Keep | None = None  # where the transform's result must also go
    pixel_groups: PixelGroups | None = None  # if its chunks hold several pixels each

    def operand(self, layout: Layout, k_major: bool) -> Operand:
        return Operand(self.data, layout, k_major, self.transform, self.keep or Sink())

    def kept(self, plan: Plan, name: str) -> "Activation":
        """The same, but such that its first reader stores it."""
        if self.transform is None or self.keep:
            return self
        return replace(self, keep=Keep(plan.allocate(name, self.data[0].shape, self.data[0].dtype)))

    @property
    def stored(self) -> "Activation":
        """As later readers find it."""
        return Activation((self.keep.out,)) if self.keep else self

    def formed(self, plan: Plan, name: str) -> "Activation":
        """As an array, by a launch of its own."""
        kept = self.kept(plan, name)
        if kept.transform and kept.keep:
            plan.map(name, kept.transform, kept.data, (kept.keep,))
        return kept.stored


class Convolution:
    """Adds one convolution's launches to a plan."""

    def __init__(self, plan: Plan, problem: ConvProblem) -> None:
        geometry, dtype = problem.geometry, problem.dtype
        sides = zip((geometry.h, geometry.w), geometry.padding, geometry.stride, strict=True)
        for size, padding, stride in sides:
            # A data gradient multiplies a position by a stride, in 32 bits.
            if (size + sum(padding)) * min(stride, size + padding[0]) >= INDEX_LIMIT:
                raise ValueError(
                    f"on a GPU, a padded side times its stride must be below 2**31, got the side "
                    f"{size} with padding {padding} and stride {stride}"
                )
        self.plan = plan
        self.dtype = dtype
        self.unpadded = geometry
        self.padded = replace(geometry, c=padded(geometry.c, dtype), k=padded(geometry.k, dtype))

    def packed(self, view: View) -> View:
        """An array, or a vector, with its channels padded."""
        return self.plan.in_chunks(view, self.dtype)

    def image(self, x: View) -> Activation:
        """An input that needs no transform."""
        groups = PixelGroups(self.plan, self.unpadded, self.dtype)
        return (
            Activation((groups.image(x),), pixel_groups=groups)
            if groups.pay and self.unpadded.groups == 1
            else Activation((self.packed(x),))
        )

    def output_gradient(self, gradient: View | PendingGradient, is_reread: bool) -> Activation:
        """If it ``is_reread`` many times, a prologue would hold wgmma up, so a launch forms it."""
        if isinstance(gradient, View):
            return Activation((self.packed(gradient),))
        masked, x, coefficients = map(self.packed, gradient)
        transform = BatchNormGradient(lanes_of(self.dtype), (coefficients,), self.padded.k)
        pending = Activation((masked, x), transform)
        # In float64 a loader has no registers for the coefficients, and arithmetic binds anyway.
        if self.dtype.itemsize == 8 or (has_wgmma(self.dtype, self.plan.spec) and is_reread):
            return pending.formed(self.plan, "batch_norm_dx")
        return pending

    @property
    def transforms_patches(self) -> bool:
        """A loader would transform an element once for each tap, and wgmma would wait for it."""
        return self.padded.is_pointwise or not has_wgmma(self.dtype, self.plan.spec)

    def forward(
        self, x: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        conv = self.padded
        if not (conv.is_pointwise or (self.transforms_patches and not x.keep)):
            x = x.formed(self.plan, "scale_bias_add_relu")
        filters = (
            x.pixel_groups.filter(weight.transpose(0, 2, 3, 1))
            if x.pixel_groups
            else self._filter(weight)
        )
        product = forward_product(conv, x, filters, epilogue)
        multiply(self.plan, replace(product, finisher=finisher))

    def data_gradient(
        self, dy: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        product = dgrad_product(self.padded, dy, self._filter(weight), epilogue)
        multiply(self.plan, replace(product, finisher=finisher))

    def weight_gradient(self, x: Activation, dy: Activation) -> View:
        """Stored channels-last, without the padding."""
        conv = replace(x.pixel_groups.conv, k=self.padded.k) if x.pixel_groups else self.padded
        out = self.plan.allocate("grad_weight", krsc(conv), self.dtype)
        multiply(self.plan, wgrad_product(conv, x, dy, out))
        out = (
            x.pixel_groups.plain_filter(out)
            if x.pixel_groups
            else self.plan.trimmed(out, krsc(self.unpadded))
        )
        return out.transpose(0, 3, 1, 2)

    def _filter(self, weight: View) -> View:
        return self.plan.packed(weight.transpose(0, 2, 3, 1), krsc(self.padded))


def forward_product(
    conv: ConvGeometry, x: Activation, filters: View, epilogue: Epilogue
) -> Product:
    depth = math.prod(filters.shape[-3:])
    a = x.operand(_patches(conv, x), k_major=True)
    b = Operand((filters,), Matrix(depth), k_major=True)
    return Product(
        "conv2d", conv.n * conv.p * conv.q, conv.k, depth, a, b, epilogue, Matrix(conv.k)
    )


def dgrad_product(conv: ConvGeometry, dy: Activation, filters: View, epilogue: Epilogue) -> Product:
    layouts: tuple[Layout, Layout, Layout]
    pixels = PhasePixels.of(conv)
    if conv.is_pointwise:
        layouts = Matrix(conv.k), Matrix(conv.c), Matrix(conv.c)
    elif conv.stride == (1, 1):
        layouts = *only_phase(conv), Matrix(conv.c)
    else:
        layouts = GradientPatches.of(conv), PhaseFilter.of(conv), pixels
    return Product(
        "conv2d_dgrad",
        m=conv.n * pixels.y.positions.value * pixels.x.positions.value,
        n=conv.c,
        k=pixels.y.most_taps.value * pixels.x.most_taps.value * conv.k,
        a=dy.operand(layouts[0], k_major=True),
        b=Operand((filters,), layouts[1], k_major=False),
        epilogue=epilogue,
        result=layouts[2],
        batches=pixels.y.stride.value * pixels.x.stride.value,
    )


def wgrad_product(conv: ConvGeometry, x: Activation, dy: Activation, out: View) -> Product:
    a, b = dy.operand(Matrix(conv.k), k_major=False), x.operand(_patches(conv, x), k_major=False)
    columns, pixels = conv.r * conv.s * conv.c, conv.n * conv.p * conv.q
    return Product("conv2d_wgrad", conv.k, columns, pixels, a, b, Epilogue(out), Matrix(columns))


def _patches(conv: ConvGeometry, x: Activation) -> Layout:
    if x.pixel_groups:
        return x.pixel_groups.patches
    return Matrix(conv.c) if conv.is_pointwise else Patches.of_input(conv)


def krsc(conv: ConvGeometry) -> tuple[int, ...]:
    return conv.k, conv.r, conv.s, conv.group_c
