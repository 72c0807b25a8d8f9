"""Builds episodes from a table with a row for each step, and only from rows that agree with each other.

What contradicts the reading is an error. Where the file could mean either of two things, a warning names the choice.
"""

import itertools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase.demonstrations._arrays import rows_differ, rows_of
from rlphase.demonstrations._cells import Cells, parse_table
from rlphase.demonstrations._columns import ColumnRoles, Columns, role_finder
from rlphase.demonstrations._episode import Episode, RawEpisodes

_SUMMARY_LABEL = r"(?i)\b((sub|grand)?total(s|e|en)?|sum|summe|somme|suma|gesamt|mean|average|avg|median)\b|合计|合計"


def read_table(
    path: Path, given: Mapping[str, Any], *, delimiter: str | None = None, decimal: str | None = None
) -> RawEpisodes:
    """Reads a CSV or Parquet file. `given` holds the columns that the user named, by their role."""
    table = parse_table(path, role_finder(given), delimiter)
    if any(table.names) or len(table.row_numbers):
        roles = ColumnRoles(repr(str(path)), table.names, given)
        if len(cells := Cells(table, roles.used, decimal)):
            yield from _Rows(cells, roles).episodes()


class _Rows:
    """A table's rows, linked into episodes. Every array has an entry for each row, in the order of the file.

    Attributes:
        is_step: false for a row that holds only the final observation of its episode.
        groups: the rows of each episode, in the order of their steps.
        flags: the columns `terminated`, `truncated` and `done`, as far as the table fills them in.
        successor: the next row of the same episode. An episode's last row is its own successor.
    """

    def __init__(self, cells: Cells, roles: ColumnRoles) -> None:
        self.cells = cells
        self.roles = roles
        self.observations = self._features(roles["observation"], True)
        # A final observation's row has no action or, in a table without actions, no next observation.
        markers = roles.flat("action") or roles.flat("next_observation")
        self.is_step = self._filled(markers) if markers else np.ones(len(cells), bool)
        self.actions = self._features(roles["action"], self.is_step) if roles["action"] else None
        ends = [end for end in ("terminated", "truncated", "done") if roles[end]]
        flags = {end: cells.flags(roles[end]) for end in ends}
        self.flags = {end: flags[end] for end in ends if not cells.missing(roles[end]).all()}
        self.flagged = np.any([np.zeros(len(cells), bool), *flags.values()], axis=0)
        self.times = None
        if roles["step"]:
            times = cells.numbers(roles["step"]).reshape(len(cells))
            self.times = times.astype(np.float64 if times.dtype.kind == "f" else np.int64)
        self.envs = self._env_ids()

        self.groups = self._group()
        self.successor = _successors(self.groups)
        self.is_last = self.successor == np.arange(len(cells))
        if not markers:  # With observations alone, an episode's last one is the final one.
            self.is_step = ~self.is_last
        self._check_summaries()
        if self.times is not None and not self.is_last.all():
            self._check_steps(self.times[self.successor] - self.times)
        self._check_next_observations()
        self._check_ends()

    def _features(self, columns: Columns, needed: np.ndarray | bool) -> Any:
        """The numbers of one column, of a list of columns side by side, or of a dict of those."""
        if isinstance(columns, Mapping):
            return {key: self._features(entry, needed) for key, entry in columns.items()}
        if isinstance(columns, str):
            return self.cells.numbers(columns, needed)
        return np.concatenate([self.cells.numbers(name, needed).reshape(len(self.cells), -1) for name in columns], 1)

    def _filled(self, names: list[str]) -> np.ndarray:
        """Which rows have a number in any of these columns."""
        filled = np.zeros(len(self.cells), bool)
        for name in names:
            filled |= ~self.cells.missing(name)
        return filled

    def _warn(self, rows: np.ndarray, role: str, choice: str) -> None:
        """Tells how the first of the rows, which are a mask, was read, if there is one."""
        if rows.any():
            cell = self.cells.describe(rows, self.roles.flat(role)[0])
            warnings.warn(f"In {self.roles.source}, {cell}{choice}", stacklevel=2)

    def _jumps(self, successor: np.ndarray) -> dict[str, np.ndarray]:
        """For each column of the next observation, the rows in which it is not the successor's observation."""
        goes_on = successor != np.arange(len(successor))
        return {
            later: goes_on
            & ~self.cells.missing(later)
            & rows_differ(self.cells.numbers(later, False), self.cells.numbers(name)[successor])
            for name, later in zip(self.roles.flat("observation"), self.roles.flat("next_observation"))
            if not self.cells.missing(later).all()
        }

    def _env_ids(self) -> np.ndarray:
        """The env of each row. A column that names only one env need not be filled in."""
        if self.roles["env"] and len(set(ids := self.cells.ids(self.roles["env"])) - {""}) > 1:
            self.cells.refuse(ids == "", self.roles["env"], ". Fill it in, or pass env=[] to from_table.")
            return ids
        return np.zeros(len(self.cells), int)

    def _group(self) -> list[np.ndarray]:
        """Groups the rows by their env and episode ids, cuts them where there are no episode ids, and sorts them."""
        ids = self.cells.ids(self.roles["episode"]) if self.roles["episode"] else np.zeros(len(self.cells), int)
        by_id: dict[tuple[Any, Any], list[int]] = {}
        for row, key in enumerate(zip(self.envs.tolist(), ids.tolist())):
            by_id.setdefault(key, []).append(row)
        groups = [np.array(rows) for rows in by_id.values()]
        if self.roles["episode"]:
            self._check_ids(ids, groups)
        else:
            is_end = self._ends_without_ids(_successors(groups))
            groups = [part for rows in groups for part in np.split(rows, np.flatnonzero(is_end[rows[:-1]]) + 1)]
        return groups if self.times is None else [rows[np.argsort(self.times[rows], kind="stable")] for rows in groups]

    def _check_ids(self, ids: np.ndarray, groups: list[np.ndarray]) -> None:
        """Looks for episode ids that are missing, mistyped, or used a second time."""
        self.cells.refuse(ids == "", self.roles["episode"], ". Give every step its episode, and remove other rows.")
        loose = np.array([each.casefold().rstrip(".") for each in ids], object)
        respelt = np.append(False, (ids[1:] != ids[:-1]) & (loose[1:] == loose[:-1]))
        self.cells.refuse(respelt, self.roles["episode"], ", which the row above spells differently. Spell both alike.")
        if self.times is None and not self.roles["next_observation"] and not self.envs.any():
            # Envs that run side by side take turns from the first row on. Logs that were appended come in blocks.
            resumed = np.zeros(len(ids), bool)
            for rows in groups:
                if len(rows) > 1 and rows[1] == rows[0] + 1:
                    resumed[rows[1:]] = np.diff(rows) > 1
            self._warn(resumed, "episode", ", and so continues an earlier episode. If it does not, give it a new id.")

    def _ends_without_ids(self, successor: np.ndarray) -> np.ndarray:
        """Which rows end an episode, going by the flags and the final observations."""
        is_end = (self.flagged & self.is_step[successor]) | ~self.is_step
        if "truncated" not in self.flags:  # An unmarked time-out shows as a jump.
            is_end = np.any([is_end, *self._jumps(successor).values()], axis=0)
        goes_on = successor != np.arange(len(successor))
        restarts = goes_on & (self.times is not None and self.times[successor] <= self.times)
        explained = self.flagged | restarts | ~goes_on
        explained[successor[self.flagged]] = True
        advice = ", and is taken to end its episode. If it does not, mend the row; if it does, add episode ids."
        if self.actions is not None:
            self._warn(~self.is_step & ~explained, "action", advice)
        if (is_end & restarts).any():  # Otherwise the steps are counted across episodes.
            self._warn(is_end & goes_on & ~restarts, "step", f", which the next row counts on from{advice}")
        return is_end

    def _check_summaries(self) -> None:
        """Refuses a row of totals, which would pass for a step."""
        problem = ", and so looks like a summary and not like a step. Remove it."
        alone = np.zeros(len(self.cells), bool)
        alone[[rows[0] for rows in self.groups if len(rows) == 1]] = True
        if (name := self.roles["episode"]) and alone.any():
            ids = self.cells.ids(name)
            labelled = np.array([bool(re.search(_SUMMARY_LABEL, each)) for each in ids])
            numbered = [bool(re.search(r"\d", each)) for each in ids]
            labelled[-1] |= len(ids) > 1 and all(numbered[:-1]) and not numbered[-1]
            self.cells.refuse(alone & labelled, name, problem)
        if len(alone) > 3 and (alone[-1] or not name):  # With no telling label, the numbers may show it.
            leaves = [leaf.reshape(len(alone), -1) for leaf in tf.nest.flatten(self.observations)]
            others = np.hstack([leaf[:-1] for leaf in leaves])
            last = np.hstack([leaf[-1] for leaf in leaves]).astype(np.float64)
            if np.allclose(others.sum(axis=0), last, rtol=1e-3) and (abs(last) > abs(others).max(axis=0)).any():
                self._warn(np.arange(len(alone)) == len(others), "observation", f", the sum of the rest{problem}")

    def _check_steps(self, strides: np.ndarray) -> None:
        """Refuses a step that is repeated or left out. `strides` is the time from each row to its successor."""
        name = self.roles["step"]
        if (repeated := ~self.is_last & (strides == 0)).any():
            first, second = self.cells.row_numbers[[repeated.argmax(), self.successor[repeated.argmax()]]]
            raise ValueError(
                f"row {first} and row {second} have the same {name!r} in one episode. Remove one, or give each "
                "episode an id of its own."
            )
        # A counter or a fixed rate shows a gap. Times at irregular intervals cannot.
        shortest = strides[~self.is_last].min()
        multiples = strides[~self.is_last] / shortest
        is_counter = shortest == 1 and "step" in name.lower()
        if np.allclose(multiples, multiples.round(), atol=0.01) and (is_counter or np.mean(multiples < 1.5) >= 0.5):
            fix = "Add them, or give the later rows a new episode id. If none is missing, pass step=[] to from_table."
            self.cells.refuse(strides > 1.5 * shortest, name, f", and the steps after it are missing. {fix}")
        elif name.lower() == "t":  # It may be a temperature.
            reordered = self.successor < np.arange(len(strides))
            self._warn(reordered, "step", ", by which the rows are sorted. If it is no time, pass step=[].")

    def _check_next_observations(self) -> None:
        fix = "Mend the rows, or pass next_observation=[] to from_table."
        for name, jumps in self._jumps(self.successor).items():
            self.cells.refuse(jumps, name, f", but the next step of its episode observes something else. {fix}")

    def _check_ends(self) -> None:
        """Refuses an episode that goes on after its end, or whose flags disagree."""
        if self.actions is not None:
            stray = ~self.is_step & ~self.is_last
            stray[[rows[0] for rows in self.groups if not self.is_step[rows[0]]]] = True
            if stray.any():
                raise ValueError(
                    f"row {self.cells.row_numbers[stray.argmax()]} has no action. Only the row of a final observation, "
                    "after its episode's last step, may have none."
                )
        for end, flags in self.flags.items():
            if (early := flags & ~self.is_last & self.is_step[self.successor]).any():
                raise ValueError(
                    f"row {self.cells.row_numbers[early.argmax()]} is marked as {end}, but its episode goes on. Give "
                    "each episode an id of its own, and keep its rows in order or name their `step` column."
                )
        if "done" in self.flags and "terminated" in self.flags:
            ended = {end: flags | flags[self.successor] for end, flags in self.flags.items()}
            # Some logs leave `done` false at a time-out, and those without `truncated` cannot say why it is true.
            unexplained = ended["done"] & ~ended["terminated"] & ~ended.get("truncated", ended["done"])
            disagree = (ended["terminated"] & ~ended["done"]) | unexplained
            problem = ", which its other flags contradict. Mend them, or pass done=[] to from_table."
            self.cells.refuse(disagree & self.is_step & self.flagged, self.roles["done"], problem)

    def _rewards(self) -> np.ndarray | None:
        """The reward for each row's action. Some logs write it a row later, beside the resulting observation."""
        name = self.roles["reward"]
        if not name or self.cells.missing(name).all():
            return None
        rewards = self.cells.numbers(name, False)
        is_earned = np.count_nonzero(rewards.reshape(len(rewards), -1), axis=1) > 0
        firsts = [rows[0] for rows in self.groups]
        starts_empty = self.cells.missing(name)[firsts].all()
        on_final = is_earned & ~self.is_step
        all_have_final = not self.is_step[self.is_last].any()
        if all_have_final and (starts_empty or (on_final.any() and not is_earned[firsts].any())):
            if not starts_empty:
                self._warn(on_final, "reward", ", beside a final observation. So each reward goes to the row above it.")
            needed = np.ones(len(rewards), bool)
            needed[firsts] = False
            return self.cells.numbers(name, needed)[self.successor]
        if self.actions is None:
            self._warn(on_final, "reward", ", which is left out: without actions, an episode's last row is no step.")
        else:
            fix = "Put each reward in the row of the action that earned it."
            self.cells.refuse(on_final, name, f", but no action. {fix}")
        return self.cells.numbers(name, self.is_step)

    def _holds_resets(self, next_observations: Any) -> bool:
        """Whether each end's next observation is the following episode's first, as an env that resets itself gives."""
        envs = self.envs
        ends = []
        starts = []
        for rows, following in itertools.pairwise(sorted(self.groups, key=lambda rows: envs[rows[0]])):
            if self.flagged[rows[-1]] and self.is_step[rows[-1]] and envs[rows[0]] == envs[following[0]]:
                ends.append(rows[-1])
                starts.append(following[0])
        pairs = zip(tf.nest.flatten(next_observations), tf.nest.flatten(self.observations))
        if not ends or any(rows_differ(later[ends], own[starts]).any() for later, own in pairs):
            return False
        choice = ", where the next episode starts. So no final observations are taken from that column."
        self._warn(np.isin(np.arange(len(envs)), ends), "next_observation", choice)
        return True

    def episodes(self) -> RawEpisodes:
        """Yields each episode, and whether it has a final observation."""
        rewards = self._rewards()
        has_next = self.is_step & self._filled(self.roles.flat("next_observation"))
        next_observations = self._features(self.roles["next_observation"], has_next) if has_next.any() else None
        if has_next.any() and self.actions is not None and self._holds_resets(next_observations):
            has_next[:] = False
        for rows in self.groups:
            steps = rows if self.is_step[rows[-1]] else rows[:-1]
            observations = rows_of(self.observations, rows)
            if has_next[rows[-1]]:
                observations = tf.nest.map_structure(_append, observations, rows_of(next_observations, rows[-1:]))
            ended = {end: bool(flags[rows].any()) for end, flags in self.flags.items()}
            episode = Episode(
                observations,
                rows_of(self.actions, steps),
                rows_of(rewards, steps),
                _terminated(ended),
                ended=any(ended.values()),
                columns=self.roles,
            )
            yield episode, len(steps) < len(rows) or bool(has_next[rows[-1]])


def _successors(groups: list[np.ndarray]) -> np.ndarray:
    """For each row, the next row of its group. A group's last row is its own successor."""
    successor = np.arange(sum(map(len, groups)))
    for rows in groups:
        successor[rows[:-1]] = rows[1:]
    return successor


def _append(rows: np.ndarray, last: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, last.reshape(1, *rows.shape[1:])])


def _terminated(ended: Mapping[str, bool]) -> bool | None:
    """Whether the task ended an episode, given its flags. `done` alone cannot tell, as it is true for time-outs too."""
    if "terminated" in ended:
        return ended["terminated"]
    if ended.get("truncated") or ended.get("done") is False:
        return False
    return True if "done" in ended and "truncated" in ended else None
