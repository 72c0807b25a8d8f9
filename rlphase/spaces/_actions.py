"""Translates between the actions that an env takes and the flat vectors that an agent works on."""

import math
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._types import Nest, Space
from rlphase.spaces._masks import Masks
from rlphase.spaces._members import Structure, discrete_ranges, is_continuous, leaves_as_declared, one_hot

_NO_BOUND = 1e30
"""A bound beyond this counts as none, since some envs write infinity as the largest float."""
_LARGEST_WHOLE_FLOAT32 = 2**24


class _DiscretePart:
    """A leaf of an action space whose entries each take one of a few values. The agent counts those from 0.

    The methods are those of `Actions`, for this leaf's columns alone.
    """

    def __init__(self, space: Any) -> None:
        self._space = space
        self._batch_shape = (-1, *space.shape)
        self._start, sizes = discrete_ranges(space)
        self.sizes = sizes.ravel()
        self.size = sizes.size

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        values = self._start + actions.reshape(self._batch_shape).astype(np.int64)
        return values.astype(self._space.dtype, copy=False)

    def to_env_in_graph(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._start + tf.cast(tf.reshape(actions, self._batch_shape), tf.int64), self._space.dtype)

    def from_env(self, member: np.ndarray) -> np.ndarray:
        actions = (member.astype(np.int64) - self._start).reshape(-1, self.size)
        _refuse_outside((actions < 0) | (actions >= self.sizes), member, self._space)
        return actions

    def features(self, actions: tf.Tensor) -> tf.Tensor:
        if isinstance(self._space, spaces.MultiBinary):
            return tf.cast(actions, tf.float32)
        return one_hot(actions, self.sizes)


class _ContinuousPart:
    """A Box in an action space. The env gets `centre + radius * action`, clipped to the bounds.

    The methods are those of `Actions`, for this leaf's columns alone.
    """

    def __init__(self, space: Any, defaults: Defaults) -> None:
        self._space = space
        self._batch_shape = (-1, *space.shape)
        self._is_integer = space.dtype.kind != "f"
        self._low, self._high = _limits(space, np.float64)
        self.size = math.prod(space.shape)
        self.bounded = bool(np.all(_has_bounds(space)))
        start, end = _unit_range(space, defaults)
        self._centre = (end + start) / 2
        self._radius = (end - start) / 2
        self._divisor = np.where(self._radius > 0, self._radius, 1.0)
        self._exceeds_float32 = self._is_integer and np.abs([start, end]).max() > _LARGEST_WHOLE_FLOAT32

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(self._centre + self._radius * actions, self._low), self._high)
        if self._is_integer:
            values = np.rint(values)
        return values.reshape(self._batch_shape).astype(self._space.dtype)

    def to_env_in_graph(self, actions: tf.Tensor) -> tf.Tensor:
        dtype = np.float64 if self._space.dtype == np.float64 or self._exceeds_float32 else np.float32
        low, high = _limits(self._space, dtype)
        values = self._centre.astype(dtype) + self._radius.astype(dtype) * tf.cast(actions, dtype)
        values = tf.minimum(tf.maximum(values, low), high)
        if self._is_integer:
            values = tf.round(values)
        return tf.cast(tf.reshape(values, self._batch_shape), self._space.dtype)

    def from_env(self, member: np.ndarray) -> np.ndarray:
        values = member.reshape(-1, self.size)
        slack = 1e-5 * self._radius  # For rounding errors.
        _refuse_outside((values < self._low - slack) | (values > self._high + slack), member, self._space)
        return (values - self._centre) / self._divisor

    def features(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(actions, self._scaled_bound(self._low), self._scaled_bound(self._high))

    def _scaled_bound(self, bound: np.ndarray) -> np.ndarray:
        return np.clip((bound - self._centre) / self._divisor, -_NO_BOUND, _NO_BOUND).astype(np.float32)


_Part: TypeAlias = _ContinuousPart | _DiscretePart


def _unit_range(space: spaces.Box, defaults: Defaults) -> tuple[np.ndarray, np.ndarray]:
    """The values of each entry that an agent's -1 and 1 stand for, and so where its exploration starts.

    They are the bounds if there are two, and otherwise -1 and 1 themselves. If a single bound cuts into that range,
    the range moves beside the bound: from 10 to 12 for `Box(10, inf)`.
    """
    low, high = _limits(space, np.float64)
    has_low, has_high = _has_bounds(space)
    start = np.where(has_low & has_high, low, -1.0)
    end = np.where(has_low & has_high, high, 1.0)
    if not defaults.at_least(2):
        return start, end
    low_cuts = has_low & ~has_high & (low > -1)
    high_cuts = has_high & ~has_low & (high < 1)
    bound = np.select([low_cuts, high_cuts], [low, high], 0.0)
    width = 2 * np.maximum(1.0, np.abs(bound) / 10)
    start = np.select([low_cuts, high_cuts], [bound, bound - width], start)
    end = np.select([low_cuts, high_cuts], [bound + width, bound], end)
    return start, end


def _limits(space: spaces.Box, dtype: type[np.floating]) -> tuple[np.ndarray, np.ndarray]:
    """The flat bounds as floats. An integer bound that no float equals becomes the nearest float inside the Box."""
    low = space.low.ravel().astype(dtype)
    high = space.high.ravel().astype(dtype)
    if space.dtype.kind != "f":  # Python compares its floats and integers exactly.
        below = low.astype(object) < space.low.ravel().astype(object)
        above = high.astype(object) > space.high.ravel().astype(object)
        low[below] = np.nextafter(low[below], np.inf)
        high[above] = np.nextafter(high[above], -np.inf)
    return low, high


def _has_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Which entries have a lower bound, and which an upper one. The extremes of a wide integer dtype count as none."""
    low = space.low.ravel()
    high = space.high.ravel()
    if space.dtype.kind == "f":
        return low.astype(np.float64) > -_NO_BOUND, high.astype(np.float64) < _NO_BOUND
    extremes = np.iinfo(space.low.dtype.name)
    is_narrow = space.dtype.itemsize < 4
    return is_narrow | (low > extremes.min) | (low == 0), is_narrow | (high < extremes.max)


def _refuse_outside(outside: np.ndarray, member: np.ndarray, space: Space) -> None:
    if outside.any():
        raise ValueError(
            f"The action value {member.ravel()[outside.ravel()][0]} lies outside the space {space}. "
            "Clip actions to the bounds, as the env does."
        )


class Actions:
    """Translates between members of an action space and the agent's form of an action.

    The agent's form is one flat vector, or a scalar for a Discrete space. The continuous entries come first, scaled
    so that -1 and 1 are their bounds. The discrete entries follow, each counted from 0.

    Attributes:
        size: the number of entries.
        shape: that of one action in the agent's form, as `dtype` is its dtype.
        continuous_size: how many entries are continuous.
        sizes: how many values each discrete entry has.
        discrete: whether the space is a plain Discrete.
        continuous: whether all entries are continuous.
        bounded: whether all continuous entries have both bounds.
        masks: reads the action masks of the space.
        mask_size: the length of a mask; 0 if all entries are continuous.
    """

    def __init__(self, space: Space, defaults: Defaults | None = None) -> None:
        self.space = space
        self.structure = Structure(space, "action")
        if any(0 in leaf.shape for _, leaf in leaves_as_declared(space)):
            raise ValueError(f"The action space {space} has a part that holds nothing. Leave that part out.")
        leaves = [leaf.space for leaf in self.structure.leaves]
        self._parts = [
            _ContinuousPart(leaf, defaults or Defaults()) if is_continuous(leaf) else _DiscretePart(leaf)
            for leaf in leaves
        ]
        self._continuous_parts = [part for part in self._parts if isinstance(part, _ContinuousPart)]
        discrete_parts = [part for part in self._parts if isinstance(part, _DiscretePart)]

        ordered: list[_Part] = [*self._continuous_parts, *discrete_parts]
        self._columns: dict[_Part, slice] = {}
        """Where each part lies in the agent's form, from left to right."""
        self.size = 0
        for part in ordered:
            self._columns[part] = slice(self.size, self.size + part.size)
            self.size += part.size

        self.continuous_size = sum(part.size for part in self._continuous_parts)
        self.sizes = np.array([size for part in discrete_parts for size in part.sizes], np.int64)
        self.discrete = isinstance(space, spaces.Discrete)
        self.continuous = not discrete_parts
        self.bounded = all(part.bounded for part in self._continuous_parts)
        self.shape: tuple[int, ...] = () if self.discrete else (self.size,)
        self.dtype = np.float32 if self._continuous_parts else np.int32
        self.masks = Masks(space)
        self.mask_size = self.masks.size
        # A member of a Discrete space is a number, which `[0]` gives. One of a Box is an array even without axes.
        self._first_row = [0 if isinstance(leaf, spaces.Discrete) else (0, ...) for leaf in leaves]

    def bounds(self) -> list[list[float]] | None:
        """The lower and the upper bounds of all Boxes, as two flat lists; None if there is no Box."""
        boxes = [leaf.space for leaf in self.structure.leaves if isinstance(leaf.space, spaces.Box)]
        lows = [bound for box in boxes for bound in box.low.ravel().tolist()]
        highs = [bound for box in boxes for bound in box.high.ravel().tolist()]
        return [lows, highs] if boxes else None

    def _by_part(self, actions: Any) -> list[tuple[_Part, Any]]:
        """Each part, in the order of the leaves, with its columns of a batch of actions."""
        if len(self._parts) == 1:
            return [(self._parts[0], actions)]
        return [(part, actions[:, self._columns[part]]) for part in self._parts]

    def to_env(self, actions: np.ndarray) -> Nest:
        """Turns a batch in the agent's form into a batch of members of the space, in new arrays."""
        return self.structure.nest([part.to_env(columns) for part, columns in self._by_part(actions)])

    def first_to_env(self, actions: np.ndarray) -> Nest:
        """The member of the space that the first row of a batch stands for."""
        if self.discrete:  # The same result as below, in a tenth of the time.
            start = self.structure.leaves[0].space.start
            return type(start)(start + actions.item(0))
        parts = zip(self._by_part(actions), self._first_row)
        return self.structure.nest([part.to_env(columns)[first] for (part, columns), first in parts])

    def to_env_in_graph(self, actions: tf.Tensor) -> Nest:
        """`to_env` on tensors."""
        return self.structure.nest([part.to_env_in_graph(columns) for part, columns in self._by_part(actions)])

    def from_env(self, action: Nest, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Checks a member of the space, or a batch of that shape, and turns it into the agent's form."""
        members = dict(zip(self._parts, self.structure.split(action, batch)))
        actions = np.concatenate([part.from_env(members[part]) for part in self._columns], axis=1)
        return actions.reshape(batch + self.shape).astype(self.dtype)

    def features(self, actions: tf.Tensor) -> tf.Tensor:
        """Actions as a network's input, `[B, F]`: continuous entries clipped to their bounds, discrete ones one-hot."""
        return tf.concat([part.features(columns) for part, columns in self._by_part(actions)], axis=1)

    def clipped(self, actions: tf.Tensor) -> tf.Tensor:
        """The actions that the env received, still in the agent's form."""
        if not self.continuous_size:
            return actions
        continuous = [part.features(actions[:, self._columns[part]]) for part in self._continuous_parts]
        return tf.concat([*continuous, actions[:, self.continuous_size :]], axis=1)

    def sample(self, generator: np.random.Generator, rows: int, masks: np.ndarray | None = None) -> np.ndarray:
        """Random actions in the agent's form: uniform from -1 to 1, or over the legal values of a discrete entry."""
        if self.continuous:
            return generator.uniform(-1.0, 1.0, (rows, self.size)).astype(np.float32)
        if masks is not None:
            entries = np.split(masks, np.cumsum(self.sizes)[:-1], axis=1)
            actions = np.stack([_random_legal_value(generator, legal) for legal in entries], axis=1)
        elif self.discrete:
            actions = generator.integers(self.mask_size, size=rows)
        else:
            actions = generator.integers(self.sizes, size=(rows, len(self.sizes)))
        if self.continuous_size:
            actions = np.concatenate([generator.uniform(-1.0, 1.0, (rows, self.continuous_size)), actions], axis=1)
        return actions.reshape(rows, *self.shape).astype(self.dtype)


def _random_legal_value(generator: np.random.Generator, legal: np.ndarray) -> np.ndarray:
    """For each row of `legal`, the index of its k-th true entry, with k drawn uniformly."""
    legal_so_far = legal.cumsum(axis=1)
    k = generator.integers(legal_so_far[:, -1:])
    return (legal_so_far > k).argmax(axis=1)
