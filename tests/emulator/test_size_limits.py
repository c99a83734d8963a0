"""PTX that would take all of the memory is refused."""

import pytest

from nbops.emulator import Unsupported
from nbops.emulator.ptx import linker
from tests.emulator.numba_kernels import run_text


@pytest.mark.parametrize(
    ("body", "header"),
    [
        ("add.u32 %r0, %r0, 1;" * 500_000, ""),
        ("mov.u64 %d0, table;", ".global .b64 table[100000][100000];"),
        (".local .b8 frame[1000000000]; st.local.b8 [frame], %h0;", ""),
    ],
    ids=["text", "global", "local"],
)
def test_too_large(body, header):
    with pytest.raises(Unsupported, match="the limit is"):
        run_text(body, header=header)


def test_calls_that_double_at_each_level(monkeypatch):
    monkeypatch.setattr(linker, "_MOST_INSTRUCTIONS", 1000)
    levels = [f".func f{n + 1}() {{ call f{n}; call f{n}; ret; }}" for n in range(12)]
    with pytest.raises(Unsupported, match="over 1,000 instructions"):
        run_text("call f12;", header=".func f0() { ret; }" + "\n".join(levels))
