"""Kernels: functions on arrays.

They take NumPy, CuPy or DLPack arrays and return the kind they were given. ``device=None`` runs
them where the inputs are; any other device gets the inputs moved there and the results back.
"""

from nbops.kernels.functions import (
    conv2d,
    conv2d_dgrad,
    conv2d_wgrad,
    fused_dconv_drelu_dbn,
    fused_scale_bias_add_relu,
    fused_scale_bias_relu_conv_bn,
    gemm,
)
from nbops.kernels.gemm_config import gemm_config
from nbops.kernels.records import PendingGradient, SavedBatchNorm

__all__ = [
    "PendingGradient",
    "SavedBatchNorm",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "fused_dconv_drelu_dbn",
    "fused_scale_bias_add_relu",
    "fused_scale_bias_relu_conv_bn",
    "gemm",
    "gemm_config",
]
