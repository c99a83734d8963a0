"""What the pages share: running one as a script, and measuring what happens once in a process."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from nbops import cli
from nbops.benchmark.environment import CHECKOUT

sys.path.append(str(CHECKOUT))  # some pages borrow the tests' models


def run_page(file):
    """Make ``python bench/cpu.py`` the same as ``nbops bench --page cpu``."""
    sys.exit(cli.main(["bench", "--page", Path(file).stem, *sys.argv[1:]]))


def in_new_process(function, *arguments, **environment):
    """Call a function in a fresh interpreter, with these environment variables."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *arguments).result()


def time_once(call):
    """Time one call, in seconds, with no warm-up: for cold starts, and calls of a minute."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
