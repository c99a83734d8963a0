import pytest

from nbops.emulation.suppressions import read_suppressions

FAULT = "race", "/src/my lib/gpu[1]/scan.py", 12


def rules_in(tmp_path, data):
    (path := tmp_path / "known.txt").write_bytes(data)
    return read_suppressions(path)


@pytest.mark.parametrize(
    ("text", "covers"),
    [
        ("race scan.py:12", True),
        ("Race:\t./gpu[1]/scan.py : 12  # why", True),
        ("* my lib/*", True),
        (r"race gpu[1]\scan.py", True),
        ("race /src/my lib/gpu[1]/scan.py:12", True),
        ("race scan.py:1", False),
        ("race can.py", False),
        ("unwritten scan.py:12", False),
    ],
)
def test_a_rule_covers_by_kind_file_and_line(tmp_path, text, covers):
    (rule,) = rules_in(tmp_path, f"\ufeff# Known faults\r\n\r\n{text}\r\n".encode())
    assert rule.covers(*FAULT) == covers


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\nrace\n", r"known.txt:2: expected a kind and a place"),
        (b"races scan.py", "the kind must be .* got 'races'"),
        ("race scan.py".encode("utf-16"), "not UTF-8"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=["no place", "kind", "encoding", "size"],
)
def test_a_bad_file_is_refused(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        rules_in(tmp_path, data)
