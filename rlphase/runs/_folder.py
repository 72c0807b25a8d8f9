"""A run's folder: its lock, its config and the names of its files."""

import contextlib
import errno
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from keras.optimizers.schedules import LearningRateSchedule

from rlphase._storage import _archive
from rlphase._types import Row
from rlphase.runs._logs import Events, MetricsFile, is_metrics_file

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_LEFTOVER = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(_archive.PARTIAL)}")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_NAMES_OF_A_RUN = ("agent", "seed", "observation_space", "action_space")


class Folder:
    """The files of a run. `opened` gives one."""

    def __init__(self, path: Path, unit: str) -> None:
        self.path = path
        self.latest = path / "latest.ckpt"
        self.best = path / "best.ckpt"
        self.metrics = MetricsFile(metrics_path(path), unit)
        self._config = _own_path(path / "config.json", lambda file: _read_config(file) is not None)
        self._events: Events | None = None

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self._config, self.latest, self.best, self.metrics.path))

    def was_written_by(self, config: Mapping[str, Any]) -> bool:
        """Whether the run here is that of an agent of this class, seed and spaces."""
        stored = _read_config(self._config)
        return stored is not None and all(stored[key] == config[key] for key in _NAMES_OF_A_RUN)

    def begin(self, config: Mapping[str, Any], history: Sequence[Row], steps: int) -> None:
        """Writes the config, and drops what was logged after `steps`, where the run goes on."""
        with _archive.replacing(self._config) as file:
            file.write(json.dumps(config, indent=2, default=_described).encode())
        self.metrics.write(history)
        if Events.available():
            self._events = Events(self.path / "tensorboard", steps)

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


def _own_path(usual: Path, is_ours: Callable[[Path], bool]) -> Path:
    """The usual path, unless another program's file is there."""
    aside = usual.with_name(f"rlphase_{usual.name}")
    return aside if aside.exists() or (usual.exists() and not is_ours(usual)) else usual


def _read_config(path: Path) -> dict[str, Any] | None:
    """None if there is no config that rlphase wrote."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    is_ours = isinstance(config, dict) and config.keys() >= {*_NAMES_OF_A_RUN, "config"}
    return config if is_ours else None


def _described(value: Any) -> str:
    """A setting that JSON has no form for, in words that are the same in every process."""
    text = repr(value)
    for part in (value, getattr(value, "learning_rate", None)):
        if isinstance(part, LearningRateSchedule):
            text = text.replace(repr(part), _described_schedule(part))
    return _ADDRESS.sub("", text)


def _described_schedule(schedule: LearningRateSchedule) -> str:
    try:
        settings = schedule.get_config()
    except NotImplementedError:
        settings = {}
    arguments = ", ".join(f"{key}={_described(value)}" for key, value in settings.items() if key != "name")
    return f"{type(schedule).__name__}({arguments})"
