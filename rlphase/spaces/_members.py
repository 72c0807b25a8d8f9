"""Takes nested spaces apart into leaves, and checks the values that claim to be their members."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._types import Array, Nest, Space

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
LARGEST_FLOAT = float(np.finfo(np.float32).max)
_LARGEST_FLOAT16 = 65504.0
_MOST_DISCRETE_VALUES = 256
"""An integer Box of actions with more values for an entry is treated as continuous, and rounded."""
_FIX = "Mend its source, or replace such values with a wrapper such as gymnasium.wrappers.TransformObservation."

Leaves: TypeAlias = Sequence[Array]
"""An observation, or a batch of them, as one array for each leaf of its space."""


class RowError(ValueError):
    """A fault in one row of a batch. A caller that knows which env the row belongs to adds that to the message."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def refuse_old_gym(thing: object) -> None:
    """Raises for an env or a space of Gymnasium's predecessor."""
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(thing).__mro__):
        raise TypeError(
            f"{type(thing).__name__} comes from the old `gym` package, and rlphase needs Gymnasium. "
            "Use `import gymnasium as gym`, or convert the env with the `shimmy` package."
        )


def sorted_keys(space: spaces.Dict) -> list[Any]:
    """The keys in the order in which agents take the parts of a Dict space."""
    try:
        return sorted(space.spaces)
    except TypeError:
        raise TypeError(
            f"TensorFlow sorts the keys of a Dict space, which it cannot do with {list(space.spaces)}. "
            "Use keys of one type, such as strings."
        ) from None


def leaves_as_declared(space: Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The path and the space of each part that is no Dict or Tuple, in Gymnasium's order. It takes any space."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        yield from leaves_as_declared(part, (*path, key))


def is_continuous(leaf: Any) -> bool:
    """Whether agents treat a leaf of an action space as continuous."""
    if not isinstance(leaf, spaces.Box):
        return False
    return leaf.dtype.kind == "f" or (leaf.high.astype(float) - leaf.low.astype(float)).max() >= _MOST_DISCRETE_VALUES


def describe(space: Space) -> str:
    """What an agent's networks depend on in a space, in words that do not change between releases."""
    if isinstance(space, spaces.Dict):
        return "Dict(" + ", ".join(f"{key}: {describe(space[key])}" for key in sorted_keys(space)) + ")"
    if isinstance(space, spaces.Tuple):
        return "Tuple(" + ", ".join(map(describe, space.spaces)) + ")"
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n}, start={space.start})"
    if isinstance(space, spaces.MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()}, start={space.start.tolist()})"
    return f"{type(space).__name__}({space.shape}, {space.dtype})"


def discrete_ranges(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each entry of a space of whole numbers."""
    if isinstance(space, spaces.Discrete):
        return np.asarray(space.start, np.int64), np.asarray(space.n, np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64), space.nvec.astype(np.int64)
    if isinstance(space, spaces.Box):
        low = space.low.astype(np.int64)
        return low, np.asarray(space.high.astype(np.int64) - low + 1)
    return np.zeros(space.shape, np.int64), np.full(space.shape, 2)


def one_hot(indices: tf.Tensor, sizes: np.ndarray) -> tf.Tensor:
    """`[B, sum(sizes)]`: the one-hot vectors of all entries, joined. An index out of range gives zeros."""
    sizes = sizes.ravel()
    indices = tf.cast(tf.reshape(indices, [-1, sizes.size]), tf.int32)
    if (sizes == sizes[0]).all():
        return tf.reshape(tf.one_hot(indices, int(sizes[0])), [-1, int(sizes.sum())])
    entries = np.repeat(np.arange(sizes.size, dtype=np.int32), sizes)
    values = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    return tf.cast(tf.gather(indices, entries, axis=1) == values, tf.float32)


class Leaf:
    """A part of a space that is no Dict or Tuple.

    Attributes:
        path: the keys that lead to it.
        name: what errors call it, such as "observation['goal']".
    """

    def __init__(self, path: tuple[Any, ...], space: Any, name: str) -> None:
        self.path = path
        self.space = space
        self.name = name
        self._is_float32 = space.dtype == np.float32
        self._range: tuple[np.ndarray, np.ndarray] | None = None
        """The first and the last value of each entry, unless the space is a Box."""
        if not isinstance(space, spaces.Box):
            start, sizes = discrete_ranges(space)
            self._range = start, start + sizes - 1

    def member(self, value: Any, batch: tuple[int, ...]) -> np.ndarray:
        """Copies a member, or a batch of that shape, into the space's dtype. Checks all but the bounds of a Box."""
        space = self.space
        # Most steps bring a sound float32 array, which needs the least of the checks below.
        is_usual = self._is_float32 and type(value) is np.ndarray and value.dtype == space.dtype
        if is_usual and value.shape == batch + space.shape and np.count_nonzero(np.isfinite(value)) == value.size:
            return value.copy()
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(
                f"The {self.name} has parts of different shapes, but the space {describe(space)} needs one array. "
                "If it is a pair from `env.reset()` or `agent.act()`, pass its first part."
            ) from None
        kind = array.dtype.kind
        if array.shape != batch + space.shape or kind not in "biuf":
            raise ValueError(
                f"The {self.name} has shape {array.shape} and dtype {array.dtype}, but the space {describe(space)} "
                f"needs numbers of shape {batch + space.shape}. Check that it comes from the agent's env."
            )
        if kind == "f":
            self._check_finite(array, batch)
        if self._range is not None:
            first, last = self._range
            self._require((array >= first) & (array <= last), array, batch)
        member = array.astype(space.dtype)
        if array.dtype != member.dtype and member.dtype.kind != "f":  # The cast may have dropped a fraction.
            self._require(member == array, array, batch)
        return member

    def _check_finite(self, array: np.ndarray, batch: tuple[int, ...]) -> None:
        """Requires numbers that stay finite both in the space's dtype and in float32."""
        itemsize = self.space.dtype.itemsize
        largest = _LARGEST_FLOAT16 if itemsize == 2 and self.space.dtype.kind == "f" else LARGEST_FLOAT
        cannot_overflow = array.itemsize <= min(4, itemsize)
        good = np.isfinite(array) if cannot_overflow else np.abs(array) <= np.float64(largest)
        if np.count_nonzero(good) < array.size:
            row, values = _first_fault(good, array, batch)
            fault = f"a number beyond ±{largest:.3g}" if np.isfinite(values).all() else "NaN or infinity"
            raise RowError(f"The {self.name} holds {fault}: {values}. {_FIX}", row)

    def _require(self, inside: np.ndarray, array: np.ndarray, batch: tuple[int, ...]) -> None:
        if not inside.all():
            row, values = _first_fault(inside, array, batch)
            raise RowError(
                f"The {self.name} {values} lies outside the space {describe(self.space)}. Check its source.", row
            )


def _first_fault(good: np.ndarray, array: np.ndarray, batch: tuple[int, ...]) -> tuple[int, np.ndarray]:
    """The index and the values of the first row that is not all good."""
    if not batch:
        return 0, array
    row = int(np.argwhere(~good)[0, 0])
    return row, array[row]


class Structure:
    """Splits the members of a nested space into a flat list of leaves, by sorted key, and nests them again.

    A part without entries, such as a Box of shape (0,), is no leaf. `nest` puts an empty tuple in its place.

    Args:
        noun: what errors call a member: "observation" or "action".
        left_out: the path of an entry to pass over.
    """

    def __init__(self, space: Space, noun: str, left_out: tuple[str, ...] | None = None) -> None:
        self.space: Any = space
        self._noun = noun
        self._left_out = left_out
        self.leaves = list(self._walk(space, ()))
        if not self.leaves:
            raise ValueError(f"The {noun} space {space} holds nothing. Give it at least one entry.")
        for leaf in self.leaves:
            if leaf.space.dtype.itemsize > 8:
                raise TypeError(f"The {leaf.name} has dtype {leaf.space.dtype}, which TensorFlow lacks. Use float64.")

    def _entries(self, space: Space, path: tuple[Any, ...]) -> list[tuple[Any, Space]]:
        if isinstance(space, spaces.Dict):
            return [(key, space[key]) for key in sorted_keys(space) if (*path, key) != self._left_out]
        assert isinstance(space, spaces.Tuple)
        return list(enumerate(space.spaces))

    def _walk(self, space: Space, path: tuple[Any, ...]) -> Iterator[Leaf]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for key, entry in self._entries(space, path):
                yield from self._walk(entry, (*path, key))
        elif isinstance(space, _LEAF_SPACES):
            if 0 not in (space.shape or ()):
                yield Leaf(path, space, self._noun + "".join(f"[{key!r}]" for key in path))
        else:
            refuse_old_gym(space)
            if hasattr(getattr(space, "__self__", None), "possible_agents"):
                raise TypeError(
                    f"A PettingZoo game's {self._noun}_space is a method. Write `env = rlphase.Players(make_game)`, "
                    "and build the agent from `env.observation_space` and `env.action_space`."
                )
            title = self._noun.capitalize()
            raise TypeError(
                f"{title}s must be Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
                f"those; got {space!r}. Pass `env.{self._noun}_space`, after converting it with a wrapper "
                f"such as gymnasium.wrappers.Transform{title}."
            )

    def pick(self, member: Nest) -> list[Any]:
        """The leaves of a member, unchecked."""
        values = []
        for leaf in self.leaves:
            value = member
            try:
                for key in leaf.path:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                raise ValueError(f"There is no {leaf.name}, which {describe(self.space)} has.") from None
            values.append(value)
        return values

    def split(self, member: Nest, batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """Checked copies of the leaves of a member, or of a batch of them."""
        if not self.leaves[0].path:  # The same result as below, and this runs at every step.
            return [self.leaves[0].member(member, batch)]
        return [leaf.member(value, batch) for leaf, value in zip(self.leaves, self.pick(member))]

    def nest(self, values: Sequence[Any]) -> Nest:
        """The inverse of `pick`."""
        if not self.leaves[0].path:
            return values[0]
        queue = iter(values)

        def build(space: Space, path: tuple[Any, ...]) -> Nest:
            if not isinstance(space, spaces.Dict | spaces.Tuple):
                return () if 0 in (space.shape or ()) else next(queue)
            entries = {key: build(entry, (*path, key)) for key, entry in self._entries(space, path)}
            return entries if isinstance(space, spaces.Dict) else tuple(entries.values())

        return build(self.space, ())
