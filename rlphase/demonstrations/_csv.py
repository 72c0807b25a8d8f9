"""Finds the header of a CSV file, which tells the delimiter, and has pyarrow parse the rows below it."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rlphase.demonstrations._cells import NUMBER, THOUSANDS, arrow, matches

SUMMARY_LABEL = r"\b((sub|grand ?)?total(s|e|en)?|sum|summe|somme|suma|gesamt|mean|average|avg|median)\b|合计|合計"
_HEAD = 201  # Rows: the header, and up to 200 above it.
_BLANK = " \t`"  # Backticks are the code fence around a table that was copied from Markdown.


def read_csv(data: bytes, role_of: Callable[[str], str | None], delimiter: str | None) -> tuple[Any, np.ndarray, str]:
    """Gives an Arrow table of text, the numbers that a spreadsheet would show for its rows, and the delimiter.

    `role_of` tells what a column of some name would hold, which reveals the header.
    """
    if b"\0" in data[:4]:
        raise ValueError("it is not text in UTF-8; it may be UTF-16. Save it as CSV in UTF-8.")
    text = data.decode("utf-8-sig", "backslashreplace") + "\n"
    # Excel's first line, such as sep=:, may name a further delimiter.
    delimiters = delimiter or ",;\t|" + "".join(re.findall(r"^sep=([ -~])", text[:5]))
    rows, header, delimiter = _find_header(text, role_of, delimiters)
    names = _fitted(rows[header], rows[header + 1 :])
    if not role_of(names[0]) and role_of(bare := names[0].lstrip("# ")):  # As numpy.savetxt writes a header.
        names[0] = bare
    _check_quotes(text, delimiter, len(names))

    ragged: list[Any] = []
    parser = arrow("csv")
    keys = [str(index) for index in range(len(names))]  # The names themselves may repeat.
    table = parser.read_csv(
        arrow().BufferReader(text.encode()),
        parser.ReadOptions(column_names=keys, skip_rows_after_names=header + 1, use_threads=False, block_size=2**24),
        parser.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: ragged.append(row) or "skip",  # type: ignore[func-returns-value]
        ),
        parser.ConvertOptions(column_types=dict.fromkeys(keys, "string")),
    )
    for row in ragged:
        if row.text.strip(delimiter + _BLANK):
            raise ValueError(
                f"row {row.number}, {row.text!r:.80}, has {row.actual_columns} cells between {delimiter!r}, but the "
                f"header {names!r:.100} has {len(names)}. Mend the row, or remove it if it is no step."
            )
    row_numbers = np.setdiff1d(header + 2 + np.arange(len(table) + len(ragged)), [row.number for row in ragged])
    # A spreadsheet labels its totals in the first column, which may have no role.
    labels = table.column(0).to_pylist()
    last = max((row for row, label in enumerate(labels) if label.strip()), default=0)
    if last and labels[last] != labels[last - 1] and re.fullmatch(SUMMARY_LABEL, labels[last].strip(" :"), re.I):
        raise ValueError(f"row {row_numbers[last]} begins with {labels[last]!r}, and so is a summary. Remove it.")
    return table.rename_columns(names), row_numbers, delimiter


def _find_header(text: str, role_of: Callable[[str], str | None], delimiters: str) -> tuple[list[list[str]], int, str]:
    """The first rows, the index of the earliest that names the most roles, and the delimiter with which it does."""
    heads = {delimiter: _first_rows(text, delimiter) for delimiter in delimiters}
    ranks = {
        (index, delimiter): (len(set(map(role_of, set(row))) - {None}), any(row), -index, len(row))
        for delimiter, rows in heads.items()
        for index, row in enumerate(rows)
    }
    header, delimiter = max(ranks, key=ranks.__getitem__)
    rows = heads[delimiter]
    used = [role_of(name) is not None for name in rows[header]]
    for number, row in enumerate(rows[:header], 1):
        numbers = [cell for cell in itertools.compress(row, used) if re.match(NUMBER, cell.replace(",", "."), re.I)]
        if len(row) >= len(used) and len(numbers) > sum(used) / 2:
            raise ValueError(f"row {number} holds data above the header in row {header + 1}. Put the header first.")
    return rows, header, delimiter


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    """The cells of the rows that may be titles or the header. They differ in length, so pyarrow cannot give them."""
    rows = []
    with contextlib.suppress(csv.Error):  # With the wrong delimiter, a wide row is too long for one cell.
        for row in itertools.islice(csv.reader(io.StringIO(text[: 2**22], newline=""), delimiter=delimiter), _HEAD):
            rows.append([cell.strip() for cell in row] or [""])
    return rows or [[""]]


def _fitted(names: list[str], rows: list[list[str]]) -> list[str]:
    """The names, made as long as the rows if only the header or only the rows end in a delimiter."""
    rows = list(filter(any, rows))
    width = len(rows[0]) if rows else len(names)
    if all(len(row) == width and not any(row[len(names) :] + names[width:]) for row in rows):
        return (names + [""] * width)[:width]
    return names


def _check_quotes(text: str, delimiter: str, width: int) -> None:
    """Refuses a stray quote, which pyarrow would take for the start of one cell that holds the rows below it."""
    mark = re.escape(delimiter)
    opening = rf'"(?<![^{mark}\r\n]")'  # A quote counts only at the start of a cell.
    closing = rf'"(?= *[{mark}\r\n])'
    for cell in re.finditer(rf'{opening}([^"]*(?:""[^"]*)*)({closing})?', text):
        content, is_closed = cell.groups()
        breaks = len(re.findall(r"[\r\n]+", content if is_closed else content.rstrip()))
        # Two stray quotes, such as ditto marks, close each other. Between them are the delimiters of whole rows.
        if breaks and (not is_closed or len(re.findall(rf"{mark}(?! )", content)) == breaks * (width - 1)):
            row = len(text[: cell.start() + 1].splitlines())
            raise ValueError(f"the quote in row {row}, {cell[0]!r:.40}, is not closed in its cell. Remove it.")


def decimal_mark(columns: list[Any], delimiter: str, is_delimiter_given: bool) -> str:
    """The decimal mark of columns of numbers. If theirs may group thousands, it is the other one, to refuse them."""
    if delimiter == ",":  # A quoted "3,4" may be a pair.
        return "."
    columns = [arrow("compute").utf8_trim_whitespace(each) for each in columns]
    for mark in ",.":
        fraction = rf"[{mark}]\d+([eE][-+]?\d+)?$"
        grouped = THOUSANDS % re.escape(mark)
        if any((matches(each, fraction) & ~matches(each, grouped)).any() for each in columns):
            return mark
    # Every mark stands before three digits. Semicolons suggest a decimal comma, and 1.050 beside 950 is in doubt.
    has_comma = any(matches(each, ",").any() for each in columns)
    in_doubt = any(matches(each, r"\.").any() and matches(each, r"^-?\d+$").any() for each in columns)
    return "," if delimiter == ";" and (has_comma or (in_doubt and not is_delimiter_given)) else "."
