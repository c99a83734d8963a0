"""The version of nbops: its release number, and the hashes of its source that key the caches."""

import ast
import functools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

RELEASE = "0.1.0"

_PACKAGE = Path(__file__).parent
_IMPORTED_AT = time.time()
_HOST_ONLY = ("runtime", "flags.py", "errors.py")  # they compile and launch, but compute nothing


@functools.cache
def source_version() -> str:
    """Changes with any byte of the package. Compiled code is keyed on it."""
    return "edited" if was_edited() else hash_of_files(_PACKAGE)


def was_edited() -> bool:
    """Whether the files have changed under this process, so that they are not what it runs."""
    now = time.time()
    return any(_IMPORTED_AT < file.stat().st_mtime <= now for file in _PACKAGE.rglob("*.py"))


def hash_of_files(folder: Path) -> str:
    return _hash(file.read_bytes() for file in sorted(folder.rglob("*.py")))


@functools.cache
def device_code_version(package: str) -> str:
    """Changes with the code of ``package``, and of what it imports, but not with their comments.

    Tuning results are keyed on it.
    """
    code: dict[Path, str] = {}
    waiting = list(_PACKAGE.parent.joinpath(*package.split(".")).rglob("*.py"))
    while waiting:
        file = waiting.pop()
        if file not in code and file.relative_to(_PACKAGE).parts[0] not in _HOST_ONLY:
            tree = ast.parse(file.read_bytes())
            waiting += _imported_files(tree)
            code[file] = ast.unparse(_WithoutProse().visit(tree))
    return _hash(text.encode() for text in sorted(code.values()))


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_docstring = isinstance(node.value, ast.Constant)
        return None if is_docstring else node


def _imported_files(tree: ast.Module) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(_PACKAGE.name):
            parent = _PACKAGE.parent.joinpath(*str(node.module).split("."))
            for alias in node.names:
                homes = [parent / alias.name, parent]
                files = [f for home in homes for f in (home / "__init__.py", Path(f"{home}.py"))]
                yield next(filter(Path.exists, files))


def _hash(parts: Iterable[bytes]) -> str:
    import hashlib  # late: it loads OpenSSL, which a first gradient does not need

    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
