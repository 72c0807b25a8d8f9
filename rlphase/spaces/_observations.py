"""Observations as arrays, and as the features that a network sees."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._types import Space
from rlphase.spaces._images import image_in
from rlphase.spaces._members import Leaves, Structure, discrete_ranges, one_hot

MASK = "action_mask"
_WIDEST_SAMPLE = 2**20
"""Made-up integer observations stay within this distance of 0."""

Shape: TypeAlias = tuple[int, ...]
Scale: TypeAlias = Callable[[int, tf.Tensor], tf.Tensor]
"""Takes the index of a Box among the leaves and its values, and returns them as floats, perhaps normalised."""


def has_mask(space: Space | None) -> bool:
    """Whether the observations of a space hold an action mask."""
    return isinstance(space, spaces.Dict) and MASK in space.spaces


class Observations(Structure):
    """Splits observations into leaves, and turns leaves into features.

    Attributes:
        spaces: the space of each leaf.
        images: for each leaf, the image that it holds, or None.
        has_mask: whether the observation has an action mask. That is no leaf, so networks do not see it.
    """

    def __init__(self, space: Space) -> None:
        super().__init__(space, "observation", left_out=(MASK,))
        self.spaces = [leaf.space for leaf in self.leaves]
        self.images = [image_in(leaf) for leaf in self.spaces]
        self.has_mask = has_mask(space)

    def features(
        self, leaves: Leaves, scale: Scale | None = None, ids: Mapping[int, Shape] | None = None, frames: int = 1
    ) -> list[tf.Tensor]:
        """Float32 tensors `[B, ...]`, of leaves `[B, ...]`, or `[B, frames, ...]` if there are several frames.

        Args:
            scale: normalises the Boxes.
            ids: the discrete leaves to give as int32 ids, for an Embedding, in place of one-hot vectors. It maps the
                index of each to the shape of its ids after the batch axis.
        """
        features = []
        for index, (leaf, space) in enumerate(zip(leaves, self.spaces)):
            if ids and index in ids:
                features.append(tf.reshape(_ids(leaf, space, frames), [-1, *ids[index]]))
            elif frames == 1:
                features.append(self._of_frame(index, leaf, scale))
            else:
                features.append(_stacked(self._of_frame(index, tf.reshape(leaf, [-1, *space.shape]), scale), frames))
        return features

    def _of_frame(self, index: int, leaf: tf.Tensor, scale: Scale | None) -> tf.Tensor:
        space = self.spaces[index]
        if isinstance(space, spaces.Box):
            values = tf.cast(leaf, tf.float32) if scale is None else scale(index, tf.convert_to_tensor(leaf))
            return values if space.shape else values[:, None]
        if isinstance(space, spaces.MultiBinary):
            return tf.reshape(tf.cast(leaf, tf.float32), [-1, math.prod(space.shape)])
        start, sizes = discrete_ranges(space)
        return one_hot(tf.cast(leaf, tf.int64) - start, sizes)

    def sample(self, generator: np.random.Generator, rows: int) -> list[np.ndarray]:
        """Leaves of plausible observations, drawn without touching the space's own generator."""
        leaves = []
        for space, image in zip(self.spaces, self.images):
            shape = (rows, *space.shape)
            if not isinstance(space, spaces.Box):
                start, sizes = discrete_ranges(space)
                values = start + generator.integers(sizes, size=shape)
            elif space.dtype.kind != "f":
                low, high = np.clip(np.array([space.low, space.high], float), -_WIDEST_SAMPLE, _WIDEST_SAMPLE)
                values = generator.integers(low.astype(int), high.astype(int), shape, endpoint=True)
            elif image is not None:
                values = generator.uniform(image.low, image.high, shape)
            else:
                values = np.clip(generator.normal(size=shape), space.low, space.high)
            leaves.append(values.astype(space.dtype))
        return leaves


def _stacked(features: tf.Tensor, frames: int) -> tf.Tensor:
    """Joins the frames of `[B * frames, ...]` along the last axis."""
    stacks = tf.reshape(features, [-1, frames, *features.shape[1:]])
    grey = stacks.shape.rank == 4  # `[H, W]` frames become the channels.
    return tf.transpose(stacks, [0, 2, 3, 1]) if grey else tf.concat(tf.unstack(stacks, axis=1), -1)


def _ids(leaf: tf.Tensor, space: Space, frames: int) -> tf.Tensor:
    """A discrete leaf, counted from 0. Frames from before the episode have no id, so they repeat its first frame."""
    start, sizes = discrete_ranges(space)
    ids = tf.cast(leaf, tf.int64) - start
    inside = tf.clip_by_value(ids, np.zeros_like(sizes), sizes - 1)  # Padding lies outside the space.
    if frames == 1:
        return tf.cast(inside, tf.int32)
    is_padding = tf.reduce_any(tf.reshape(ids != inside, [-1, frames, sizes.size]), axis=2)
    stack = tf.unstack(tf.cast(inside, tf.int32), frames, axis=1)
    for frame in reversed(range(frames - 1)):
        rows = tf.reshape(is_padding[:, frame], [-1] + [1] * sizes.ndim)
        stack[frame] = tf.where(rows, stack[frame + 1], stack[frame])
    return tf.concat(stack, axis=-1) if sizes.ndim else tf.stack(stack, axis=-1)
