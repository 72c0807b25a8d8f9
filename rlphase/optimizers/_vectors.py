"""Many tensors as few.

An op on a bias costs more to start than to compute, and XLA wakes other threads once more than eight ops are
ready. For a small network, that takes as long as the whole update.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase import _keras_compat
from rlphase._compiled import fused
from rlphase.optimizers._variables import Tensors

_MOST_ENTRIES_TO_PACK = 2**14
"""Copying a larger tensor costs more than it saves. Adam's slots in checkpoints depend on this number."""


def to_vector(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    # Fused with its neighbours, a concatenation becomes masked loads, which can be a hundred times slower.
    return _keras_compat.stored(
        tf.concat([_keras_compat.stored(tf.reshape(tf.cast(x, dtype), [-1])) for x in tensors], axis=0)
    )


def from_vector(vector: tf.Tensor, like: Sequence[Any]) -> Tensors:
    pieces = tf.split(vector, [math.prod(entry.shape) for entry in like])
    return [tf.cast(tf.reshape(piece, entry.shape), entry.dtype) for piece, entry in zip(pieces, like)]


def _is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= _MOST_ENTRIES_TO_PACK


def pack(tensors: Sequence[tf.Tensor]) -> Tensors:
    """The large tensors, and then one vector of all the small ones; each as float32 at least."""
    if isinstance(tensors, Unpacked):
        return tensors.packed
    large = [x if x.dtype == tf.float64 else tf.cast(x, tf.float32) for x in tensors if not _is_small(x)]
    small = list(filter(_is_small, tensors))
    return [*large, to_vector(small)] if small else large


class Unpacked(list[tf.Tensor]):
    """The inverse of `pack`, in the shapes and dtypes of `like`. Packing it again is free."""

    def __init__(self, packed: Tensors, like: Sequence[Any]) -> None:
        self.packed, small = packed, list(filter(_is_small, like))
        large, pieces = iter(packed), iter(from_vector(packed[-1], small) if small else ())
        super().__init__(next(pieces) if _is_small(entry) else tf.cast(next(large), entry.dtype) for entry in like)


def norm(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    parts = pack(tensors)
    return fused(lambda: tf.sqrt(tf.add_n([tf.cast(tf.reduce_sum(tf.square(part)), tf.float32) for part in parts])))
