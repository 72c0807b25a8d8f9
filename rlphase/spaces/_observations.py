"""Observations as arrays, and as the features that a network sees."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._types import Space
from rlphase.spaces._images import image_in
from rlphase.spaces._members import Leaves, Structure, choices, one_hot

MASK = "action_mask"
_WIDEST_SAMPLE = 2**20


class Observations(Structure):
    """Splits observations into leaves, and turns leaves into features.

    Attributes:
        spaces: the space of each leaf.
        images: for each leaf, the image that it holds, or None.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, "observation", left_out=(MASK,))
        self.space: Any = space
        self.spaces = [leaf.space for leaf in self.leaves]
        self.images = [image_in(leaf) for leaf in self.spaces]
        self.has_mask = isinstance(space, spaces.Dict) and MASK in space.spaces

    def features(self, leaves: Leaves, scale: Callable[[int, tf.Tensor], tf.Tensor] | None = None) -> list[tf.Tensor]:
        """Float32 tensors `[B, ...]`. `scale(index, values)` normalises each Box."""
        features = []
        for index, (leaf, space) in enumerate(zip(leaves, self.spaces)):
            if isinstance(space, spaces.Box):
                values = tf.cast(leaf, tf.float32)
                values = values if scale is None else scale(index, values)
                features.append(values if space.shape else values[:, None])
            elif isinstance(space, spaces.MultiBinary):
                features.append(tf.reshape(tf.cast(leaf, tf.float32), [-1, math.prod(space.shape)]))
            else:
                start, sizes = choices(space)
                features.append(one_hot(tf.cast(leaf, tf.int64) - start, sizes))
        return features

    def sample(self, generator: np.random.Generator, rows: int) -> list[np.ndarray]:
        """Leaves of plausible observations, drawn without touching the space's own generator."""
        leaves = []
        for space, image in zip(self.spaces, self.images):
            shape = (rows, *space.shape)
            if not isinstance(space, spaces.Box):
                start, sizes = choices(space)
                values = start + generator.integers(sizes, size=shape)
            elif space.dtype.kind != "f":
                low, high = (np.clip(bound.astype(float), -_WIDEST_SAMPLE, _WIDEST_SAMPLE) for bound in _bounds(space))
                values = generator.integers(low.astype(int), high.astype(int), shape, endpoint=True)
            elif image is not None:
                values = generator.uniform(image.low, image.high, shape)
            else:
                values = np.clip(generator.normal(size=shape), *_bounds(space))
            leaves.append(values.astype(space.dtype))
        return leaves


def _bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    return space.low, space.high
