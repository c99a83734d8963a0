"""``kernels.gemm_config``: asking which config a GEMM would run with."""

import functools
import operator
from dataclasses import replace
from typing import Any

from nbops import flags
from nbops.dtypes import name_of
from nbops.kernels.cpu.config import default
from nbops.kernels.operations.parsing import one_of
from nbops.kernels.problems import INDEX_LIMIT
from nbops.kernels.search.requests import LAYOUTS, PRECISIONS, GemmRequest
from nbops.runtime.devices import CPU, Device, get_device, has_gpu
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec, target_spec
from nbops.tuning import results

_CONFIGS_KEPT = 4096
_TARGET_WITHOUT_A_GPU = "sm_80"  # the plain emulator's


def gemm_config(
    m: int,
    n: int,
    k: int,
    dtype: Any,
    layout: str | None = None,
    target: str | None = None,
    device: str | None = None,
) -> Any:
    """The config that ``gemm`` would use for ``[m, k] @ [k, n]``, searching if it would.

    It has ``.tile`` (M, N, K), ``.split_k`` and ``.source``: ``"file"``, ``"measured"`` or
    ``"model"``. ``dtype`` may be ``"tf32"``. ``layout`` has a letter for each operand: ``"n"`` if
    it is row-major, ``"t"`` if its transpose is. ``target`` names a GPU, such as ``"h100"``, and
    runs nothing. With neither it nor ``device``, the answer is for the current GPU, or for the
    emulator's if there is none.
    """
    if device is None and target is None and _has_gpu():
        device = "cuda"
    place = None if device is None else get_device(device)
    epoch = flags.generation(), results.generation()
    return _choose(m, n, k, dtype, layout, target, place, epoch)


_has_gpu = functools.cache(has_gpu)


@functools.lru_cache(_CONFIGS_KEPT, typed=True)
def _choose(
    m: Any,
    n: Any,
    k: Any,
    dtype: Any,
    layout: Any,
    target: str | None,
    device: Device | None,
    epoch: tuple[int, int],
) -> Any:
    if target is not None and device is not None:
        raise ValueError("give target or device, not both")
    layout = "nn" if layout is None else str(layout).lower()
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    request = GemmRequest(_size("m", m), _size("n", n), _size("k", k), _precision(dtype), layout)
    if device is CPU:
        return _on_cpu(request, epoch)
    if not request.fits_a_gpu:
        raise ValueError(f"each matrix must have fewer than 2**31 elements on a GPU: {request}")
    if isinstance(device, GpuDevice):
        return _on_gpu(request, device, device.spec)
    return _on_gpu(request, None, target_spec(_TARGET_WITHOUT_A_GPU if target is None else target))


def _size(name: str, given: Any) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {given!r}")
    if not 1 <= operator.index(given) < INDEX_LIMIT:
        raise ValueError(f"{name} must be at least 1 and below 2**31, got {given}")
    return operator.index(given)


def _precision(dtype: Any) -> str:
    name = name_of(dtype).lower()
    if name not in PRECISIONS:
        raise TypeError(f"dtype must be {one_of(PRECISIONS)}, got {dtype!r}")
    return "tf32" if name == "float32" and flags.value("allow_tf32") else name


def _on_cpu(request: GemmRequest, epoch: tuple[int, int]) -> Any:
    from nbops.kernels.search.cpu_choice import choose

    request = replace(request, precision=request.dtype.name)  # TF32 is exact float32 there
    return choose(request, False, epoch) or replace(default(request.problem), source="model")


def _on_gpu(request: GemmRequest, device: GpuDevice | None, spec: GpuSpec) -> Any:
    from nbops.kernels.search.gpu_choice import chooser
    from nbops.kernels.search.gpu_trials import planned

    plan, _ = planned(request, spec, chooser(device))
    return next(step.config for step in plan.steps if step.config)
