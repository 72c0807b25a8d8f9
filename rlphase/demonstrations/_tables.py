"""Builds episodes from a table with a row for each step, and only from rows that agree with each other.

What contradicts the reading is an error. Where the file could mean either of two things, a warning names the choice.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase.demonstrations._arrays import rows_differ, rows_of
from rlphase.demonstrations._cells import Cells, arrow
from rlphase.demonstrations._columns import ENDS, ColumnRoles, Columns, role_finder
from rlphase.demonstrations._csv import SUMMARY_LABEL, decimal_mark, read_csv
from rlphase.demonstrations._episode import Episode, RawEpisodes

PARQUET_MAGIC = b"PAR1"


def read_table(
    path: Path, given: Mapping[str, Any], *, delimiter: str | None = None, decimal: str | None = None
) -> RawEpisodes:
    """Reads a CSV or Parquet file. `given` holds the columns that the user named, by their role."""
    data = path.read_bytes()
    if not data.strip():
        return
    try:
        if data.startswith(PARQUET_MAGIC):
            table = _read_parquet(data)
            row_numbers = np.arange(len(table)) + 1
            found = None
        else:
            table, row_numbers, found = read_csv(data, role_finder(given), delimiter)
    except (arrow().ArrowException, OSError) as error:
        raise ValueError(f"it is cut off or damaged ({str(error)!r:.200}). Use another copy.") from None
    roles = ColumnRoles(repr(str(path)), table.column_names, given)
    if found and not decimal:
        decimal = decimal_mark([table[name] for name in roles.numeric], found, is_delimiter_given=bool(delimiter))
    if len(cells := Cells(table, row_numbers, roles, decimal or ".")):
        yield from _Rows(cells, roles).episodes()


def _read_parquet(data: bytes) -> Any:
    """Gives an Arrow table in which each field of a struct is a column, such as obs.x."""
    table = arrow("parquet").ParquetFile(arrow().BufferReader(data)).read()
    while any(map(arrow().types.is_struct, table.schema.types)):
        table = table.flatten()
    return table.rename_columns([name.strip() for name in table.column_names])


class _Rows:
    """A table's rows, linked into episodes. Every array has an entry for each row, in the order of the file.

    Attributes:
        is_step: false for a row that holds only the final observation of its episode.
        flags: the columns `terminated`, `truncated` and `done`, as far as the table fills them in.
        times: the `step` column, or None.
        below: the next row of the same env in the file. An env's last row points to itself.
        groups: the rows of each episode, in the order of their steps.
        successor: the next row of the same episode. An episode's last row points to itself.
    """

    def __init__(self, cells: Cells, roles: ColumnRoles) -> None:
        self.cells = cells
        self.roles = roles
        self.index = np.arange(len(cells))
        self.observations = self._features(roles["observation"], True)
        self.has_next = cells.filled(roles.flat("next_observation"))
        # A final observation's row has no action or, in a table without actions, no next observation.
        self.is_step = cells.filled(roles.flat("action")) if roles["action"] else self.has_next | ~self.has_next.any()
        self.flags = {end: cells.flags(roles[end]) for end in ENDS if cells.filled(roles.flat(end)).any()}
        self.flagged = np.any([np.zeros(len(cells), bool), *self.flags.values()], axis=0)
        self.times = None
        if cells.filled(roles.flat("step")).any():
            times = cells.scalars(roles["step"])
            self.times = times.astype(np.float64 if times.dtype.kind == "f" else np.int64)

        self.envs = self._env_ids()
        self.below = _successors(_grouped(self.envs))
        self.groups = self._group_by_ids() if roles["episode"] else self._cut_at_ends()
        if self.times is not None:
            self.groups = [rows[np.argsort(self.times[rows], kind="stable")] for rows in self.groups]
        self.successor = _successors(self.groups)
        self.is_first = np.isin(self.index, [rows[0] for rows in self.groups])
        self.is_last = self.successor == self.index
        if not roles["action"]:
            self.is_step = self.has_next | ~self.is_last

    def episodes(self) -> RawEpisodes:
        """Checks the rows, and yields each episode and whether it has a final observation."""
        if self.times is not None:
            self._check_steps(self.times)
        for name, jumps in self._jumps(self.successor).items():
            self.cells.refuse(jumps, name, ", but the next step of its episode observes something else. Mend the rows.")
        self._check_ends()
        for name in self.roles.flat("next_observation")[:1]:
            self.cells.warn(self.has_next & ~self.is_step, name, ", but no action, and so is taken as no step.")
        actions = self._features(self.roles["action"], self.is_step) if self.roles["action"] else None
        rewards = self._rewards()
        has_next = self.has_next & self.is_step & (not self._holds_resets())
        next_observations = self._features(self.roles["next_observation"], has_next) if has_next.any() else None
        for rows in self.groups:
            steps = rows[self.is_step[rows]]
            observations = rows_of(self.observations, rows)
            if has_next[rows[-1]]:
                observations = tf.nest.map_structure(_append, observations, rows_of(next_observations, rows[-1:]))
            ended = {end: bool(flags[rows].any()) for end, flags in self.flags.items()}
            fields = observations, rows_of(actions, steps), rows_of(rewards, steps), _terminated(ended)
            has_final = len(steps) < len(rows) or bool(has_next[rows[-1]])
            yield Episode(*fields, ended=any(ended.values()), columns=self.roles), has_final

    def _features(self, columns: Columns, needed: np.ndarray | bool) -> Any:
        """The numbers of one column, of a list of columns side by side, or of a dict of those."""
        if isinstance(columns, Mapping):
            return {key: self._features(entry, needed) for key, entry in columns.items()}
        if isinstance(columns, str):
            return self.cells.numbers(columns, needed)
        return np.hstack([self.cells.numbers(name, needed).reshape(len(self.cells), -1) for name in columns])

    def _jumps(self, later: np.ndarray) -> dict[str, np.ndarray]:
        """For each column of the next observation, the rows in which it is not what their `later` row observes."""
        return {
            name: stated & rows_differ(self.cells.numbers(name, False), self.cells.numbers(own)[later])
            for own, name in zip(self.roles.flat("observation"), self.roles.flat("next_observation"))
            if (stated := self.cells.filled([name]) & (later != self.index)).any()
        }

    def _env_ids(self) -> np.ndarray:
        """The env of each row, or "" if all are the same. A column that names one env need not be filled in."""
        if self.roles["env"] and len(set(ids := self.cells.ids(self.roles["env"])) - {""}) > 1:
            self.cells.refuse(ids == "", self.roles["env"], ". Fill it in.")
            return ids
        return np.full(len(self.cells), "", object)

    def _group_by_ids(self) -> list[np.ndarray]:
        """The rows of each env and episode id. Looks for totals, and for ids that are missing, mistyped or reused."""
        name = self.roles["episode"]
        ids = self.cells.ids(name)
        self.cells.refuse(ids == "", name, ". Give every step its episode, and remove other rows.")
        loose = np.array([each.casefold().rstrip(".") for each in ids], object)
        respelt = np.append(False, (ids[1:] != ids[:-1]) & (loose[1:] == loose[:-1]))
        self.cells.refuse(respelt, name, ", which the row above spells differently. Spell both alike.")
        groups = _grouped(zip(self.envs, ids))
        # A row of totals is alone under its id, which says so, or is the last and the only one without a number.
        totals = [rows[0] for rows in groups if len(rows) == 1 and re.search(SUMMARY_LABEL, ids[rows[0]], re.I)]
        if len(groups) > 1 and [rows[0] for rows in groups if not re.search(r"\d", ids[rows[0]])] == [len(ids) - 1]:
            totals.append(len(ids) - 1)
        self.cells.refuse(np.isin(self.index, totals), name, ", and so is a summary, and no step. Remove it.")
        if self.times is None and not self.has_next.any():  # Either of those would show whether the rows fit.
            # Envs that run side by side take turns from the first row on. Logs that were appended come in blocks.
            resumed = np.zeros(len(ids), bool)
            for rows in groups:
                if len(rows) > 1 and rows[1] == self.below[rows[0]]:
                    resumed[rows[1:]] = rows[1:] != self.below[rows[:-1]]
            self.cells.warn(resumed, name, ", and so continues an earlier episode. If it does not, give it a new id.")
        return groups

    def _cut_at_ends(self) -> list[np.ndarray]:
        """Without ids, a flag ends an episode. So do other signs of an end, with a warning if one stands alone."""
        is_end = (self.below == self.index) | (self.flagged & self.is_step[self.below])
        is_end |= ~self.is_step & np.isin(self.index, self.below[self.flagged])  # The final observation after a flag.
        signs = [(name, ~self.is_step) for name in self.roles.flat("action", "next_observation")[:1]]
        if "truncated" not in self.flags:  # An unmarked time-out shows as a jump.
            signs += self._jumps(self.below).items()
        restarts = np.zeros(len(is_end), bool)
        if (times := self.times) is not None:
            restarts = (times[self.below] == times[0]) & (times > times[0])
            is_end &= (times[self.below] != times) | (times == times[0]) | ~self.is_step  # A repeat is no episode.
        choice = ", and is taken to end its episode. If it does not, mend the rows; if it does, add episode ids."
        for name, rows in signs:
            self.cells.warn(rows & ~is_end & ~restarts, name, choice)
            is_end |= rows
        self.cells.warn(restarts & ~is_end, self.roles["step"], f" before the count starts anew{choice}")
        is_end |= restarts
        return [part for rows in _grouped(self.envs) for part in np.split(rows, np.flatnonzero(is_end[rows[:-1]]) + 1)]

    def _check_steps(self, times: np.ndarray) -> None:
        """Looks for a step that is repeated or left out, and for an episode that lacks its first steps."""
        name = self.roles["step"]
        strides = times[self.successor] - times
        if (repeated := ~self.is_last & (strides == 0)).any():
            first, second = self.cells.row_numbers[[repeated.argmax(), self.successor[repeated.argmax()]]]
            raise ValueError(
                f"row {first} and row {second} have the same {name!r} in one episode. Remove one, or give each "
                "episode an id of its own."
            )
        late = self.is_first & (times > times.min())
        if (self.is_first & ~late).sum() > max(late.sum(), len(set(self.envs))):  # Each episode counts anew.
            self.cells.warn(late, name, ", and starts an episode, later than most. Check for lost rows and wrong ids.")
        if self.is_last.all():
            return
        # A counter or a fixed rate shows a gap. Times at irregular intervals cannot.
        shortest = strides[~self.is_last].min()
        multiples = strides[~self.is_last] / shortest
        is_counter = shortest == 1 and "step" in name.lower()
        if np.allclose(multiples, multiples.round(), atol=0.01) and (is_counter or np.mean(multiples < 1.5) >= 0.5):
            problem = ", and the steps after it are missing. Add them, or give the later rows a new episode id."
            self.cells.refuse(strides > 1.5 * shortest, name, problem)
        elif name.lower() == "t":  # It may be a temperature.
            choice = ", by which the rows are sorted. If it is no time, pass step=[]."
            self.cells.warn(self.successor < self.index, name, choice)

    def _check_ends(self) -> None:
        """Refuses an episode that goes on after its end, or whose flags disagree."""
        if self.roles["action"] and (stray := ~self.is_step & (self.is_first | ~self.is_last)).any():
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
            problem = ", which its other flags contradict. Mend them."
            self.cells.refuse(disagree & self.is_step & self.flagged, self.roles["done"], problem)

    def _rewards(self) -> np.ndarray | None:
        """The reward for each row's action. Some logs write it a row later, beside the resulting observation."""
        name = self.roles["reward"]
        if not (filled := self.cells.filled(self.roles.flat("reward"))).any():
            return None
        is_earned = self.cells.scalars(name, False) != 0
        on_final = is_earned & ~self.is_step
        starts_empty = not filled[self.is_first].any()
        is_late = starts_empty or (on_final.any() and not is_earned[self.is_first].any())
        if is_late and not self.is_step[self.is_last].any():
            if not starts_empty:
                self.cells.warn(on_final, name, ", beside a final observation. So each goes to the row above it.")
            return self.cells.numbers(name, ~self.is_first)[self.successor]
        if self.roles["action"]:
            self.cells.refuse(on_final, name, ", but no action. Put each reward beside the action that earned it.")
        self.cells.warn(on_final, name, ", which is left out: without actions, an episode's last row is no step.")
        return self.cells.numbers(name, self.is_step)

    def _holds_resets(self) -> bool:
        """Whether each end's next observation is the following episode's first, as an env that resets itself gives."""
        ends = self.flagged & self.is_step & self.has_next & self.is_last & (self.below != self.index)
        differs = any(jumps[ends].any() for jumps in self._jumps(self.below).values())
        if differs or not ends.any() or not self.roles["action"]:
            return False
        choice = ", where the next episode starts. So no final observations are taken from that column."
        self.cells.warn(ends, self.roles.flat("next_observation")[0], choice)
        return True


def _grouped(keys: Iterable[Any]) -> list[np.ndarray]:
    """The rows that have each key, in the order of the file."""
    groups: dict[Any, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return [np.array(rows) for rows in groups.values()]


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
