"""The cells of a CSV or Parquet file, as numbers, flags and ids. Each error names the row and the column."""

from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from rlphase._checks import import_extra

PARQUET = b"PAR1"
_FLAGS = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "1,0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0, "0,0": 0, "": 0}
_DELIMITERS = ",;\t|"
_SAVE_AS_CSV = "Save it as CSV in UTF-8, with the names of the columns in its first line and nothing under the table."


def arrow(module: str = "") -> Any:
    return import_extra(f"pyarrow.{module}".rstrip("."), "tables")


def as_array(column: Any) -> np.ndarray:
    """An Arrow array, with an axis for each level of lists in it."""
    shape, compute = [len(column)], arrow("compute")
    column = getattr(column, "storage", column)
    while hasattr(column, "value_lengths"):
        lengths = compute.unique(column.value_lengths()).to_pylist()
        if len(lengths) > 1 or None in lengths:
            raise ValueError("its lists differ in length from step to step.")
        shape.append(lengths[0] if lengths else 0)
        column = column.flatten()
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def read_cells(path: Path, *, delimiter: str | None, decimal: str) -> "Cells":
    delimiter = delimiter or ("\t" if path.suffix.lower() == ".tsv" else ",")
    with open(path, "rb") as file:
        is_parquet = file.read(len(PARQUET)) == PARQUET
        file.seek(0)
        return _read_parquet(file) if is_parquet else _read_csv(file, delimiter, decimal)


def _read_parquet(file: Any) -> "Cells":
    try:
        table = arrow("parquet").ParquetFile(file).read()
    except (arrow().ArrowException, OSError) as error:
        raise ValueError(f"it is cut off or damaged ({error}). Use another copy.") from None
    return Cells(table.column_names, table.columns, first_row=1, decimal=".")


def _read_csv(file: Any, delimiter: str, decimal: str) -> "Cells":
    """The names are read as a row, so that every cell stays text until its column is asked for."""
    csv, pyarrow = arrow("csv"), arrow()
    reading = csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=2**24)
    parsing = csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank)
    try:
        table = csv.read_csv(file, reading, parsing, csv.ConvertOptions(null_values=[]))
        columns = [column.cast(pyarrow.string()) for column in table.columns]
    except pyarrow.ArrowException as error:
        raise ValueError(
            f"it is no table of UTF-8 text with {delimiter!r} between its cells ({str(error)!r:.200}). "
            f"{_SAVE_AS_CSV} For other marks, use Demonstrations.from_table(path, delimiter=';', decimal=',')."
        ) from None
    names = [column[0].as_py() for column in columns]
    if len(names) == 1 and (others := [mark for mark in _DELIMITERS if mark in names[0]]):
        raise ValueError(
            f"its first line, {names[0]!r:.100}, has no {delimiter!r} between the names. Use "
            f"Demonstrations.from_table(path, delimiter={others[0]!r}), with decimal=',' if a half is written 0,5."
        )
    return Cells(names, [column[1:] for column in columns], first_row=2, decimal=decimal)


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


class Cells:
    """A table without its empty rows. Names match whatever their case, and the spaces around them."""

    def __init__(self, names: list[str], columns: list[Any], *, first_row: int, decimal: str) -> None:
        self.names, self._decimal = [name.strip() for name in names], decimal
        columns = [_trimmed(column.combine_chunks()) for column in columns]
        filled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in columns], axis=0)
        self._columns = [column.filter(arrow().array(filled)) for column in columns]
        self._row_numbers = first_row + np.flatnonzero(filled)

    def __len__(self) -> int:
        return len(self._row_numbers)

    def place(self, row: int) -> str:
        return f"row {self._row_numbers[row]}"

    def _column(self, name: str) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"A column is given by its name, got {name!r}.")
        found = [index for index, own in enumerate(self.names) if own == name]
        found = found or [index for index, own in enumerate(self.names) if own.lower() == name.strip().lower()]
        if len(found) != 1:
            raise ValueError(
                f"it needs one column named {name!r}, but has {len(found)} among {self.names[:30]}. The names must "
                "stand in the first line, and differ."
            )
        return self._columns[found[0]]

    def _refuse(self, name: str, row: int, fix: str) -> NoReturn:
        value = self._column(name)[int(row)].as_py()
        shown = "nothing" if value is None else f"{value!r:.60}"
        raise ValueError(f"{self.place(row)} has {shown} in the column {name!r}. {fix}")

    def blank(self, name: str) -> np.ndarray:
        return self._column(name).is_null(nan_is_null=True).to_numpy(zero_copy_only=False)

    def ids(self, name: str) -> list[Any]:
        if (blank := self.blank(name)).any():
            self._refuse(
                name, int(blank.argmax()), "Give every row its episode, and remove the rows that are no steps."
            )
        return self._column(name).to_pylist()

    def flags(self, name: str) -> np.ndarray:
        """A blank cell is false."""
        cells = self._column(name).to_pylist()
        flags = [_FLAGS.get("" if cell is None else str(cell).lower()) for cell in cells]
        if None in flags:
            self._refuse(name, flags.index(None), "Write 1 or 0, or true or false.")
        return np.array(flags, bool)

    def numbers(self, name: str, needed: np.ndarray) -> np.ndarray:
        """`[N]`, or `[N, ...]` for a column of lists. The rows that are not `needed` may be blank."""
        column, blank = self._column(name), self.blank(name)
        if (missing := blank & needed).any():
            self._refuse(name, int(missing.argmax()), "Fill in a number, or remove the whole episode.")
        filled = column.filter(arrow().array(~blank))
        try:
            values = as_array(self._parsed(filled))
        except arrow().ArrowInvalid:
            self._refuse_text(name, column)
        except ValueError as error:
            raise ValueError(f"the column {name!r} is uneven: {error}") from None
        if values.dtype.kind not in "biuf":
            raise ValueError(f"the column {name!r} holds {column.type}. It must hold numbers, or lists of them.")
        numbers = np.zeros((len(self), *values.shape[1:]), values.dtype)
        numbers[~blank] = values
        return numbers

    def _parsed(self, column: Any) -> Any:
        pyarrow = arrow()
        if pyarrow.types.is_decimal(column.type):
            return column.cast(pyarrow.float64())
        if not pyarrow.types.is_string(column.type):
            return column
        if self._decimal != ".":  # A point may then group thousands, so it must not pass.
            column = arrow("compute").replace_substring(column, ".", " ")
            column = arrow("compute").replace_substring(column, self._decimal, ".")
        return column.cast(pyarrow.float64())

    def _refuse_text(self, name: str, column: Any) -> NoReturn:
        """Finds the first cell that is no number, by halving."""
        start, end = 0, len(column)
        while end - start > 1:
            middle = (start + end) // 2
            try:
                self._parsed(column[start:middle])
                start = middle
            except arrow().ArrowInvalid:
                end = middle
        self._refuse(
            name,
            start,
            f"Each cell must be one plain number, such as -1234{self._decimal}5. For another decimal mark, use "
            "Demonstrations.from_table(path, decimal=...).",
        )


def _trimmed(column: Any) -> Any:
    """Text without the spaces around it, and null where that leaves nothing."""
    pyarrow, compute = arrow(), arrow("compute")
    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type not in (pyarrow.string(), pyarrow.large_string()):
        return column
    column = compute.utf8_trim_whitespace(column.cast(pyarrow.string()))
    return compute.if_else(compute.equal(column, ""), None, column)
