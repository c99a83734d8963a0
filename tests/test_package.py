"""What an installed copy needs: every module in the wheel, and nothing that is not declared."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import nbops

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = sorted((ROOT / "nbops").rglob("*.py"))


def test_the_version_is_the_same_everywhere():
    assert nbops.__version__ == PROJECT["version"]


def test_every_folder_is_a_package():
    assert [path for path in SOURCES if not path.with_name("__init__.py").exists()] == []


def test_modules_import_only_the_base_install_as_they_load():
    declared = {re.split(r"[^\w]", requirement)[0] for requirement in PROJECT["dependencies"]}
    allowed = {"nbops", "llvmlite", *declared, *sys.stdlib_module_names}
    undeclared = [
        (str(path.relative_to(ROOT)), name)
        for path in SOURCES
        if "interop" not in path.parts and "pytest" not in path.name
        for name in imported_on_load(path)
        if name.partition(".")[0] not in allowed
    ]
    assert undeclared == []


def imported_on_load(path):
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield statement.module


def test_the_command_starts_from_any_folder_without_heavy_imports(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "nbops", "--help"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert all(name in finished.stdout for name in ("bench", "doctor"))
    assert not re.findall(r"\| +(numba|cupy|torch|sympy|scipy)$", finished.stderr, re.MULTILINE)
