"""The plans of the three convolutions, and which kernel a geometry gets."""

from nbops.kernels.cuda.device.epilogues import Epilogue
from nbops.kernels.cuda.host import direct_conv
from nbops.kernels.cuda.host.conv import Convolution
from nbops.kernels.cuda.host.grouped_conv import GroupedConvolution
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.views import View
from nbops.kernels.problems import ConvProblem
from nbops.kernels.records import PendingGradient


def convolution(plan: Plan, problem: ConvProblem) -> Convolution:
    if problem.geometry.groups == 1:
        return Convolution(plan, problem)
    if direct_conv.suits(problem):
        return direct_conv.DirectConvolution(plan, problem)
    return GroupedConvolution(plan, problem)


def plan_conv2d(plan: Plan, problem: ConvProblem, x: View, weight: View) -> View:
    conv = convolution(plan, problem)
    out = plan.allocate("output", conv.padded.output_shape, x.dtype)
    conv.forward(conv.image(x), weight, Epilogue(out))
    return plan.trimmed(out, problem.geometry.output_shape)


def plan_dgrad(
    plan: Plan, problem: ConvProblem, grad_output: View | PendingGradient, weight: View
) -> View:
    conv = convolution(plan, problem)
    out = plan.allocate("grad_input", conv.padded.input_shape, weight.dtype)
    dy = conv.output_gradient(grad_output, is_reread=not problem.geometry.is_pointwise)
    conv.data_gradient(dy, weight, Epilogue(out))
    return plan.trimmed(out, problem.geometry.input_shape)


def plan_wgrad(
    plan: Plan, problem: ConvProblem, x: View, grad_output: View | PendingGradient
) -> View:
    conv = convolution(plan, problem)
    has_taps = problem.geometry.r * problem.geometry.s > 1
    return conv.weight_gradient(conv.image(x), conv.output_gradient(grad_output, has_taps))
