"""Actions as the env takes them, and in the agent's own form."""

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._types import Nest, Space
from rlphase.spaces._members import BadRow, Leaf, Structure, discrete_ranges, leaf_spaces, one_hot

_MOST_CHOICES = 256
"""An integer Box with more values for an entry is a range of amounts, which are rounded."""
_NO_BOUND = 1e30
"""Some envs write "no bound" as the largest float."""
_LARGEST_WHOLE_FLOAT32 = 2**24


class _Choices:
    """A leaf whose entries each take one of a few values. The agent counts them from 0."""

    def __init__(self, leaf: Leaf) -> None:
        self._space, self._shape = leaf.space, (-1, *leaf.space.shape)
        self._start, sizes = discrete_ranges(leaf.space)
        self.sizes, self.size = sizes.ravel(), sizes.size

    def to_env(self, own: np.ndarray) -> np.ndarray:
        return (self._start + own.reshape(self._shape).astype(np.int64)).astype(self._space.dtype, copy=False)

    def to_env_in_graph(self, own: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._start + tf.cast(tf.reshape(own, self._shape), tf.int64), self._space.dtype)

    def from_env(self, member: np.ndarray) -> np.ndarray:
        own = (member.astype(np.int64) - self._start).reshape(-1, self.size)
        _refuse_outside((own < 0) | (own >= self.sizes), member, self._space)
        return own

    def features(self, own: tf.Tensor) -> tf.Tensor:
        return tf.cast(own, tf.float32) if isinstance(self._space, spaces.MultiBinary) else one_hot(own, self.sizes)


class _Amounts:
    """A Box. For the agent, each bounded entry runs from -1 to 1, and one with a single bound has it at -1 or 1."""

    def __init__(self, leaf: Leaf, defaults: Defaults) -> None:
        space = self._space = leaf.space
        self._shape, self.size, self._whole = (-1, *space.shape), math.prod(space.shape), space.dtype.kind != "f"
        self._low, self._high = low, high = _limits(space, np.float64)
        has_low, has_high = _has_bounds(space)
        self.bounded = has_low & has_high
        start, end = np.where(self.bounded, low, -1.0), np.where(self.bounded, high, 1.0)
        cuts_low, cuts_high = has_low & ~has_high & (low > -1), has_high & ~has_low & (high < 1)
        if (cuts_low | cuts_high).any() and defaults.at_least(2):
            bound = np.where(cuts_low, low, np.where(cuts_high, high, 0.0))
            width = 2 * np.maximum(1.0, np.abs(bound) / 10)
            start = np.where(cuts_low, bound, np.where(cuts_high, bound - width, start))
            end = np.where(cuts_low, bound + width, np.where(cuts_high, bound, end))
        self._centre, self._radius = (end + start) / 2, (end - start) / 2
        self._divisor = np.where(self._radius > 0, self._radius, 1.0)
        self._is_large = self._whole and np.abs([start, end]).max() > _LARGEST_WHOLE_FLOAT32

    def to_env(self, own: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(self._centre + self._radius * own, self._low), self._high)
        return (np.rint(values) if self._whole else values).reshape(self._shape).astype(self._space.dtype)

    def to_env_in_graph(self, own: tf.Tensor) -> tf.Tensor:
        dtype = np.float64 if self._space.dtype == np.float64 or self._is_large else np.float32
        centre, radius = self._centre.astype(dtype), self._radius.astype(dtype)
        low, high = _limits(self._space, dtype)
        values = tf.minimum(tf.maximum(centre + radius * tf.cast(own, dtype), low), high)
        return tf.cast(tf.reshape(tf.round(values) if self._whole else values, self._shape), self._space.dtype)

    def from_env(self, member: np.ndarray) -> np.ndarray:
        flat, slack = member.reshape(-1, self.size), 1e-5 * self._radius
        _refuse_outside((flat < self._low - slack) | (flat > self._high + slack), member, self._space)
        return (flat - self._centre) / self._divisor

    def features(self, own: tf.Tensor) -> tf.Tensor:
        low, high = (
            np.clip((x - self._centre) / self._divisor, -_NO_BOUND, _NO_BOUND) for x in (self._low, self._high)
        )
        return tf.clip_by_value(own, low.astype(np.float32), high.astype(np.float32))


def _limits(space: spaces.Box, dtype: type[np.floating]) -> tuple[np.ndarray, np.ndarray]:
    """The flat bounds as floats. Where a float cannot hold a whole number, it is the nearest one inside the Box."""
    low, high = space.low.ravel().astype(dtype), space.high.ravel().astype(dtype)
    if space.dtype.kind != "f":  # Python compares its floats and integers exactly.
        below = low.astype(object) < space.low.ravel().astype(object)
        above = high.astype(object) > space.high.ravel().astype(object)
        low[below] = np.nextafter(low[below], np.inf)
        high[above] = np.nextafter(high[above], -np.inf)
    return low, high


def _has_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Which entries have a lower and an upper bound. The extremes of a wide dtype stand for none."""
    low, high = space.low.ravel(), space.high.ravel()
    if space.dtype.kind == "f":
        return low.astype(np.float64) > -_NO_BOUND, high.astype(np.float64) < _NO_BOUND
    extremes, is_narrow = np.iinfo(space.low.dtype.name), space.dtype.itemsize < 4
    return is_narrow | (low > extremes.min) | (low == 0), is_narrow | (high < extremes.max)


def _refuse_outside(outside: np.ndarray, member: np.ndarray, space: Space) -> None:
    if outside.any():
        raise ValueError(
            f"The action value {member.ravel()[outside.ravel()][0]} lies outside the space {space}. "
            "Clip actions to the bounds, as the env does."
        )


def _is_amount(space: Any) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    return space.dtype.kind == "f" or (space.high.astype(float) - space.low.astype(float)).max() >= _MOST_CHOICES


def has_discrete_part(space: Space) -> bool:
    """Whether a space has anything that a mask could rule out."""
    return not all(map(_is_amount, leaf_spaces(space)))


class Actions:
    """Translates between members of an action space and the agent's own form of an action.

    That form is one flat vector, or a scalar for a Discrete space: the amounts, and then the choices.

    Attributes:
        amounts: how many entries are amounts.
        sizes: how many values each choice has.
        mask_size: the length of a mask, with an entry for each value of each choice; 0 if there can be none.
    """

    def __init__(self, space: Space, defaults: Defaults | None = None) -> None:
        self.space, self.structure = space, Structure(space, "action")
        if any(0 in leaf.shape for leaf in leaf_spaces(space)):
            raise ValueError(f"The action space {space} has a part that holds nothing. Leave that part out.")
        self._parts = [
            _Amounts(leaf, defaults or Defaults()) if _is_amount(leaf.space) else _Choices(leaf)
            for leaf in self.structure.leaves
        ]
        amounts = [part for part in self._parts if isinstance(part, _Amounts)]
        chosen = [part for part in self._parts if isinstance(part, _Choices)]
        self._order: list[_Amounts | _Choices] = [*amounts, *chosen]
        ends = [0, *itertools.accumulate(part.size for part in self._order)]
        self._columns = dict(zip(self._order, map(slice, ends, ends[1:])))
        self.continuous_size, self.size = sum(part.size for part in amounts), ends[-1]
        self.sizes = np.array([size for part in chosen for size in part.sizes], np.int64)
        self.discrete, self.continuous = isinstance(space, spaces.Discrete), not chosen
        self.bounded = all(part.bounded.all() for part in amounts)
        self.shape: tuple[int, ...] = () if self.discrete else (self.size,)
        self.dtype = np.float32 if amounts else np.int32
        self.mask_size = int(self.sizes.sum())
        # A member of a Box is an array even if it has no axes, and one of a Discrete space is a number.
        self._first_rows = [
            (0, ...) if leaf.space.shape == () and not isinstance(leaf.space, spaces.Discrete) else 0
            for leaf in self.structure.leaves
        ]

    def bounds(self) -> list[list[float]] | None:
        boxes = [leaf.space for leaf in self.structure.leaves if isinstance(leaf.space, spaces.Box)]
        lows, highs = ([x for box in boxes for x in getattr(box, side).ravel().tolist()] for side in ("low", "high"))
        return [lows, highs] if boxes else None

    def _apart(self, actions: Any) -> list[Any]:
        if len(self._parts) == 1:
            return [actions]
        return [actions[:, self._columns[part]] for part in self._parts]

    def to_env(self, actions: np.ndarray) -> Nest:
        """A batch of members of the space, in new arrays."""
        return self.structure.nest([part.to_env(own) for part, own in zip(self._parts, self._apart(actions))])

    def first_to_env(self, actions: np.ndarray) -> Nest:
        """The member that the first row stands for."""
        if isinstance(self.space, spaces.Discrete):  # The same, in a tenth of the time.
            return type(self.space.start)(self.space.start + actions.item(0))
        parts = zip(self._parts, self._apart(actions), self._first_rows)
        return self.structure.nest([part.to_env(own)[first] for part, own, first in parts])

    def to_env_in_graph(self, actions: tf.Tensor) -> Nest:
        """`to_env` on tensors."""
        return self.structure.nest([part.to_env_in_graph(own) for part, own in zip(self._parts, self._apart(actions))])

    def from_env(self, action: Nest, batch: tuple[int, ...] = ()) -> np.ndarray:
        """The checked inverse of `to_env`."""
        members = dict(zip(self._parts, self.structure.split(action, batch)))
        own = np.concatenate([part.from_env(members[part]) for part in self._order], axis=1)
        return own.reshape(batch + self.shape).astype(self.dtype)

    def features(self, actions: tf.Tensor) -> tf.Tensor:
        """What a network sees of the actions that the env received, `[B, F]`: amounts clipped, and choices one-hot."""
        return tf.concat([part.features(own) for part, own in zip(self._parts, self._apart(actions))], axis=1)

    def clipped(self, actions: tf.Tensor) -> tf.Tensor:
        """The actions that the env received, still in the agent's form."""
        if not self.continuous_size:
            return actions
        amounts = [part.features(actions[:, self._columns[part]]) for part in self._order if isinstance(part, _Amounts)]
        return tf.concat([*amounts, actions[:, self.continuous_size :]], axis=1)

    def sample(self, generator: np.random.Generator, rows: int, masks: np.ndarray | None = None) -> np.ndarray:
        """Uniform draws: of amounts from -1 to 1, and of legal choices."""
        if self.continuous:
            return generator.uniform(-1.0, 1.0, (rows, self.size)).astype(np.float32)
        if masks is not None:
            legal = np.split(masks, np.cumsum(self.sizes)[:-1], axis=1)
            counts = [part.cumsum(axis=1) for part in legal]
            chosen = np.stack([(count > generator.integers(count[:, -1:])).argmax(axis=1) for count in counts], axis=1)
        elif self.discrete:
            chosen = generator.integers(self.mask_size, size=rows)
        else:
            chosen = generator.integers(self.sizes, size=(rows, len(self.sizes)))
        if self.continuous_size:
            chosen = np.concatenate([generator.uniform(-1.0, 1.0, (rows, self.continuous_size)), chosen], axis=1)
        return chosen.reshape(rows, *self.shape).astype(self.dtype)

    def by_rows(self, masks: Nest, rows: int) -> Nest:
        """A user's batch of masks with the rows along the first axis. It may be a tuple with a mask for each row."""
        parts = _parts_of(masks)
        if all(part.ndim == 1 for part in parts):
            return np.concatenate(parts)
        if any(part.shape[:1] != (rows,) for part in parts):
            raise ValueError(
                f"The action masks have the shapes {[part.shape for part in parts]}, but there are {rows} "
                f"observations. Pass one array of shape ({rows}, {self.mask_size})."
            )
        return masks

    def as_masks(self, masks: Nest, rows: int) -> np.ndarray:
        """Checked copies of `rows` masks, as `[rows, mask_size]`. A nest holds a part for each choice."""
        if not self.mask_size:
            raise ValueError(f"Action masks need Discrete, MultiDiscrete or MultiBinary actions, not {self.space}.")
        parts = _parts_of(masks)
        if (found := sum(part.size for part in parts)) != rows * self.mask_size:
            raise ValueError(
                f"The action mask has {found / rows:g} entries, but {self.space} needs {self.mask_size}: "
                "one for each choice, true where it is legal."
            )
        flat = np.concatenate([part.reshape(rows, -1) for part in parts], axis=1)
        if flat.dtype == bool:
            return flat
        legal = flat == 1
        if not (plain := (legal | (flat == 0)).all(axis=1)).all():
            row = int(plain.argmin())
            raise BadRow(
                f"The action mask {flat[row]} is no mask: each entry must be 1 or True where the action is legal, and "
                "0 or False elsewhere. Convert a mask for logits with `mask == 0`, and indices with `np.isin`.",
                row,
            )
        return legal

    def check_playable(self, masks: np.ndarray) -> None:
        playable = np.logical_or.reduceat(masks, np.cumsum(self.sizes) - self.sizes, axis=1).all(axis=1)
        if not playable.all():
            row = int(playable.argmin())
            raise BadRow(
                f"The action mask {masks[row].astype(int)} leaves no legal action, but the episode goes on. "
                "End the episode there, or allow at least one action.",
                row,
            )


def _parts_of(masks: Nest) -> list[np.ndarray]:
    if isinstance(masks, dict):
        masks = tuple(masks[key] for key in sorted(masks))
    if isinstance(masks, tuple) or (isinstance(masks, list) and len({np.size(part) for part in masks}) > 1):
        return [array for part in masks if part is not None for array in _parts_of(part)]  # A Box's part is None.
    return [np.asarray(masks)]
