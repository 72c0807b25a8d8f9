"""Converts the columns of an Arrow table to numbers, flags and ids. An error names the row and the column."""

import contextlib
import re
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlphase._checks import import_extra
from rlphase.demonstrations._columns import ColumnRoles

_MISSING = r"-?nan|#?n/a|na|<na>|null|none"
_SPELLINGS = {"^(true|yes)$": "1", "^(false|no)$": "0", f"^({_MISSING})$": "nan", "\N{MINUS SIGN}": "-"}
NUMBER = r"^([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan)$"
THOUSANDS = r"^[-+]?[1-9]\d{0,2}(%s\d{3})+(\.\d*)?$"  # It takes a pattern for the mark between the groups.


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


class Cells:
    """The columns of a table that have a role, without the rows in which all of them are empty."""

    def __init__(self, table: Any, row_numbers: np.ndarray, roles: ColumnRoles, decimal: str) -> None:
        columns = {name: _plain(table[name].combine_chunks()) for name in roles.used}
        kept = np.any([as_array(column.is_valid()) for column in columns.values()], axis=0)
        self._columns = {name: column.filter(arrow().array(kept)) for name, column in columns.items()}
        self._roles = roles
        self._decimal = decimal
        self.row_numbers = row_numbers[kept]
        self._numbers = {name: self._parse(name) for name in roles.numeric if len(self)}

    def __len__(self) -> int:
        return len(self.row_numbers)

    def refuse(self, rows: np.ndarray, name: str, problem: str) -> None:
        """Raises an error about the first of the rows, which are a mask, if there is one."""
        if rows.any():
            raise ValueError(f"{self._describe(rows, name)}{problem}{self._roles.how_to_leave_out(name)}")

    def warn(self, rows: np.ndarray, name: str, choice: str) -> None:
        """Tells how the first of the rows was read, if there is one."""
        if rows.any():
            warnings.warn(f"In {self._roles.source}, {self._describe(rows, name)}{choice}", stacklevel=2)

    def _describe(self, rows: np.ndarray, name: str) -> str:
        value = self._columns[name][int(rows.argmax())].as_py()
        shown = "nothing" if value is None else f"{value!r:.60}"
        return f"row {self.row_numbers[rows.argmax()]} has {shown} in the column {name!r}"

    def ids(self, name: str) -> np.ndarray:
        """The column as text, with "" for a missing id. 7 and 7.0 are one id, as are two encodings of a letter."""
        ids = ["" if cell is None else str(cell) for cell in self._columns[name].to_pylist()]
        plain = {each: re.sub(r"^(\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", each)) for each in set(ids)}
        if any(map(str.isdigit, plain.values())):  # Among numbers, NA is a missing id. Among names, it is a name.
            plain |= {each: "" for each in plain if re.fullmatch(_MISSING, each, re.I)}
        return np.array([plain[each] for each in ids], object)

    def filled(self, names: Iterable[str]) -> np.ndarray:
        """Which rows have a number in any of these columns. NaN, NA and the like are none."""
        return np.any([np.zeros(len(self), bool), *(self._numbers[name][1] for name in names)], axis=0)

    def numbers(self, name: str, needed: np.ndarray | bool = True) -> np.ndarray:
        """`[N]`, or `[N, ...]` for a column of lists. A row that is not `needed` may be missing, and is then 0."""
        values, filled = self._numbers[name]
        infinite = ~np.isfinite(values).reshape(len(self), -1).all(axis=1)
        self.refuse((needed & ~filled) | infinite, name, ". Fill in a finite number, or remove the whole episode.")
        return values

    def scalars(self, name: str, needed: np.ndarray | bool = True) -> np.ndarray:
        """Like `numbers`, for a column with one number in each row."""
        values = self.numbers(name, needed)
        self.refuse(self.filled([name]) & (values.size != len(self)), name, ". It must be one number.")
        return values.ravel()

    def flags(self, name: str) -> np.ndarray:
        """`[N]` booleans. A missing flag is false."""
        values = self.scalars(name, False)
        self.refuse(~np.isin(values, (0, 1)), name, ". Write 1 or 0, or true or false.")
        return values != 0

    def _parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The column's numbers, with 0 for the missing ones, and a mask of the others."""
        column = self._columns[name]
        if column.type == "string":
            column = self._parse_text(name)
        elif name == self._roles["step"] and arrow().types.is_timestamp(column.type):
            column = column.cast("int64")
        filled = as_array(column.is_valid()).copy()
        try:
            present = as_array(column.drop_null()) if filled.any() else np.zeros(0)
        except ValueError as error:
            raise ValueError(f"the column {name!r} is uneven: {error}") from None
        if present.dtype.kind not in "biuf":
            self.refuse(filled, name, f", whose type is {column.type}. It must hold numbers, or lists of them.")
        values = np.zeros((len(self), *present.shape[1:]), present.dtype)
        values[filled] = present
        filled &= ~np.isnan(values).reshape(len(self), -1).all(axis=1)
        values[~filled] = 0
        return values, filled

    def _parse_text(self, name: str) -> Any:
        compute = arrow("compute")
        text = self._columns[name]
        if self._decimal == ",":  # Swaps the two marks, by way of a third.
            for old, new in [(",", "\0"), (".", ","), ("\0", ".")]:
                text = compute.replace_substring(text, old, new)
        with contextlib.suppress(arrow().ArrowInvalid):  # Most columns need no more.
            return text.cast("float64")
        text = compute.ascii_lower(text)
        for spelling, plain in _SPELLINGS.items():
            text = compute.replace_substring_regex(text, spelling, plain)
        # 1,050 may be a fraction, unless a cell such as 1,050.5 or 1 050 shows that the column groups thousands.
        for mark, proof in [(",", r",\d{3}[.,]"), (r"\pZ", r"\d\pZ\d")]:
            if matches(text, proof).any():
                ungrouped = compute.replace_substring_regex(text, mark, "")
                text = compute.if_else(matches(text, THOUSANDS % mark), ungrouped, text)
        fix = (
            f". Write true or false, or one number with no thousands separator, such as -1234{self._decimal}5, or "
            "pass from_table another decimal=. If the row holds units or names, remove it."
        )
        self.refuse(as_array(text.is_valid()) & ~matches(text, NUMBER), name, fix)
        return text.cast("float64")


def _plain(column: Any) -> Any:
    """The column in a type that all of pyarrow takes. Text has no spaces around it, and is null if that is all."""
    types = arrow().types
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_decimal(column.type):
        return column.cast("float64")
    if str(column.type) not in ("string", "large_string", "string_view"):
        return column.cast("binary") if str(column.type) == "binary_view" else column
    compute = arrow("compute")
    column = compute.utf8_trim_whitespace(column.cast("string"))
    return compute.if_else(compute.equal(column, ""), None, column)


def matches(text: Any, pattern: str) -> np.ndarray:
    """Which cells of an Arrow column of text hold the pattern."""
    return np.asarray(arrow("compute").match_substring_regex(text, pattern).fill_null(False), bool)
