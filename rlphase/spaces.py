"""Translates between Gymnasium's spaces and the arrays that agents work on."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces

__all__: list[str] = []

MASK = "action_mask"
_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

Leaves: TypeAlias = Sequence[Any]
"""An observation, or a batch of them, as one array for each leaf of its space."""


def refuse_old_gym(thing: Any) -> None:
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(thing).__mro__):
        raise TypeError(
            f"{type(thing).__name__} comes from the old `gym` package, and rlphase needs Gymnasium. "
            "Use `import gymnasium as gym`, or convert the env with the `shimmy` package."
        )


def describe(space: Any) -> str:
    """What an agent's networks depend on in a space, in words that do not change between releases."""
    if isinstance(space, spaces.Dict):
        return "Dict(" + ", ".join(f"{key}: {describe(space[key])}" for key in sorted(space.spaces)) + ")"
    if isinstance(space, spaces.Tuple):
        return "Tuple(" + ", ".join(map(describe, space.spaces)) + ")"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})"
    if isinstance(space, spaces.MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()}, start={space.start.tolist()})"
    return f"{type(space).__name__}({space.shape}, {space.dtype})"


def _walk(space: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            if (*path, key) != (MASK,):
                yield from _walk(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, entry in enumerate(space.spaces):
            yield from _walk(entry, (*path, index))
    elif isinstance(space, _LEAF_SPACES):
        yield path, space
    else:
        refuse_old_gym(space)
        raise TypeError(
            f"Observations must be Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
            f"those; got {space!r}. Pass `env.observation_space`, after converting it with a wrapper "
            "such as gymnasium.wrappers.TransformObservation."
        )


def _choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each entry of a space that is no Box."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start, np.int64), np.asarray(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    return np.zeros(space.shape, np.int64), np.full(space.shape, 2)


def _one_hot(indices: tf.Tensor, sizes: np.ndarray) -> tf.Tensor:
    columns = tf.unstack(tf.reshape(indices, [-1, sizes.size]), axis=1)
    return tf.concat([tf.one_hot(column, int(size)) for column, size in zip(columns, sizes.flat)], axis=1)


def _as_member(name: str, value: Any, space: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Copies `value` into the space's dtype, checking all but the bounds of a Box."""
    array = np.asarray(value)
    if array.shape != batch + space.shape or array.dtype.kind not in "biuf":
        raise ValueError(
            f"The {name} has shape {array.shape} and dtype {array.dtype}, but the space {describe(space)} "
            f"needs numbers of shape {batch + space.shape}. Check that it comes from the agent's env."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(
            f"The {name} holds NaN or infinity: {array}. Mend its source, or replace such values with a "
            "wrapper such as gymnasium.wrappers.TransformObservation."
        )
    if isinstance(space, spaces.Box):
        member = array.astype(space.dtype)
        if array.dtype == member.dtype or member.dtype.kind == "f" or np.array_equal(member, array):
            return member
    else:
        start, sizes = _choices(space)
        if ((array >= start) & (array < start + sizes) & (array % 1 == 0)).all():
            return array.astype(space.dtype)
    raise ValueError(f"The {name} {array} lies outside the space {describe(space)}. Check its source.")


class Observations:
    """Splits observations into leaves, and turns leaves into the features that a network sees."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self._entries = [
            (path, leaf, "observation" + "".join(f"[{key!r}]" for key in path)) for path, leaf in _walk(space)
        ]
        if not self._entries:
            raise ValueError(f"The observation space {space} holds nothing to observe.")
        self.leaves = [leaf for _, leaf, _ in self._entries]
        self.has_mask = isinstance(space, spaces.Dict) and MASK in space.spaces

    def pick(self, observation: Any) -> list[Any]:
        """The leaves of an observation, unchecked."""
        leaves = []
        for path, _, name in self._entries:
            value = observation
            try:
                for key in path:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                raise ValueError(f"There is no {name}, which {describe(self.space)} has.") from None
            leaves.append(value)
        return leaves

    def split(self, observation: Any, batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """Checked copies of the leaves of an observation, or of a batch of them."""
        return [
            _as_member(name, value, leaf, batch)
            for value, (_, leaf, name) in zip(self.pick(observation), self._entries)
        ]

    def nest(self, leaves: Leaves) -> Any:
        """The inverse of `pick`."""
        queue = iter(leaves)

        def build(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                keys = sorted(key for key in space.spaces if key != MASK or space is not self.space)
                return {key: build(space[key]) for key in keys}
            return tuple(map(build, space.spaces)) if isinstance(space, spaces.Tuple) else next(queue)

        return build(self.space)

    def features(self, leaves: Leaves, scale: Callable[[int, tf.Tensor], tf.Tensor] | None = None) -> list:
        """Float32 tensors `[B, ...]`. `scale(index, values)` normalises each Box."""
        features = []
        for index, (leaf, space) in enumerate(zip(leaves, self.leaves)):
            if isinstance(space, spaces.Box):
                values = tf.cast(leaf, tf.float32)
                values = values if scale is None else scale(index, values)
                features.append(values if space.shape else values[:, None])
            elif isinstance(space, spaces.MultiBinary):
                features.append(tf.reshape(tf.cast(leaf, tf.float32), [-1, math.prod(space.shape)]))
            else:
                start, sizes = _choices(space)
                features.append(_one_hot(tf.cast(leaf, tf.int64) - start, sizes))
        return features

    def sample(self, generator: np.random.Generator, rows: int) -> list[np.ndarray]:
        """Leaves of plausible observations, drawn without touching the space's own generator."""
        leaves = []
        for space in self.leaves:
            shape = (rows, *space.shape)
            if not isinstance(space, spaces.Box):
                start, sizes = _choices(space)
                values = start + generator.integers(sizes, size=shape)
            elif space.dtype.kind == "f":
                values = np.clip(generator.normal(size=shape), space.low, space.high)
            else:
                values = generator.integers(space.low.astype(int), space.high.astype(int), shape, endpoint=True)
            leaves.append(values.astype(space.dtype))
        return leaves


class Actions:
    """Translates between members of an action space and the agent's own form of an action.

    That form is flat. Choices count from 0, and each bounded entry of a Box runs from -1 to 1.
    """

    def __init__(self, space: Any) -> None:
        refuse_old_gym(space)
        if not isinstance(space, _LEAF_SPACES) or (isinstance(space, spaces.Box) and space.dtype.kind != "f"):
            raise TypeError(
                f"Actions must be Discrete, MultiDiscrete, MultiBinary or a Box of floats; got {space!r}. "
                "Pass `env.action_space`, after converting it with gymnasium.wrappers.TransformAction."
            )
        self.space: Any = space
        self.continuous = isinstance(space, spaces.Box)
        self.shape: tuple[int, ...] = () if isinstance(space, spaces.Discrete) else (math.prod(space.shape or ()),)
        self.dtype = np.float32 if self.continuous else np.int32
        self.mask_size = 0
        if isinstance(space, spaces.Box):
            low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
            # Some envs write "no bound" as the largest float.
            self.bounded = np.maximum(np.abs(low), np.abs(high)) < 1e30
            low, high = np.where(self.bounded, low, -1.0), np.where(self.bounded, high, 1.0)
            self._centre, self._radius = (high + low) / 2, (high - low) / 2
        else:
            self._start, self.sizes = (array.reshape(self.shape) for array in _choices(space))
            self.mask_size = 0 if isinstance(space, spaces.MultiBinary) else int(self.sizes.sum())

    def bounds(self) -> list[list[float]] | None:
        return [self.space.low.ravel().tolist(), self.space.high.ravel().tolist()] if self.continuous else None

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """Members of the space, `[B, *space.shape]`."""
        space = self.space
        if self.continuous:
            members = (self._centre + self._radius * actions).reshape(-1, *space.shape).astype(space.dtype)
            return np.minimum(np.maximum(members, space.low), space.high)
        return (self._start + actions).reshape(-1, *space.shape).astype(space.dtype)

    def to_env_in_graph(self, actions: tf.Tensor) -> tf.Tensor:
        """`to_env` for an exported policy."""
        space = self.space
        if self.continuous:
            members = tf.reshape(self._centre + self._radius * tf.cast(actions, tf.float64), [-1, *space.shape])
            return tf.clip_by_value(tf.cast(members, space.dtype), space.low, space.high)
        return tf.cast(tf.reshape(self._start + tf.cast(actions, tf.int64), [-1, *space.shape]), space.dtype)

    def from_env(self, action: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """The checked inverse of `to_env`."""
        member = _as_member("action", action, self.space, batch)
        flat = member.reshape(batch + self.shape)
        if not self.continuous:
            return np.asarray(flat - self._start, np.int32)
        slack = 1e-5 * self._radius.reshape(self.space.shape)
        outside = (member < self.space.low - slack) | (member > self.space.high + slack)
        if outside.any():
            raise ValueError(
                f"The action value {member[outside].flat[0]} lies outside the space {self.space}. "
                "Clip actions to the bounds, as the env does."
            )
        return ((flat - self._centre) / np.where(self._radius > 0, self._radius, 1.0)).astype(np.float32)

    def features(self, actions: tf.Tensor) -> tf.Tensor:
        """What a discriminator sees of the actions that the env received, `[B, F]`."""
        if self.continuous:
            space = self.space
            low = np.where(self.bounded, -np.sign(self._radius), space.low.ravel())
            high = np.where(self.bounded, np.sign(self._radius), space.high.ravel())
            return tf.clip_by_value(actions, low.astype(np.float32), high.astype(np.float32))
        return _one_hot(actions, self.sizes) if self.mask_size else tf.cast(actions, tf.float32)

    def sample(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        shape = (rows, *self.shape)
        drawn = generator.uniform(-1, 1, shape) if self.continuous else generator.integers(self.sizes, size=shape)
        return drawn.astype(self.dtype)

    def random(self, generator: np.random.Generator, mask: np.ndarray | None) -> Any:
        """A uniform draw from a bounded Box, or from the legal actions of a Discrete space."""
        if self.continuous:
            return generator.uniform(-1.0, 1.0, self.shape)
        return generator.integers(self.mask_size) if mask is None else generator.choice(np.flatnonzero(mask))

    def as_mask(self, mask: Any) -> np.ndarray:
        """One checked mask, as flat booleans."""
        if not self.mask_size:
            raise ValueError(f"Action masks need Discrete or MultiDiscrete actions, not {self.space}.")
        flat = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        if flat.size != self.mask_size:
            raise ValueError(
                f"The action mask has {flat.size} entries, but {self.space} needs {self.mask_size}: "
                "one for each choice, true where it is legal."
            )
        return flat.astype(bool)

    def check_playable(self, mask: np.ndarray) -> None:
        starts = np.cumsum(self.sizes) - self.sizes.ravel()
        if not np.logical_or.reduceat(mask, starts).all():
            raise ValueError(
                f"The action mask {mask.astype(int)} leaves no legal action, but the episode goes on. "
                "End the episode there, or allow at least one action."
            )
