"""Batch renormalisation (Ioffe, 2017)."""

from typing import Any

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._checks import check_count, check_number

_LARGEST_SCALE = 3.0
_LARGEST_SHIFT = 5.0
"""The limits of the correction, as in the paper and in CrossQ."""


class BatchRenorm(keras.layers.Layer):
    """BatchNorm over the last axis, whose outputs in training are corrected towards those of the moving statistics.

    So a network computes nearly the same in TRAIN as in EVAL, while its gradients stay those of BatchNorm.

    Args:
        warmup: for so many updates of its network it is plain BatchNorm, while the moving statistics settle.
        momentum: the weight of the moving statistics against a batch's.
        epsilon: added to the variance.
    """

    def __init__(self, *, warmup: int = 1000, momentum: float = 0.99, epsilon: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})  # Statistics need float32.
        check_count("warmup", warmup, minimum=0)
        check_number("momentum", momentum, 0.0, 1.0)
        check_number("epsilon", epsilon, 0.0, above=True)
        self.warmup = warmup
        self.momentum = momentum
        self.epsilon = epsilon

    def build(self, input_shape: Any) -> None:
        """Creates the scale and the offset, the moving statistics, and the count of updates."""
        exact = {"autocast" if _keras_compat.KERAS_3 else "experimental_autocast": False}

        def weight(name: str, initializer: str, *, trainable: bool) -> Any:
            shape = (input_shape[-1],)
            return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=trainable, **exact)

        self.gamma = weight("gamma", "ones", trainable=True)
        self.beta = weight("beta", "zeros", trainable=True)
        self.moving_mean = weight("moving_mean", "zeros", trainable=False)
        self.moving_variance = weight("moving_variance", "ones", trainable=False)
        self.passes = self.add_weight(name="passes", shape=(), dtype="int64", initializer="zeros", trainable=False)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Normalises by the moving statistics; if `training`, by the batch's with a correction, and moves them."""
        inputs = tf.cast(inputs, self.gamma.dtype)
        moving_deviation = tf.sqrt(self.moving_variance + self.epsilon)
        if training and self.trainable:
            mean, variance = tf.nn.moments(inputs, axes=list(range(inputs.shape.rank - 1)))
            deviation = tf.sqrt(variance + self.epsilon)
            is_warm = self.passes >= self.warmup
            scale = tf.clip_by_value(deviation / moving_deviation, 1 / _LARGEST_SCALE, _LARGEST_SCALE)
            shift = tf.clip_by_value((mean - self.moving_mean) / moving_deviation, -_LARGEST_SHIFT, _LARGEST_SHIFT)
            scale = tf.stop_gradient(tf.where(is_warm, scale, tf.ones_like(scale)))
            shift = tf.stop_gradient(tf.where(is_warm, shift, tf.zeros_like(shift)))
            normalized = (inputs - mean) / deviation * scale + shift
            self.moving_mean.assign_add((1 - self.momentum) * (mean - self.moving_mean))
            self.moving_variance.assign_add((1 - self.momentum) * (variance - self.moving_variance))
            self.passes.assign_add(1)
        else:
            normalized = (inputs - self.moving_mean) / moving_deviation
        return tf.cast(normalized * self.gamma + self.beta, self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        """That of the inputs."""
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "warmup": self.warmup, "momentum": self.momentum, "epsilon": self.epsilon}
