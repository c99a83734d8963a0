"""Python imports this as it starts, so child processes get the emulated GPU too."""

import os
import traceback

from tests import emulated_gpu

try:
    emulated_gpu.install(os.environ[emulated_gpu.ARCH_VARIABLE])
except Exception:  # Python would only warn, and run the command on whatever GPU there is
    traceback.print_exc()
    os._exit(2)
