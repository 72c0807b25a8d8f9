"""A run's folder: its lock, its config, and where its files are found."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from rlphase._storage import _archive
from rlphase._types import Row
from rlphase.runs._logs import Events, MetricsFile, is_metrics_file, read_metrics

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_LEFTOVER = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(_archive.PARTIAL)}")
_COPY = "earlier-"
_NAMES_OF_A_RUN = ("agent", "seed", "observation_space", "action_space")


class Folder:
    """The files of a run. `opened` gives one."""

    def __init__(self, path: Path, unit: str) -> None:
        self.path = path
        self.latest = path / "latest.ckpt"
        self.best = path / "best.ckpt"
        self.metrics = MetricsFile(metrics_path(path), unit)
        self._config = record_path(path)
        self._tensorboard = path / "tensorboard"
        self._events: Events | None = None

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self._config, self.latest, self.best, self.metrics.path))

    def read_record(self) -> dict[str, Any] | None:
        """The content of config.json, if there is one."""
        return read_record(self._config)

    def was_written_by(self, settings: Mapping[str, Any]) -> bool:
        """Whether the run here is that of an agent of this class, seed and spaces."""
        stored = self.read_record()
        return stored is not None and all(stored[key] == settings[key] for key in _NAMES_OF_A_RUN)

    def keep_a_copy(self) -> Path:
        """Copies the run's files into a new folder inside this one, and returns that."""
        copy = next(path for number in itertools.count(1) if not (path := self.path / f"{_COPY}{number}").exists())
        copy.mkdir()
        for file in (self._config, self.metrics.path, self.best):
            if file.exists():
                shutil.copy(file, copy)
        if self._tensorboard.is_dir():
            shutil.copytree(self._tensorboard, copy / self._tensorboard.name)
        return copy

    def begin(self, record: Mapping[str, Any], history: Sequence[Row], count: int) -> None:
        """Writes config.json, and drops what was logged after `count`, where the run goes on."""
        with _archive.replacing(self._config) as file:
            file.write(json.dumps(record, indent=2).encode())
        self.metrics.write(history)
        if Events.available():
            self._events = Events(self._tensorboard, count)

    def log(self, history: Sequence[Row]) -> None:
        """Adds the last row of the history to the logs."""
        self.metrics.add_last(history)
        if self._events is not None:
            self._events.add(history[-1])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
        self.metrics.catch_up()


@contextlib.contextmanager
def opened(run_dir: _archive.PathLike, *, resume: bool, unit: str = "steps") -> Iterator[Folder]:
    """Holds a run's folder for the length of a block. `unit` is what the run counts."""
    path = _archive.as_path(run_dir)
    with _locked(path), contextlib.closing(Folder(path, unit)) as folder:
        if folder.holds_a_run() and not resume:
            raise FileExistsError(
                f"run_dir {str(path)!r} already holds a run. Pass resume=True to go on with it, or choose another "
                "folder."
            )
        for file in path.iterdir():
            if _LEFTOVER.fullmatch(file.name) and file.is_file():
                file.unlink()
        yield folder


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees the lock if the process dies, and filelock keeps it from forked children."""
    name = repr(str(path))
    lock = filelock.FileLock(path / ".lock", fallback_to_soft=False)  # A soft lock would outlive a crash.
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise RuntimeError(f"Another process is using run_dir {name}. Stop it, or choose another folder.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            message = f"Cannot write to run_dir {name}: {error.strerror}. Choose another folder."
            raise OSError(error.errno, message) from error
        warnings.warn(
            f"The file system of run_dir {name} cannot lock files ({error.strerror}), so a second process would not "
            "be kept out. Make sure that only one uses this folder.",
            stacklevel=2,
        )
    try:
        yield
    finally:
        lock.release()


def metrics_path(folder: Path) -> Path:
    return _own_path(folder / "metrics.csv", is_metrics_file)


def record_path(folder: Path) -> Path:
    return _own_path(folder / "config.json", lambda file: read_record(file) is not None)


def runs_in(folder: Path) -> list[Path]:
    """The folder itself if it holds a run, and else the run folders below it, such as one for each seed."""
    if is_metrics_file(metrics_path(folder)):
        return [folder]
    children = sorted(folder.glob("*/"), key=lambda child: (len(child.name), child.name))  # seed-9 before seed-10
    return [run for child in children if child.is_dir() for run in runs_in(child)]


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def runs_of(group: Any) -> Sequence[Any]:
    """The runs of a group, which is one run, a list of runs, or a folder with runs below it."""
    if not is_path(group):
        if len(group) == 0 or isinstance(group[0], Mapping):  # It is one history.
            return [group]
        return [run for each in group for run in (runs_of(each) if is_path(each) else [each])]
    path = _archive.as_path(group)
    if not (runs := [path] if path.is_file() else runs_in(path)):
        raise FileNotFoundError(f"There is no run in {str(group)!r}, nor in a folder below it.")
    return runs


def history_of(run: Any) -> Sequence[Mapping[str, Any]]:
    """The history of a run that is given as its folder, as its CSV file, or as that history."""
    if not is_path(run):
        return run
    path = _archive.as_path(run)
    return read_metrics(metrics_path(path) if path.is_dir() else path)


def _own_path(usual: Path, is_ours: Callable[[Path], bool]) -> Path:
    """The usual path, unless another program's file is there."""
    aside = usual.with_name(f"rlphase_{usual.name}")
    return aside if aside.exists() or (usual.exists() and not is_ours(usual)) else usual


def read_record(path: Path) -> dict[str, Any] | None:
    """None unless the file is a config.json that rlphase wrote."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if is_record(record) else None


def is_record(content: Any) -> bool:
    return isinstance(content, dict) and content.keys() >= {*_NAMES_OF_A_RUN, "config"}
