"""Action masks, from the forms that envs give to the one that agents use."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._types import Array, Nest, Space
from rlphase.spaces._members import RowError, Structure, discrete_ranges, is_continuous, leaves_as_declared


class Masks:
    """Checks the masks of an action space, and puts their entries in the agent's order.

    A mask has one entry for each value of each discrete action. Envs list the parts of a Dict space in the order in
    which they were declared, as Gymnasium does. Agents list them by sorted key, as TensorFlow does.

    Attributes:
        size: the number of entries; 0 if all actions are continuous.
    """

    def __init__(self, space: Space) -> None:
        self._space: Any = space
        values = {
            path: discrete_ranges(leaf)[1].ravel().tolist()
            for path, leaf in leaves_as_declared(space)
            if not is_continuous(leaf)
        }
        self.size = 0
        self._declared_ends: set[int] = set()
        """Where the entries of each discrete action end in the env's mask."""
        columns = {}
        for path, counts in values.items():
            columns[path] = range(self.size, self.size + sum(counts))
            self._declared_ends.update((self.size + np.cumsum(counts)).tolist())
            self.size += sum(counts)
        paths = [leaf.path for leaf in Structure(space, "action").leaves if leaf.path in values]
        self._order = np.array([column for path in paths for column in columns[path]], np.int64)
        """For each entry of the agent's mask, its index in the env's."""
        sizes = np.array([count for path in paths for count in values[path]], np.int64)
        self._starts = np.cumsum(sizes) - sizes

    def read(self, masks: Nest, rows: int) -> np.ndarray:
        """Checked copies of `rows` masks, as bool `[rows, size]` in the agent's order.

        Args:
            masks: one array, or a dict or tuple with a part for each discrete action.
        """
        if not self.size:
            raise ValueError(f"Action masks need Discrete, MultiDiscrete or MultiBinary actions, not {self._space}.")
        parts = list(map(np.asarray, _parts(self._space, masks)))
        found = sum(part.size for part in parts)
        if found != rows * self.size:
            raise ValueError(
                f"The action mask has {found / rows:g} entries, but {self._space} needs {self.size}: "
                "one for each value of each discrete action, true where it is legal."
            )
        parts = [part.reshape(rows, -1) for part in parts]
        if len(parts) > 1:
            self._check_widths([part.shape[1] for part in parts])
        return _as_bool(np.concatenate(parts, axis=1)).take(self._order, axis=1)

    def read_in_graph(self, masks: Nest) -> tf.Tensor:
        """`read` on a batch of tensors, without its checks."""
        parts = [tf.reshape(part, [-1, math.prod(part.shape[1:])]) for part in _parts(self._space, masks)]
        joined = tf.concat([tf.cast(part, tf.bool) for part in parts], axis=1)
        is_in_order = (self._order == np.arange(self.size)).all()
        return joined if is_in_order else tf.gather(joined, self._order, axis=1)

    def _check_widths(self, widths: list[int]) -> None:
        """Parts in another order than the space's have the right total, but end in the middle of an action."""
        if max(widths) > 1 and not self._declared_ends.issuperset(np.cumsum(widths).tolist()):
            raise ValueError(
                f"The parts of the action mask have {widths} entries, which does not match {self._space}. "
                "Give a part for each discrete action, in the order of the space."
            )

    def read_batch(self, masks: Nest, rows: int) -> np.ndarray:
        """`read` for a user's batch, which may also be a sequence with a mask for each row."""
        if isinstance(masks, tuple | list) and len(masks) == rows and all(map(self._is_whole_dict, masks)):
            return np.concatenate([self.read(mask, 1) for mask in masks])
        parts = list(map(np.asarray, _parts(self._space, masks)))
        if all(part.ndim == 1 for part in parts):
            is_one_nest = rows == 1 or isinstance(masks, Mapping)
            return self.read(masks if is_one_nest else np.concatenate(parts), rows)
        if any(part.shape[:1] != (rows,) for part in parts):
            raise ValueError(
                f"The action masks have the shapes {[part.shape for part in parts]}, but there are {rows} "
                f"observations. Pass one array of shape ({rows}, {self.size})."
            )
        return self.read(masks, rows)

    def _is_whole_dict(self, mask: Any) -> bool:
        is_dict = isinstance(self._space, spaces.Dict) and isinstance(mask, Mapping)
        return is_dict and all(key in self._space.spaces for key in mask)

    def check_playable(self, masks: np.ndarray) -> None:
        """Requires a legal value for each discrete action, in masks that `read` has given."""
        playable = np.logical_or.reduceat(masks, self._starts, axis=1)
        if not playable.all():
            row = int(playable.all(axis=1).argmin())
            as_given = masks[row, np.argsort(self._order)].astype(int)
            raise RowError(
                f"The action mask {as_given} leaves no legal action, but the episode goes on. "
                "End the episode there, or allow at least one action.",
                row,
            )


def _parts(space: Any, mask: Nest) -> Iterator[Array]:
    """The arrays of a nested mask, in the declared order of its space. The part of a continuous action is None."""
    if mask is None:
        return
    if isinstance(mask, Mapping):
        yield from _parts_by_key(space, mask)
    elif isinstance(mask, tuple) or (isinstance(mask, list) and not _is_one_array(mask)):
        inner = list(space.values()) if isinstance(space, spaces.Dict) else getattr(space, "spaces", ())
        for index, part in enumerate(mask):
            yield from _parts(inner[index] if len(inner) == len(mask) else None, part)
    else:
        yield mask


def _is_one_array(mask: list[Any]) -> bool:
    if any(part is None or isinstance(part, dict | tuple) for part in mask):
        return False
    return len({np.size(part) for part in mask}) <= 1


def _parts_by_key(space: Any, mask: Mapping[Any, Nest]) -> Iterator[Array]:
    if not isinstance(space, spaces.Dict):
        if list(mask) != sorted(mask):
            warnings.warn(
                f"The action mask is a dict, but its action space has no keys, so its parts are read in the order "
                f"{sorted(mask)}. To set the order yourself, give a tuple.",
                stacklevel=2,
            )
        yield from _parts(space, tuple(mask[key] for key in sorted(mask)))
        return
    if unknown := [key for key in mask if key not in space.spaces]:
        raise ValueError(
            f"The action mask has the keys {unknown}, but the action space has {list(space.spaces)}. "
            "Use the keys of the space."
        )
    for key, part in space.spaces.items():
        yield from _parts(part, mask.get(key))


def _as_bool(masks: np.ndarray) -> np.ndarray:
    if masks.dtype == bool:
        return masks
    legal = masks == 1
    is_binary = legal | (masks == 0)
    if not is_binary.all():
        row = int(is_binary.all(axis=1).argmin())
        raise RowError(
            f"The action mask {masks[row]} is no mask: each entry must be 1 or True where the action is legal, and "
            "0 or False elsewhere. Convert a mask for logits with `mask == 0`, and indices with `np.isin`.",
            row,
        )
    return legal
