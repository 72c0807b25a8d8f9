"""What the envs' steps add up to."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlphase.envs import _info
from rlphase.envs._batched import EnvStep


class Episode(NamedTuple):
    """An episode that has ended."""

    total: float
    length: int
    success: bool | None


class Statistics:
    """Follows the episodes of several envs.

    Attributes:
        episodes: those that have ended since the last `drain`.
        info_keys: the entries of `info` to report.
    """

    def __init__(self, envs: int) -> None:
        self.totals, self.lengths = np.zeros(envs), np.zeros(envs, np.int64)
        self._ones = np.ones(envs, np.int64)  # Adding a Python number takes twice as long.
        self.episodes: list[Episode] = []
        self.info_keys: Sequence[str] = ()
        self._infos: list[tuple[str, float, float]] = []
        self._env_counts = False
        """Whether the env sums its episodes itself. It may then count several that end here, such as lives, as one."""

    def add(self, step: EnvStep) -> None:
        self.totals += step.rewards
        self.lengths += self._ones
        if step.spent is not None:
            self.totals[step.spent] = self.lengths[step.spent] = 0
        for key in self.info_keys:
            self._note(key, step)
        if step.ended is not None:
            self._end(np.flatnonzero(step.ended), step)

    def drain(self) -> tuple[list[Episode], list[tuple[str, float, float]]]:
        """The episodes that have ended, and the name, count and sum of each number found in `info`."""
        found = self.episodes, self._infos
        self.episodes, self._infos = [], []
        return found

    def _note(self, key: str, step: EnvStep) -> None:
        for index in range(len(self.totals)) if step.spent is None else np.flatnonzero(~step.spent).tolist():
            if (value := _info.last_entry(step.infos, key, index)) is None:
                continue
            if (number := _as_number(value)) is None:
                raise TypeError(f"log_info names {key!r}, but info[{key!r}] is {value!r}. It must be one number.")
            self._infos.append((f"info/{key}", 1, number))

    def _end(self, indices: np.ndarray, step: EnvStep) -> None:
        infos = step.infos
        for index, total, length in zip(
            indices.tolist(), self.totals[indices].tolist(), self.lengths[indices].tolist()
        ):
            success = own = None
            if infos:
                success, own = (_info.last_entry(infos, key, index) for key in ("is_success", "episode"))
            if isinstance(own, dict) and (own_total := _as_number(own.get("r"))) is not None:
                self._env_counts, total, length = True, own_total, int(_as_number(own.get("l")) or length)
            elif self._env_counts and step.terminated[index]:  # A life was lost. A time-out ends the whole episode.
                continue
            self.episodes.append(Episode(total, length, None if success is None else bool(success)))
        self.totals[indices] = self.lengths[indices] = 0


def _as_number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None
