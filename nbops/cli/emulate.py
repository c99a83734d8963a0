"""Run a command as if numba.cuda had a GPU, and check every launch.

The command is a program, such as python or pytest, or a Python script. Its child processes get the
GPU too.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", help="sm_75, sm_80 (the default), sm_86, sm_89 or sm_90")
    add("--keep-going", action="store_true", help="list the faults at the end, and then fail")
    add("--suppress", type=Path, metavar="FILE", help="faults to ignore, as in: race kernels.py:12")
    add("--json", type=Path, metavar="FILE", help="save the faults there")
    add("--cpu-tensors", action="store_true", help="PyTorch's CPU tensors pass for device arrays")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")


def run(args: argparse.Namespace) -> int:
    from nbops.emulation import runs

    command = _command(args.words[1:] if args.words[:1] == ["--"] else args.words)
    settings = runs.settings_of(args.arch, args.keep_going, args.suppress, args.cpu_tensors)
    emulation = runs.begin(settings)
    if args.json:
        emulation.save(args.json)  # so that no long run is lost to a path that cannot be written
    status = _wait_for(subprocess.Popen(command, env=os.environ | emulation.environment))
    print(emulation.report(), file=sys.stderr)
    if args.json:
        emulation.save(args.json)
    return 1 if emulation.has_failed() else status


def _command(words: list[str]) -> list[str]:
    if not words:
        raise ValueError("name a command, as in: nbops emulate python script.py")
    if words[0].endswith(".py"):
        return [sys.executable, *words]
    # This environment's own programs come first, even if it has not been activated.
    search_path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if (program := shutil.which(words[0], path=search_path)) is None:
        raise ValueError(f"there is no program called {words[0]!r}")
    return [program, *words[1:]]


def _wait_for(child: "subprocess.Popen[bytes]") -> int:
    """Its status, as a shell gives it. An interrupted or timed-out run still gets its report."""
    handlers = {
        signal.SIGINT: lambda *_: None,  # the terminal sends it to the child too
        signal.SIGTERM: lambda *_: child.terminate(),
    }
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
