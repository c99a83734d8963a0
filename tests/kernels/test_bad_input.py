"""Each refusal names the argument, and comes before any launch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import nbops
from nbops import kernels
from nbops.runtime.devices import has_gpu


def ones(*shape, dtype=np.float16):
    """Read-only, and without memory of its own however large it is."""
    return np.broadcast_to(np.ones((), dtype), shape)


X, Y, WEIGHT, C, K = ones(2, 4, 4, 3), ones(2, 2, 2, 5), ones(5, 3, 3, 3), ones(3), ones(5)
BN = kernels.SavedBatchNorm(X, C, C, C, C)
PENDING = kernels.PendingGradient(Y, Y, ones(4, 5))
INT8 = {"a": ones(2, 3, dtype=np.int8), "b": ones(3, 4, dtype=np.int8)}

GOOD = {
    "gemm": {"a": ones(2, 3), "b": ones(3, 4)},
    "conv2d": {"x": X, "weight": WEIGHT},
    "conv2d_dgrad": {"grad_output": Y, "weight": WEIGHT, "input_shape": X.shape},
    "conv2d_wgrad": {"x": X, "grad_output": Y, "weight_shape": WEIGHT.shape},
    "fused_dconv_drelu_dbn": {"grad_output": Y, "weight": WEIGHT, "bn": BN},
    "fused_scale_bias_relu_conv_bn": {"x": X, "weight": WEIGHT}
    | dict.fromkeys(["gamma", "beta", "running_mean", "running_var"], K),
    "fused_scale_bias_add_relu": {"x1": X, "scale1": C, "bias1": C},
}

BAD = {
    "gemm": [
        ({"a": [[1.0]]}, TypeError, "a must be a NumPy, CuPy or DLPack array, got list"),
        (
            {"a": ones(2, 3, dtype=int)},
            TypeError,
            "a must be float16, .*e5m2, got int64",
        ),
        ({"b": ones(3, 4, dtype=float)}, TypeError, "b must have the dtype of a, float16"),
        ({"a": ones(3)}, ValueError, r"a must have the shape \[..., M, K\]"),
        ({"b": ones(4, 4)}, ValueError, r"b must have the shape \[..., 3, N\]"),
        ({"a": ones(2, 2, 3), "b": ones(3, 3, 4)}, ValueError, "batch axes of a .* must broadcast"),
        ({"bias": ones(2)}, ValueError, r"bias must have the shape \(4,\)"),
        ({"scale_a": ones(4)}, ValueError, r"scale_a must have the shape \(2,\)"),
        ({"scale_b": ones(4, dtype=int)}, TypeError, "scale_b must be float16"),
        ({"activation": "swish"}, ValueError, "activation must be 'relu', 'gelu' or a function"),
        ({"activation": []}, ValueError, "activation must be"),
        ({"tf32": "yes"}, TypeError, "tf32 must be"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype must be float16"),
        (INT8 | {"bias": ones(4), "out_dtype": np.int32}, TypeError, "out_dtype must be float16"),
        ({"out": np.ones((4, 2))}, ValueError, r"out must have the shape \(2, 4\)"),
        ({"out": np.ones((2, 4)), "out_dtype": "float16"}, TypeError, "out must be float16"),
        ({"out": ones(2, 4)}, ValueError, "out must be writable"),
        ({"out": as_strided(np.ones(8), (2, 4), (8, 8))}, ValueError, "out must not overlap"),
        (
            {"a": ones(1, 2**17, dtype=np.int8), "b": ones(2**17, 1, dtype=np.int8)},
            ValueError,
            "at most 131071 columns",
        ),
        ({"a": torch.ones(2, 3, requires_grad=True)}, ValueError, r"pass a.detach\(\)"),
        ({"b": torch.ones(3, 4, device="meta")}, ValueError, "b must be a dense tensor"),
    ],
    "conv2d": [
        ({"x": ones(4, 4, 3)}, ValueError, r"x must have 4 dimensions, \[N, H, W, C\]"),
        ({"x": ones(2, 3, 4, 4)}, ValueError, r"weight must be \[K, 4, R, S\]"),
        ({"x": ones(2, 4, 4, 3, dtype=np.int8)}, TypeError, "x must be float16"),
        ({"weight": ones(5, 3, 3, 3, dtype=float)}, TypeError, "weight must have the dtype of x"),
        ({"weight": ones(5, 3, 0, 3)}, ValueError, "R and S at least 1"),
        ({"dilation": 2}, ValueError, "filter of weight, .* must fit in the 4x4 image"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.5}, TypeError, "stride must hold whole numbers"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation must be a number or a pair"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": "full"}, ValueError, "padding must be a number, .* 'same' or 'valid'"),
    ],
    "conv2d_dgrad": [
        ({"input_shape": (2, 5, 4, 3)}, ValueError, r"grad_output must have the shape \(2, 3, 2"),
        ({"input_shape": 4}, ValueError, "input_shape must have 4 dimensions"),
        ({"grad_output": PENDING._replace(input=X)}, ValueError, "grad_output.input must have"),
        ({"grad_output": PENDING._replace(coefficients=K)}, ValueError, "coefficients must have"),
    ],
    "conv2d_wgrad": [
        ({"weight_shape": (5, 4, 3, 3)}, ValueError, r"weight_shape must be \[K, 3, R, S\]"),
        ({"grad_output": Y.astype(float)}, TypeError, "grad_output must have the dtype of x"),
    ],
    "fused_dconv_drelu_dbn": [
        ({"residual": X, "bn2": BN}, ValueError, "residual .* or bn2 .*, not both"),
        ({"bn": X}, TypeError, "bn must be a kernels.SavedBatchNorm"),
        ({"bn": BN._replace(gamma=K)}, ValueError, r"bn.gamma must have the shape \(3,\)"),
        ({"bn": BN._replace(beta=None)}, TypeError, "bn.beta must be a NumPy"),
        ({"bn2": BN._replace(input=Y)}, ValueError, "bn2.input must have the shape"),
        ({"grad_add": Y}, ValueError, r"grad_add must have the shape \(2, 4, 4, 3\)"),
        ({"conv_input": X.astype(float)}, TypeError, "conv_input must have the dtype of bn.input"),
        ({"padding": 1}, ValueError, r"grad_output must have the shape \(2, 4, 4, 5\)"),
    ],
    "fused_scale_bias_relu_conv_bn": [
        ({"running_var": C}, ValueError, r"running_var must have the shape \(5,\)"),
        ({"scale": C}, ValueError, "bias must be given with scale"),
        ({"mean": C}, ValueError, "scale and bias must be given with mean"),
        ({"scale": K, "bias": C}, ValueError, r"scale must have the shape \(3,\)"),
        ({"eps": -1}, ValueError, "eps must be between"),
        ({"momentum": None}, TypeError, "momentum must be a number"),
    ],
    "fused_scale_bias_add_relu": [
        ({"x1": ones()}, ValueError, "x1 must have its channels on a last axis"),
        ({"x2": Y}, ValueError, "x2 must have the shape"),
        ({"scale2": C, "bias2": C}, ValueError, "x2 must be given"),
        ({"x2": X, "mean2": C}, ValueError, "scale2 and bias2 must be given with mean2"),
    ],
}


@pytest.mark.parametrize(
    "name, change, error, message", [(name, *case) for name in BAD for case in BAD[name]]
)
def test_refusals(device, name, change, error, message):
    with nbops.profile() as profile, pytest.raises(error, match=message):
        getattr(kernels, name)(**GOOD[name] | change, device=device)
    assert not profile.launches


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("conv2d", {"x": ones(1, 46341, 46341, 3)}, "x must have fewer than 2"),
        ("gemm", {"a": ones(2**16, 3), "b": ones(3, 2**15)}, "the result must have fewer than 2"),
        ("gemm", {"a": as_strided(ones(1), (2, 3), (2**32, 2))}, "a must span fewer than 2"),
    ],
    ids=["input", "result", "span"],
)
def test_gpu_devices_refuse_what_32_bit_indices_cannot_reach(name, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(kernels, name)(**GOOD[name] | change, device="emulator")


def test_a_tensor_on_one_device_and_a_tensor_on_another():
    class Placed:
        def __init__(self, device):
            self.device = device

        def _nbops_array(self):
            return ones(2, 2)

    with pytest.raises(ValueError, match="b must be on the device of a, emulator"):
        kernels.gemm(Placed("emulator:sm_80"), Placed("emulator:sm_90"))


def test_an_unknown_device():
    with pytest.raises(ValueError, match="device must be 'cpu', 'cuda'"):
        kernels.gemm(**GOOD["gemm"], device="gpu")


def test_an_absent_gpu():
    if has_gpu():
        pytest.skip("this machine has a GPU")
    with pytest.raises(nbops.errors.DeviceError):
        kernels.gemm(**GOOD["gemm"], device="cuda")


def test_small_inputs_load_no_compiler():
    script = """
import sys
import numpy as np
from nbops import kernels
x, w, v = np.ones((2, 8, 8, 8), "float32"), np.ones((8, 8, 3, 3), "float32"), np.ones(8)
kernels.gemm(x, x, activation=abs)
kernels.fused_scale_bias_relu_conv_bn(x, w, v, v, v, v)
kernels.fused_dconv_drelu_dbn(x, w, kernels.SavedBatchNorm(x, v, v, v, v), padding=1)
assert not {"numba", "llvmlite", "cupy", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
