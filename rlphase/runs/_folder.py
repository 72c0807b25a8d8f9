"""A run's folder: its lock, its config and the names of its files."""

import contextlib
import errno
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import filelock
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _keras_compat
from rlphase._storage import _archive, _format
from rlphase._storage._archive import PathLike
from rlphase._types import Row
from rlphase.acting._policies import Policy
from rlphase.checkpoints import _file
from rlphase.checkpoints._registry import LEARNERS, Registry
from rlphase.runs._logs import Events, MetricsFile, is_metrics_file, read_metrics

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_LEFTOVER = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(_archive.PARTIAL)}")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_NAMES_OF_A_RUN = ("agent", "seed", "observation_space", "action_space")


class Folder:
    """The files of a run. `opened` gives one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest = path / "latest.ckpt"
        self.best = path / "best.ckpt"
        self.metrics = MetricsFile(metrics_path(path))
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
def opened(run_dir: _archive.PathLike, *, resume: bool) -> Iterator[Folder]:
    """Holds a run's folder for the length of a block."""
    path = _archive.as_path(run_dir)
    with _locked(path), contextlib.closing(Folder(path)) as folder:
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


class Trainee(Protocol):
    """What a run needs of its agent."""

    registry: Registry

    @property
    def policy(self) -> Policy: ...
    @property
    def seed(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def updates(self) -> int: ...
    def restore(self, path: PathLike) -> None: ...


def config_of(agent: Trainee) -> dict[str, Any]:
    return agent.registry.all_settings() | {"seed": agent.seed}


def has_finite_weights(agent: Trainee) -> bool:
    registry = agent.registry
    weights = [_keras_compat.raw(weight) for network in registry.all_networks().values() for weight in network.weights]
    weights += [weight for _, each in registry.with_learner() for group in each.variables.values() for weight in group]
    return all(tf.reduce_all(tf.math.is_finite(weight)) for weight in weights if weight.dtype.is_floating)


def resume(agent: Trainee, folder: Folder) -> tuple[int | None, dict[str, Any]]:
    """Restores the latest checkpoint, unless the agent is ahead of it.

    Returns the steps of that checkpoint, or None if there is none, and what it says of the run, with a whole history.
    """
    if not folder.latest.exists():
        history = _logged(folder, 0, agent.steps) if agent.steps and folder.was_written_by(config_of(agent)) else []
        return None, {"history": history}
    checkpoint = _file.read(folder.latest)
    steps, updates = _counts(checkpoint)
    run = checkpoint["run"] or {}
    history = run.get("history", [])
    is_ahead = (agent.steps, agent.updates) > (steps, updates)
    if is_ahead:
        _check_may_go_on(agent, folder, steps)
        run = {}  # Its recent episodes and means are out of date.
    else:
        agent.restore(folder.latest)
    if "history" not in run:  # Also a copy of best.ckpt has none, and a file from `save`.
        history = history + _logged(folder, history[-1]["steps"] if history else 0, agent.steps)
    return steps, run | {"history": history}


def best_return(folder: Folder) -> float:
    """That of best.ckpt, which may be newer than the latest checkpoint."""
    run = _file.read(folder.best)["run"] if folder.best.exists() else None
    return (run or {}).get("eval/return", -math.inf)


def _counts(checkpoint: _format.Checkpoint) -> tuple[int, int]:
    parts = checkpoint["parts"]
    clock = parts.get("clock") or parts[LEARNERS + "clock"]
    return clock["steps"], clock["updates"]


def _check_may_go_on(agent: Trainee, folder: Folder, saved_steps: int) -> None:
    if not folder.was_written_by(config_of(agent)):
        obstacle = "that run has another class of agent, seed or space"
    elif not has_finite_weights(agent):
        obstacle = "its weights are not finite"
    else:
        return
    raise ValueError(
        f"The agent, at {agent.steps:,} steps, is ahead of the checkpoint in run_dir {str(folder.path)!r}, at "
        f"{saved_steps:,}, but {obstacle}. Nothing was changed. Build a new agent to go on from the checkpoint, or "
        "choose another folder to go on with this one."
    )


def _logged(folder: Folder, after: int, until: int) -> list[Row]:
    rows = read_metrics(folder.metrics.path) if folder.metrics.path.exists() else []
    return [row for row in rows if after < row["steps"] <= until]
