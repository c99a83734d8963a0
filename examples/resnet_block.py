"""The backward of one pretrained ResNet-50 bottleneck, on photographs, checked against PyTorch.

    python examples/resnet_block.py --device emulator

It needs the ``test`` extra, and downloads timm/resnet50.a1_in1k (100 MB) on its first run.
"""

import argparse
import sys

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from tabulate import tabulate
from torch.nn import functional

from nbops import kernels

BLOCK = "layer2.0."  # it has a strided 3x3 convolution and a projection shortcut
NEXT_CONV = "layer2.1.conv1.weight"  # a fused backward starts at the convolution after a ReLU
EPS = 1e-5
BOUNDS = {torch.float32: 1e-4, torch.float16: 3e-3}


def photographs(size):
    """The centres of scikit-learn's two photographs, normalised as for ImageNet."""
    images = np.stack(load_sample_images().images) / 255
    top, left = ((extent - size) // 2 for extent in images.shape[1:3])
    crops = images[:, top : top + size, left : left + size]
    crops = (crops - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.from_numpy(crops).permute(0, 3, 1, 2)


def block_input(state, images):
    """Run the images through ResNet-50's stem and first stage."""

    def conv_bn(x, conv, bn, stride=1):
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{bn}.{name}"] for name in names), eps=EPS)

    x = functional.max_pool2d(conv_bn(images, "conv1", "bn1", stride=2).relu(), 3, 2, 1)
    for block in ("layer1.0", "layer1.1", "layer1.2"):
        y = conv_bn(x, f"{block}.conv1", f"{block}.bn1").relu()
        y = conv_bn(y, f"{block}.conv2", f"{block}.bn2").relu()
        y = conv_bn(y, f"{block}.conv3", f"{block}.bn3")
        if block == "layer1.0":
            x = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1")
        x = (x + y).relu()
    return x


def pytorch_backward(state, x, dtype):
    """Run the block in PyTorch: what ``dtype`` training saves, and the float64 gradients.

    Both sides start from the same rounded tensors, or ReLU masks would flip between them.
    """
    leaves = {"input": x, "next_conv.weight": state[NEXT_CONV]}
    for name, tensor in state.items():
        if name.startswith(BLOCK) and name.endswith(("weight", "bias")):
            leaves[name.removeprefix(BLOCK)] = tensor
    saved = {name: t.to(dtype if t.ndim == 4 else torch.float32) for name, t in leaves.items()}
    leaves = {name: tensor.double().requires_grad_() for name, tensor in saved.items()}

    def conv_bn(x, conv, bn, **geometry):
        y = functional.conv2d(x, leaves[f"{conv}.weight"], **geometry)
        saved[f"{bn}.input"] = y.detach().to(dtype)
        y = saved[f"{bn}.input"].double() + (y - y.detach())
        gamma, beta = leaves[f"{bn}.weight"], leaves[f"{bn}.bias"]
        return functional.batch_norm(y, None, None, gamma, beta, training=True, eps=EPS)

    y = conv_bn(leaves["input"], "conv1", "bn1").relu()
    y = conv_bn(y, "conv2", "bn2", stride=2, padding=1).relu()
    shortcut = conv_bn(leaves["input"], "downsample.0", "downsample.1", stride=2)
    output = (conv_bn(y, "conv3", "bn3") + shortcut).relu()
    consumers = {"grad_output": functional.conv2d(output, leaves["next_conv.weight"])}
    consumers["grad_add"] = output  # the next block's shortcut

    torch.manual_seed(0)
    saved |= {name: torch.randn(tensor.shape).to(dtype) for name, tensor in consumers.items()}
    upstream = [saved[name].double() for name in consumers]
    gradients = torch.autograd.grad(list(consumers.values()), list(leaves.values()), upstream)
    return saved, dict(zip(leaves, gradients, strict=True))


def nbops_backward(saved, device):
    """The same gradients from three fused calls, and plain ones for the block's input."""
    found = {}

    def nhwc(name):
        return saved[name].permute(0, 2, 3, 1)

    def batch_norm(name):
        x = nhwc(f"{name}.input")
        var, mean = torch.var_mean(x.double(), (0, 1, 2), correction=0)
        gamma, beta = saved[f"{name}.weight"], saved[f"{name}.bias"]
        return kernels.SavedBatchNorm(x, mean, (var + EPS).rsqrt(), gamma, beta)

    def fused(grad, conv, bn, **options):
        weight = saved[f"{conv}.weight"]
        g = kernels.fused_dconv_drelu_dbn(grad, weight, batch_norm(bn), device=device, **options)
        found.update({f"{conv}.weight": g.weight, f"{bn}.weight": g.gamma, f"{bn}.bias": g.beta})
        return g

    def plain(grad, conv, stride):
        x, weight = nhwc("input"), saved[f"{conv}.weight"]
        found[f"{conv}.weight"] = kernels.conv2d_wgrad(x, grad, weight.shape, stride, device=device)
        return kernels.conv2d_dgrad(grad, weight, x.shape, stride, device=device).float()

    dual = {"bn2": batch_norm("downsample.1"), "grad_add": nhwc("grad_add")}
    third = fused(nhwc("grad_output"), "next_conv", "bn3", **dual)
    found.update({"downsample.1.weight": third.gamma2, "downsample.1.bias": third.beta2})
    second = fused(third.input, "conv3", "bn2")
    first = fused(second.input, "conv2", "bn1", stride=2, padding=1)
    dx = plain(first.input, "conv1", stride=1) + plain(third.input2, "downsample.0", stride=2)
    return found | {"input": dx.permute(0, 3, 1, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--device", default="cpu", help="cpu (float32), or cuda or emulator (float16)"
    )
    parser.add_argument("--size", type=int, default=64, help="the side of the crop, 32 to 427")
    arguments = parser.parse_args()
    if not 32 <= arguments.size <= 427:
        parser.error("--size must be between 32 and 427")
    dtype = torch.float32 if arguments.device == "cpu" else torch.float16

    state = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    state = {name: tensor.double() for name, tensor in state.items()}
    x = block_input(state, photographs(arguments.size))
    saved, expected = pytorch_backward(state, x, dtype)
    found = nbops_backward(saved, arguments.device)

    errors = {name: ((found[name] - g).norm() / g.norm()).item() for name, g in expected.items()}
    rows = [(name, tuple(found[name].shape), errors[name]) for name in sorted(errors)]
    print(tabulate(rows, ["gradient", "shape", "relative L2 error"], floatfmt=".1e"))
    passed = all(error < BOUNDS[dtype] for error in errors.values())
    verdict = "all are" if passed else "NOT all are"
    print(f"\nOn {arguments.device} in {dtype}, {verdict} under {BOUNDS[dtype]:g}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
