"""Parses a CSV or Parquet file into columns of numbers, flags and ids. An error names the row and the column."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlphase._checks import import_extra

PARQUET_MAGIC = b"PAR1"
_MISSING = ["nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none"]
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_LINE = re.compile(r'((?<![^,;\t|\r\n])"[^"]*"|[^\r\n])*(\r\n|\r|\n|$)')  # A quoted cell may hold line breaks.
_MAX_TITLE_LINES = 200


def arrow(module: str = "") -> Any:
    """Imports pyarrow, which is optional, or one of its modules."""
    return import_extra(f"pyarrow.{module}".rstrip("."), "tables")


def as_array(column: Any) -> np.ndarray:
    """Converts an Arrow array to NumPy, with an axis for each level of lists in it."""
    if hasattr(column, "to_numpy_ndarray"):  # A fixed_shape_tensor.
        return column.to_numpy_ndarray()
    shape = [len(column)]
    column = getattr(column, "storage", column)
    while hasattr(column, "value_lengths"):
        lengths = column.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or None in lengths:
            raise ValueError(f"its lists differ in length from step to step: {lengths[:5]}.")
        shape.append(lengths[0] if lengths else 0)
        column = column.flatten()
    return column.to_numpy(zero_copy_only=False).reshape(shape)


class Table(NamedTuple):
    """A parsed file. Its columns are Arrow arrays, and its rows are numbered as a spreadsheet would show them."""

    names: list[str]
    columns: list[Any]
    row_numbers: np.ndarray
    delimiter: str | None = None
    is_delimiter_given: bool = False


def parse_table(path: Path, role_of: Callable[[str], str | None], delimiter: str | None) -> Table:
    """Parses either format. `role_of` tells what a column of some name would hold, which reveals a CSV's header."""
    data = path.read_bytes()
    try:
        if not data.startswith(PARQUET_MAGIC):
            return _parse_csv(data.decode("utf-8-sig", "backslashreplace"), role_of, delimiter)
        table = arrow("parquet").ParquetFile(arrow().BufferReader(data)).read()
    except (arrow().ArrowException, OSError) as error:
        raise ValueError(f"it is cut off or damaged ({str(error)!r:.200}). Use another copy.") from None
    return Table([name.strip() for name in table.column_names], table.columns, np.arange(len(table)) + 1)


def _find_header(lines: list[str], role_of: Callable[[str], str | None], delimiters: str) -> tuple[int, str]:
    """The index of the first line that names the most roles, and the delimiter with which it does."""

    def cells(index: int, delimiter: str) -> list[str]:
        return [cell.strip().strip('"').strip() for cell in lines[index].split(delimiter)]

    def rank(candidate: tuple[int, str]) -> tuple[int, int, int]:
        names = cells(*candidate)
        return len(set(map(role_of, set(names))) - {None}), -candidate[0], len(names)

    header, delimiter = max(itertools.product(range(len(lines)), delimiters), key=rank)
    used = [role_of(name) is not None for name in cells(header, delimiter)]
    for index in range(header):
        above = itertools.compress(cells(index, delimiter), used)
        if sum(bool(re.match(_NUMBER, cell.lower().replace(",", "."))) for cell in above) > sum(used) / 2:
            raise ValueError(f"row {index + 1} holds data above the header in row {header + 1}. Put the header first.")
    return header, delimiter


def _check_quotes(text: str, delimiter: str, width: int, first_row: int) -> None:
    """Refuses a stray quote, which a parser would take for the start of one cell that holds the rows below it."""
    mark = re.escape(delimiter)
    for cell in re.finditer(rf'"(?<![^{mark}\r\n]")([^"]*(?:""[^"]*)*)("(?= *(?:[{mark}\r\n]|$)))?', text):
        content, closing = cell.groups()
        if "\n" not in content and "\r" not in content:
            continue
        # Two stray quotes, such as ditto marks, close each other. Between them are the delimiters of whole rows.
        holds_rows = len(re.findall(rf"{mark}(?! )", content)) == (len(f"{content}.".splitlines()) - 1) * (width - 1)
        if holds_rows if closing else len(content.rstrip().splitlines()) > 1:
            row = first_row + len(text[: cell.start() + 1].splitlines()) - 1
            raise ValueError(f"the quote in row {row}, {cell[0]!r:.40}, is not closed in its cell. Remove it.")


def _parse_csv(text: str, role_of: Callable[[str], str | None], given_delimiter: str | None) -> Table:
    """Parses the text from its header on. Excel's first line, such as sep=;, may name a further delimiter."""
    delimiters = given_delimiter or ",;\t|" + "".join(re.findall(r"^sep=([ -~])", text[:5]))
    lines = [line[0] for line in itertools.islice(_LINE.finditer(text, endpos=2**22), _MAX_TITLE_LINES + 1)]
    header, delimiter = _find_header(lines, role_of, delimiters)
    text = text[sum(map(len, lines[:header])) :]
    width = lines[header].count(delimiter) + 1
    _check_quotes(text, delimiter, width, header + 1)

    csv = arrow("csv")
    ragged: list[Any] = []
    table = csv.read_csv(
        arrow().BufferReader(f"{text}\n".encode()),
        # The header is read as a row and every cell as text, so that no unused column can fail to convert.
        csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=2**24),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: ragged.append(row) or "skip",  # type: ignore[func-returns-value]
        ),
        csv.ConvertOptions(column_types={f"f{index}": arrow().string() for index in range(width)}),
    )
    for row in ragged:
        if row.text.strip(f"{delimiter} \t"):
            raise ValueError(
                f"row {header + row.number}, {row.text!r:.80}, has {row.actual_columns} cells, but the header "
                f"{lines[header].strip()!r:.80} has {row.expected_columns}. CSV must be UTF-8, with {delimiter!r} or "
                "the `delimiter=` of Demonstrations.from_table between its cells, and nothing under the table."
            )
    numbers = np.setdiff1d(np.arange(2, len(table) + len(ragged) + 1), [row.number for row in ragged])
    return Table(
        [column[0].as_py().strip() for column in table.columns],
        table[1:].columns,
        header + numbers,
        delimiter,
        bool(given_delimiter),
    )


class Cells:
    """The columns of a table that are used, without the rows in which all of them are empty."""

    def __init__(self, table: Table, used: Sequence[str], decimal: str | None) -> None:
        by_name = dict(zip(table.names, table.columns))
        columns = {name: _trimmed(by_name[name].combine_chunks()) for name in used}
        filled = np.any([_numpy(column.is_valid()) for column in columns.values()], axis=0)
        self._columns = {name: column.filter(arrow().array(filled)) for name, column in columns.items()}
        self._decimal = decimal or _decimal_mark(list(self._columns.values()), table)
        self._parsed: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self.row_numbers = table.row_numbers[filled]

    def __len__(self) -> int:
        return len(self.row_numbers)

    def describe(self, rows: np.ndarray, name: str) -> str:
        """Says what the column holds in the first of the rows, which are a mask."""
        row = int(rows.argmax())
        value = self._columns[name][row].as_py()
        return (
            f"row {self.row_numbers[row]} has {'nothing' if value is None else repr(value):.60} in the column {name!r}"
        )

    def refuse(self, rows: np.ndarray, name: str, problem: str) -> None:
        """Raises an error about the first of the rows, if there is one."""
        if rows.any():
            raise ValueError(f"{self.describe(rows, name)}{problem}")

    def ids(self, name: str) -> np.ndarray:
        """The column as text, with "" for a missing id. 7 and 7.0 are one id, as are two encodings of a letter."""
        ids = ["" if cell is None else str(cell) for cell in self._columns[name].to_pylist()]
        plain = {each: re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", each)) for each in set(ids)}
        if any(map(str.isdigit, plain.values())):  # Among numbers, NA is a missing id. Among names, it is a name.
            plain |= {each: "" for each in plain if each.lower() in _MISSING}
        return np.array([plain[each] for each in ids], object)

    def missing(self, name: str) -> np.ndarray:
        """Which rows have no number: they are empty, or say NaN, NA or the like."""
        return self._parse(name)[1]

    def numbers(self, name: str, needed: np.ndarray | bool = True) -> np.ndarray:
        """`[N]`, or `[N, ...]` for a column of lists. A row that is not `needed` may be missing, and is then 0."""
        values, missing = self._parse(name)
        infinite = ~np.isfinite(values).reshape(len(self), -1).all(axis=1)
        self.refuse((missing & needed) | infinite, name, ". Fill in a finite number, or remove the whole episode.")
        return values

    def flags(self, name: str) -> np.ndarray:
        """`[N]` booleans. A missing flag is false."""
        fix = "Write 1 or 0, or true or false."
        values = self._parse(name, fix)[0].reshape(len(self))
        self.refuse(~np.isin(values, (0, 1)), name, f". {fix}")
        return values != 0

    def _parse(self, name: str, fix: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The column's numbers, with 0 for the missing ones, and a mask of those."""
        if name not in self._parsed:
            column = self._columns[name]
            if _is_text(column):
                column = self._parse_text(name, fix)
            elif arrow().types.is_decimal(column.type):
                column = column.cast("float64")
            missing = _numpy(column.is_null()).copy()
            try:
                present = np.zeros(0) if missing.all() else as_array(column.drop_null())
            except ValueError as error:
                raise ValueError(f"the column {name!r} is uneven: {error}") from None
            if present.dtype.kind not in "biuf":
                raise ValueError(f"the column {name!r} holds {column.type}. It must hold numbers, or lists of them.")
            values = np.zeros((len(self), *present.shape[1:]), present.dtype)
            values[~missing] = present
            missing |= np.isnan(values).reshape(len(self), -1).all(axis=1)
            values[missing] = 0
            self._parsed[name] = values, missing
        return self._parsed[name]

    def _parse_text(self, name: str, fix: str) -> Any:
        compute = arrow("compute")
        text = compute.ascii_lower(self._columns[name])
        if self._decimal == ",":  # A point may then group thousands, so it must not pass.
            text = compute.replace_substring(compute.replace_substring(text, ".", " "), ",", ".")
        with contextlib.suppress(arrow().ArrowInvalid):
            return text.cast("float64")
        text = compute.replace_substring(text, "\N{MINUS SIGN}", "-")
        for words, value in [(["true", "yes"], "1"), (["false", "no"], "0"), (_MISSING, "nan")]:
            text = compute.if_else(compute.is_in(text, arrow().array(words)), value, text)
        is_number = compute.match_substring_regex(text, f"{_NUMBER}|^nan$").fill_null(True)
        fix = fix or f"Write one plain number, such as -1234{self._decimal}5, or pass from_table another decimal=."
        self.refuse(~_numpy(is_number), name, f". {fix}")
        return text.cast("float64")


def _numpy(column: Any) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def _is_text(column: Any) -> bool:
    return str(column.type) in ("string", "large_string", "string_view")


def _trimmed(column: Any) -> Any:
    """The column with no spaces around its text, and null where that leaves nothing."""
    compute = arrow("compute")
    if arrow().types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not _is_text(column):
        return column.cast("binary") if str(column.type) == "binary_view" else column  # Views cannot be filtered.
    column = compute.utf8_trim_whitespace(column.cast("string"))
    return compute.if_else(compute.equal(column, ""), None, column)


def _decimal_mark(columns: list[Any], table: Table) -> str:
    """The decimal mark of a CSV's numbers. Where a mark may group thousands, the other is given, to refuse them."""

    def holds(column: Any, pattern: str) -> bool:
        return arrow("compute").match_substring_regex(column, pattern).true_count > 0

    if table.delimiter in (None, ","):
        return "."
    unlike_thousands = r"^[-+]?((0?|\d{4,})MARK\d|\d+MARK(\d\d?|\d{4,})([eE]|$))"
    comma = r"^[-+]?\d*,\d" if table.delimiter == ";" else unlike_thousands.replace("MARK", ",")
    if any(holds(each, comma) for each in columns):
        return ","
    if table.delimiter != ";" or table.is_delimiter_given:
        return "."
    has_decimal_point = any(holds(each, unlike_thousands.replace("MARK", r"\.")) for each in columns)
    may_group = any(holds(each, r"^-?\d+\.\d{3}$") and holds(each, r"^-?\d+$") for each in columns)  # 950, 1.050
    return "," if may_group and not has_decimal_point else "."
