"""Demonstrations in the forms that a policy and a replay learn from."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase._storage._schema import check_rows
from rlphase._types import Array
from rlphase.acting._actor import Actor, Situation
from rlphase.buffers._minibatch import Arrays
from rlphase.buffers._rollout import Runs
from rlphase.buffers._saved_steps import observation_types
from rlphase.demonstrations._arrays import rows_of
from rlphase.demonstrations._encoding import EncodedEpisode
from rlphase.envs._batched import Observed
from rlphase.envs._transitions import Transitions
from rlphase.inputs._preprocessor import Spec
from rlphase.spaces import Leaves

_ENV_ID = -(2**62)
"""No env has it, so a replay never joins a demonstration to one of the agent's own episodes."""


def as_transitions(shown: EncodedEpisode, states: Leaves, terminated: bool) -> Transitions:
    """One episode with its rewards. Without a final observation, its last step is of use only if it terminated.

    Args:
        states: those of the networks before each of its observations.
    """
    assert shown.actions is not None
    count = len(shown.episode) - (not shown.episode.has_final and not terminated)
    rows = np.arange(count)
    following = np.minimum(rows + 1, len(shown.leaves[0]) - 1)
    return Transitions(
        env_ids=np.full(count, _ENV_ID),
        first=rows == 0,
        observations=rows_of(shown.leaves, rows),
        masks=rows_of(shown.masks, rows),
        states=rows_of(states, rows),
        actions=shown.actions[rows],
        rewards=shown.episode.rewards[rows].astype(np.float32),
        terminated=(rows == count - 1) & terminated,
        next_observations=rows_of(shown.leaves, following),
        next_masks=rows_of(shown.masks, following),
        next_states=rows_of(states, following),
    )


class DemonstratedSteps:
    """Observations with their actions, episode after episode. It draws single steps, or sequences of them.

    Attributes:
        columns: a row for each step. The states are those of the networks before it.
    """

    def __init__(self, spec: Spec, columns: _format.DemonstratedSteps) -> None:
        self._spec, self.columns = spec, columns
        rows = np.arange(len(self))
        self._ages = rows - np.maximum.accumulate(np.where(columns["first"], rows, 0))

    @classmethod
    def of(cls, spec: Spec, shown: Sequence[EncodedEpisode], states: Sequence[Leaves]) -> Self:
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
            for each, own in zip(shown, states)
        ]
        return cls(spec, tf.nest.map_structure(_joined, *episodes))

    @classmethod
    def checked(cls, spec: Spec, saved: _format.DemonstratedSteps) -> Self:
        """From a checkpoint."""
        actions, rows = spec.preprocessor.actions, max(1, len(saved["first"]))
        states = [(leaf.shape[1:], leaf.dtype) for leaf in spec.initial_state()]
        check_rows("the cloned observations", saved["observations"], rows, observation_types(spec.preprocessor))
        check_rows("the cloned states", saved["states"], rows, states)
        check_rows(
            "the cloned steps", [saved["actions"], saved["first"]], rows, [(actions.shape, actions.dtype), ((), bool)]
        )
        if saved["masks"] is not None:
            check_rows("the cloned masks", [saved["masks"]], rows, [((actions.mask_size,), bool)])
        return cls(spec, _head(saved, rows))

    def __len__(self) -> int:
        return len(self.columns["first"])

    def within(self, size: int) -> "DemonstratedSteps":
        """The first steps, as many as fit into `size` bytes."""
        step_bytes = sum(column[0].nbytes for column in tf.nest.flatten(self.columns) if column is not None)
        return DemonstratedSteps(self._spec, _head(self.columns, max(1, size // step_bytes)))

    def arrays(self, starts: np.ndarray, length: int) -> Arrays:
        """What `RolloutSteps` shows: these rows or, for networks with state, `length` steps from each."""
        columns = self.columns
        rows = (starts[:, None] + np.arange(length)) % len(self) if columns["states"] else starts
        masks = None if columns["masks"] is None else columns["masks"][rows]
        time = Runs(columns["first"][rows], [leaf[rows] for leaf in columns["states"]], [])
        nothing = np.zeros(rows.shape, np.float32)
        return Arrays(self._frames(rows), columns["actions"][rows], nothing, nothing, [], masks, time=time)

    def _frames(self, rows: np.ndarray) -> Leaves:
        preprocessor, leaves = self._spec.preprocessor, self.columns["observations"]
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


def states_along(actor: Actor, shown: Sequence[EncodedEpisode]) -> list[Leaves]:
    """For each episode, the flat state of the networks before each observation. Stacked frames are left out."""
    if not actor.policy.recurrent:
        return [[] for _ in shown]
    groups = (shown[start : start + _EPISODES_AT_ONCE] for start in range(0, len(shown), _EPISODES_AT_ONCE))
    return [states for group in groups for states in _side_by_side(actor, [each.leaves for each in group])]


def _side_by_side(actor: Actor, episodes: list[Leaves]) -> list[Leaves]:
    lengths = np.array([len(leaves[0]) for leaves in episodes])
    columns = [np.concatenate(pieces) for pieces in zip(*episodes)]
    starts, kept = lengths.cumsum() - lengths, len(tf.nest.flatten(actor.policy.initial_state(1)))
    state, history = actor.flat_state(None, _EPISODES_AT_ONCE), []
    for time in range(lengths.max()):
        history.append([leaf[: len(episodes)].copy() for leaf in state[:kept]])
        # Always as many rows, so that one trace serves all. An episode that is over repeats its last one.
        rows = np.resize(starts + np.minimum(time, lengths - 1), _EPISODES_AT_ONCE)
        _, state = actor.select_actions(Situation(Observed([column[rows] for column in columns], None), state))
    by_episode = [np.stack(leaves, axis=1) for leaves in zip(*history)]
    return [[leaf[index, :length] for leaf in by_episode] for index, length in enumerate(lengths)]
