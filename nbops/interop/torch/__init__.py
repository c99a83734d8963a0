"""The fused ResNet kernels in PyTorch. Importing this registers them as ``torch.ops.nbops``."""

from nbops.errors import MissingExtra

try:
    from nbops.interop.torch.swap import fuse_residual_blocks
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise MissingExtra("torch is not installed: run pip install torch") from error

__all__ = ["fuse_residual_blocks"]
