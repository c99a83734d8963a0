"""Cases that go wrong in each way that a GPU kernel can"""

import os
import time

from nbops.benchmark.cases import Case
from nbops.benchmark.results import Row


def _passes():
    return Row(facts={"process": os.getpid()})


def cases(settings):
    if settings.quick:
        return [*[Case("hangs", lambda: time.sleep(600))] * 2, Case("after", _passes)]
    return [
        Case("first", _passes),
        Case("raises", lambda: 1 // 0),
        Case("second", _passes),
        Case("dies", lambda: os._exit(9)),
    ]
