"""Two kernels that differ never get one another's code."""

import numpy as np
from numba import cuda, float32
from numba.cuda.kernels.reduction import _gpu_reduce_factory

import nbops


def test_the_kernels_of_cuda_reduce():
    x = np.arange(128, dtype=np.float32)
    for combine, expected in ((lambda a, b: a + b, x.sum()), (lambda a, b: max(a, b), x.max())):
        reduce = nbops.kernel(_gpu_reduce_factory(combine, float32), "emulator")
        reduce[1, 128](x, result := np.zeros(1, np.float32), np.float32(0), False)
        assert result[0] == expected


def test_a_header_of_linked_source(tmp_path):
    header, source = tmp_path / "amount.h", tmp_path / "amount.cu"
    body = "{ *result = AMOUNT; return 0; }"
    source.write_text(f'#include "{header}"\nextern "C" __device__ int amount(int *result) {body}')
    amount = cuda.declare_device("amount", "int32()", link=[str(source)])

    def store(x):
        x[0] = amount()

    for value in (1, 2):
        header.write_text(f"#define AMOUNT {value}\n")
        nbops.kernel(store, "emulator")[1, 1](x := np.zeros(1, np.int32))
        assert x[0] == value
