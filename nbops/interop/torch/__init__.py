"""The fused ResNet kernels in PyTorch. Importing this registers them as ``torch.ops.nbops``.

``torch.compile(model, backend="nbops")`` needs no import: the package's metadata names it.
"""

from nbops.errors import MissingExtra

try:
    from nbops.interop.torch import conv_bn  # noqa: F401 (registers its op)
    from nbops.interop.torch.report import explain
    from nbops.interop.torch.swap import fuse_residual_blocks, unfuse_residual_blocks
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise MissingExtra("torch is not installed: run pip install torch") from error

__all__ = ["explain", "fuse_residual_blocks", "unfuse_residual_blocks"]
