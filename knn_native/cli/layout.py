"""Infers the layout of a text table from its first lines.

- The header is the line that contains the most expected column names. Lines above it are titles.
- The separator is the one that matches those names, and then gives the most lines the same number of cells.
- Lines directly under the header that share no value or type with the data, such as units, are skipped.
- A line may differ from the header in length only by empty cells.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from knn_native._columns.missing import MISSING_MEASUREMENT_WORDS
from knn_native._columns.names import normalize_name

HEAD_LINES = 200  # the number of lines from which the layout is inferred
WHITESPACE = " "  # as a separator, any run of whitespace
_QUOTED_CELL = re.compile('"([^"]|"")*"')
_NUMBER = re.compile(r"\W*\d[\d.,\s']*([eE][-+]?\d+)?(\W*|\s?\w{1,4})")
_MISSING_CELL = re.compile(r"^#|(?i:unknown|missing)")


class Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


class Layout(NamedTuple):
    separator: str
    header: list[str]
    header_line: int  # 0 if there is no header
    skipped_line_count: int  # lines above the first data row
    notices: list[str]  # about the skipped lines
    first_rows: list[list[str]]


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def count_filled_cells(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def parse_records(
    lines: Iterable[str], separator: str, line_offset: int, *, is_padded: bool, is_strict: bool = False
) -> Iterator[Record]:
    """Yield the CSV records of `lines`. `is_padded` allows spaces between a separator and a quotation mark."""
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    skips_spaces = is_padded or separator == WHITESPACE
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips_spaces, strict=is_strict)
    first_line = line_offset + 1
    try:
        for cells in reader:
            last_line = line_offset + reader.line_num
            yield Record(first_line, last_line, cells)
            first_line = last_line + 1
    except csv.Error as error:
        raise ValueError(f"line {first_line}: unmatched or unexpected quotation mark ({error})") from None


def parse_tabbed_records(text: str, column_count: int, line_offset: int) -> list[Record] | None:
    """Split `text` at tabs, or return None unless every line has `column_count` cells.

    A quotation mark that does not enclose its cell is literal, as in 12".
    """
    if column_count == 1:
        return None
    records = []
    for line_number, line in enumerate(re.split("\r\n?|\n", text), line_offset + 1):
        if not line.strip(" "):
            continue
        cells = line.split("\t")
        if len(cells) != column_count:
            return None
        cells = [cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell for cell in cells]
        records.append(Record(line_number, line_number, cells))
    return records


def align_cells(cells: list[str], header: list[str], separator: str) -> list[str] | None:
    """Return one cell for each column of `header`, or None if that needs more than adding or removing empty cells."""
    column_count = len(header)
    if len(cells) == column_count:
        return cells
    if len(cells) < column_count:
        return None if count_filled_cells(header[len(cells) :]) else cells + [""] * (column_count - len(cells))
    filled_cells = [cell for cell in cells if cell]
    if separator == "\t" and len(filled_cells) == column_count:  # tabs were repeated for alignment
        return filled_cells
    return None if count_filled_cells(cells[column_count:]) else cells[:column_count]


def _find_mode(values: Iterable[int]) -> int:
    """Return the most frequent value. Ties go to the largest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _infer_width(records: list[Record], separator: str) -> tuple[int, int]:
    """Return how many `records` have the most frequent number of cells, and that number."""
    count_cells = count_filled_cells if separator == "\t" else len
    record_widths = [(len(record.cells), count_cells(record.cells)) for record in records]
    modes = map(_find_mode, zip(*record_widths, strict=True))
    return max(((sum(mode in widths for widths in record_widths), mode) for mode in modes), default=(0, 0))


def _find_header(records: list[Record], expected_names: set[str]) -> tuple[int, int]:
    """Return the index of the record that contains the most `expected_names`, and how many it contains.

    A title or a data cell may equal such a name too, so ties go to a record that is mostly filled and has no numbers.
    """
    typical_count = _find_mode(count_filled_cells(record.cells) for record in records)
    ranks = []
    for record in records:
        name_count = len(expected_names & {normalize_name(cell.removeprefix("# ")) for cell in record.cells})
        filled_count = count_filled_cells(record.cells)
        tie_breaker = (not any(map(is_number, record.cells)), min(filled_count, typical_count)) if name_count else ()
        ranks.append((name_count, 2 * filled_count > typical_count, tie_breaker))
    header_index = ranks.index(max(ranks))
    return header_index, ranks[header_index][0]


def _infer_separator(
    records_by_separator: dict[str, list[Record]], expected_names: set[str], decimal_mark: str | None
) -> str:
    """Rank the separators by matched names, then by cell counts. A one-column table gets one that splits no line."""
    scores = {}
    is_one_column = False
    for separator, records in records_by_separator.items():
        header_index, name_count = _find_header(records, expected_names)
        regular_count, width = _infer_width(records[header_index:], separator)
        is_quoted_in_cells = any(separator in cell for record in records for cell in record.cells)
        if name_count and len(records[header_index].cells) == 1:
            is_one_column = True
        elif width > 1 and (separator != decimal_mark or name_count or is_quoted_in_cells):
            is_mostly_regular = 2 * regular_count > len(records) - header_index
            scores[separator] = name_count, is_mostly_regular, separator != WHITESPACE, regular_count
    if "\t" in scores and WHITESPACE in scores and 5 * scores["\t"][-1] < 4 * scores[WHITESPACE][-1]:
        del scores["\t"]  # the tabs are only alignment
    if scores and (all(max(scores.values())[:2]) or not is_one_column):
        return max(scores, key=scores.__getitem__)
    return "\t" if any(len(record.cells) > 1 for record in records_by_separator[","]) else ","


def _is_units_row(cells: list[str], later_rows: list[list[str]], follows_units_row: bool) -> bool:
    """Return whether `cells` has words where `later_rows` have numbers, and no value in common with them.

    If `follows_units_row`, missing values count as words.
    """
    has_word_above_numbers = False
    for cell, column in zip(map(str.strip, cells), zip(*later_rows, strict=True), strict=False):
        is_present = cell.lower() not in MISSING_MEASUREMENT_WORDS
        if is_present and (is_number(cell) or _MISSING_CELL.search(cell) or cell in map(str.strip, column)):
            return False
        if is_present or follows_units_row:
            has_word_above_numbers |= 2 * sum(map(is_number, column)) > len(column)
    return has_word_above_numbers


def _has_row_names(header: list[str], rows: list[list[str]], separator: str, is_quoted: bool) -> bool:
    """Return whether each row starts with a name that has no header cell, as R writes tables.

    The extra cell could also be the last one, so the names must be quoted, consecutive, or words before a tab.
    """
    if len(header) < 2 or not rows or any(len(row) != len(header) + 1 for row in rows):
        return False
    names = [row[0].strip() for row in rows]
    if not any(row[-1].strip() for row in rows) or len(set(names)) < len(names):
        return False
    is_counter = len(names) > 4 and any(names == list(map(str, range(start, start + len(names)))) for start in (0, 1))
    return is_quoted or is_counter or (separator == "\t" and not any(map(is_number, names)))


def infer_layout(
    lines: list[str],
    expected_names: Collection[str],
    *,
    separator: str | None,
    skip_rows: int | None,
    has_header: bool,
    decimal_mark: str | None,
    keeps_every_row: bool,
) -> Layout:
    """Infer the layout from `lines`, which follow the first `skip_rows`. If that is given, the header is first."""
    line_offset = skip_rows or 0
    records_by_separator = {}
    for candidate in separator or "\t;|," + WHITESPACE:
        parsed_records = parse_records(lines, candidate, line_offset, is_padded=True)
        records_by_separator[candidate] = [record for record in parsed_records if count_filled_cells(record.cells)]
    if not all(records_by_separator.values()):
        raise ValueError("there are no rows")
    names = set(map(normalize_name, expected_names)) if has_header else set()
    separator = separator or _infer_separator(records_by_separator, names, decimal_mark)
    records = records_by_separator[separator]
    _, width = _infer_width(records, separator)
    start = 0
    if skip_rows is None and has_header:
        start, _ = _find_header(records, names)
    elif skip_rows is None and width != 1:
        is_data = [len(record.cells) > 1 or is_number(record.cells[0]) for record in records]
        start = is_data.index(True) if any(is_data) else 0
    first_line, skipped_line_count, header = records[start]
    notices = []
    if start:
        notices.append(f"the table starts on line {first_line}, under a title (--skip-rows overrides this)")
    if not has_header:
        header = [str(index + 1) for index in range(width)]
        skipped_line_count = first_line - 1 if start else line_offset
        return Layout(separator, header, 0, skipped_line_count, notices, first_rows=[])

    body = records[start + 1 :]
    _, body_width = _infer_width(body, separator)
    if header[0].startswith("# ") or (header[0] == "#" and separator == WHITESPACE and len(header) > body_width):
        # NumPy writes its header as a comment.
        header = header[1:] if separator == WHITESPACE else [header[0].removeprefix("# "), *header[1:]]
    is_quoted = all(lines[record.first_line - line_offset - 1].startswith('"') for record in body)
    if _has_row_names(header, [record.cells for record in body[:-1] or body], separator, is_quoted):
        header = ["", *header]
        notices.append("the header is one cell short, so the first cell of each row is read as the row name")
    elif body and len(header) > body_width:
        header = align_cells(header, header[:body_width], separator) or header
    rows = [cells for record in body if (cells := align_cells(record.cells, header, separator))]
    for index, record in enumerate([] if keeps_every_row else body[:3]):
        if len(record.cells) > len(header) or not _is_units_row(record.cells, rows[1:20], follows_units_row=index > 0):
            break
        skipped_line_count = record.last_line
        if align_cells(record.cells, header, separator):
            rows = rows[1:]
        notices.append(f"line {record.first_line} has no numbers, so it is skipped as a row of units or types")
    return Layout(separator, header, first_line, skipped_line_count, notices, rows)
