"""Adds up the steps of training to the returns and lengths that are logged."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlphase._metrics import Total
from rlphase.envs import _info
from rlphase.envs._episode_recorder import EpisodeRecorder
from rlphase.envs._stepping import EnvStep


class Episode(NamedTuple):
    """The return, the length and the `info["is_success"]` of an episode that has ended."""

    total: float
    length: int
    success: bool | None


class EpisodeLog:
    """What a collector has found out since the last `drain`, for a run to log.

    Attributes:
        episodes: those that have ended.
        metrics: the name, count and sum of other numbers, such as those from `info`.
        info_keys: the entries of `info` that the run wants among them.
    """

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self.metrics: list[Total] = []
        self.info_keys: Sequence[str] = ()

    def drain(self) -> tuple[list[Episode], list[Total]]:
        """Gives the episodes and the metrics, and forgets them."""
        found = self.episodes, self.metrics
        self.episodes = []
        self.metrics = []
        return found


class Statistics(EpisodeLog):
    """Follows the episodes of several envs.

    Where an env records its own episodes, its record counts. That has the rewards before any wrapper around it has
    changed them, and it may span several of the episodes that the agent sees, as a game spans its lives.

    Attributes:
        totals: the return so far in each env.
    """

    def __init__(self, envs: int, recorder: EpisodeRecorder) -> None:
        super().__init__()
        self.totals = np.zeros(envs)
        self._time = 0
        self._started_at = np.zeros(envs, np.int64)
        """The length of an episode is the time since then, which spares an array operation at every step."""
        self._recorder = recorder
        self._has_seen_record = False
        self._undecided: dict[int, Episode] = {}
        """By env: episodes that terminated without a record. The reset shows whether only a life was lost."""

    def start(self, total: float = 0.0, length: int = 0) -> None:
        """Forgets the running episodes, for new ones or for one that is resumed."""
        self.totals[:] = total
        self._started_at[:] = self._time - length
        self._undecided.clear()

    def add(self, step: EnvStep) -> None:
        """Takes in a step, before the envs that have ended are reset."""
        self._time += 1
        self.totals += step.rewards
        if step.skipped is not None:
            self._started_at += step.skipped
        for key in self.info_keys:
            self._add_info(key, step)
        if step.ended is not None:
            for row in step.ended.nonzero()[0].tolist():
                self._end_episode(row, step)

    def after_resets(self, waiting: np.ndarray | None) -> None:
        """Call it once the envs that have ended are reset, except those that are still `waiting` for that."""
        for row in list(self._undecided):
            if waiting is None or not waiting[row]:
                episode = self._undecided.pop(row)
                _, length = self._recorder.so_far(row)
                if length < episode.length:  # The reset reached the recorder, so the whole episode is over.
                    self.episodes.append(episode)

    def _add_info(self, key: str, step: EnvStep) -> None:
        rows = range(len(self.totals)) if step.skipped is None else np.flatnonzero(~step.skipped).tolist()
        for row in rows:
            if (value := _info.step_entry(step.infos, key, row)) is None:
                continue
            if (number := _as_number(value)) is None:
                raise TypeError(f"log_info names {key!r}, but info[{key!r}] is {value!r}. It must be one number.")
            self.metrics.append((f"info/{key}", 1, number))

    def _end_episode(self, row: int, step: EnvStep) -> None:
        success = _info.step_entry(step.infos, "is_success", row) if step.infos else None
        length = self._time - self._started_at.item(row)
        episode = Episode(self.totals.item(row), length, None if success is None else bool(success))
        self.totals[row] = 0.0
        self._started_at[row] = self._time

        record = self._recorder.finished(step.infos, row) if step.infos else None
        if record and (total := _as_number(record.get("r"))) is not None:
            self._has_seen_record = True
            self.episodes.append(Episode(total, int(_as_number(record.get("l")) or length), episode.success))
        elif self._recorder.found:  # A wrapper around the recorder has ended the episode.
            total, recorded_length = self._recorder.so_far(row)
            if recorded_length >= length:  # Otherwise the env was reset in the same step, and the sums are gone.
                episode = Episode(total, recorded_length, episode.success)
            if step.terminated[row]:
                self._undecided[row] = episode
            else:
                self.episodes.append(episode)
        elif not (self._has_seen_record and step.terminated[row]):  # With another recorder, that is a lost life.
            self.episodes.append(episode)


def _as_number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None
