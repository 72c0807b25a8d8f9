"""Decides what a run goes on from, the checkpoint in its folder or the live agent, and what its record then says."""

import math
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from rlphase._storage import _format
from rlphase._types import Row
from rlphase.checkpoints import _file
from rlphase.checkpoints._registry import LEARNERS
from rlphase.runs._activity import Activity
from rlphase.runs._folder import Folder
from rlphase.runs._logs import read_metrics
from rlphase.runs._record import Record, differences, listed, settings_in

if TYPE_CHECKING:
    from rlphase.core._agent import Agent


class Resumption(NamedTuple):
    """Where a run takes up its folder.

    Attributes:
        history: the rows that were logged up to there.
        progress: what the checkpoint says of recent episodes and means, if the agent stands where it was saved.
        is_unsaved: whether the agent has come further than the folder's checkpoint, or there is none.
    """

    history: list[Row]
    progress: dict[str, Any] | None = None
    is_unsaved: bool = True


def resume(agent: "Agent[Any]", activity: Activity, folder: Folder) -> Resumption:
    """Restores the agent from the latest checkpoint, unless it has already been there, or is ahead of it."""
    if not folder.latest.exists():
        return _without_checkpoint(agent, activity, folder)
    checkpoint = _file.read(folder.latest)
    run = checkpoint["run"] or {}
    _check_same_activity(run, activity, folder)
    saved_clock = _clock_in(checkpoint)
    is_ahead = (agent.steps, agent.updates) > saved_clock
    # An agent that wrote or read this very file holds all of it, and whatever has been done to it since.
    is_live = _file.stamp(folder.latest) in agent.registry.stamps and agent.registry.has_finite_weights()
    if is_ahead and not is_live:
        _check_may_go_on(agent, folder, saved_steps=saved_clock[0])
    elif not is_live:
        _check_same_seed(agent, folder, checkpoint["parts"]["randomness"]["seed"])
        agent.restore(folder.latest)
    stands_there = (agent.steps, agent.updates) == saved_clock
    if is_live and stands_there:
        position: Any = agent.registry.parts["position"]
        position.keep_for_another_env(checkpoint["parts"]["position"])
    if run.get("state") is not None:
        activity.load(run["state"])
    history = [row for row in run.get("history", []) if row[activity.unit] <= activity.count]
    if is_ahead or "history" not in run:  # A copy of best.ckpt has no history, nor has a file from `save`.
        last = history[-1][activity.unit] if history else 0
        history += [row for row in _logged(folder) if last < row.get(activity.unit, 0) <= activity.count]
    return Resumption(history, run if stands_there else None, is_unsaved=is_ahead)


def _without_checkpoint(agent: "Agent[Any]", activity: Activity, folder: Folder) -> Resumption:
    """The agent goes on as it is. What the folder holds beyond that point is kept in a folder of its own."""
    if (stored := folder.read_record()) is not None:
        _check_same_seed(agent, folder, stored["seed"])
    logged = _logged(folder)
    has_run_here = folder.was_written_by(agent.registry.all_settings())
    history = [row for row in logged if has_run_here and 0 < row.get(activity.unit, 0) <= activity.count]
    if len(history) < len(logged):
        copy = folder.keep_a_copy()
        if not has_run_here:
            folder.best.unlink(missing_ok=True)
        warnings.warn(
            f"run_dir {str(folder.path)!r} has no latest.ckpt, so the run starts again from {activity.count:,} "
            f"{activity.unit}. Its files so far are kept in {str(copy)!r}.",
            stacklevel=2,
        )
    return Resumption(history)


def continued_record(record: Record, folder: Folder, activity: Activity, *, trains: bool) -> Record:
    """The record of a run that goes on in its folder, with each change of settings. It warns of a new one."""
    stored = folder.read_record()
    if stored is None or (not activity.count and trains):
        return record
    held = settings_in(stored)
    changes = list(stored.get("changes", []))
    while changes and changes[-1]["from"] >= activity.count:  # What was learned under these is not in the agent.
        held |= {name: old for name, (old, _) in changes.pop()["settings"].items()}
    if changed := differences(held, settings_in(record)):
        changes.append({"from": activity.count, "settings": changed})
    # A wrapper that only watches, as one that records videos does, is often added or removed. So that is just recorded.
    if named := {name: values for name, values in changed.items() if name != "env_classes"}:
        outcome = f"The new ones hold from {activity.count:,} {activity.unit} on."
        if not trains:
            outcome = "The run is already complete, so the new ones have not been trained with."
        warnings.warn(
            f"The run in {str(folder.path)!r} had other settings: {listed(named)}. {outcome} For a separate "
            "run, choose another folder.",
            stacklevel=2,
        )
    return stored | record | {"start_checksum": stored.get("start_checksum"), "changes": changes}


def best_return(folder: Folder) -> float:
    """The evaluation return of best.ckpt, which may be newer than the latest checkpoint."""
    if not folder.best.exists():
        return -math.inf
    try:
        return float((_file.read(folder.best)["run"] or {}).get("eval/return", -math.inf))
    except ValueError:
        aside = folder.best.replace(folder.best.with_suffix(".damaged"))
        warnings.warn(
            f"{str(folder.best)!r} is damaged, or from a newer rlphase. The run goes on without that file, which is "
            f"now {aside.name}. The next evaluation writes a new one.",
            stacklevel=2,
        )
        return -math.inf


def _clock_in(checkpoint: _format.Checkpoint) -> tuple[int, int]:
    clock = checkpoint["parts"].get("clock") or checkpoint["parts"][LEARNERS + "clock"]
    return clock["steps"], clock["updates"]


def _check_same_activity(run: dict[str, Any], activity: Activity, folder: Folder) -> None:
    if "history" not in run:
        return
    name = run.get("activity", "train")
    if name != activity.name:
        other = f"a run of {name!r:.50}, which {activity.name} cannot go on with"
    elif run.get("data") != activity.data_checksum:
        other = "a run on other demonstrations"
    else:
        return
    raise ValueError(f"run_dir {str(folder.path)!r} holds {other}. Nothing was changed. Choose another folder.")


def _check_same_seed(agent: "Agent[Any]", folder: Folder, saved_seed: int) -> None:
    """A seed that was drawn at random gives way to the run's. One that the user chose must be one that the run had."""
    drawn = [each.randomness.drawn_seed for _, each in agent.registry.with_learner()]
    if agent.seed not in (saved_seed, *drawn, *_earlier_seeds(folder)):
        raise ValueError(
            f"run_dir {str(folder.path)!r} holds the run of seed {saved_seed!r:.50}, but the agent has seed "
            f"{agent.seed}. Nothing was changed. Give each seed a folder of its own."
        )


def _earlier_seeds(folder: Folder) -> Collection[int]:
    """Those that the run had before `agent.seed` was assigned to. A script that is run again begins with the first."""
    changes = (folder.read_record() or {}).get("changes", [])
    return [change["settings"]["seed"][0] for change in changes if "seed" in change["settings"]]


def _check_may_go_on(agent: "Agent[Any]", folder: Folder, saved_steps: int) -> None:
    if not folder.was_written_by(agent.registry.all_settings()):
        obstacle = "that run has another class of agent, seed or space"
    elif not agent.registry.has_finite_weights():
        obstacle = "its weights are not finite"
    else:
        return
    raise ValueError(
        f"The agent, at {agent.steps:,} steps, is ahead of the checkpoint in run_dir {str(folder.path)!r}, at "
        f"{saved_steps:,}, but {obstacle}. Nothing was changed. Build a new agent to go on from the checkpoint, or "
        "choose another folder to go on with this one."
    )


def _logged(folder: Folder) -> list[Row]:
    return read_metrics(folder.metrics.path) if folder.metrics.path.exists() else []
