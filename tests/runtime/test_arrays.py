import numpy as np
import pytest
import torch

from nbops import empty_like
from nbops.runtime.arrays import as_array, as_kind_of


class Producer:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array, device_type=1):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: (device_type, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8])
def test_torch_tensors_share_their_memory_both_ways(dtype):
    tensor = torch.arange(12).to(dtype).reshape(3, 4).T[::2]
    array = as_array(tensor, "x")
    assert array.astype(float).tolist() == tensor.tolist()
    assert f"torch.{array.dtype}" == str(dtype)
    back = as_kind_of(tensor, array)
    assert (back.data_ptr(), back.dtype, back.stride()) == (tensor.data_ptr(), dtype, (2, 4))


def test_a_parameter_is_taken_only_where_no_gradient_would_be_lost():
    parameter = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="w requires a gradient"):
        as_array(parameter, "w")
    with torch.no_grad():
        assert as_array(parameter, "w").tolist() == [1, 1]


def test_a_lazily_negated_tensor_keeps_its_sign():
    assert as_array(torch.tensor([1 + 2j]).conj().imag, "x").tolist() == [-2]


def test_any_dlpack_producer_on_the_host():
    array = np.arange(4.0)
    assert np.shares_memory(as_array(Producer(array), "x"), array)
    with pytest.raises(ValueError, match="x must be on a CPU or a CUDA GPU"):
        as_array(Producer(array, device_type=8), "x")


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="x is a masked array"):
        as_array(np.ma.array([1, 2], mask=[0, 1]), "x")


def test_empty_like_is_dense():
    assert empty_like(np.ones((3, 4))[::2, ::2]).strides == (16, 8)
    assert empty_like(np.ones((3, 4)).T, np.float32).strides == (12, 4)
    tensor = empty_like(torch.ones(3, 4, dtype=torch.bfloat16), shape=(5,))
    assert (tensor.shape, tensor.dtype) == ((5,), torch.bfloat16)
