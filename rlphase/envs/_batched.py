"""Turns what envs show into batches with a row for each env, and batches of actions into what envs take."""

import abc
import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlphase._types import Nest, Space
from rlphase.spaces import MASK, Actions, Observations
from rlphase.spaces._masks import Masks
from rlphase.spaces._members import RowError


class Observed(NamedTuple):
    """A batch of observations, as an `[N, ...]` array for each leaf of their space, and their action masks if any."""

    leaves: list[np.ndarray]
    masks: np.ndarray | None

    def with_rows(self, rows: Sequence[int] | np.ndarray, new: "Observed") -> "Observed":
        """A copy with `new` in some rows. Where only one of the two has masks, the other allows every action."""
        leaves = [leaf.copy() for leaf in self.leaves]
        for leaf, new_leaf in zip(leaves, new.leaves):
            leaf[rows] = new_leaf
        if self.masks is not None:
            masks = self.masks.copy()
        elif new.masks is not None:
            masks = np.ones((len(leaves[0]), new.masks.shape[1]), bool)
        else:
            return Observed(leaves, None)
        masks[rows] = True if new.masks is None else new.masks
        return Observed(leaves, masks)

    def take(self, rows: np.ndarray) -> "Observed":
        """Some of the rows."""
        return Observed([leaf[rows] for leaf in self.leaves], None if self.masks is None else self.masks[rows])

    @staticmethod
    def join(pieces: Sequence["Observed"]) -> "Observed":
        """Batches of one row each, as one batch. Where only some have a mask, the others allow every action."""
        leaves = [np.concatenate(rows) for rows in zip(*(piece.leaves for piece in pieces))]
        example = next((piece.masks for piece in pieces if piece.masks is not None), None)
        if example is None:
            return Observed(leaves, None)
        masks = [np.ones_like(example) if piece.masks is None else piece.masks for piece in pieces]
        return Observed(leaves, np.concatenate(masks))


def observed(observations: Observations, actions: Actions, observation: Nest, mask: Any) -> Observed:
    """Checks one observation, and gives it as a batch. A mask that is given comes before one in the observation."""
    return ArrayCodec(observations, actions).read_one(observation, mask)


def observed_batch(observations: Observations, actions: Actions, batch: Nest, masks: Any) -> Observed:
    """Checks a user's batch of observations. Masks that are given come before those in the observations."""
    picked = observations.pick(batch)
    if all(np.shape(value) == space.shape for value, space in zip(picked, observations.spaces)):
        raise ValueError(
            "This takes a batch of observations, but got a single one. Give it a batch axis, as in "
            "`observation[None]`, or call `act`."
        )
    rows = len(np.atleast_1d(picked[0]))
    if masks is None and observations.has_mask:
        masks = batch.get(MASK)
    if masks is not None:
        masks = actions.masks.read_batch(masks, rows)
        actions.masks.check_playable(masks)
    return Observed(observations.split(batch, (rows,)), masks)


class Codec(abc.ABC):
    """Translates between envs and the code that drives them. It always copies, so an env may reuse its arrays."""

    @abc.abstractmethod
    def read_one(self, observation: Nest, mask: Any) -> Observed:
        """One env's observation and mask, as a batch of one row."""

    @abc.abstractmethod
    def read_batch(self, batch: Nest, masks: Any, count: int) -> Observed:
        """The observations of a vector env. Its masks are None, one batch, or a list with a mask or None for each."""

    @abc.abstractmethod
    def playable(self, now: Observed, waiting: np.ndarray | None) -> Observed:
        """Requires a legal action in each row. The rows that are `waiting` get masks that allow all."""

    @abc.abstractmethod
    def action(self, actions: Any) -> Nest:
        """The first of some actions, as an env takes it."""

    @abc.abstractmethod
    def action_batch(self, actions: Any) -> Nest:
        """All of some actions, as a vector env takes them."""


class ArrayCodec(Codec):
    """For an agent's actor: observations and masks are checked arrays, and actions are in the agent's form.

    Args:
        env_action_space: the env's, which may declare the keys of a Dict in another order than the agent's does.
    """

    def __init__(self, observations: Observations, actions: Actions, env_action_space: Space | None = None) -> None:
        self._observations = observations
        self._actions = actions
        self._masks = actions.masks if env_action_space is None else Masks(env_action_space)

    def read_one(self, observation: Nest, mask: Any) -> Observed:
        leaves = [leaf[None] for leaf in self._observations.split(observation)]
        if mask is None and self._observations.has_mask:
            if MASK not in observation:
                raise ValueError(f"There is no observation[{MASK!r}], which the observation space has.")
            mask = observation[MASK]
        return Observed(leaves, None if mask is None else self._masks.read(mask, 1))

    def read_batch(self, batch: Nest, masks: Any, count: int) -> Observed:
        leaves = self._observations.split(batch, (count,))
        if masks is not None and not isinstance(masks, list):
            return Observed(leaves, self._masks.read(masks, count))
        checked = self._masks.read(batch[MASK], count) if self._observations.has_mask else None
        for row, mask in enumerate(masks or ()):
            if mask is not None:
                if checked is None:
                    checked = np.ones((count, self._masks.size), bool)
                with errors_in_row(row):
                    checked[row] = self._masks.read(mask, 1)
        return Observed(leaves, checked)

    def playable(self, now: Observed, waiting: np.ndarray | None) -> Observed:
        if now.masks is None:
            return now
        masks = now.masks if waiting is None else now.masks | waiting[:, None]
        self._masks.check_playable(masks)
        return Observed(now.leaves, masks)

    def action(self, actions: np.ndarray) -> Nest:
        return self._actions.first_to_env(actions)

    def action_batch(self, actions: np.ndarray) -> Nest:
        return self._actions.to_env(actions)


class MemberCodec(Codec):
    """For any code that acts, in any space: observations, masks and actions stay as the env has them, unchecked.

    A batch has a single leaf, whose entries are whole observations. Its masks are such an array too, with None where
    there is no mask beside the observation. Actions are a list.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._observation_space = observation_space
        self._action_space = action_space

    def read_one(self, observation: Nest, mask: Any) -> Observed:
        return Observed([_objects([copy.deepcopy(observation)])], _objects([copy.deepcopy(mask)]))

    def read_batch(self, batch: Nest, masks: Any, count: int) -> Observed:
        members = [copy_member(self._observation_space, batch, row) for row in range(count)]
        if masks is None:
            masks = [None] * count
        return Observed([_objects(members)], _objects(copy.deepcopy(list(masks))))

    def playable(self, now: Observed, waiting: np.ndarray | None) -> Observed:
        return now

    def action(self, actions: Sequence[Nest]) -> Nest:
        return copy.deepcopy(actions[0])

    def action_batch(self, actions: Sequence[Nest]) -> Nest:
        empty: Any = create_empty_array(self._action_space, len(actions))
        return concatenate(self._action_space, actions, empty)


def _objects(items: list[Any]) -> np.ndarray:
    """An array with one entry for each item, even if the items are arrays."""
    return np.fromiter(items, object, len(items))


def copy_member(space: Space, member: Nest, row: int | None = None) -> Nest:
    """Copies a member, or one row of a batch, into the very nest of its space: an env may give lists for tuples."""
    if isinstance(space, spaces.Dict):
        return {key: copy_member(part, member[key], row) for key, part in space.spaces.items() if key in member}
    if isinstance(space, spaces.Tuple):
        return tuple(copy_member(part, entry, row) for part, entry in zip(space.spaces, member))
    return copy.deepcopy(member if row is None else member[row])


@contextlib.contextmanager
def errors_in_row(row: int) -> Iterator[None]:
    """Attributes a ValueError inside the block to one row of a batch."""
    try:
        yield
    except ValueError as error:
        raise RowError(str(error), row) from None
