"""The forms in which a network can take its inputs, and example inputs in each of them."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._types import Nest
from rlphase.spaces import Actions, Observations
from rlphase.spaces._members import discrete_ranges
from rlphase.spaces._observations import Scale, Shape

ROWS = 6
ACTION = -1
"""Stands for the action among the indices of the observation's leaves."""

Keys: TypeAlias = tuple[int, int] | tuple[str | None, str]


@dataclasses.dataclass(frozen=True)
class Form:
    """How one network takes its inputs. By default choices are one-hot, and flat parts of a step are joined.

    Attributes:
        ids: the leaves that come as ids, by index, each with its shape after the batch axis.
        keys: the places of the observation and of what comes beside it, in a tuple or a dict. With None as the
            first, the observation's own entries are in the dict.
        embeds_first: the network's first layer is an Embedding, and the two are joined after it.
    """

    ids: Mapping[int, Shape] = dataclasses.field(default_factory=dict)
    keys: Keys | None = None
    embeds_first: bool = False

    def arrange(self, features: Nest, beside: Nest, actions: Actions | None) -> Nest:
        """One input, of an observation's features and those of its action or of the next observation."""
        if actions is not None and ACTION in self.ids:
            beside = tf.reshape(_ids_of(beside, actions.sizes), [-1, *self.ids[ACTION]])
        if self.keys is None:
            return tf.concat([features, beside], axis=1) if _is_flat(features, beside) else (features, beside)
        first, second = self.keys
        if first is None:
            return {**features, second: beside}
        placed = {first: features, second: beside}
        return (placed[0], placed[1]) if isinstance(first, int) else placed


def _is_flat(*parts: Nest) -> bool:
    return all(tf.is_tensor(part) and part.shape.rank == 2 and part.dtype.is_floating for part in parts)


def _ids_of(one_hots: tf.Tensor, sizes: np.ndarray) -> tf.Tensor:
    entries = np.repeat(np.arange(sizes.size), sizes)
    values = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    chosen = tf.transpose(tf.cast(one_hots, tf.int32) * values)
    return tf.transpose(tf.math.unsorted_segment_sum(chosen, entries, sizes.size))


@dataclasses.dataclass(frozen=True)
class Choice:
    """A Discrete or MultiDiscrete part of the inputs.

    Attributes:
        sizes: how many values each entry has.
        shape: that of its ids, after the batch axis.
        width: that of its one-hot vectors, joined.
    """

    name: str
    sizes: np.ndarray
    shape: Shape
    width: int


class Examples:
    """`ROWS` plausible inputs to build and audit a network on.

    Args:
        actions: for a network that takes an action beside each observation.
        following: whether it takes the next observation there.
        scale: normalises each Box.
        frames: how many are stacked.

    Attributes:
        choices: the parts that could come as ids, by index.
        joins: whether the default form joins the observation and what is beside it into one vector.
    """

    def __init__(
        self,
        observations: Observations,
        actions: Actions | None = None,
        *,
        following: bool = False,
        scale: Scale | None = None,
        frames: int = 1,
    ) -> None:
        self.observations, self.following = observations, following
        self.has_beside = following or actions is not None
        self._actions, self._scale, self._frames = actions, scale, frames
        leaves = observations.sample(np.random.default_rng(0), ROWS * frames)
        self.leaves = [leaf.reshape(ROWS, frames, *leaf.shape[1:]) if frames > 1 else leaf for leaf in leaves]
        self._chosen = np.zeros(ROWS) if actions is None else actions.sample(np.random.default_rng(0), ROWS)
        parts = [(index, leaf.name, leaf.space, frames) for index, leaf in enumerate(observations.leaves)]
        if actions is not None:
            parts.append((ACTION, "action", actions.space, 1))
        self.choices = {
            index: _choice(name, space, count)
            for index, name, space, count in parts
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        }
        first = observations.leaves[0]
        is_table = isinstance(first.space, spaces.Box) and len(first.space.shape) > 1
        self.joins = self.has_beside and not first.path and not is_table

    def inputs(self, form: Form) -> Nest:
        return self._inputs(form, self.leaves, [leaf[::-1] for leaf in self.leaves], self._chosen)

    def parts(self, form: Form, inputs: Nest) -> dict[int, tf.Tensor]:
        """The tensors among `inputs`, by index. There are none if they have been joined."""
        if not self.has_beside:
            return dict(enumerate(self.observations.pick(inputs)))
        if tf.is_tensor(inputs):
            return {}
        first, second = form.keys or (0, 1)
        leaves = self.observations.pick(inputs if first is None else inputs[first])
        return dict(enumerate(leaves)) | {ACTION: inputs[second]}

    def varying(self, form: Form, varied: int, ids: np.ndarray) -> Nest:
        """Inputs whose rows differ in one choice alone, which takes `ids` `[ROWS, entries]`. Other choices are 0."""
        leaves = [np.repeat(leaf[:1], ROWS, axis=0) for leaf in self.leaves]
        chosen = np.repeat(self._chosen[:1], ROWS, axis=0)
        for index, choice in self.choices.items():
            own = ids if index == varied else np.zeros((ROWS, choice.sizes.size), int)
            if index == ACTION:
                chosen[...] = own.reshape(chosen.shape)
            else:
                space = self.observations.spaces[index]
                frame_axis = (1,) if self._frames > 1 else ()
                leaves[index][...] = discrete_ranges(space)[0] + own.reshape(ROWS, *frame_axis, *space.shape)
        return self._inputs(form, leaves, leaves, chosen)

    def _inputs(self, form: Form, leaves: list[np.ndarray], following: list[np.ndarray], chosen: np.ndarray) -> Nest:
        features = self._features(form, leaves)
        if self._actions is not None:
            return form.arrange(features, self._actions.features(tf.constant(chosen)), self._actions)
        return form.arrange(features, self._features(form, following), None) if self.following else features

    def _features(self, form: Form, leaves: list[np.ndarray]) -> Nest:
        tensors = [tf.constant(leaf) for leaf in leaves]
        return self.observations.nest(self.observations.features(tensors, self._scale, form.ids, self._frames))


def _choice(name: str, space: spaces.Discrete | spaces.MultiDiscrete, frames: int) -> Choice:
    sizes = discrete_ranges(space)[1]
    shape = sizes.shape
    if frames > 1:
        shape = (*shape[:-1], frames * shape[-1]) if shape else (frames,)
    return Choice(name, sizes.ravel(), shape, frames * int(sizes.sum()))
