"""Planning a grouped convolution as a batch of products, one for each group.

No product spans two groups: the zeros that would keep them apart would let a NaN through.
"""

import math
from dataclasses import replace

from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import Epilogue
from nbops.kernels.cuda.device.groups import GroupChannels, GroupFilters
from nbops.kernels.cuda.device.layouts import BatchAxis, Matrix
from nbops.kernels.cuda.device.reduce import Finisher
from nbops.kernels.cuda.device.transforms import Keep, Transform
from nbops.kernels.cuda.host import conv
from nbops.kernels.cuda.host.channelwise import add_totals
from nbops.kernels.cuda.host.conv import Activation, Convolution, krsc
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.product import Operand, Product
from nbops.kernels.cuda.host.tiled import multiply
from nbops.kernels.cuda.host.views import View, padded
from nbops.kernels.problems import ConvProblem
from nbops.kernels.records import PendingGradient


class GroupedConvolution(Convolution):
    """Its loaders have no prologue. Groups that are not whole chunks are padded by launches."""

    def __init__(self, plan: Plan, problem: ConvProblem) -> None:
        super().__init__(plan, problem)
        given, self.groups = problem.geometry, Divisor.of(problem.geometry.groups)
        c, k = padded(given.group_c, self.dtype), padded(given.group_k, self.dtype)
        self.group = replace(given, c=c, k=k, groups=1)

    def output_gradient(self, gradient: View | PendingGradient, is_reread: bool) -> Activation:
        return super().output_gradient(gradient, is_reread).formed(self.plan, "batch_norm_dx")

    @property
    def transforms_patches(self) -> bool:
        return False

    def forward(
        self, x: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        x = self._padded_groups(x, self.unpadded.group_c)
        product = conv.forward_product(self.group, x, self._filter(weight), epilogue)
        self._convolve(product, self.group.c, self.unpadded.group_k, finisher)

    def data_gradient(
        self, dy: Activation, weight: View, epilogue: Epilogue, finisher: Finisher | None = None
    ) -> None:
        dy = self._padded_groups(dy, self.unpadded.group_k)
        product = conv.dgrad_product(self.group, dy, self._filter(weight), epilogue)
        self._convolve(product, self.group.k, self.unpadded.group_c, finisher)

    def weight_gradient(self, x: Activation, dy: Activation) -> View:
        given, group, count = self.unpadded, self.group, self.groups.value
        x, dy = self._padded_groups(x, given.group_c), self._padded_groups(dy, given.group_k)
        out = self.plan.allocate("grad_weight", (count * group.k, *krsc(group)[1:]), self.dtype)
        product = conv.wgrad_product(group, x, dy, out)
        a, b = self._side_by_side(product.a, group.k), self._side_by_side(product.b, group.c)
        result = Matrix(product.n, (BatchAxis(self.groups, product.m * product.n),))
        multiply(self.plan, replace(product, a=a, b=b, result=result, batches=count, groups=count))
        if out.shape != krsc(given):
            packed, out = out, self.plan.allocate("grad_weight", krsc(given), self.dtype)
            self.plan.unpack(packed.split(0, count, group.k), out.split(0, count, given.group_k))
        return out.transpose(0, 3, 1, 2)

    def _convolve(
        self, product: Product, inputs: int, outputs: int, finisher: Finisher | None
    ) -> None:
        """Run one group's product for all. A group has ``outputs`` channels before padding."""
        count, epilogue = self.groups.value, product.epilogue
        filters = GroupFilters(product.b.layout, self.groups, math.prod(krsc(self.group)))
        product = replace(
            product,
            a=self._side_by_side(product.a, inputs),
            b=replace(product.b, layout=filters),
            result=GroupChannels(product.result, self.groups, product.n),
            batches=product.batches * count,
            groups=count,
        )
        if product.n == outputs:
            multiply(self.plan, replace(product, finisher=finisher))
            return
        *pixels, _ = epilogue.out.shape
        sums = self.plan.allocate("padded groups", (*pixels, count, product.n), self.dtype)
        multiply(self.plan, replace(product, epilogue=Epilogue(sums)))
        joined = self.plan.allocate("groups", (*pixels, count * outputs), self.dtype)
        self.plan.unpack(sums, joined.split(3, count, outputs))
        if finisher:
            add_totals(self.plan, "batch_norm_sums", self.packed(joined), epilogue, finisher)
        else:
            self.plan.map("copy", Transform(), (self.packed(joined),), (Keep(epilogue.out),))

    def _side_by_side(self, operand: Operand, channels: int) -> Operand:
        return replace(operand, layout=GroupChannels(operand.layout, self.groups, channels))

    def _padded_groups(self, x: Activation, channels: int) -> Activation:
        (image,) = x.formed(self.plan, "scale_bias_add_relu").data
        return Activation((self.packed(image.split(3, self.groups.value, channels)),))

    def _filter(self, weight: View) -> View:
        count = self.groups.value
        filters = weight.transpose(0, 2, 3, 1).split(0, count, self.unpadded.group_k)
        return self.plan.packed(filters, (count, *krsc(self.group)))
