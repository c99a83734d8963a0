"""Layers, ResNets, an optimiser and checkpoints. Images are NHWC."""

from nbops.nn.checkpoints import load, save
from nbops.nn.functional import functional_call, staged
from nbops.nn.layers import (
    AvgPool2d,
    BatchNorm,
    Conv2d,
    GlobalAvgPool2d,
    Linear,
    MaxPool2d,
    ReLU,
    ReLU6,
    Sequential,
)
from nbops.nn.loss_scale import LossScale
from nbops.nn.module import Module
from nbops.nn.resnet import ResNet, resnet18, resnet34, resnet50
from nbops.nn.sgd import SGD, sgd_update

__all__ = [
    "SGD",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "GlobalAvgPool2d",
    "Linear",
    "LossScale",
    "MaxPool2d",
    "Module",
    "ReLU",
    "ReLU6",
    "ResNet",
    "Sequential",
    "functional_call",
    "load",
    "resnet18",
    "resnet34",
    "resnet50",
    "save",
    "sgd_update",
    "staged",
]
