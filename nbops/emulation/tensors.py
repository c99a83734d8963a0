"""Lets PyTorch's CPU tensors pass for device arrays, by the CUDA array interface alone.

``is_cuda`` and ``.cuda()`` stay as they are: PyTorch's own code reads the one and would trust it.
"""

from typing import Any

from nbops.errors import DeviceError


def pass_for_device_arrays() -> None:
    try:
        import torch
    except ImportError as error:
        raise DeviceError("cpu_tensors needs PyTorch, which is not installed") from error
    of_cuda_tensor = torch.Tensor.__cuda_array_interface__.fget

    def interface(tensor: Any) -> dict[str, Any]:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return of_cuda_tensor(tensor)
        described = tensor.numpy().__array_interface__  # refuses one that requires a gradient
        address = tensor.data_ptr() if tensor.numel() else 0
        return described | {"data": (address, False), "version": 2}

    torch.Tensor.__cuda_array_interface__ = property(interface)
