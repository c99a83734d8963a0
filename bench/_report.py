"""What the comparison scripts share: the ``--quick`` flag and the results page."""

import argparse
import importlib.metadata
import os
import platform
import sys
from pathlib import Path

from llvmlite.binding import get_host_cpu_name
from tabulate import tabulate

from nbops.benchmark.environment import processor

RESULTS = Path(__file__).parent / "results"


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--quick", action="store_true", help="tiny sizes; saves nothing")
    return arguments


class Report:
    """Prints tables as they come, and saves them as ``bench/results/<script>.md``."""

    def __init__(self, title, *, packages, quick):
        self.script = Path(sys.argv[0]).stem
        self.quick = quick
        self.missed = []
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
        self.parts = [
            f"# {title}",
            f"`python bench/{self.script}.py` on {processor()} ({get_host_cpu_name()}), "
            f"{os.cpu_count()} cores; Python {platform.python_version()}, {versions}.",
        ]

    def text(self, text):
        print(text, end="\n\n", flush=True)
        self.parts.append(text)

    def table(self, heading, rows, headers, floatfmt=".3g"):
        self.text(f"## {heading}")
        self.text(tabulate(rows, headers, tablefmt="github", floatfmt=floatfmt))

    def target(self, claim, holds):
        """State a goal with its figure, and whether this run met it."""
        self.text(f"- {'Met' if holds else '**Missed**'}: {claim}")
        if not holds:
            self.missed.append(claim)

    def save(self):
        if not self.quick:
            RESULTS.mkdir(exist_ok=True)
            (RESULTS / f"{self.script}.md").write_text("\n\n".join(self.parts) + "\n")
