"""The one rule for what is an image, where its channels and stacked frames are, and how it is scaled."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

_SHORTEST_SIDE = 5
_SHORTEST_SIDE_OF_FLOATS = 8
_WIDEST_RANGE = 65535.0
_PIXEL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0), (0.0, _WIDEST_RANGE))
_MOST_COLOURS = 4
_LARGE_TABLE = 32
"""An array with two sides of this length might be meant as an image."""


@dataclasses.dataclass(frozen=True)
class Axes:
    """Where the height and the width of an image are. Channels and stacked frames take the other axes."""

    shape: tuple[int, ...]
    channels_first: bool
    certain: bool = True
    """False if the channels could as well be at the other end."""

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Axes":
        """Reads `[H, W]`, `[H, W, C]` or `[C, H, W]`; a fourth axis in front counts stacked frames."""
        if len(shape) == 2:
            return cls(shape, channels_first=False)
        first, middle, last = shape[-3:]
        if (first == middle) != (middle == last) and min(first, last) > _MOST_COLOURS:
            return cls(shape, channels_first=middle == last)  # The two equal sides are the picture.
        smaller, larger = sorted((first, last))
        return cls(shape, channels_first=first < last, certain=smaller <= _MOST_COLOURS or 2 * smaller <= larger)

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.shape[-2:] if self.channels_first or len(self.shape) == 2 else self.shape[-3:-1]
        return height, width

    def channels_last(self, images: tf.Tensor) -> tf.Tensor:
        """`[B, H, W, C]`, from a batch of this shape whose last axis `frame_stack` may have lengthened."""
        height, width = self.size
        if images.shape.rank == 3:
            return images[..., None]
        if self.channels_first:
            planes = math.prod(self.shape[:-2])
            stacked = images.shape[-1] // width
            images = tf.transpose(tf.reshape(images, [-1, planes, height, stacked, width]), [0, 2, 4, 3, 1])
        elif images.shape.rank == 5:
            images = tf.transpose(images, [0, 2, 3, 1, 4])
        else:
            return images
        return tf.reshape(images, [-1, height, width, math.prod(images.shape[3:])])

    def __str__(self) -> str:
        height, width = self.size
        if len(self.shape) == 2:
            return f"{height}x{width}"
        channels = self.shape[-3] if self.channels_first else self.shape[-1]
        place = "channels or frames first" if self.channels_first else "channels last"
        frames = f", in a stack of {self.shape[0]}" if len(self.shape) == 4 else ""
        return f"{height}x{width} with {channels} {place}{frames}"


@dataclasses.dataclass(frozen=True)
class Image:
    """A Box that holds an image, with pixels from `low` to `high`."""

    axes: Axes
    low: float
    high: float

    def __str__(self) -> str:
        return f"an image of {self.axes}, from {self.low:g} to {self.high:g}"


def image_in(space: Any) -> Image | None:
    """The image that a space holds, or None.

    An image is a Box of two to four axes, with sides of at least 5, that is uint8 or bool. Tables of measurements have
    such shapes too, so other numbers must share their bounds, and those must be usual ones for pixels. Only a large
    square with a channel axis, such as a depth map, may have others.
    """
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    axes = Axes.of(space.shape)
    low = float(space.low.min())
    high = float(space.high.max())
    if min(axes.size) < _SHORTEST_SIDE or low == high:
        return None
    if space.dtype in (np.uint8, np.bool_):
        return Image(axes, low, high)
    if space.low.max() != low or space.high.min() != high:
        return None
    height, width = axes.size
    if (low, high) not in _PIXEL_RANGES:
        is_large_square = len(space.shape) > 2 and height == width >= _LARGE_TABLE
        return Image(axes, low, high) if is_large_square and high - low <= _WIDEST_RANGE else None
    # Scaled tables are as common as scaled grey frames, but seldom square.
    is_like_a_table = min(height, width) < _SHORTEST_SIDE_OF_FLOATS or (height != width and high != 255)
    if len(space.shape) == 2 and space.dtype.kind == "f" and is_like_a_table:
        return None
    return Image(axes, low, high)


def other_reading(space: Any) -> str | None:
    """For a space that `image_in` may have misread, the text of a warning: how it was read, and how to change that."""
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    image = image_in(space)
    if image is not None and not image.axes.certain:
        return (
            f"is read as {image}. If its channels are at the other end, pass a torso= that starts with "
            "keras.layers.Permute, or with Conv2D layers of that data_format."
        )
    bounded = np.isfinite(space.low).all() and np.isfinite(space.high).all()
    if image is None and min(Axes.of(space.shape).size) >= _LARGE_TABLE and (bounded or len(space.shape) > 2):
        return (
            "is read as a table of numbers, for dense layers. If it is an image, give its Box a channel axis and "
            "bounds of 0 and 1 or 0 and 255, or pass torso=lambda: rlphase.networks.NatureCNN(pixel_range=(low, high))."
        )
    return None
