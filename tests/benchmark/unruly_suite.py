"""Cases that go wrong in each way that a GPU kernel can"""

import functools
import os
import time
from pathlib import Path

from nbops.benchmark.contest import Case
from nbops.benchmark.results import Row


def _passes():
    return Row(facts={"process": os.getpid()})


def _leaves_a_file(name):
    Path(name).touch()
    return Row()


def cases(settings):
    if not settings.timed:
        return [Case(name, functools.partial(_leaves_a_file, name)) for name in "abc"]
    if settings.quick:
        return [Case("hangs", lambda: time.sleep(600)), Case("after", _passes)]
    return [
        Case("first", _passes),
        Case("raises", lambda: 1 // 0),
        Case("second", _passes),
        Case("dies", lambda: os._exit(9)),
    ]
