"""The Python in the README and the docs runs, each page from top to bottom."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import nbops

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^( *)```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page with all but its code blanked, so that a traceback's lines are the page's."""
    script = ""
    for block in _BLOCK.finditer(page):
        script += "\n" * (page.count("\n", 0, block.start(2)) - script.count("\n"))
        script += re.sub(f"(?m)^{block[1]}", "", block[2])
    return script


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = {page.stem: script_of(page.read_text(encoding="utf-8")) for page in PAGES}
SCRIPTS = {name: script for name, script in SCRIPTS.items() if script}
# A new user starts with the first, and the others change the process. The rest share its imports.
OWN_PROCESS = ("README", "CONTRIBUTING", "emulate", "flags", "tuning")


def test_code_keeps_its_lines():
    page = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  b = 2\n  ```\n"
    assert script_of(page) == "\n\na = 1\n\n\n\n\n\n\nb = 2\n"


def saved(script, name, folder):
    """A file, so that faults show their lines."""
    path = folder / f"{name.replace('-', '_')}_page.py"
    path.write_text(script, encoding="utf-8")
    return path


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in OWN_PROCESS])
def test_a_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = nbops.get_flags()
    runpy.run_path(str(saved(SCRIPTS[name], name, tmp_path)), run_name="__main__")
    assert nbops.get_flags() == flags, "add the page to OWN_PROCESS"


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["tutorial", "user-kernels", "tiles"])
def test_a_page_runs_on_a_gpu(name, tmp_path, gpu):
    script = SCRIPTS[name].replace("(4096, 1)", "(2, 1)")  # the emulator would take hours to time
    runpy.run_path(str(saved(script, name, tmp_path)), run_name="__main__")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in OWN_PROCESS else pytest.mark.sweep)
        for name in SCRIPTS
    ],
)
def test_a_page_runs_in_a_new_process(name, tmp_path):
    path = saved(SCRIPTS[name], name, tmp_path)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, path],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, f"{run.stdout[-2000:]}\n{run.stderr[-6000:]}"
