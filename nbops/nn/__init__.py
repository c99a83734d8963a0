"""Layers, ResNets, optimisers and checkpoints. Images are NHWC."""

from nbops.nn.adamw import AdamW, adamw_update
from nbops.nn.checkpoints import load, save
from nbops.nn.clipping import clip_grad_norm
from nbops.nn.containers import ModuleList, Sequential
from nbops.nn.functional import functional_call, staged
from nbops.nn.layers import (
    GELU,
    AvgPool2d,
    BatchNorm,
    Conv2d,
    Dropout,
    Embedding,
    GlobalAvgPool2d,
    GroupNorm,
    LayerNorm,
    Linear,
    MaxPool2d,
    ReLU,
    ReLU6,
)
from nbops.nn.loss_scale import LossScale
from nbops.nn.module import Module
from nbops.nn.resnet import ResNet, resnet18, resnet34, resnet50
from nbops.nn.sgd import SGD, sgd_update

__all__ = [
    "GELU",
    "SGD",
    "AdamW",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GlobalAvgPool2d",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "LossScale",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "ReLU",
    "ReLU6",
    "ResNet",
    "Sequential",
    "adamw_update",
    "clip_grad_norm",
    "functional_call",
    "load",
    "resnet18",
    "resnet34",
    "resnet50",
    "save",
    "sgd_update",
    "staged",
]
