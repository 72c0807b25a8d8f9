"""The forms in which a network can take its inputs, and example inputs in each of them.

Every network takes an observation. A critic or a discriminator also takes a second input: the action, or the next
observation.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._storage import _format
from rlphase._types import Nest
from rlphase.spaces import Actions, Observations
from rlphase.spaces._members import discrete_ranges
from rlphase.spaces._observations import Scale, Shape

ROWS = 6
"""The batch size of example inputs."""
ACTION = -1
"""Stands for the action among the indices of the observation's leaves."""

Keys: TypeAlias = tuple[int | str | None, int | str]


@dataclasses.dataclass(frozen=True)
class Form:
    """How one network takes its inputs. By default discrete ones are one-hot, and two vectors are joined into one.

    Attributes:
        ids: the leaves that come as ids, by index, each with its shape after the batch axis.
        keys: the places of the observation and of the second input: two indices for a tuple, or two names for a
            dict. With None as the first, the observation's own entries are in the dict.
        embeds_first: the network's first layer is an Embedding, and the two inputs are joined after it.
    """

    ids: Mapping[int, Shape] = dataclasses.field(default_factory=dict)
    keys: Keys | None = None
    embeds_first: bool = False

    def arrange(self, features: Nest, second: Nest, actions: Actions | None) -> Nest:
        """A network's whole input, from the features of an observation and those of the second input."""
        if actions is not None and ACTION in self.ids:
            second = tf.reshape(_ids_of(second, actions.sizes), [-1, *self.ids[ACTION]])
        if self.keys is None:
            if _are_vectors(features, second):
                return tf.concat([features, tf.cast(second, features.dtype)], axis=1)
            return features, second
        first_key, second_key = self.keys
        if first_key is None:
            return {**features, second_key: second}
        placed = {first_key: features, second_key: second}
        return (placed[0], placed[1]) if isinstance(first_key, int) else placed

    def as_data(self) -> _format.Form:
        """The form as a checkpoint keeps it, which is also what JSON reads back."""
        ids: Any = [[index, list(map(int, shape))] for index, shape in sorted(self.ids.items())]
        keys: Any = None if self.keys is None else list(self.keys)
        return {"ids": ids, "keys": keys, "embeds_first": self.embeds_first}

    @classmethod
    def from_data(cls, data: _format.Form) -> Self:
        keys = None if data["keys"] is None else (data["keys"][0], data["keys"][1])
        return cls({index: tuple(shape) for index, shape in data["ids"]}, keys, data["embeds_first"])


def _are_vectors(*parts: Nest) -> bool:
    return all(tf.is_tensor(part) and part.shape.rank == 2 and part.dtype.is_floating for part in parts)


def _ids_of(one_hots: tf.Tensor, sizes: np.ndarray) -> tf.Tensor:
    """Ids `[B, entries]` from joined one-hots, in a graph whose size does not grow with the entries."""
    entries = np.repeat(np.arange(sizes.size), sizes)
    values = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    chosen = tf.transpose(tf.cast(one_hots, tf.int32) * values)
    return tf.transpose(tf.math.unsorted_segment_sum(chosen, entries, sizes.size))


class DiscreteInput(NamedTuple):
    """A Discrete or MultiDiscrete leaf of the observation, or such an action.

    Attributes:
        sizes: how many values each entry has.
        shape: the shape of its ids, after the batch axis.
        width: the width of its one-hot vectors, joined.
    """

    name: str
    sizes: np.ndarray
    shape: Shape
    width: int


def _discrete_input(name: str, space: spaces.Discrete | spaces.MultiDiscrete, frames: int) -> DiscreteInput:
    sizes = discrete_ranges(space)[1]
    shape = sizes.shape
    if frames > 1:
        shape = (*shape[:-1], frames * shape[-1]) if shape else (frames,)
    return DiscreteInput(name, sizes.ravel(), shape, frames * int(sizes.sum()))


class Examples:
    """`ROWS` plausible inputs to build and audit a network on.

    Args:
        actions: for a network whose second input is the action.
        next_observations: whether its second input is the next observation.
        scale: normalises each Box.
        frames: how many are stacked.

    Attributes:
        second_input: "action", "next_observation" or None.
        discrete: the inputs that could come as ids, by index.
        joined_by_default: whether the default form joins the observation and the second input into one vector.
    """

    def __init__(
        self,
        observations: Observations,
        actions: Actions | None = None,
        *,
        next_observations: bool = False,
        scale: Scale | None = None,
        frames: int = 1,
    ) -> None:
        self.observations = observations
        self._actions = actions
        self._scale = scale
        self._frames = frames
        self.second_input = "next_observation" if next_observations else None if actions is None else "action"
        leaves = observations.sample(np.random.default_rng(0), ROWS * frames)
        self.leaves = [leaf.reshape(ROWS, frames, *leaf.shape[1:]) if frames > 1 else leaf for leaf in leaves]
        self._action_rows = np.zeros(ROWS) if actions is None else actions.sample(np.random.default_rng(0), ROWS)
        self.discrete = {
            index: _discrete_input(leaf.name, leaf.space, frames)
            for index, leaf in enumerate(observations.leaves)
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
        }
        if actions is not None and isinstance(actions.space, spaces.Discrete | spaces.MultiDiscrete):
            self.discrete[ACTION] = _discrete_input("action", actions.space, 1)
        first = observations.leaves[0]
        is_vector = not first.path and not (isinstance(first.space, spaces.Box) and len(first.space.shape) > 1)
        self.joined_by_default = self.second_input is not None and is_vector

    def inputs(self, form: Form) -> Nest:
        return self._inputs(form, self.leaves, [leaf[::-1] for leaf in self.leaves], self._action_rows)

    def by_index(self, form: Form, inputs: Nest) -> dict[int, tf.Tensor]:
        """The tensor of each leaf and of the second input among `inputs`. There are none if they have been joined."""
        if self.second_input is None:
            return dict(enumerate(self.observations.pick(inputs)))
        if tf.is_tensor(inputs):
            return {}
        first_key, second_key = form.keys or (0, 1)
        leaves = self.observations.pick(inputs if first_key is None else inputs[first_key])
        return dict(enumerate(leaves)) | {ACTION: inputs[second_key]}

    def varying(self, form: Form, varied: int, ids: np.ndarray) -> Nest:
        """Inputs whose rows differ only in the discrete input `varied`, which is `ids`. Other discrete ones are 0."""
        leaves = [np.repeat(leaf[:1], ROWS, axis=0) for leaf in self.leaves]
        actions = np.repeat(self._action_rows[:1], ROWS, axis=0)
        for index, discrete in self.discrete.items():
            own = ids if index == varied else np.zeros((ROWS, discrete.sizes.size), int)
            if index == ACTION:
                actions[...] = own.reshape(actions.shape)
            else:
                space = self.observations.spaces[index]
                frame_axis = (1,) if self._frames > 1 else ()
                leaves[index][...] = discrete_ranges(space)[0] + own.reshape(ROWS, *frame_axis, *space.shape)
        return self._inputs(form, leaves, leaves, actions)

    def _inputs(self, form: Form, leaves: list[np.ndarray], next_leaves: list[np.ndarray], actions: np.ndarray) -> Nest:
        features = self._features(form, leaves)
        if self._actions is not None:
            return form.arrange(features, self._actions.features(tf.constant(actions)), self._actions)
        return form.arrange(features, self._features(form, next_leaves), None) if self.second_input else features

    def _features(self, form: Form, leaves: list[np.ndarray]) -> Nest:
        tensors = [tf.constant(leaf) for leaf in leaves]
        return self.observations.nest(self.observations.features(tensors, self._scale, form.ids, self._frames))
