"""Makes episodes of a table with a row for each step."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from rlphase.demonstrations._arrays import rows_of
from rlphase.demonstrations._cells import Cells, read_cells
from rlphase.demonstrations._episode import Episode, Found

Columns: TypeAlias = str | Sequence[str] | Mapping[Any, "Columns"]

_SUFFIX = r"(\d+|[\W_].+)?"
_SOMETHING_ELSE = r"next|mask|prob"
_USUAL_NAMES = {
    "observation": rf"(observations?|obs|states?){_SUFFIX}",
    "action": rf"(actions?|acts?){_SUFFIX}",
    "episode": r"episode([\W_]?(id|index))?",
    "step": r"t|step|time[\W_]?step",
    "reward": r"rewards?",
    "terminated": r"terminated|terminations?",
    "truncated": r"truncated|truncations?|timeouts?",
    "done": r"dones?|terminals?",
}
_ENDS = ("terminated", "truncated", "done")


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The columns that are used, as arrays. A blank reward or action is 0, and an empty column is left out."""

    observations: Any
    actions: Any
    has_action: np.ndarray
    rewards: np.ndarray | None
    ends: dict[str, np.ndarray]


def read_table(path: Path, given: Mapping[str, Any], *, delimiter: str | None, decimal: str) -> Found:
    """`given` has the user's names of the columns for each role, or None for the usual ones."""
    cells = read_cells(path, delimiter=delimiter, decimal=decimal)
    names = {role: _columns(cells, role, given.get(role)) for role in _USUAL_NAMES}
    for role in ("observation", "action", *(() if any(names[end] for end in _ENDS) else ("episode",))):
        if names[role] is None or (role != "action" and not names[role]):
            raise ValueError(
                f"none of its columns {cells.names[:30]} is known to hold the {role}. The names must stand in the "
                f"first line. Say which it is with Demonstrations.from_table(path, {role}=...)"
                + (", or pass action=[] if there is none." if role == "action" else ".")
            )
    if not len(cells):
        return
    steps = _steps(cells, names)
    for rows in _rows_by_episode(cells, names, steps):
        yield _episode(cells, steps, rows)


def _columns(cells: Cells, role: str, given: Any) -> Any:
    is_single = role not in ("observation", "action")
    if given is not None:
        if is_single and not isinstance(given, str):
            raise TypeError(f"{role} must be the name of one column, got {given!r}.")
        return given
    found = [name for name in cells.names if re.fullmatch(_USUAL_NAMES[role], name, re.IGNORECASE)]
    found = [name for name in found if not re.search(_SOMETHING_ELSE, name, re.IGNORECASE)]
    stems = {re.sub(r"[\W_\d].*", "", name.lower()) for name in found}
    if len(found if is_single else stems) > 1:
        raise ValueError(
            f"the {role} could be in any of the columns {found[:30]}. Say which with "
            f"Demonstrations.from_table(path, {role}=...)."
        )
    numbers = [re.fullmatch(r"\D+(\d+)\W?", name) for name in found]
    if len({re.sub(r"\d+", "", name.lower()) for name in found}) == 1 and all(numbers):
        found.sort(key=lambda name: int(re.sub(r"\D", "", name)))
    return found[0] if len(found) == 1 else found or None


def _nest(cells: Cells, columns: Columns, needed: np.ndarray) -> Any:
    """The numbers in some columns. In the rows that are not `needed`, they may be blank."""
    if isinstance(columns, Mapping):
        return {key: _nest(cells, entry, needed) for key, entry in columns.items()}
    if isinstance(columns, str):
        return cells.numbers(columns, needed)
    return np.concatenate([cells.numbers(name, needed).reshape(len(cells), -1) for name in columns], axis=1)


def _flat_names(columns: Columns) -> list[str]:
    if isinstance(columns, Mapping):
        return [name for entry in columns.values() for name in _flat_names(entry)]
    return [columns] if isinstance(columns, str) else list(columns)


def _steps(cells: Cells, names: Mapping[str, Any]) -> _Steps:
    everywhere = np.ones(len(cells), bool)
    observations = _nest(cells, names["observation"], everywhere)
    has_action = ~np.all([cells.blank(name) for name in _flat_names(names["action"])] or [everywhere], axis=0)
    has_rewards = names["reward"] and not cells.blank(names["reward"]).all()
    return _Steps(
        observations,
        _nest(cells, names["action"], has_action) if names["action"] else None,
        has_action,
        cells.numbers(names["reward"], has_action) if has_rewards else None,
        {end: cells.flags(names[end]) for end in _ENDS if names[end] and not cells.blank(names[end]).all()},
    )


def _rows_by_episode(cells: Cells, names: Mapping[str, Any], steps: _Steps) -> list[np.ndarray]:
    if not names["episode"]:
        ends = np.any([np.zeros(len(cells), bool), *steps.ends.values()], axis=0)
        if steps.actions is not None:  # A row without an action is the final observation of the step above it.
            ends = (ends & np.append(steps.has_action[1:], True)) | ~steps.has_action
        episodes = np.split(np.arange(len(cells)), np.flatnonzero(ends[:-1]) + 1)
    else:
        by_id: dict[Any, list[int]] = {}
        for row, episode in enumerate(cells.ids(names["episode"])):
            by_id.setdefault(episode, []).append(row)
        _refuse_totals(cells, names["episode"], by_id)
        episodes = [np.array(rows) for rows in by_id.values()]
    if not names["step"]:
        return episodes
    times = cells.numbers(names["step"], np.ones(len(cells), bool))
    episodes = [rows[np.argsort(times[rows], kind="stable")] for rows in episodes]
    for rows in episodes:
        if len(repeated := np.flatnonzero(np.diff(times[rows]) == 0)):
            first, second = rows[repeated[0] : repeated[0] + 2]
            raise ValueError(
                f"{cells.place(first)} and {cells.place(second)} have the same {names['step']!r} in one episode. "
                "Remove one, or give each episode an id of its own."
            )
    return episodes


def _refuse_totals(cells: Cells, column: str, by_id: Mapping[Any, list[int]]) -> None:
    """A row of sums under the table would pass for an episode of one step."""
    *others, last = by_id
    are_numbered = others and all(re.search(r"\d", str(episode)) for episode in others)
    if are_numbered and len(by_id[last]) == 1 and not re.search(r"\d", str(last)):
        raise ValueError(
            f"{cells.place(by_id[last][0])} has {last!r} in the column {column!r}, and so looks like a summary and "
            "not like a step. Remove it."
        )


def _episode(cells: Cells, steps: _Steps, rows: np.ndarray) -> tuple[Episode, bool]:
    has_final = not steps.has_action[rows[-1]]
    acted = rows[:-1] if has_final else rows
    if steps.actions is not None and not steps.has_action[acted].all():
        raise ValueError(
            f"{cells.place(acted[steps.has_action[acted].argmin()])} has no action, though its episode goes on. "
            "Only the row of a final observation may have none."
        )
    last_step = max(len(acted) - 1, 0)
    for end, flags in steps.ends.items():
        if flags[rows[:last_step]].any():
            raise ValueError(
                f"{cells.place(rows[flags[rows].argmax()])} is marked as {end}, but its episode goes on. Give each "
                "episode an id of its own, and keep its rows in order or name their `step` column."
            )
    ended = {end: bool(flags[rows].any()) for end, flags in steps.ends.items()}
    rewards = None if steps.rewards is None else steps.rewards[acted]
    episode = Episode(
        rows_of(steps.observations, rows),
        rows_of(steps.actions, acted),
        rewards,
        _terminated(ended),
        ended=any(ended.values()),
    )
    return episode, has_final


def _terminated(ended: Mapping[str, bool]) -> bool | None:
    """`done` alone is true for time-outs too."""
    if "terminated" in ended:
        return ended["terminated"]
    if ended.get("truncated") or ended.get("done") is False:
        return False
    return True if "done" in ended and "truncated" in ended else None
