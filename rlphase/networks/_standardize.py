"""Standardises observations by statistics that are kept elsewhere, and published to a variable now and then.

Such a variable is `[3, *shape]` in float32. For each feature it holds the mean, the standard deviation, and what
float32 rounds off the mean. A deviation of 0 says that the feature's unit is not known yet.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase.networks._network import Network
from rlphase.phase import PhaseContext

CLIP = 10.0
"""In standard deviations."""


def as_statistics(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """The value of a variable, from float64 moments."""
    rounded = np.asarray(mean, np.float32)
    return np.stack([rounded, deviation, mean - rounded]).astype(np.float32)


def identity(shape: tuple[int, ...]) -> np.ndarray:
    """The statistics that leave values as they are."""
    return as_statistics(np.zeros(shape), np.ones(shape))


def standardized(values: tf.Tensor, statistics: tf.Tensor, clip: float | np.ndarray = CLIP) -> tf.Tensor:
    """Float32 values of mean 0 and deviation 1. A feature whose unit is not known gives 0.

    Values that float32 would round, such as float64 and int64, lose their offset first.
    """
    mean, deviation, remainder = tf.unstack(statistics)
    if not np.can_cast(values.dtype.as_numpy_dtype, np.float32):
        centred = tf.cast(
            tf.cast(values, tf.float64) - (tf.cast(mean, tf.float64) + tf.cast(remainder, tf.float64)), tf.float32
        )
    else:
        centred = tf.cast(values, tf.float32) - mean
    scaled = centred / tf.where(deviation > 0, deviation, np.inf)
    return tf.maximum(tf.minimum(scaled, clip), -clip)


class Standardize(Network):
    """The first layer of a default torso. Its weights are the statistics, so whatever copies a network copies them.

    Args:
        sources: for each tensor of the flat inputs, without the batch axis, which feature of the observation each
            entry holds, counted from 1. An entry with 0, such as a pixel, a one-hot or an action, stays as it is.
        frames: likewise, which of the earlier frames of a stack each such entry belongs to, or 0. A frame that is
            all zeros is the padding before an episode. It gives zeros, wherever 0 lies in the features' units.
    """

    def __init__(self, sources: Sequence[np.ndarray], frames: Sequence[np.ndarray]) -> None:
        super().__init__(dtype="float32")
        self._positions = tuple(position for position, source in enumerate(sources) if source.any())
        self._sources = tuple(sources[position] for position in self._positions)
        self._frames = tuple(frames[position] for position in self._positions)
        self._earlier_frames = int(max(frame.max() for frame in self._frames))
        self.statistics = [
            self.add_weight(
                name=f"statistics_{position}", shape=(3, *source.shape), initializer="zeros", trainable=False
            )
            for position, source in zip(self._positions, self._sources)
        ]
        for variable, source in self.variables_and_sources():
            variable.assign(identity(source.shape))

    def variables_and_sources(self) -> list[tuple[tf.Variable, np.ndarray]]:
        return list(zip(map(_keras_compat.raw, self.statistics), self._sources))

    def _takes_float64(self) -> bool:
        return True

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        tensors = tf.nest.flatten(inputs)
        raw = [tensors[position] for position in self._positions]
        for position, (variable, source) in zip(self._positions, self.variables_and_sources()):
            clip = np.where(source, CLIP, np.inf).astype(np.float32)
            tensors[position] = standardized(tensors[position], variable, clip)
        if self._earlier_frames:
            for position, is_padding in zip(self._positions, self._padding_in(raw)):
                tensors[position] = tf.where(is_padding, 0.0, tensors[position])
        tensors = [tf.cast(x, tf.float32) if x.dtype == tf.float64 else x for x in tensors]
        return tf.nest.pack_sequence_as(inputs, tensors), state

    def _padding_in(self, raw: list[tf.Tensor]) -> list[tf.Tensor]:
        """For each tensor, which of its entries belong to an earlier frame that has only zeros, in all the tensors."""
        frames = np.concatenate([frame.ravel() for frame in self._frames])
        entries = np.argsort(frames)[np.count_nonzero(frames == 0) :].reshape(self._earlier_frames, -1)
        flat = [tf.reshape(tf.cast(x, tf.float32), [-1, frame.size]) for x, frame in zip(raw, self._frames)]
        largest = tf.reduce_max(tf.gather(tf.abs(tf.concat(flat, axis=1)), entries, axis=1), axis=2)  # [B, frames]
        return [(tf.gather(largest, np.maximum(frame - 1, 0), axis=1) == 0) & (frame > 0) for frame in self._frames]
