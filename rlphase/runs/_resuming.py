"""Decides what a run goes on from: the checkpoint in its folder, or the live agent."""

import math
from typing import Any, Protocol

import tensorflow as tf

from rlphase import _keras_compat
from rlphase._storage import _format
from rlphase._storage._archive import PathLike
from rlphase._types import Row
from rlphase.acting._policy import Policy
from rlphase.checkpoints import _file
from rlphase.checkpoints._registry import LEARNERS, Registry
from rlphase.runs._folder import Folder
from rlphase.runs._logs import read_metrics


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
