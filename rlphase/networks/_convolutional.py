"""Torsos for images."""

from typing import Any

import keras
import tensorflow as tf

from rlphase._checks import check_count, check_number, check_type
from rlphase.networks._network import Network
from rlphase.phase import PhaseContext
from rlphase.spaces._images import Axes, Image

SMALLEST_IMAGE = 36
"""The shortest side that NatureCNN's three convolutions fit into."""

# The initial and the lowest standard deviation of `CentredPixels`, as shares of the range of a pixel.
_FIRST_DEVIATION = 1 / 4
_LEAST_DEVIATION = 1 / 32


def _convolution(filters: int, kernel: Any, strides: Any = 1, padding: str = "valid") -> Any:
    return keras.layers.Conv2D(filters, kernel, strides, padding, data_format="channels_last", activation="relu")


def _flatten() -> Any:
    return keras.layers.Flatten(data_format="channels_last")


class NatureCNN(Network):
    """The convolutional torso of Mnih et al. (2015), for images of at least 36x36.

    Args:
        units: the width of the output.
        pixel_range: the lowest and the highest value of a pixel, which become 0 and 1. By default 0 and 255,
            and an agent refuses it if its observations are on another scale.
        channels_first: whether images are `[C, H, W]` or `[H, W, C]`. By default their shape tells. Images may
            also be `[H, W]`, or have an axis of stacked frames in front.
    """

    def __init__(
        self, units: int = 512, *, pixel_range: tuple[float, float] | None = None, channels_first: bool | None = None
    ) -> None:
        super().__init__()
        check_count("units", units)
        if channels_first is not None:
            check_type("channels_first", channels_first, bool)
        low, high = pixel_range or (0, 255)
        check_number("The start of pixel_range", low)
        check_number("The end of pixel_range", high, low, above=True)
        self.assumes_range = pixel_range is None
        self._channels_first = channels_first
        self.scale = PixelScale(float(low), float(high))
        self.stack = [
            _convolution(32, 8, 4),
            _convolution(64, 4, 2),
            _convolution(64, 3),
            _flatten(),
            keras.layers.Dense(units, activation="relu"),
        ]

    def _axes(self, shape: tuple[int, ...]) -> Axes:
        """Which axes of an image are its channels, height and width. Channels last is tried first."""
        if not 2 <= len(shape) <= 4:
            raise ValueError(f"NatureCNN needs images, got inputs of shape {shape}. Use rlphase.networks.MLP.")
        axes = Axes(shape, channels_first=bool(self._channels_first) and len(shape) > 2)
        if self._channels_first is None and min(axes.size) < SMALLEST_IMAGE:
            axes = Axes.of(shape)
        if min(axes.size) < SMALLEST_IMAGE:
            raise ValueError(
                f"NatureCNN needs images of at least {SMALLEST_IMAGE}x{SMALLEST_IMAGE}, got {axes}. Leave out torso= "
                "for a small convolutional one, or use Conv2D layers of your own."
            )
        return axes

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        if not tf.is_tensor(inputs):
            raise ValueError("NatureCNN needs one image, got a Dict or Tuple. Put it in a rlphase.networks.NestMap.")
        features = self.scale(self._axes(tuple(inputs.shape[1:])).channels_last(tf.cast(inputs, tf.float32)))
        for layer in self.stack:
            features = layer(features)
        return features, state


class PixelScale(keras.layers.Layer):
    """Maps pixels from `low..high` to 0..1."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__(dtype="float32")
        self._low = low
        self._high = high

    def call(self, pixels: tf.Tensor) -> tf.Tensor:
        shifted = pixels - self._low if self._low else pixels
        return shifted if self._high - self._low == 1 else shifted / (self._high - self._low)


def small_cnn(height: int, width: int) -> list[Any]:
    """Two convolutions that cover every pixel. The first strides so that at most 16x16 positions are left."""
    strides = tuple(-(-side // 16) for side in (height, width))
    kernel = tuple(max(3, 2 * stride) for stride in strides)
    return [
        _convolution(16, kernel, strides, "same"),
        _convolution(32, 3, 2, "same"),
        _flatten(),
        keras.layers.Dense(256),
        keras.layers.LayerNormalization(),
        keras.layers.Activation("relu"),
    ]


class CentredPixels(Network):
    """Normalises images to `[B, H, W, C]`: subtracts each pixel's own mean, and divides by one standard deviation.

    So a still background is zero, and what moves stands out, however small it is. The statistics are means
    over all training passes so far. Before the first, they follow from the bounds.
    """

    def __init__(self, image: Image) -> None:
        super().__init__(dtype="float32")
        self._image = image

    def build(self, input_shape: Any) -> None:
        def statistic(name: str, shape: Any, value: float) -> Any:
            initializer = keras.initializers.Constant(value)
            return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=False)

        shape = self._image.axes.channels_last(tf.zeros((1, *input_shape[1:]))).shape[1:]
        self.mean = statistic("mean", shape, (self._image.low + self._image.high) / 2)
        self.variance = statistic("variance", (), _FIRST_DEVIATION**2)
        self.passes = statistic("passes", (), 0.0)

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        pixels = self._image.axes.channels_last(inputs)
        span = self._image.high - self._image.low
        if phase.training:
            self.passes.assign_add(1.0)
            self.mean.assign_add((tf.stop_gradient(tf.reduce_mean(pixels, axis=0)) - self.mean) / self.passes)
        centred = pixels - self.mean
        if phase.training:
            variance = tf.stop_gradient(tf.reduce_mean(tf.square(centred))) / span**2
            self.variance.assign_add((variance - self.variance) / self.passes)
        return centred * (tf.math.rsqrt(tf.maximum(self.variance, _LEAST_DEVIATION**2)) / span), state
