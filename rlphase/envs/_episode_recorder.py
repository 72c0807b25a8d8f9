"""Reads true returns from Gymnasium's `RecordEpisodeStatistics`, which sees rewards before wrappers change them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rlphase._types import Env
from rlphase.envs import _info
from rlphase.envs._checks import attribute, attribute_of_each, is_vector
from rlphase.envs._wrappers import wrappers_of

_RECORDERS = (gym.wrappers.RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics)
_NORMALIZERS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
_KEY_ATTRIBUTE = "_stats_key"
"""Where the wrapper keeps the key that it writes to `info`. It has no public name for it."""


class EpisodeRecorder:
    """The `RecordEpisodeStatistics` of an env: one around each single env if there is, or else around the vector env.

    Attributes:
        found: whether there is one. If not, `finished` still reads an `info["episode"]` from any other source.
    """

    def __init__(self, env: Env) -> None:
        self._env = env
        keys = attribute_of_each(env, _KEY_ATTRIBUTE) if is_vector(env) else None
        self._in_each_env = keys is not None
        key = attribute(env, _KEY_ATTRIBUTE) if keys is None else keys[0]
        self.found = key is not None
        self._key = key or "episode"
        kinds = [wrapper for wrapper in wrappers_of(env) if isinstance(wrapper, _RECORDERS + _NORMALIZERS)]
        is_recorded_in_workers = self._in_each_env and isinstance(env.unwrapped, gym.vector.AsyncVectorEnv)
        if kinds and isinstance(kinds[-1], _NORMALIZERS) and not is_recorded_in_workers:
            warnings.warn(
                "train/return will be a sum of normalised rewards, whose scale keeps changing. To log the true return, "
                "wrap the env in RecordEpisodeStatistics first, and then in NormalizeReward.",
                stacklevel=2,
            )

    def finished(self, infos: _info.Infos, row: int) -> dict[str, Any] | None:
        """The record of an episode that has just ended, with its return as "r" and its length as "l"; or None."""
        # In "SameStep" mode, a single env's record is in the final info, and a vector wrapper's is beside it.
        record = _info.final_entry(infos, self._key, row) or _info.entry(infos, self._key, row)
        return record if isinstance(record, dict) else None

    def so_far(self, row: int) -> tuple[float, int]:
        """The return and the length that the wrapper has counted in an env since it was last reset."""
        return float(self._read("episode_returns", row)), int(self._read("episode_lengths", row))

    def _read(self, name: str, row: int) -> Any:
        values = attribute_of_each(self._env, name) if self._in_each_env else np.ravel(attribute(self._env, name))
        assert values is not None
        return np.asarray(values[row]).item()


@contextlib.contextmanager
def mend_vector_recorders(env: Any, ended: np.ndarray) -> Iterator[None]:
    """Keeps the vector `RecordEpisodeStatistics` right across a block in which the envs that have ended start anew.

    Left to itself, it forgets the running episodes of all envs when some are reset. In some versions of Gymnasium it
    also drops the first reward of an episode that starts in the same step.
    """
    sums = []
    while isinstance(env, gym.vector.VectorWrapper):
        if isinstance(env, gym.wrappers.vector.RecordEpisodeStatistics):
            sums.append((env, np.where(ended, 0, env.episode_returns), np.where(ended, 0, env.episode_lengths)))
        env = env.env
    yield
    for recorder, returns, lengths in sums:
        recorder.episode_returns = returns
        recorder.episode_lengths = lengths
        recorder.prev_dones = np.zeros_like(ended)
