"""The models that people train, from their own libraries, and a small twin of each."""

import functools
import importlib

import torch
from torch import nn


@functools.cache
def _library(name):
    """torchvision's models are plain Python, but its import wants two ops from its extension.

    That does not load when a CUDA build of torchvision meets a CPU build of PyTorch.
    """
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")
    return importlib.import_module(name)


def _timm(name, **options):
    return _library("timm").create_model(name, **options)


def _torchvision(name, **options):
    return _library("torchvision.models").get_model(name, **options)


def _transformers(**options):
    transformers = _library("transformers")
    return Pooled(transformers.ResNetModel(transformers.ResNetConfig(**options)))


class Pooled(nn.Module):
    def __init__(self, resnet):
        super().__init__()
        self.resnet = resnet

    def forward(self, images):
        return self.resnet(images).pooler_output.flatten(1)


MODELS = {
    "ResNet-18": functools.partial(_torchvision, "resnet18"),
    "ResNet-50": functools.partial(_torchvision, "resnet50"),
    "resnet50d": functools.partial(_timm, "resnet50d"),
    "ResNet-50, drop path": functools.partial(_timm, "resnet50", drop_path_rate=0.1),
    "ResNeXt-50": functools.partial(_torchvision, "resnext50_32x4d"),
    "RegNetY-800MF": functools.partial(_torchvision, "regnet_y_800mf"),
    "SE-ResNet-50": functools.partial(_timm, "seresnet50"),
    "MobileNetV2": functools.partial(_torchvision, "mobilenet_v2"),
    "ResNetModel": _transformers,
}


def _small_regnet():
    regnet = _library("torchvision.models.regnet")
    stages = regnet.BlockParams([1, 2], [8, 16], [4, 8], [1, 1], [2, 2], se_ratio=0.25)
    return regnet.RegNet(stages, num_classes=5, stem_width=8)


_SMALL = {"layers": (2, 1, 1, 1), "channels": (8, 8, 8, 16), "num_classes": 5}
TWINS = {
    "ResNet-18": functools.partial(_timm, "resnet18", **_SMALL),
    "resnet50d": functools.partial(_timm, "resnet50d", **_SMALL),
    "ResNet-50, drop path": functools.partial(_timm, "resnet50", drop_path_rate=0.5, **_SMALL),
    "ResNeXt-50": functools.partial(
        _timm, "resnext50_32x4d", cardinality=4, base_width=16, **_SMALL
    ),
    "RegNetY-800MF": _small_regnet,
    "SE-ResNet-50": functools.partial(_timm, "seresnet50", **_SMALL),
    "MobileNetV2": functools.partial(
        _torchvision,
        "mobilenet_v2",
        width_mult=0.5,
        inverted_residual_setting=[[1, 16, 1, 1], [3, 24, 2, 2]],
        num_classes=5,
    ),
    "ResNetModel": functools.partial(
        _transformers, embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1]
    ),
}


def randomised(model):
    """In float64, with no gamma of zero to hide a branch, and some that take a ReLU past 6."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            nn.init.normal_(module.weight, std=2), nn.init.normal_(module.bias)
    return model.double().train()


def step(model, run, *inputs):
    """All that a forward and a backward give or change, and the random numbers that come next."""
    torch.manual_seed(1)
    model.zero_grad()
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = run(*(x.clone() for x in inputs))
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((y * torch.randn(y.shape, dtype=y.dtype).to(y.device)).sum() for y in results)
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {
        "loss": loss,
        "results": results,
        "formats": [y.is_contiguous() for y in results],
        "inputs": [x.grad for x in inputs],
        "gradients": gradients,
        "state": {name: value.clone() for name, value in model.state_dict().items()},
        "random": torch.rand(1),
    }
