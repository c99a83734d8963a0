"""Reading, writing and looking up the offline file."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.host import space
from nbops.kernels.search import offline
from nbops.kernels.search.gpu_trials import products_of
from nbops.kernels.search.offline.cublaslt_ids import STAGES, TILES
from nbops.kernels.search.offline.parsing import parse
from nbops.kernels.search.offline.rows import FIELDS, OfflineRow, Origin
from nbops.kernels.search.requests import LAYOUTS, PRECISIONS, GemmRequest, m_values
from nbops.runtime.devices.gpu_specs import target_spec

FIRST = "2048,2048,4096,21,0,0,24,8,3,15,0,0.0701338"
SECOND = "16,4096,6144,21,1,0,15,0,0,23,0,0.0215"
PLAIN, HEADER = f"{FIRST}\n{SECOND}\n", ",".join(FIELDS) + "\n"
ROWS = [
    OfflineRow(2048, 2048, 4096, 21, 0, 0, 24, 8, 3, 15, 0, 0.0701338),
    OfflineRow(16, 4096, 6144, 21, 1, 0, 15, 0, 0, 23, 0, 0.0215),
]
HERE, ELSEWHERE = Origin("h100", "v1"), Origin("a100", "v1")


def edit_cells(text, edit):
    return "".join(",".join(edit(line.split(","))) + "\n" for line in text.splitlines())


def ours(m, seconds, origin=HERE, precision="float16", split_k=1):
    config = TileConfig((64, 64, 32), split_k=split_k)
    return OfflineRow.of(GemmRequest(m, 128, 256, precision), config, 0, seconds, origin)


VARIANTS = {
    "plain": PLAIN,
    "no final newline": PLAIN.strip(),
    "header": HEADER + PLAIN,
    "reversed upper-case header": edit_cells(HEADER.upper() + PLAIN, reversed),
    "commented header": "# " + edit_cells(HEADER + PLAIN, reversed),
    "our commented header, reordered": edit_cells("# " + HEADER + PLAIN, reversed),
    "header repeated": HEADER + FIRST + "\n" + HEADER + SECOND,
    "title": "Llama 3.1 8B, tuned 2024-08-01\n\n" + HEADER + PLAIN,
    "title without header": "Best configs (A100)\n" + PLAIN,
    "comments": f"# tuned\n{FIRST} # qkv\n  // next\n{SECOND}\n",
    "blank and empty rows": f"\n{FIRST}\n \n,,,,,,,,,,,\n{SECOND}\n\n",
    "byte-order mark": "\ufeff" + PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "spaces": PLAIN.replace(",", " , "),
    "blanks alone": PLAIN.replace(",", "  "),
    "quotes": edit_cells(HEADER + PLAIN, lambda cells: (f'"{cell}"' for cell in cells)),
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
    "quoted decimal comma": PLAIN.replace("0.0215", '"0,0215"'),
    "trailing delimiter": PLAIN.replace("\n", ",\n"),
    "an index column": edit_cells(HEADER + PLAIN, lambda cells: [" ", *cells]),
    "a column of notes": edit_cells(HEADER + PLAIN, lambda cells: [*cells, "layer"]),
    "spreadsheet numbers": PLAIN.replace("6144", '"6,144"').replace("16,", "16.0,"),
    "exponent": PLAIN.replace("0.0215", "2.15E-02"),
    "11 fields": edit_cells(PLAIN, lambda cells: cells[:10] + cells[11:]).replace(",", ", "),
    "11 fields, header": edit_cells(HEADER + PLAIN, lambda cells: cells[:10] + cells[11:]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_file_reads_the_same_however_it_was_saved(variant, encoding):
    rows, _ = parse(VARIANTS[variant].encode(encoding), "best.csv")
    assert [replace(row, note="") for row in rows] == ROWS


@pytest.mark.parametrize(
    ("position", "cell", "field"),
    [
        *((0, "0", "M"), (0, "", "M"), (1, "-4", "K"), (2, "12.5", "N"), (2, "4.000", "N")),
        *((3, "9990", "algoId"), (3, "9000", "customOption"), (4, "2", "swizzle")),
        *((6, "big", "tile"), (6, "9999", "tile"), (7, "1e99", "splitK_val")),
        *((8, "8", "reductionScheme"), (9, "29", "stages")),
        *((11, "nan", "time"), (11, "-1", "time"), (11, "", "time"), (0, "#N/A", "M")),
    ],
)
@pytest.mark.parametrize("above", [FIRST, "# nothing but a comment"])
def test_a_bad_row_is_reported_with_file_line_and_field(position, cell, field, above):
    cells = SECOND.split(",")
    cells[position] = cell
    with pytest.raises(ValueError, match=f"^best.csv, line 3: field {field}:"):
        parse(f"{above}\n\n{','.join(cells)}\n".encode(), "best.csv")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"{FIRST}\n16,4096,61", "line 2: field algoId: it is missing"),
        (f"{FIRST}\n{SECOND.rpartition(',')[0]}", "line 2: field time: it is missing"),
        (f"{FIRST},7", "line 1: it has 13 fields"),
        (f"{FIRST}\nsee the wiki", "line 2"),
        (HEADER.replace("tile,", "") + FIRST, "line 1: field tile: the header lacks it"),
        ("# nbops format: 2\n" + FIRST, "line 1: the file has format 2"),
        ("Dear diary", "line 1: expected rows"),
        ("PK\3\4\0\0", "not a text file"),
    ],
)
def test_other_damage_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        parse(data.encode(), "best.csv")


def test_ids_are_those_of_cublaslts_header():
    tiles = {15: (64, 64), 24: (256, 128), 36: (8, 128), 311: (768, 64), 312: (64, 16)}
    tiles |= {394: (128, 16), 513: (256, 256), 630: (768, 80), 634: (512, 1024), 645: (256, 1)}
    assert tiles.items() <= TILES.items()
    assert {1: (16, 1), 15: (64, 3), 24: (128, 6), 35: (64, None)}.items() <= STAGES.items()


def test_m_steps_as_in_paddle():
    sizes = list(m_values(1, 32768))
    assert sizes[:12] == [1, 2, 3, 4, 8, 12, 16, 32, 48, 64, 96, 128]
    assert (len(sizes), sizes[-1]) == (37, 32768)
    rounded = {GemmRequest(m, 8, 8, "int8").rounded_up().m for m in range(1, 32769)}
    assert rounded == set(sizes)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_config_comes_back_exactly(precision):
    request = GemmRequest(64, 256, 8192, precision, "nt")
    configs = [TileConfig((128, 256, 64), (8, 1), 8, 300, 1000, "wgmma")]
    for spec in map(target_spec, ("t4", "h100")):
        configs += space.candidates(products_of(request, spec)["gemm"], spec)
    configs = [replace(c, band=band) for c, band in zip(configs, itertools.cycle((1000, 1, 8)))]
    text = "\n".join(str(OfflineRow.of(request, config, 0, None, HERE)) for config in configs)
    rows, _ = parse(text.encode(), "best.csv")
    assert [row.config for row in rows] == configs
    assert {row.family for row in rows} == {(precision, "nt", 8192, 256)}


def look_up(rows, m, precision="float16", layout="nn"):
    return offline.OfflineFile(None, rows, []).lookup(
        GemmRequest(m, 128, 256, precision, layout), HERE
    )


@pytest.mark.parametrize(("asked", "found"), [(1, 16), (16, 16), (17, 32), (64, 64), (5000, 64)])
def test_lookup_rounds_m_up_in_any_row_order(asked, found):
    assert look_up([ours(m, 1e-3) for m in (64, 16, 32)], asked).m == found


def test_lookup_takes_the_fastest_and_ranks_modelled_and_foreign_rows_last():
    rows = [ours(16, None), ours(16, 3e-3), ours(16, 2e-3), ours(8, 1e-3, ELSEWHERE)]
    rows.append(ours(8, 1e-3, HERE._replace(kernel_version="v0")))
    assert look_up(rows, 1).milliseconds == 2


def test_lookup_prefers_rows_for_this_architecture():
    rows = [ours(16, None, Origin(name, "v1")) for name in ("a100 sm_80", "h100 sm_90 132 SMs")]
    file, here = offline.OfflineFile(None, rows, []), Origin("NVIDIA H100 PCIe sm_90 114 SMs", "v1")
    assert file.lookup(GemmRequest(16, 128, 256, "float16"), here) == rows[1]


def test_lookup_mixes_neither_dtypes_nor_layouts():
    assert look_up([ours(16, 1e-3)], 16, "bfloat16") is None
    assert [look_up([ours(16, 1e-3)], 16, layout=x) is None for x in LAYOUTS] == [0, 1, 1, 1]


def test_retuning_replaces_one_row_and_keeps_all_else(tmp_path):
    path = tmp_path / "best.csv"
    path.write_text("Our cluster\n" + edit_cells(HEADER + PLAIN, lambda c: [*c[::-1], "qkv"]))
    kept = [ours(16, 1e-3, ELSEWHERE), ours(16, 1e-3, precision="bfloat16"), ours(32, 1e-3)]
    stale = ours(16, 1e-3, HERE._replace(kernel_version="v0"))
    for row in [*kept, stale, ours(16, None), ours(16, 1e-3), ours(16, 5e-3, split_k=2)]:
        assert offline.add(path, row)
    assert not offline.add(path, ours(16, None))
    file = offline.read(path)
    paddles = [replace(row, note="qkv") for row in ROWS]
    assert set(file.rows) == {*paddles, *kept, ours(16, 5e-3, split_k=2)}
    assert (len(file.rows), file.comments) == (6, ["Our cluster"])


def test_a_file_that_cannot_be_read_is_not_overwritten(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Dear diary")
    with pytest.raises(ValueError, match=r"notes\.txt"):
        offline.add(path, ours(16, None))
    assert path.read_text() == "Dear diary"


WRITER = """
import os, sys
from nbops.kernels.search import offline
from nbops.kernels.search.offline import rows
path, who = sys.argv[1], int(sys.argv[2])
if who == 0:
    os.replace = lambda *_: os._exit(9)  # with the lock held and the new text half in place
for m in range(1, 6):
    offline.add(path, rows.OfflineRow(m, 100 + who, 8, 21, 0, 0, 15, 0, 0, 23, 0, 1.0))
"""


def test_eight_writers_and_one_that_is_killed_lose_nothing(tmp_path):
    path = tmp_path / "best.csv"
    path.write_text(PLAIN)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, str(i)]) for i in range(9)]
    assert [writer.wait() for writer in writers] == [9] + [0] * 8
    written = {(m, 100 + who) for m in range(1, 6) for who in range(1, 9)}
    assert {(row.m, row.k) for row in offline.read(path).rows} == written | {
        (2048, 2048),
        (16, 4096),
    }
