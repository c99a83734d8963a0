"""The atomic write, through everything in the package that writes a file."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nbops import nn
from nbops.benchmark import plot
from nbops.benchmark.results import Results, Row, Table
from nbops.kernels.search import offline
from nbops.kernels.search.offline import rows
from nbops.runtime.cache.files import write_atomically
from nbops.runtime.timer import Timing

TIMED = Row("case", timings={"nbops": Timing(1, 0), "NumPy": Timing(2, 0)})
RESULTS = Results({}, [Table("gemm", "GEMM", "cpu", "float32", [TIMED])])
WRITERS = {
    "model.safetensors": lambda path: nn.save(path, {"a": np.ones(3)}),
    "results.json": RESULTS.save,
    "plot.svg": lambda path: plot.draw(RESULTS, path),
    "best.csv": lambda path: offline.add(
        path, rows.OfflineRow(1, 8, 8, 21, 0, 0, 15, 0, 0, 23, 0, 1.0)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_link_is_followed_and_its_file_keeps_its_mode(tmp_path, name):
    link, target = tmp_path / name, tmp_path / "elsewhere" / "target"
    target.parent.mkdir()
    target.touch(0o600)
    link.symlink_to("elsewhere/target")
    with target.open("rb") as reader:
        WRITERS[name](link)
        assert reader.read() == b""  # it was replaced, not rewritten
    assert link.is_symlink()
    assert (target.stat().st_size > 0, stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)


def test_a_new_file_follows_the_umask_even_behind_a_link(tmp_path):
    (tmp_path / "link").symlink_to("new")
    (tmp_path / "plain").touch()
    write_atomically(tmp_path / "link", b"data")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("name", WRITERS)
def test_a_pipe_stays_a_pipe(tmp_path, name):
    os.mkfifo(pipe := tmp_path / name)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    if name == "best.csv":
        with pytest.raises(ValueError, match="must be a plain file"):
            WRITERS[name](pipe)
    else:
        WRITERS[name](pipe)
        assert len(os.read(reader, 100)) == 100
    os.close(reader)
    assert pipe.is_fifo()


WRITER = """
import os, pathlib, sys
from nbops.runtime.cache.files import write_atomically
os.replace = lambda *paths: print(flush=True) or sys.stdin.read()
write_atomically(pathlib.Path(sys.argv[1]), b"new")
"""


def test_the_next_write_tidies_up_after_a_killed_writer_but_not_a_living_one(tmp_path):
    path, other = tmp_path / "file", tmp_path / "other"
    path.write_bytes(b"old")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes) as writer:
        writer.stdout.readline()
        write_atomically(other, b"")
        assert [file.read_bytes() for file in tmp_path.glob(".*.tmp")] == [b"new"]
        writer.kill()
    write_atomically(other, b"")
    assert (sorted(tmp_path.iterdir()), path.read_bytes()) == ([path, other], b"old")


def test_writers_of_one_file_do_not_disturb_one_another(tmp_path):
    path, contents = tmp_path / ("long" * 63), [bytes([n]) * 1000 for n in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_atomically, [path] * 100, contents))
    assert path.read_bytes() in contents
    assert list(tmp_path.iterdir()) == [path]
