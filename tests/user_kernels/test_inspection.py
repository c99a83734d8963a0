import math

import numpy as np
import pytest
from numba import cuda, float32

import nbops
from tests.user_kernels import textbook
from tests.user_kernels.sources import line_of


def careless(a, out, gain):
    tile = cuda.shared.array((32, 32), float32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    value = a[x, y]  # uncoalesced
    value = math.sin(value) + math.sqrt(abs(value))
    scaled = value * gain  # float64
    tile[y, x] = scaled
    cuda.syncthreads()
    value = tile[x, y]  # bank conflict
    out[y, x] = value


def square(size=32, dtype=np.float32):
    return np.ones((size, size), dtype)


def places(inspection):
    return {finding.kind: (finding.file, finding.line) for finding in inspection.findings}


def test_each_slow_line_is_named_and_no_other():
    out = square()
    with nbops.profile() as launched:
        found = nbops.kernel(careless)[1, (32, 32)].inspect(square(), out, 0.5, arch="sm_80")
    kinds = ["uncoalesced", "float64", "bank conflict"]
    assert [finding.kind for finding in found.findings] == kinds
    assert places(found) == {kind: line_of(careless, kind) for kind in kinds}
    for words in (
        "1024 sectors",
        "128 could hold",
        "992 extra",
        "argument gain",
        "value = a[x, y]",
    ):
        assert words in str(found)
    assert (out == 1).all()
    assert not launched.launches


def test_float64_is_no_accident_in_float64_arrays_and_goes_with_its_cause():
    kernel = nbops.kernel(careless)[1, (32, 32)]
    assert "float64" not in places(kernel.inspect(square(), square(), np.float32(0.5)))
    assert "float64" not in places(kernel.inspect(square(dtype=np.float64), square(), 0.5))


@pytest.mark.parametrize("size", [64, 45])
def test_good_kernels_have_no_findings(size):
    a, b, c = (square(size) for _ in range(3))
    assert nbops.kernel(textbook.transpose)[(2, 2), (32, 8)].inspect(a, b).findings == []
    assert nbops.kernel(textbook.tiled_matmul)[(4, 4), (16, 16)].inspect(a, b, c).findings == []


def test_the_block_is_the_last_one_or_else_a_guess_that_runs():
    kernel, arrays = nbops.kernel(textbook.tiled_matmul, "emulator"), [square() for _ in range(3)]
    guessed = kernel.inspect(*arrays)
    assert (guessed.block, guessed.shared_bytes, guessed.arch) == ((16, 16), 2048, "sm_90")
    assert "guess" in str(guessed)
    kernel[(2, 2), (16, 16)](*arrays)
    assert (kernel.inspect(*arrays).grid, kernel.inspect(*arrays).notes) == ((2, 2), [])


def test_occupancy_follows_shared_memory_and_the_target():
    kernel, args = nbops.kernel(textbook.tree_sum), (np.ones(128), np.zeros(1))
    roomy = kernel[1, 128, 0, 1024].inspect(*args)
    assert (roomy.blocks_per_sm, roomy.occupancy, roomy.spill_bytes) == (16, 1, 0)
    assert 0 < roomy.registers <= 32
    # An H100 has 228 KiB to share out and an A100 164, less 1 KiB for each block.
    assert kernel[1, 128, 0, 50 * 1024].inspect(*args, arch="h100").occupancy == 4 * 128 / 2048
    assert kernel[1, 128, 0, 50 * 1024].inspect(*args, arch="sm_80").blocks_per_sm == 3
    with pytest.raises(ValueError, match="must be one of"):
        kernel.inspect(*args, arch="sm_1000x")


def test_spills():
    @cuda.jit(max_registers=24)
    def crowded(x):
        held = cuda.local.array(48, float32)
        for i in nbops.isa.static_range(48):
            held[i] = x[i]
        cuda.syncthreads()
        for i in nbops.isa.static_range(48):
            x[i] = held[47 - i]

    x = np.ones(48, np.float32)
    assert nbops.kernel(crowded)[1, 1].inspect(x).spill_bytes > 0
    assert nbops.kernel(crowded.py_func)[1, 1].inspect(x).local_bytes == 0


def test_a_fault_leaves_the_rest_of_the_report():
    found = nbops.kernel(careless)[1, (32, 32)].inspect(square(8), square(), 0.5)
    assert list(places(found)) == ["float64"]
    assert "not counted" in str(found)
    assert "out-of-bounds" in str(found)
