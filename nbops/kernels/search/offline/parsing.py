"""Parsing the offline file's CSV, as tuners, people and spreadsheets write it."""

import codecs
import csv
import math
import re
from dataclasses import replace
from typing import Any

from nbops.kernels.search.offline.rows import FIELDS, BadField, OfflineRow, Origin

FORMAT = 1

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OLD_FIELDS = tuple(name for name in FIELDS if name != "workspaceSize")
_SPELLINGS = {re.sub("_", "", name).lower(): name for name in FIELDS} | {
    "splitk": "splitK_val",
    "workspace": "workspaceSize",
    "timems": "time",
}
_HASH = r"#(?!N/A|NAME\?|DIV/0!|[A-Z]+!)"  # a spreadsheet's error value starts no comment
_COMMENT = re.compile(rf"""[\s,;|"']*(?:{_HASH}|//)""")
# Blank, a spreadsheet's empty row, a rule, a Markdown fence, or Excel's hint at the delimiter.
_NO_CONTENT = re.compile(r"""[\s,;|"'=\-\u200b\x1a]*|\s*```\w*\s*|"?sep=.+""", re.IGNORECASE)
_SETTING = re.compile(r"nbops (format|device|kernel version)\s*:\s*(.*)", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_PADDING = " \t\u00a0\u200b\ufeff\x1a\"'"
_LONGEST_LINE = 10_000
_LARGEST_NUMBER = 2**53


def parse(data: bytes, name: str) -> tuple[list[OfflineRow], list[str]]:
    """The rows, and the comments and titles. Errors call the file ``name``."""
    parser = _RowReader()
    for number, line in enumerate(re.split(r"\r*\n|\r", _decode(data, name)), 1):
        try:
            parser.read(line, number)
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from None
    if parser.title_line and not parser.rows and parser.header is None:
        raise ValueError(f"{name}, line {parser.title_line}: expected rows of {','.join(FIELDS)}")
    if parser.doubtful_line and parser.has_full_rows:
        raise ValueError(f"{name}, line {parser.doubtful_line}: field time: it is missing")
    return parser.rows, parser.comments


def _decode(data: bytes, name: str) -> str:
    marked = (encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark))
    try:
        text = data.decode(next(marked, "utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # only a comment can tell the difference
    if "\0" in text:
        raise ValueError(f"{name} is not a text file: save it as CSV in UTF-8")
    return text


class _RowReader:
    def __init__(self) -> None:
        self.rows: list[OfflineRow] = []
        self.comments: list[str] = []
        self.settings = {"device": "", "kernel version": ""}
        self.header: list[str] | None = None  # a field's name, or "", per column
        self.header_is_comment = False
        self.title_line = 0
        self.has_full_rows = False
        self.doubtful_line = 0  # 11 whole numbers: an older row, or a newer one cut short

    def read(self, line: str, number: int) -> None:
        if len(line) > _LONGEST_LINE:
            raise ValueError(f"it is longer than {_LONGEST_LINE} characters")
        line = line.lstrip("\ufeff")
        if comment := _COMMENT.match(line):
            self.read_comment(line[comment.end() :].strip(_PADDING + ",;|"))
            return
        line, *notes = [line] if _is_header(line) else re.split(_HASH, line, maxsplit=1)
        cells = _cells(line)
        filled = [cell for cell in cells if cell]
        if _NO_CONTENT.fullmatch(line):
            return
        numbers = sum(bool(_NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell)) for cell in filled)
        # A row is mostly numbers, or has a row's length and at least a few.
        is_row = 2 * numbers > len(filled) or (len(filled) >= len(_OLD_FIELDS) and numbers > 2)
        if not numbers and sum(map(bool, map(_field_named, filled))) > 3:
            self.header, self.header_is_comment = _header(cells), False
        elif self.rows or is_row:
            self.read_row(cells, "".join(notes).strip(), number)
        else:
            self.title_line = self.title_line or number
            self.comments.append(line.strip(_PADDING + ",;|"))

    def read_comment(self, text: str) -> None:
        if setting := _SETTING.fullmatch(text):
            self.settings[setting[1].lower()] = setting[2]
            if self.settings.get("format", str(FORMAT)) != str(FORMAT):
                raise ValueError(
                    f"the file has format {setting[2]}, and this nbops reads format {FORMAT}"
                )
        elif _is_header(text):
            if self.header is None or self.header_is_comment:
                self.header, self.header_is_comment = _header(_cells(text)), True
        else:
            self.comments.append(text)

    def read_row(self, cells: list[str], note: str, number: int) -> None:
        names = self.columns(cells, number)
        while len(cells) < len(names):
            cells.append("")
        named = dict(zip(names, cells, strict=False))
        extra = [cell for name, cell in zip(names, cells, strict=False) if cell and not name]
        named.setdefault("workspaceSize", "0")
        values: list[Any] = [_whole_number(name, named[name]) for name in FIELDS[:-1]]
        values.append(_time(named["time"]))
        row = OfflineRow(*values)
        origin = Origin(self.settings["device"], self.settings["kernel version"])
        known = origin if row.is_ours and any(origin) else None
        note = " ".join([*extra, note]).strip()
        self.rows.append(replace(row, origin=known, note=note, line=number))

    def columns(self, cells: list[str], number: int) -> list[str]:
        """The name of each of a row's cells."""
        used = [position for position, cell in enumerate(cells) if cell]
        if self.header is not None and not self.header_is_usual:
            if used[-1] >= len(self.header):
                raise ValueError(f"it has {used[-1] + 1} fields, and the header {len(self.header)}")
            return self.header
        count = used[-1] + 1 - used[0]
        if count > len(FIELDS):
            raise ValueError(
                f"it has {count} fields, and nothing may follow field time: {','.join(FIELDS)}"
            )
        if count == len(_OLD_FIELDS) and used[0] == 1:  # an empty M, more likely than a margin
            return list(FIELDS)
        if count < len(_OLD_FIELDS):
            raise BadField(FIELDS[count], f"it is missing: the row has {count} of 12 fields")
        if count == len(FIELDS):
            self.has_full_rows = True
        elif cells[used[-1]].isdigit():
            self.doubtful_line = self.doubtful_line or number
            self.has_full_rows |= len(cells) - used[0] == len(FIELDS)
        return [""] * used[0] + list(FIELDS if count == len(FIELDS) else _OLD_FIELDS)

    @property
    def header_is_usual(self) -> bool:
        """Our own comment, under which rows of either length may be pasted."""
        return self.header_is_comment and tuple(self.header or ()) == FIELDS


def _cells(line: str) -> list[str]:
    """Split by whichever delimiter gives the most cells. Blanks are the last resort."""
    splits = [
        next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ";,\t|"
    ]
    cells = max(splits, key=lambda split: sum(bool(cell.strip()) for cell in split))
    if len(cells) < 3:
        cells = max(cells, line.split(), key=len)
    return [cell.strip(_PADDING) for cell in cells]


def _field_named(cell: str) -> str:
    return _SPELLINGS.get(re.sub(r"[\W_]", "", cell).lower(), "")


def _is_header(line: str) -> bool:
    return "algo" in line.lower() and set(map(_field_named, _cells(line))) >= set(_OLD_FIELDS)


def _header(cells: list[str]) -> list[str]:
    names = [_field_named(cell) for cell in cells]
    for name in FIELDS:
        if names.count(name) > 1:
            raise BadField(name, "the header has it twice")
        if name not in names and name in _OLD_FIELDS:
            raise BadField(name, "the header lacks it")
    return names


def _whole_number(name: str, cell: str) -> int:
    if _GROUPED.fullmatch(cell):
        if re.fullmatch(r"\d+[.,]000", cell):
            raise BadField(name, f"{cell!r} may hold a decimal or a thousands mark; remove it")
        cell = re.sub(r"\D", "", cell)
    value = _number(name, cell, "a whole number")
    if not value.is_integer() or value > _LARGEST_NUMBER:
        raise BadField(name, f"expected a whole number below 2**53, got {cell!r}")
    return int(value)


def _time(cell: str) -> float:
    return _number("time", cell.removesuffix("ms").strip(), "milliseconds")


def _number(name: str, cell: str, expected: str) -> float:
    if not cell:
        raise BadField(name, "it is missing")
    value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan
    if not 0 <= value < math.inf:
        raise BadField(name, f"expected {expected}, 0 or more, got {cell[:40]!r}")
    return value
