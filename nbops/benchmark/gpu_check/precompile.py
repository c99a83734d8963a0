"""Compile a suite's kernels on all cores, before one process times them.

A dry run of each case finds its kernels, however they are reached, and compiles none of them.
"""

import base64
import concurrent.futures
import contextlib
import dataclasses
import pickle
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from nbops.benchmark import runner
from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.gpu_check.isolation import Worker, WorkerLost
from nbops.benchmark.results import Row
from nbops.benchmark.suites import Suite
from nbops.kernels import dispatch, gpu_plans
from nbops.kernels.cuda.host.code import code_of
from nbops.kernels.cuda.host.plan import Step
from nbops.kernels.isa.structs import type_of
from nbops.runtime.cpu import threads
from nbops.tuning.workers import Job, Pool

_MOST_DRY_RUNS = 8  # each holds a case's arrays on the GPU


def compile_ahead(
    suite: Suite, settings: Settings, indices: Sequence[int], pool: Pool, deadline: float
) -> int:
    """Compile these cases' kernels, and count them. What fails here fails again when timed."""
    untimed = dataclasses.replace(settings, peers=False, timed=False)
    count = min(threads.count(), _MOST_DRY_RUNS, len(indices))
    jobs = {}
    with contextlib.ExitStack() as stack:
        shares = [indices[first::count] for first in range(count)]
        workers = [Worker(suite, untimed, share, dry_run) for share in shares]
        for worker in workers:
            stack.callback(worker.close)
        for turn in range(len(indices)):
            with contextlib.suppress(WorkerLost):
                patience = min(suite.seconds_per_case, deadline - time.monotonic())
                for job in workers[turn % count].next_row(patience).facts["jobs"]:
                    jobs[job.identity] = pool.submit(job)
    concurrent.futures.wait(filter(None, jobs.values()), max(deadline - time.monotonic(), 0))
    return len(jobs)


def dry_run(case: Case, settings: Settings) -> Row:
    """List a case's compile jobs in a row. Nothing is launched, so its checks mean nothing."""
    device, steps = cast(Any, settings.device), list[Step]()
    gpu_plans.dry_run = steps
    dispatch.forget_plans()
    with np.errstate(all="ignore"):
        steps += runner.run_case(case, settings).facts.get("steps", [])
    jobs = []
    for step in steps:
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # it holds a local function
            pickled = base64.b64encode(pickle.dumps((step.kernel, step.name))).decode()
            identity = f"{step.name} {type_of(step.kernel).description}"
            jobs.append(Job(identity, f"{__name__}:compile_kernel", (pickled, device.spec.arch)))
    return Row(facts={"jobs": jobs})


def compile_kernel(pickled: str, arch: str) -> None:
    """Compile a kernel in a worker process, into the caches of PTX and machine code."""
    kernel, name = pickle.loads(base64.b64decode(pickled))
    _ = code_of(kernel, name, arch).link_log
