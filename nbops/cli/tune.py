"""Search for the fastest kernel configs, and store them for later processes.

Finished searches are not repeated, so a run that was interrupted goes on where it stopped.
"""

import argparse
import math
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbops import flags
from nbops.benchmark.resnet50_layers import layers
from nbops.dtypes import FLOAT8S, FLOATS
from nbops.kernels.search import offline
from nbops.kernels.search.requests import ConvRequest, GemmRequest, m_values
from nbops.kernels.search.tuner import Tuned, Tuner
from nbops.runtime.cache.files import require_room
from nbops.tuning import results, workers

_MOST_SEARCHES = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subjects = parser.add_subparsers(dest="subject", required=True)
    gemm = subjects.add_parser("gemm", help="[M, K] @ [K, N], over a range of M")
    gemm.add_argument("pairs", nargs="+", type=_pair, metavar="K,N", help="such as 4096,6144")
    gemm.add_argument(
        "--m",
        type=_range,
        default=(1, 32768),
        metavar="FIRST[:LAST]",
        help="in Paddle's steps: 1 2 3 4 8 12 16 32 48 64 96 ... (default: 1:32768)",
    )
    gemm.add_argument(
        "--layout",
        choices=("nn", "nt", "tn", "tt"),
        help="of A and B: n is row-major, t its transpose (default: nn; nt for 8 bits and tf32)",
    )
    gemm.add_argument("-o", "--output", type=Path, help="the offline file to create or update")
    resnet = subjects.add_parser("resnet50", help="the layers of a ResNet-50 training step")
    resnet.add_argument("--batch", type=_positive, help="default: 256 on a GPU, 16 on cpu")
    resnet.add_argument("--layers", default="", metavar="PREFIX", help="only these, as in layer3")
    for subject, dtypes in ((gemm, (*FLOATS, "tf32", "int8", *FLOAT8S)), (resnet, FLOATS)):
        subject.add_argument("--dtype", choices=dtypes, help="default: float16; float32 on cpu")
        place = subject.add_mutually_exclusive_group()
        place.add_argument("--device", help="where to time: cuda (the default), cuda:N or cpu")
        place.add_argument(
            "--target", help="a GPU such as h100: the model's choice, checked on the emulator"
        )
        subject.add_argument(
            "--budget", type=_seconds, help="seconds for each search (default: FLAGS_search_budget)"
        )
        subject.add_argument("--force", action="store_true", help="repeat finished searches")


def run(args: argparse.Namespace) -> int:
    budget = flags.value("search_budget") if args.budget is None else args.budget
    tuner = Tuner.of(args.device, args.target, budget, args.force)
    dtype = args.dtype or ("float16" if tuner.spec else "float32")
    output = args.output if args.subject == "gemm" else None
    if output is not None:
        _check_output(output, tuner)
    else:
        results.require_writable()
    make_requests = _gemm_requests if args.subject == "gemm" else _resnet_requests
    requests: list[Any] = list(dict.fromkeys(make_requests(args, tuner, dtype)))
    for request in requests:
        tuner.require_fit(request)

    with workers.pool():
        for number, request in enumerate(requests, 1):
            count, tuned = f"[{number}/{len(requests)}]", None
            for tuned in tuner.tune(request):
                if not output:
                    results.require_saved()
                print(count, f"{tuned.task.key.problem}: {_describe(tuned)}", flush=True)
                if output and not tuner.write_row(output, request, tuned):
                    print(count, f"{output} keeps the timed row that it has")
            if tuned is None:
                print(count, f"{request}: always uses NumPy, so there is nothing to tune")

    settings = "FLAGS_enable_blaslt_global_search=1"
    settings += f" FLAGS_cublaslt_device_best_config={shlex.quote(str(output))}" if output else ""
    print(f"To use the results, set {settings}")
    return 0


def _describe(tuned: Tuned) -> str:
    if tuned.seconds is None:
        return f"{tuned.config} (modelled, not timed)"
    default = f", default {1e3 * tuned.default_seconds:.4g} ms" if tuned.default_seconds else ""
    failed = sum(trial.failure is not None for trial in tuned.result.trials.values())
    trials = f"{len(tuned.result.trials)} tried" + f", {failed} dropped" * (failed > 0)
    return f"{tuned.config} (measured {1e3 * tuned.seconds:.4g} ms{default}; {trials})"


def _check_output(path: Path, tuner: Tuner) -> None:
    """Before any search, so that a bad file costs no time."""
    if tuner.spec is None:
        raise ValueError("the offline file is for GPUs; cpu results go to the cache: omit --output")
    path = Path(os.path.expanduser(path))
    offline.to_update(path)
    require_room(Path(os.path.realpath(path)).parent)


def _gemm_requests(args: argparse.Namespace, tuner: Tuner, dtype: str) -> Iterator[GemmRequest]:
    if dtype == "tf32" and tuner.spec is None:
        raise ValueError("tf32 is for GPUs: use --dtype float32 on cpu")
    sizes = list(m_values(*args.m))
    if len(sizes) * len(args.pairs) > _MOST_SEARCHES:
        raise ValueError(f"one run makes at most {_MOST_SEARCHES} searches: narrow --m")
    for m in sizes:
        for k, n in args.pairs:
            yield GemmRequest(m, n, k, dtype, args.layout or tuner.usual_layout(dtype))


def _resnet_requests(args: argparse.Namespace, tuner: Tuner, dtype: str) -> Iterator[ConvRequest]:
    batch = args.batch or (256 if tuner.spec else 16)
    chosen = [layer for layer in layers(batch) if layer.name.startswith(args.layers)]
    if not chosen:
        raise ValueError(f"no layer's name starts with {args.layers!r}; one is layer1.0.conv2")
    for layer in chosen:
        yield layer.forward_request(dtype)
        yield from layer.backward_requests(dtype)
        if tuner.spec is not None:
            yield from layer.gpu_step_requests(dtype)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 2**31-1, got {text!r}")
    return int(text)


def _pair(text: str) -> tuple[int, int]:
    sizes = re.split("[,x]", text.strip("() "))
    if len(sizes) != 2:
        raise argparse.ArgumentTypeError(f"expected K,N, such as 4096,6144, got {text!r}")
    return _positive(sizes[0]), _positive(sizes[1])


def _range(text: str) -> tuple[int, int]:
    first, colon, last = text.partition(":")
    bounds = _positive(first), _positive(last if colon else first)
    if bounds[0] > bounds[1]:
        raise argparse.ArgumentTypeError(f"the range {text} ends before it starts")
    return bounds


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected seconds, 0 or more, got {text!r}")
