"""A table's text as rows of cells. The `csv` module says where a record ends, since a quoted cell may hold lines."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from _csv import Reader

_WIDE_DELIMITERS = "\N{FULLWIDTH SEMICOLON}\N{FULLWIDTH VERTICAL LINE}\N{FULLWIDTH COMMA}"
QUOTING_DELIMITERS = ("\t", ";", "|", ",", *_WIDE_DELIMITERS)
_BETWEEN_WIDE_MARKS = re.compile(f"[^{_WIDE_DELIMITERS}\N{FULLWIDTH QUOTATION MARK}]+")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # a spreadsheet's #DIV/0! is a bad value, not a comment
PASTED = ("```", "// ")  # begin the lines that pasting from a chat or an editor adds
_FILLER = ' \f"-=\N{ZERO WIDTH NO-BREAK SPACE}' + "".join(QUOTING_DELIMITERS)
_LONGEST_CELL = 2**31 - 1  # A logged prompt can pass csv's own limit, and the file has one already.

Record = tuple[int, str]  # with the number of its first line
Row = tuple[int, list[str]]


class Records(NamedTuple):
    kept: list[Record]
    has_stray_quote: bool = False


def normalised(text: str) -> str:
    """But for the full-width marks of prose, which would become delimiters and quotes."""
    return _BETWEEN_WIDE_MARKS.sub(lambda part: unicodedata.normalize("NFKC", part[0]), text)


def is_remark(line: str) -> bool:
    return line.startswith(PASTED) or bool(_COMMENT.match(line))


def plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


def split_records(lines: Sequence[str], delimiter: str | None) -> Records:
    """Those that have content. Without a delimiter, a whole line may be quoted."""
    mark = delimiter if delimiter and delimiter in QUOTING_DELIMITERS else "\0"
    csv.field_size_limit(_LONGEST_CELL)
    if sum(1 for _ in _reader([*lines, ""], mark)) > len(lines):  # the usual file, quickly
        return Records([record for record in enumerate(lines, 1) if _has_content(record[1])])
    found, has_stray_quote, start = [], False, 0
    while start < len(lines):
        text, end = lines[start], start + 1
        # A remark's quotes mean nothing, but `#` alone is the name of many a first column.
        if '"' in text and (not is_remark(text) or text.startswith(f"#{mark}")):
            if count := _lines_of_record(lines, start, mark):
                text = "\n".join(lines[start : (end := start + count)])
            else:
                has_stray_quote = True
                text = text if mark == "\0" else _with_literal_quotes(text, mark)
        if _has_content(text):
            found.append((start + 1, text))
        start = end
    return Records(found, has_stray_quote)


def split_cells(records: Sequence[Record], delimiter: str | None) -> Iterator[Row]:
    for number, text in records:
        if delimiter is None:
            yield number, [plain(text).strip('"').strip()]
        elif delimiter == " ":
            yield number, plain(text).split()
        else:
            yield number, list(map(plain, next(_reader([text], delimiter), [])))


def split_body(records: Sequence[Record], delimiter: str | None) -> Iterator[Row]:
    """The same with one reader, for records among which is no remark."""
    if delimiter is None or delimiter == " ":
        return split_cells(records, delimiter)
    rows = zip(records, _reader((text for _, text in records), delimiter), strict=True)
    return (
        (number, list(map(str.strip if text.isascii() else plain, cells))) for (number, text), cells in rows
    )


def _has_content(text: str) -> bool:
    return bool(text.strip(_FILLER) or text.strip() == "-")


def _lines_of_record(lines: Sequence[str], start: int, delimiter: str) -> int | None:
    """None for a stray quote, which would take the rows after it into one cell."""
    reader = _reader([lines[start], ""], delimiter)
    next(reader)
    if reader.line_num == 1:
        return 1
    reader = _reader(map(lines.__getitem__, range(start, len(lines))), delimiter, strict=True)
    try:
        next(reader)
    except csv.Error:
        return None
    return reader.line_num


def _with_literal_quotes(line: str, delimiter: str) -> str:
    """As a program that knows no quoting meant it."""
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="").writerow(line.split(delimiter))
    return text.getvalue()


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
