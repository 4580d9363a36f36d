"""Finding the column of latencies in a list, a delimited table or JSON, as tools and people save them."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpuemu_core.sdk.basics import UsageError, unknown
from gpuemu_numa.rows import (
    PASTED,
    QUOTING_DELIMITERS,
    Record,
    Records,
    Row,
    is_remark,
    normalised,
    plain,
    split_body,
    split_cells,
    split_records,
)
from gpuemu_numa.units import UNITS, unit_in, words

NUMBER = re.compile(
    r"(?P<number>[+-]?(?:[.,]?\d(?:[\d.,]|[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d)))*+"
    r"(?:e[+-]?\d+)?|nan|inf(?:inity)?))\s*(?P<unit>[^\W\d_]+)?",
    re.IGNORECASE,
)
_LATENCY_WORDS = {"latency", "latencies", "lat", "elapsed", "duration", "rtt"}
_SUMMARIES = {"total", "totals", "subtotal", "grand total", "sum", "mean", "average", "avg", "count"}
_SUMMARIES |= {"min", "max", "median"}
_BAD_VALUE = re.compile(r"[-+]?\d\S*|n/?a|none|null|error|failed|timeout|#.*|-", re.IGNORECASE)
_MAX_TITLE_LINES = 30
_LAYOUT_LINES = 200


@dataclass(frozen=True)
class Column:
    name: str
    counts: Counter[str]
    firsts: dict[str, int]  # where each spelling first occurs, for messages
    numbering: str

    def place(self, cell: str) -> str:
        return f"{self.numbering} {self.firsts[cell]}"


def read_column(text: str, wanted: str | None) -> Column:
    bare = without_pasted(text)
    if re.match(r"\s*(\{\s*\"|\[\s*[-\d{\]\"])", bare) and (column := _json_column(bare, wanted)):
        return column
    if re.search(r"Value\s+Percentile\s+TotalCount", text[:20000]):
        raise UsageError("this is a table of percentiles; give the samples or the HdrHistogram log instead")
    delimiter, width, (records, _) = _layout(normalised(text))
    lines = [record for record in records if not record[1].startswith(PASTED)]
    if not (body := [record for record in lines if not is_remark(record[1])]):
        raise UsageError("it holds no latencies" if lines else "it is empty")
    if (delimiter, width) == (",", 2) and _decimal_commas([plain(line) for _, line in lines[:_LAYOUT_LINES]]):
        delimiter, width = None, 1
    if delimiter and delimiter in QUOTING_DELIMITERS:
        _refuse_doubtful_rows((record for record in records if record[0] >= body[0][0]), delimiter, width)
    start = _first_data_row(body, delimiter, width)
    above = [(number, line.lstrip("# ")) for number, line in lines if number < body[start][0]]
    headers = [cells for _, cells in split_cells(above, delimiter)]
    header = _header(headers, width)
    first = next(split_cells(body[start : start + 1], delimiter))[1]
    index = _choose(header, wanted, [i for i, cell in enumerate(first) if cell or header[i]])
    cells = _cells(split_body(body[start:], delimiter), index, width, headers)
    return _collect(header[index], cells, "line")


def without_pasted(text: str) -> str:
    return re.sub(rf"(?m)^(?:{'|'.join(PASTED)}).*", "", text)


def _refuse_doubtful_rows(records: Iterable[Record], delimiter: str, width: int) -> None:
    """A text column may hold anything, and a guess about it would drop samples in silence."""

    def are_like_rows(text: str) -> bool:
        rows = [line.split(delimiter) for line in text.split("\n")]
        columns = zip(*rows, strict=True) if all(len(cells) == width for cells in rows) else ()
        return any(all(_is_number(cell.strip()) for cell in column) for column in columns)

    for number, text in records:
        if "\n" in text and are_like_rows(text):
            raise UsageError(
                f"the quote on line {number} joins lines that look like rows; "
                "remove it if it is a stray one, or save the latencies alone"
            )
        if is_remark(text) and are_like_rows(text) and not _is_number(text.split(delimiter)[0].strip("#/ ")):
            raise UsageError(f"line {number} could be a comment or a row; quote its first cell, or delete it")


def _is_number(cell: str) -> bool:
    match = NUMBER.fullmatch(cell)
    return match is not None and (not match["unit"] or match["unit"].lower() in UNITS)


def _layout(text: str) -> tuple[str | None, int, Records]:
    """The delimiter that splits most rows of numbers alike, the number of cells that it gives, and the records."""
    lines = text.rstrip("\x1a\n").split("\n")
    undelimited = functools.cache(lambda: split_records(lines, None))
    best: tuple[tuple[bool, float], str, int, Records] | None = None
    for delimiter in filter(text.__contains__, (*QUOTING_DELIMITERS, " ")):
        if best and delimiter == " ":
            break
        records = split_records(lines, delimiter) if '"' in text else undelimited()
        last = (each for each in reversed(records.kept) if not is_remark(each[1]))
        numbered = [each for each in itertools.islice(last, _LAYOUT_LINES) if re.search(r"\d", each[1])][::-1]
        if width := _usual_width(numbered, delimiter):
            # A quoted cell may hold a table of its own, whose delimiter leaves the quotes unexplained.
            share = 0 if records.has_stray_quote else _share_of_quotes_read(numbered, delimiter)
            top = (cells for _, cells in split_cells(records.kept[:_MAX_TITLE_LINES], delimiter))
            fit = any(len(cells) == width and any(map(_names_latency, cells)) for cells in top), share
            best = (fit, delimiter, width, records) if best is None or fit > best[0] else best
    return best[1:] if best else (None, 1, undelimited())


def _usual_width(records: Sequence[Record], delimiter: str) -> int | None:
    rows = [cells for _, cells in split_cells(records, delimiter)]
    numeric = [cells for cells in rows if any(map(_is_number, cells))]
    if delimiter == " ":  # "12 ms" is one value
        numeric = [cells for cells in numeric if len(cells) != 2 or cells[1].lower() not in UNITS]
    for width, count in Counter(map(len, numeric)).most_common(1):
        has_header = len(rows[0]) == width and rows[0] not in numeric  # whose names may hold digits
        if width > 1 and 2 * count > len(rows) - has_header:
            return width
    return None


def _share_of_quotes_read(records: Sequence[Record], delimiter: str) -> float:
    written = sum(text.count('"') for _, text in records)
    left = sum(cell.count('"') for _, cells in split_cells(records, delimiter) for cell in cells)
    return (written - left) / max(written, 1)


def _first_data_row(body: Sequence[Record], delimiter: str | None, width: int) -> int:
    """Titles may hold numbers too, so a row of latency names that comes early marks where the data starts."""
    rows = [next(split_cells([line], delimiter))[1] for line in body[: _MAX_TITLE_LINES + 1]]
    numeric = [i for i, cells in enumerate(rows) if len(cells) == width and any(map(_is_number, cells))]
    if not numeric:
        number, line = body[0]
        raise UsageError(f"it holds no latencies (line {number} is {line[:40]!r})")
    if width == 1:
        # Bad values at the top must not pass for titles, and all that follows a plain header is data.
        titles = [cells[0] for cells in rows[: numeric[0]]]
        after = max((i + 1 for i, title in enumerate(titles) if _is_plain_header(title)), default=0)
        bad = (i for i, title in enumerate(titles) if _BAD_VALUE.fullmatch(title))
        return after or next(bad, numeric[0])
    for index, cells in enumerate(rows[:-1]):
        if len(cells) == width and index not in numeric and any(map(_names_latency, cells)):
            earlier = [i for i in numeric if i < index]
            if not any(sum(map(_is_number, rows[i])) >= sum(map(_is_number, rows[-1])) for i in earlier):
                return next((i for i in numeric if i > index), numeric[0])
            break
    return numeric[0]


def _decimal_commas(lines: Sequence[str]) -> bool:
    """Whether `12,5` is one number: it is under a header that names a single column, not under a title."""
    names = list(itertools.takewhile(lambda line: not _is_number(line), lines))
    if not names or "," in names[-1] or len(names) == len(lines):
        return False
    return _is_plain_header(names[-1])


def _is_plain_header(line: str) -> bool:
    parts = words(line)
    if not parts or any(map(str.isdigit, parts)):
        return False
    return unit_in(line) is not None or set(parts) <= _LATENCY_WORDS | {"response", "time"}


def _header(candidates: Sequence[list[str]], width: int) -> list[str]:
    fitting = [cells for cells in candidates if len(cells) == width]
    if not fitting:
        return [""] * width
    last = fitting[-1]
    if len(fitting) > 1 and all(" ".join(words(cell)) in {"", *UNITS} for cell in last):
        return [f"{name} {unit}".strip(" -") for name, unit in zip(fitting[-2], last, strict=True)]
    return last


def _names_latency(name: str) -> bool:
    parts = words(name)
    return bool(_LATENCY_WORDS & set(parts)) or "responsetime" in "".join(parts)


def _choose(names: Sequence[str], wanted: str | None, filled: Sequence[int]) -> int:
    if wanted is None:
        likely = filled if len(filled) == 1 else [i for i in filled if _names_latency(names[i])]
        if len(likely) == 1:
            return likely[0]
        if not any(names):
            raise UsageError(
                f"it has {len(names)} columns and no header; pass --column with a number from 1, "
                "or, if its commas are decimal commas, add a header such as latency_ms"
            )
        listed = ", ".join(repr(name[:40]) for name in names[:12])
        raise UsageError(f"pass --column to say which of these holds the latency: {listed}")
    same = [i for i, name in enumerate(names) if name == wanted]
    same = same or [i for i, name in enumerate(names) if name and words(name) == words(wanted)]
    if len(same) > 1:
        raise UsageError(f"{len(same)} columns are called {wanted!r}; pass --column with a number from 1")
    if same:
        return same[0]
    if wanted.isdecimal() and len(wanted) < 9:
        if not 1 <= int(wanted) <= len(names):
            raise UsageError(f"there is no column {wanted}; the columns are numbered 1 to {len(names)}")
        return int(wanted) - 1
    raise unknown("column", wanted, filter(None, names))


def _cells(
    rows: Iterable[Row], index: int, width: int, headers: list[list[str]]
) -> Iterator[tuple[int, str]]:
    rows, ahead = itertools.tee(rows)
    next(ahead, None)
    for (number, cells), following in itertools.zip_longest(rows, ahead):
        if cells in headers:  # files that were joined repeat their header
            continue
        if following is None and width > 1 and cells[0].lower().rstrip(":") in _SUMMARIES:
            continue
        if len(cells) <= index or any(cells[width:]):
            raise UsageError(f"line {number} has {len(cells)} columns where the others have {width}")
        yield number, cells[index]


def _collect(name: str, cells: Iterable[tuple[int, str]], numbering: str) -> Column:
    firsts: dict[str, int] = {}
    counts: dict[str, int] = {}
    for number, cell in cells:
        firsts.setdefault(cell, number)
        counts[cell] = counts.get(cell, 0) + 1
    return Column(name, Counter(counts), firsts, numbering)


def _json_column(text: str, wanted: str | None) -> Column | None:
    """A list of numbers or of objects, an object that holds such a list, or one object a line."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    try:
        items = [decoder.decode(text)]
    except RecursionError:
        raise UsageError("its JSON is nested too deeply") from None
    except json.JSONDecodeError as whole:
        try:
            items = [decoder.decode(line) for line in text.split("\n") if line.strip()]
        except (json.JSONDecodeError, RecursionError) as error:
            if text.lstrip().startswith("[") and not re.match(r"\s*\[\s*(\{|[\d.]+\s*,)", text):
                return None  # a log line such as "[2024-05-01] starting"
            bad = whole if whole.msg != "Extra data" else error
            raise UsageError(f"it is not valid JSON or JSON Lines: {bad}") from None
    name = ""
    while items and isinstance(items[0], list | dict):
        if len(items) == 1 and isinstance(items[0], list):
            items = items[0]
            continue
        if isinstance(items[0], list):
            raise UsageError("it holds lists of lists; give one latency for each request")
        keys = list(items[0])
        lists = [i for i, key in enumerate(keys) if len(items) == 1 and isinstance(items[0][key], list)]
        # The name that was asked for may lie inside this object's only list.
        through = len(lists) == 1 and wanted not in keys and _holds_objects(items[0][keys[lists[0]]])
        name = keys[lists[0] if through else _choose(keys, wanted, lists or range(len(keys)))]
        items = [item.get(name) if isinstance(item, dict) else None for item in items]
    cells = ("" if item is None else plain(str(item)) for item in items)
    return _collect(name, enumerate(cells, 1), "item")


def _holds_objects(items: Sequence[object]) -> bool:
    return bool(items) and isinstance(items[0], dict)
