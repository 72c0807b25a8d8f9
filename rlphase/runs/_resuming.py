"""Decides what a run goes on from: the checkpoint in its folder, or the live agent."""

import math
from typing import TYPE_CHECKING, Any

from rlphase._types import Row
from rlphase.checkpoints import _file
from rlphase.checkpoints._registry import LEARNERS
from rlphase.runs._activity import Activity
from rlphase.runs._folder import Folder
from rlphase.runs._logs import read_metrics

if TYPE_CHECKING:
    from rlphase.core._agent import Agent


def config_of(agent: "Agent[Any]") -> dict[str, Any]:
    """What config.json says of an agent."""
    return agent.registry.all_settings() | {"seed": agent.seed}


def resume(agent: "Agent[Any]", activity: Activity, folder: Folder) -> tuple[bool, dict[str, Any]]:
    """Restores the agent and the activity from the latest checkpoint, unless the agent is ahead of it.

    Returns whether it did, and what the checkpoint says of the run, with a whole history.
    """
    if not folder.latest.exists():
        has_run_here = activity.count and folder.was_written_by(config_of(agent))
        return False, {"history": _logged(folder, activity, after=0) if has_run_here else []}
    checkpoint = _file.read(folder.latest)
    run = checkpoint["run"] or {}
    _check_same_activity(run, activity, folder)
    history = run.get("history", [])
    clock = checkpoint["parts"].get("clock") or checkpoint["parts"][LEARNERS + "clock"]
    is_ahead = (agent.steps, agent.updates) > (clock["steps"], clock["updates"])
    if is_ahead:
        _check_may_go_on(agent, folder, clock["steps"])
        run = {}  # Its recent episodes and means are out of date.
    else:
        agent.restore(folder.latest)
        if run.get("state") is not None:
            activity.load(run["state"])
    if "history" not in run:  # Also a copy of best.ckpt has none, and a file from `save`.
        history = history + _logged(folder, activity, after=history[-1][activity.unit] if history else 0)
    return not is_ahead, run | {"history": history}


def best_return(folder: Folder) -> float:
    """The evaluation return of best.ckpt, which may be newer than the latest checkpoint."""
    run = _file.read(folder.best)["run"] if folder.best.exists() else None
    return (run or {}).get("eval/return", -math.inf)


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


def _check_may_go_on(agent: "Agent[Any]", folder: Folder, saved_steps: int) -> None:
    if not folder.was_written_by(config_of(agent)):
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


def _logged(folder: Folder, activity: Activity, *, after: int) -> list[Row]:
    """The rows of the metrics file from `after` up to where the activity stands."""
    rows = read_metrics(folder.metrics.path) if folder.metrics.path.exists() else []
    return [row for row in rows if after < row.get(activity.unit, 0) <= activity.count]
