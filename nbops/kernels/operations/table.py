"""The table of kernel operations. Validation, planning and the search all read it.

Axes: ``n`` images of ``h`` x ``w`` pixels and ``c`` channels, ``k`` filters of ``r`` x ``s`` taps
that each read ``i`` channels, and an output of ``p`` x ``q`` pixels. A GEMM is ``m`` x ``k`` times
``k`` x ``n``.

Ops call the entries too, with some arrays and options that no public function offers.
"""

from dataclasses import replace
from functools import partial

from nbops.dtypes import FLOAT8S, FLOATS
from nbops.kernels.cpu import operations as cpu
from nbops.kernels.operations import empty, parsing
from nbops.kernels.operations.schema import ArrayParameter, Operation
from nbops.kernels.records import PendingGradient, SavedBatchNorm

INPUT = ArrayParameter("nhwc")
FILTER = ArrayParameter("kirs")
OUTPUT = ArrayParameter("npqk")
PER_C = ArrayParameter("c", "vector")
PER_K = ArrayParameter("k", "vector")
GRADIENT = ArrayParameter(
    "npqk", record=PendingGradient(OUTPUT, OUTPUT, ArrayParameter("4k", "vector"))
)
BATCH_NORM = ArrayParameter(
    None, record=SavedBatchNorm(INPUT, PER_C, PER_C, PER_C, PER_C), record_only=True
)
MASK = ArrayParameter(None, "bytes")
ROWS = ArrayParameter("*c")
NORM_OF_ROWS = replace(BATCH_NORM, record=BATCH_NORM.record._replace(input=ROWS))
PROLOGUE = {
    "mean": PER_C.optional("prologue", "scale", "bias", zero_if_absent=True),
    "scale": PER_C.optional("prologue", "bias"),
    "bias": PER_C.optional("prologue", "scale"),
}
SECOND_NORM = {
    "mean2": PER_C.optional("norm2", "scale2", "bias2", zero_if_absent=True),
    "scale2": PER_C.optional("norm2", "bias2", "x2"),
    "bias2": PER_C.optional("norm2", "scale2"),
}

GEMM = Operation(
    name="gemm",
    function="gemm",
    arrays={
        "a": ArrayParameter(None),
        "b": ArrayParameter(None),
        "bias": ArrayParameter("n", "vector").optional("bias"),
        "scale_a": ArrayParameter("m", "vector", may_be_number=True).optional("scale_a"),
        "scale_b": ArrayParameter("n", "vector", may_be_number=True).optional("scale_b"),
        "operands": ArrayParameter("*mn", "operands").optional("operands"),
        "out": ArrayParameter("*mn", "out").optional("out"),
    },
    leader="a",
    dtypes=(*FLOATS, "int8", *FLOAT8S),
    result="*mn",
    problem=parsing.gemm,
    cpu=cpu.gemm,
    gpu="gemm:plan_gemm",
    if_empty=empty.gemm,
)

CONV2D = Operation(
    name="conv2d",
    function="conv2d",
    arrays={"x": INPUT, "weight": FILTER},
    leader="x",
    result="npqk",
    problem=partial(parsing.convolution, "x", "weight"),
    cpu=cpu.conv2d,
    gpu="conv_plans:plan_conv2d",
)

CONV2D_DGRAD = Operation(
    name="conv2d_dgrad",
    function="conv2d_dgrad",
    arrays={"grad_output": GRADIENT, "weight": FILTER},
    leader="weight",
    result="nhwc",
    problem=partial(parsing.convolution, "input_shape", "weight"),
    cpu=cpu.conv2d_dgrad,
    gpu="conv_plans:plan_dgrad",
)

CONV2D_WGRAD = Operation(
    name="conv2d_wgrad",
    function="conv2d_wgrad",
    arrays={"x": INPUT, "grad_output": GRADIENT},
    leader="x",
    result="kirs",
    problem=partial(parsing.convolution, "x", "weight_shape"),
    cpu=cpu.conv2d_wgrad,
    gpu="conv_plans:plan_wgrad",
)

FUSED_BACKWARD = Operation(
    name="fused_backward",
    function="fused_dconv_drelu_dbn",
    arrays={
        "grad_output": GRADIENT,
        "weight": FILTER,
        "bn": BATCH_NORM,
        "residual": INPUT.optional("residual"),
        "bn2": BATCH_NORM.optional("bn2"),
        "grad_add": ArrayParameter("nyxc").optional("grad_add"),
        "conv_input": INPUT.optional("conv_input"),
        "mask": MASK.optional("mask", "conv_input"),
    },
    leader="bn.input",
    result="kirs",
    problem=parsing.fused_backward,
    cpu=cpu.fused_backward,
    gpu="resunit:plan_fused_backward",
    if_empty=empty.fused_backward,
)

CONV_BN = Operation(
    name="conv_bn",
    function="fused_scale_bias_relu_conv_bn",
    arrays={
        "x": INPUT,
        "weight": FILTER,
        **dict.fromkeys(("gamma", "beta", "running_mean", "running_var"), PER_K),
        **PROLOGUE,
        "x2": INPUT.optional("x2", "scale"),
        **SECOND_NORM,
    },
    leader="x",
    result="npqk",
    problem=parsing.conv_bn,
    cpu=cpu.conv_bn,
    gpu="resunit:plan_conv_bn",
    if_empty=empty.conv_bn,
)

SCALE_BIAS_ADD_RELU = Operation(
    name="scale_bias_add_relu",
    function="fused_scale_bias_add_relu",
    arrays={
        "x1": ROWS,
        "mean1": PER_C.optional("mean1", zero_if_absent=True),
        "scale1": PER_C,
        "bias1": PER_C,
        "x2": ROWS.optional("x2"),
        **SECOND_NORM,
    },
    leader="x1",
    result="*c",
    problem=partial(parsing.elementwise, "x1"),
    cpu=cpu.scale_bias_add_relu,
    gpu="channelwise:plan_scale_bias_add_relu",
)

STATISTICS = Operation(
    name="batch_statistics",
    arrays={"x": ROWS},
    leader="x",
    result="c",
    problem=partial(parsing.elementwise, "x"),
    gpu="channelwise:plan_statistics",
)

NORMALISE = Operation(
    name="normalise",
    arrays={"x": ROWS, **dict.fromkeys(PROLOGUE, PER_C)},
    leader="x",
    result="*c",
    problem=partial(parsing.elementwise, "x"),
    gpu="channelwise:plan_normalise",
)

NORM_BACKWARD = Operation(
    name="norm_backward",
    arrays={
        "grad_output": ROWS,
        "bn": NORM_OF_ROWS,
        "bn2": NORM_OF_ROWS.optional("bn2"),
        "mask": MASK.optional("mask"),
    },
    leader="bn.input",
    result="*c",
    problem=partial(parsing.elementwise, "bn.input"),
    gpu="resunit:plan_norm_backward",
)

MAX_POOL = Operation(
    name="max_pool",
    arrays={"x": INPUT, **PROLOGUE},
    leader="x",
    result="npqk",
    problem=partial(parsing.pooling, "x"),
    gpu="channelwise:plan_max_pool",
)

MAX_UNPOOL = Operation(
    name="max_unpool",
    arrays={
        "grad_output": OUTPUT,
        "winners": MASK,
        "input": INPUT.optional("norm", "coefficients"),
        "coefficients": ArrayParameter("4c", "vector").optional("norm", "input"),
    },
    leader="grad_output",
    result="nhwc",
    problem=partial(parsing.pooling, "input_shape"),
    gpu="channelwise:plan_max_unpool",
)

# Those that a search can tune.
_ALL = GEMM, CONV2D, CONV2D_DGRAD, CONV2D_WGRAD, FUSED_BACKWARD, CONV_BN, SCALE_BIAS_ADD_RELU
OPERATIONS = {operation.name: operation for operation in _ALL}
