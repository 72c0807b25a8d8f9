"""A run's folder: its lock, config and logs."""

import contextlib
import csv
import importlib.util
import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any

import tensorflow as tf

from rlphase import _archive
from rlphase.runs._text import as_cell, from_cell

METRICS = "metrics.csv"

if sys.platform == "win32":
    import msvcrt

    def _lock(file: IO[bytes]) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(file: IO[bytes]) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Folder:
    """Holds a run's folder until `close`. The system frees the lock if the process dies."""

    def __init__(self, path: _archive.PathLike, *, resume: bool) -> None:
        self._path, name = _archive.as_path(path), repr(str(path))
        self.latest, self.best, self._config = (self._path / n for n in ("latest.ckpt", "best.ckpt", "config.json"))
        self._columns: list[str] = []
        self._events: Any = None
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock = open(self._path / ".lock", "ab")  # noqa: SIM115
        except OSError as error:
            raise OSError(
                error.errno, f"Cannot write to run_dir {name}: {error.strerror}. Choose another folder."
            ) from error
        try:
            _lock(self._lock)
        except OSError:
            self.close()
            raise RuntimeError(f"Another process is using run_dir {name}. Stop it, or choose another folder.") from None
        if not resume and any(file.exists() for file in (self._config, self.latest, self.best, self._path / METRICS)):
            self.close()
            raise FileExistsError(
                f"run_dir {name} already holds a run. Pass resume=True to go on with it, or choose another folder."
            )
        for leftover in self._path.glob(f".*{_archive.PARTIAL}"):
            leftover.unlink()

    def begin(self, config: Mapping[str, Any], history: Sequence[Mapping[str, float]]) -> None:
        """Writes the config, and drops the rows that were logged after the checkpoint."""
        with _archive.replacing(self._config) as file:
            file.write(json.dumps(config, indent=2, default=repr).encode())
        self._rewrite(history)
        if importlib.util.find_spec("tensorboard"):
            self._events = tf.summary.create_file_writer(str(self._path / "tensorboard"))

    def _rewrite(self, history: Sequence[Mapping[str, float]]) -> None:
        self._columns = list(dict.fromkeys(["steps", *(key for row in history for key in row)]))
        text = io.StringIO()
        csv.writer(text).writerows([map(as_cell, self._columns), *map(self._cells, history)])
        with _archive.replacing(self._path / METRICS) as file:
            file.write(text.getvalue().encode())

    def _cells(self, row: Mapping[str, Any]) -> list[Any]:
        values = [row.get(column, "") for column in self._columns]
        return [as_cell(value) if isinstance(value, str) else value for value in values]

    def log(self, history: Sequence[Mapping[str, float]]) -> None:
        """Adds the last row of the history to the logs."""
        row = history[-1]
        if row.keys() <= set(self._columns):
            with open(self._path / METRICS, "a", newline="", encoding="utf-8") as file:
                csv.writer(file).writerow(self._cells(row))
        else:
            self._rewrite(history)
        if self._events is not None:
            with self._events.as_default(step=row["steps"]):
                for key, value in row.items():
                    if key != "steps" and not isinstance(value, str):
                        tf.summary.scalar(key, value)
            self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
        self._lock.close()


def read_metrics(run_dir: _archive.PathLike) -> list[dict[str, float]]:
    path = _archive.as_path(run_dir)
    with open(path / METRICS if path.is_dir() else path, newline="", encoding="utf-8-sig") as file:
        try:
            return [_numbers(row) for row in csv.DictReader(file)]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{file.name!r} is not as rlphase wrote it ({error}). Pass the history itself.") from None


def _numbers(row: Mapping[str, str]) -> dict[str, float]:
    """Leaves out empty cells, and the text that a callback may have added."""
    numbers = {"steps": float(row["steps"])}
    for key, cell in row.items():
        name = from_cell(key)
        with contextlib.suppress(ValueError):
            numbers[name] = float(cell)
    return numbers
