"""Lets an actor watch demonstrations, for the state that its networks would have at each step."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rlphase.acting._actor import Actor, Situation
from rlphase.data._expert import Shown
from rlphase.envs._batched import Observed
from rlphase.spaces import Leaves

_EPISODES_AT_ONCE = 32


def states_along(actor: Actor, shown: Sequence[Shown]) -> list[Leaves]:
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
