"""The one record that passes between envs, buffers, demonstrations and workers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlphase._types import Array
from rlphase.spaces import Leaves


class Transitions(NamedTuple):
    """N true steps, as flat `[N, ...]` arrays. The steps of one env are in the order they were taken.

    Attributes:
        env_ids: which env each step came from.
        first: whether a step does not continue its env's previous one.
        observations: an array for each leaf of the observation space, in its own dtype.
        masks: the legal actions, or None if the env gives no masks.
        states: the actor's state before it saw the observation, as a flat list.
        actions: discrete ones count from 0, and bounded continuous ones run from -1 to 1.
        rewards: float32.
        terminated: whether the task ended there. A time-out is no termination.
        next_observations: at the end of an episode, the final one.
        next_masks: the legal actions there.
        next_states: the actor's state after it saw the observation.
        random: whether exploration drew the action at random, in place of the policy's. None if it never did.
    """

    env_ids: Array
    first: Array
    observations: Leaves
    masks: Array | None
    states: Leaves
    actions: Array
    rewards: Array
    terminated: Array
    next_observations: Leaves
    next_masks: Array | None
    next_states: Leaves
    random: Array | None = None

    @property
    def size(self) -> int:
        """N, the number of steps."""
        return len(self.env_ids)

    def take(self, rows: slice | np.ndarray) -> "Transitions":
        """Some of the steps, by slice, indices or booleans."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            (rows,) = rows.nonzero()

        def of_array(array: np.ndarray) -> np.ndarray:
            return array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)  # Faster than indexing.

        def of(field: Any) -> Any:
            if field is None:
                return None
            return list(map(of_array, field)) if isinstance(field, list) else of_array(field)

        return Transitions(*map(of, self))

    @staticmethod
    def join(pieces: Sequence["Transitions"]) -> "Transitions":
        """One after the other. Where only some have masks, all actions are legal in the rest."""
        if len(pieces) == 1:
            return pieces[0]

        def joined(name: str, fields: tuple[Any, ...]) -> Any:
            if isinstance(fields[0], list):
                return [np.concatenate(leaves) for leaves in zip(*fields)]
            known = [field for field in fields if field is not None]
            if known and len(known) < len(fields):
                shape = known[0].shape[1:]
                absent = name != "random"  # A missing mask allows all, and a missing `random` marks none.
                known = [np.full((p.size, *shape), absent) if f is None else f for p, f in zip(pieces, fields)]
            return np.concatenate(known) if known else None

        return Transitions(*map(joined, Transitions._fields, zip(*pieces)))


def same_leaves(first: Leaves, second: Leaves) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(first, second))
