import json

import pytest

from nbops.benchmark.results import Results, Row, Table
from nbops.benchmark.suites import gemm
from nbops.cli import main
from nbops.errors import MissingExtra
from nbops.runtime import devices
from nbops.runtime.timer import Timing


@pytest.fixture(autouse=True)
def small_run_without_a_gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    monkeypatch.setattr(gemm, "_CPU", [gemm.square(32)])
    monkeypatch.setattr(gemm, "_EMULATOR", [gemm.square(128)])


def saved(path, ours=1.0, peer=1.0, spread=0.01, processor="Z80", case="8x8x8"):
    timings = {"nbops": Timing(ours, spread), "PyTorch": Timing(peer, spread)}
    limits = [
        Row("copy", 0, 10**9, {"nbops": Timing(1, 0)}),
        Row("GEMM", 10**10, 1, {"nbops": Timing(2, 0), "PyTorch": Timing(1, 0)}),
    ]
    tables = [
        Table("limits", "Limits", "cpu", "float32", limits),
        Table("gemm", "GEMM", "cpu", "float32", [Row(case, 4 * 10**9, 10**8, timings)]),
    ]
    Results({"processor": processor, "threads": 1}, tables).save(path)
    return str(path)


def test_it_times_cpu_and_then_counts_on_the_emulator(tmp_path, capsys):
    assert main(["bench", "gemm", "--json", "out.json"]) == 0
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["format"] == 1
    assert {"nbops", "numpy", "numba-cuda"} <= document["environment"]["versions"].keys()
    (timed,), (counted,) = (table["rows"] for table in document["tables"])
    assert list(timed["timings"]) == ["nbops", "NumPy", "PyTorch"]
    assert counted["timings"] == {}
    assert 0 < counted["errors"]["nbops"] < 1e-3
    assert counted["facts"]["footprint bytes"] == 3 * 128 * 128 * 2
    assert counted["facts"]["registers"] > 16
    printed = capsys.readouterr().out
    assert main(["bench", "--load", "out.json"]) == 0
    assert printed.startswith(capsys.readouterr().out)


def test_without_numba_cuda_one_line_says_how_to_get_the_emulator(monkeypatch, capsys):
    def missing(arch):
        raise MissingExtra("run pip install")

    monkeypatch.setattr(devices, "_emulator_device", missing)
    monkeypatch.setattr(devices, "_named_device", devices._named_device.__wrapped__)
    assert main(["bench", "gemm"]) == 0
    assert capsys.readouterr().out.endswith("\nNo emulator table. run pip install.\n")


def test_a_wrong_result_fails_the_run_and_still_gives_valid_json(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gemm.kernels, "gemm", lambda a, b, **_: a @ b * float("nan"))
    assert main(["bench", "gemm", "--device", "cpu", "--json", "out.json"]) == 1
    assert "FAILED 32x32x32: nbops: error nan" in capsys.readouterr().out
    json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)


def test_the_table_gives_rates_the_share_of_the_limit_and_the_ratio(tmp_path, capsys):
    main(["bench", "--load", saved(tmp_path / "a.json", ours=0.5, peer=0.75)])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("8x8x8"))
    assert line.split()[1:] == ["500", "1%", "8.00", "0.200", "80%", "1.50x", "ok"]


@pytest.mark.parametrize(
    "new, status",
    [
        ({"ours": 1.04}, 0),
        ({"ours": 0.5}, 0),
        ({"ours": 1.2}, 1),
        ({"ours": 1.2, "spread": 0.2}, 0),
        ({"ours": 1.5, "peer": 1.5}, 0),  # the machine was slower
        ({"ours": 2.0, "peer": 1.5}, 1),
        ({"ours": 1.0, "peer": 0.5}, 0),  # the peer got better
        ({"processor": "6502"}, 2),
        ({"case": "9x9x9"}, 2),
    ],
)
def test_compare_fails_on_a_slowdown_beyond_the_noise(tmp_path, new, status):
    old, new = saved(tmp_path / "old.json"), saved(tmp_path / "new.json", **new)
    assert main(["bench", "--load", new, "--compare", old]) == status


def test_the_plot_has_the_comparison_and_the_roofline(tmp_path):
    assert main(["bench", "--load", saved(tmp_path / "a.json"), "--plot", "plot.svg"]) == 0
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(words in drawn for words in ("8x8x8", "PyTorch", "Roofline", "10 GFLOP/s"))


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["gem"], "a suite must be one of"),
        (["--device", "gpu"], "device must be"),
        (["--batch", "0"], "--batch must be at least 1"),
        (["--json", "nowhere/out.json"], "folder that exists"),
        (["--plot", "gemm"], "must end in .png"),
        (["--compare", "absent.json"], "absent.json"),
        (["--compare", "other.json"], "not a file from nbops bench"),
        (["--compare", "future.json"], "has format 2"),
        (["--compare", "z80.json"], "from Z80"),
        (["--page", "cpu", "gemm"], "--page takes neither"),
        (["--page", "launch_cost", "--device", "emulator"], "cannot be measured on emulator"),
        (["--load", "z80.json", "--page", "cpu"], "--load runs nothing"),
        (["--load", "z80.json", "--quick"], "--load runs nothing"),
    ],
)
def test_a_slip_gets_one_line_before_anything_runs(tmp_path, capsys, arguments, words):
    (tmp_path / "other.json").write_text("[1, 2]")
    (tmp_path / "future.json").write_text('{"format": 2}')
    saved(tmp_path / "z80.json")
    assert main(["bench", *arguments]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("\n") == 1
    assert words in printed.err
