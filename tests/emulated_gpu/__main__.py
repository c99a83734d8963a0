"""python -m tests.emulated_gpu ARCH ARGUMENTS...: Python with those arguments, on that GPU."""

import os
import sys
from pathlib import Path

from tests.emulated_gpu import ARCH_VARIABLE

if len(sys.argv) < 3:
    sys.exit(__doc__)
here = Path(__file__).parent
search_path = [str(here / "startup"), str(here.parents[1]), os.environ.get("PYTHONPATH")]
os.environ[ARCH_VARIABLE] = sys.argv[1]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
