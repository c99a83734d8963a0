"""Writes the docs' table of the NumPy and SciPy functions that take Tensors."""

import re
from pathlib import Path

from nbops.ops import numpy_protocols
from nbops.ops.numpy_functions import table

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"


def updated(page):
    names = [name.rpartition(".") for name in sorted([*numpy_protocols.IN_OPS, *table.FUNCTIONS])]
    rows = {f"`{module}`": [] for module in ("numpy", "numpy.linalg", "scipy.special")}
    for module, _, name in names:
        rows[f"`{module}`"].append(name)
    rows["`numpy`, giving arrays with no gradient"] = sorted(numpy_protocols.QUERIES.split())
    lines = "".join(f"| {module} | `{' '.join(listed)}` |\n" for module, listed in rows.items())
    return re.sub(r"(\| Module \| Functions \|\n\|---\|---\|\n)(\|.*\n)*", rf"\g<1>{lines}", page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
