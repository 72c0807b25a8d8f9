"""Demonstrations in the forms that a policy and a replay learn from."""

import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase._types import Array
from rlphase.acting._actor import Actor, Situation
from rlphase.buffers._minibatch import Arrays
from rlphase.demonstrations._arrays import rows_of
from rlphase.demonstrations._encoding import EncodedEpisode
from rlphase.envs._batched import Observed
from rlphase.envs._transitions import Transitions
from rlphase.inputs._spec import Spec
from rlphase.spaces import Leaves

_ENV_ID = -(2**62)
"""No env has it, so a replay never joins a demonstration to one of the agent's own episodes."""


def as_transitions(encoded: EncodedEpisode, states: Leaves, terminated: bool) -> Transitions:
    """One episode with its rewards. Without a final observation, its last step is of use only if it terminated.

    Args:
        states: those of the networks before each of its observations.
    """
    assert encoded.actions is not None
    count = len(encoded.episode) - (not encoded.episode.has_final and not terminated)
    rows = np.arange(count)
    following = np.minimum(rows + 1, len(encoded.leaves[0]) - 1)
    return Transitions(
        env_ids=np.full(count, _ENV_ID),
        first=rows == 0,
        observations=rows_of(encoded.leaves, rows),
        masks=rows_of(encoded.masks, rows),
        states=rows_of(states, rows),
        actions=encoded.actions[rows],
        rewards=encoded.episode.rewards[rows].astype(np.float32),
        terminated=(rows == count - 1) & terminated,
        next_observations=rows_of(encoded.leaves, following),
        next_masks=rows_of(encoded.masks, following),
        next_states=rows_of(states, following),
    )


def checksum_of(episodes: Sequence[EncodedEpisode]) -> int:
    """Tells one set of demonstrations from another, so that a run is not resumed on other data."""
    checksum = 0
    for each in episodes:
        for array in (*each.leaves, each.actions, each.episode.rewards):
            if array is not None:
                checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum


class DemonstratedSteps:
    """Observations with their actions, episode after episode. It draws single steps, or sequences of them.

    Attributes:
        columns: a row for each step. The states are those of the networks before it.
    """

    def __init__(self, spec: Spec, columns: _format.DemonstratedSteps) -> None:
        self._spec = spec
        self.columns = columns
        rows = np.arange(len(self))
        self._ages = rows - np.maximum.accumulate(np.where(columns["first"], rows, 0))
        """For each step, how many came before it in its episode."""

    @classmethod
    def of(cls, spec: Spec, encoded: Sequence[EncodedEpisode], states: Sequence[Leaves]) -> Self:
        episodes = [
            _head(
                {
                    "observations": list(each.leaves),
                    "actions": np.asarray(each.actions),
                    "masks": each.masks,
                    "first": np.arange(len(each.episode)) == 0,
                    "states": list(own),
                },
                len(each.episode),
            )
            for each, own in zip(encoded, states)
        ]
        return cls(spec, tf.nest.map_structure(_joined, *episodes))

    @classmethod
    def checked(cls, spec: Spec, saved: _format.DemonstratedSteps) -> Self:
        """The steps that a checkpoint holds."""
        rows = max(1, len(saved["first"]))
        what = "the cloned steps"
        spec.check_saved(what, rows, observations=saved["observations"], network_states=saved["states"])
        spec.check_saved(what, rows, actions=saved["actions"], masks=saved["masks"], flags=saved["first"])
        return cls(spec, _head(saved, rows))

    def __len__(self) -> int:
        return len(self.columns["first"])

    def within(self, size: int) -> "DemonstratedSteps":
        """The first steps, as many as fit into `size` bytes."""
        step_bytes = sum(column[0].nbytes for column in tf.nest.flatten(self.columns) if column is not None)
        return DemonstratedSteps(self._spec, _head(self.columns, max(1, size // step_bytes)))

    def arrays(self, starts: np.ndarray, length: int) -> Arrays:
        """A batch of these rows or, for networks with state, of `length` steps from each. It has no rewards."""
        columns = self.columns
        rows = (starts[:, None] + np.arange(length)) % len(self) if columns["states"] else starts
        return Arrays(
            observations=self._frames(rows),
            actions=columns["actions"][rows],
            rewards=np.zeros(rows.shape, np.float32),
            discounts=None,
            terminated=None,
            next_observations=[],
            masks=None if columns["masks"] is None else columns["masks"][rows],
            first=columns["first"][rows],
            states=[leaf[rows] for leaf in columns["states"]],
        )

    def _frames(self, rows: np.ndarray) -> Leaves:
        """The observations of rows; if frames are stacked, with an axis for them after those of `rows`."""
        preprocessor = self._spec.preprocessor
        leaves = self.columns["observations"]
        if preprocessor.frame_stack == 1:
            return [leaf[rows] for leaf in leaves]
        lags = np.arange(preprocessor.frame_stack)[::-1]
        stacks = [leaf[np.maximum(rows[..., None] - lags, 0)] for leaf in leaves]
        for stack, frame in zip(stacks, preprocessor.padding):
            stack[lags > self._ages[rows][..., None]] = frame
        return stacks


def _head(columns: _format.DemonstratedSteps, rows: int) -> _format.DemonstratedSteps:
    return map_tensors(lambda column: np.array(column[:rows]), columns)


def _joined(*pieces: Array) -> np.ndarray | None:
    return None if pieces[0] is None else np.concatenate(pieces)


_EPISODES_AT_ONCE = 32


def states_along(actor: Actor, encoded: Sequence[EncodedEpisode]) -> list[Leaves]:
    """For each episode, the flat state of the networks before each observation. Stacked frames are left out."""
    if not actor.policy.recurrent:
        return [[] for _ in encoded]
    groups = (encoded[start : start + _EPISODES_AT_ONCE] for start in range(0, len(encoded), _EPISODES_AT_ONCE))
    return [states for group in groups for states in _side_by_side(actor, [each.leaves for each in group])]


def _side_by_side(actor: Actor, episodes: list[Leaves]) -> list[Leaves]:
    """Runs the actor over several episodes as one batch, and gives its states in each."""
    lengths = np.array([len(leaves[0]) for leaves in episodes])
    columns = [np.concatenate(pieces) for pieces in zip(*episodes)]
    starts = lengths.cumsum() - lengths
    kept = len(tf.nest.flatten(actor.policy.initial_state(1)))
    state = actor.flat_state(None, _EPISODES_AT_ONCE)
    history = []
    for time in range(lengths.max()):
        history.append([leaf[: len(episodes)].copy() for leaf in state[:kept]])
        # Always as many rows, so that one trace serves all. An episode that is over repeats its last one.
        rows = np.resize(starts + np.minimum(time, lengths - 1), _EPISODES_AT_ONCE)
        _, state = actor.select_actions(Situation(Observed([column[rows] for column in columns], None), state))
    by_episode = [np.stack(leaves, axis=1) for leaves in zip(*history)]
    return [[leaf[index, :length] for leaf in by_episode] for index, length in enumerate(lengths)]
