"""A run's history on disk: as CSV, and as events for TensorBoard."""

import contextlib
import csv
import importlib.util
import io
import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._storage import _archive
from rlphase._text import as_cell, from_cell, printable
from rlphase._types import Row


class MetricsFile:
    """The history as CSV. While the file cannot be written, as when a spreadsheet holds it, rows wait in memory."""

    def __init__(self, path: Path, unit: str = "steps") -> None:
        self.path = path
        self._unit = unit
        self._columns: list[str] = []
        self._unwritten: Sequence[Row] | None = None
        """The whole history, if the file lags behind it."""

    def write(self, history: Sequence[Row]) -> None:
        """Replaces the file."""
        self._columns = list(dict.fromkeys([self._unit, *(key for row in history for key in row)]))
        try:
            with _archive.replacing(self.path) as file:
                file.write(_lines([self._columns, *map(self._values, history)]))
        except OSError as error:
            self._fall_behind(history, error)
        else:
            self._unwritten = None

    def add_last(self, history: Sequence[Row]) -> None:
        has_new_columns = not history[-1].keys() <= set(self._columns)
        if has_new_columns or self._unwritten is not None or not self.path.exists():
            self.write(history)
            return
        try:
            with open(self.path, "ab") as file:
                file.write(_lines([self._values(history[-1])]))
        except OSError as error:
            self._fall_behind(history, error)

    def catch_up(self) -> None:
        if self._unwritten is not None:
            self.write(self._unwritten)

    def _values(self, row: Row) -> list[Any]:
        return [row.get(column, "") for column in self._columns]

    def _fall_behind(self, history: Sequence[Row], error: OSError) -> None:
        is_news = self._unwritten is None
        self._unwritten = history
        if is_news:
            warnings.warn(
                f"Cannot write {str(self.path)!r} ({error.__cause__ or error}). If another program has it open, close "
                "it there. Training goes on, and the file gets the missing rows at a later log point or resume.",
                stacklevel=2,
            )


def _lines(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([as_cell(value) if isinstance(value, str) else value for value in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def is_metrics_file(path: Path) -> bool:
    """Whether a CSV file starts with the columns that rlphase's do."""
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            start = next(csv.reader(file), [])[:2]
            return start in (["steps"], ["steps", "updates"]) or start[:1] == ["updates"]
    except (OSError, ValueError, csv.Error):
        return False


def read_metrics(path: Path) -> list[Row]:
    """The history in a CSV file. Empty cells are left out."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        try:
            return [_row(cells) for cells in csv.DictReader(file)]
        except (ValueError, TypeError, KeyError, AttributeError, csv.Error) as error:
            raise ValueError(f"{str(path)!r} is not as rlphase wrote it ({error!r}). Mend it, or remove it.") from None


def unit_of(row: Mapping[str, Any]) -> str:
    """What a run counts: env steps or, if it has no env, updates."""
    return "steps" if "steps" in row or "updates" not in row else "updates"


def curve_of(history: Sequence[Mapping[str, Any]], metric: str) -> np.ndarray:
    """`[2, points]`: the steps or updates at which a metric has a value, and those values."""
    points = [(row[unit_of(row)], row.get(metric, math.nan)) for row in history]
    points = [(steps, value) for steps, value in points if not isinstance(value, str) and not math.isnan(value)]
    if not points:
        found = sorted({key for row in history for key in row})
        raise ValueError(f"A run has no values of {metric!r}. Its metrics are {found}; pass one as metric=.")
    return np.array(points).T


def _row(cells: dict[str, str]) -> Row:
    row = {from_cell(key): _value(cell) for key, cell in cells.items() if cell}
    return row | {unit_of(row): int(row[unit_of(row)])}


def _value(cell: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(cell)
    return from_cell(cell)


class Events:
    """A new file of TensorBoard events. It tells TensorBoard to forget what earlier files hold beyond `steps`.

    If it cannot be written, it warns and gives up, since the CSV file and the checkpoints hold the same history.
    """

    @staticmethod
    def available() -> bool:
        return importlib.util.find_spec("tensorboard") is not None

    def __init__(self, folder: Path, steps: int) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads files in the order of their names.
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}.rlphase"
        self._file: Any = None
        self._has_failed = False
        self._write(file_version="brain.Event:2")
        for _ in range(2):  # TensorBoard takes the first start that it sees for no restart.
            self._write(step=steps + 1, session_log={"status": "START"})

    def add(self, row: Row) -> None:
        unit = unit_of(row)
        scalars = [_scalar(key, value) for key, value in row.items() if key != unit and not isinstance(value, str)]
        self._write(step=row[unit], summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        if self._has_failed:
            return
        try:
            if self._file is None:
                self._path.parent.mkdir(exist_ok=True)
                self._file = tf.io.TFRecordWriter(str(self._path))
            self._file.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()
        except (OSError, tf.errors.OpError) as error:
            self._has_failed = True
            warnings.warn(
                f"Cannot write TensorBoard's events to {str(self._path.parent)!r} ({error}). Training goes on without "
                "them, and metrics.csv has the same values.",
                stacklevel=2,
            )

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(tf.errors.OpError):  # Every write was flushed, so a failure has been reported.
                self._file.close()


def _scalar(name: str, value: float) -> dict[str, Any]:
    return {
        "tag": printable(name),
        "tensor": {"dtype": "DT_FLOAT", "tensor_shape": {}, "float_val": [value]},
        "metadata": {"plugin_data": {"plugin_name": "scalars"}},
    }
