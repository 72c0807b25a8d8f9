"""Gradients through float16 layers, in which small values would round to zero.

The usual loss scale is state, found by skipping steps. This one follows from the batch alone: a first backward
pass measures the gradients, and a second is scaled to suit them. So no step is lost, and a resumed run is exact.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase.networks._scope import observed

# Powers of two, by which floats scale exactly. The largest float16 is just under 2**16.
_AIM = 10
_MOST = 26
_MOST_FOR_FLOAT16_LOSS = 15
_AFTER_OVERFLOW = -10


class ScalingTape:
    """A gradient tape that scales its backward pass if a float16 layer ran while it recorded."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables = variables
        self._tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        self._half_layers: list[Any] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._tape, observed(self._note):
            self._tape.watch(self._variables)
            yield

    def _note(self, layer: Any, outputs: Any) -> None:
        if layer.compute_dtype == "float16":
            self._half_layers.append(layer)

    def gradients(self, targets: Sequence[tf.Tensor], weights: Sequence[tf.Tensor] | None = None) -> list[Any]:
        """The gradient of the sum of `targets * weights` for each variable, or None where there is none."""
        plain = self._tape.gradient(targets, self._variables, weights)
        # The global policy stands for models that are called outside a network.
        is_half = self._half_layers or keras.mixed_precision.global_policy().compute_dtype == "float16"
        if not is_half or all(gradient is None for gradient in plain):
            return plain
        scale = self._scale(plain, _MOST_FOR_FLOAT16_LOSS if targets[0].dtype == tf.float16 else _MOST)
        weights = [tf.ones_like(target) for target in targets] if weights is None else weights
        scaled = self._tape.gradient(targets, self._variables, [each * tf.cast(scale, each.dtype) for each in weights])
        fits = tf.math.is_finite(_largest(scaled))

        def unscaled(gradient: Any, fallback: Any) -> tf.Tensor:
            gradient = tf.convert_to_tensor(gradient)
            fallback = tf.convert_to_tensor(fallback)
            return tf.where(fits, gradient / tf.cast(scale, gradient.dtype), fallback)

        return [None if first is None else unscaled(second, first) for first, second in zip(plain, scaled)]

    def _scale(self, gradients: list[Any], most: int) -> tf.Tensor:
        """The power of two that brings the largest gradient of the float16 layers near the aim."""
        half = {id(_keras_compat.raw(weight)) for layer in self._half_layers for weight in layer.weights}
        at_risk = [g for g, variable in zip(gradients, self._variables) if g is not None and id(variable) in half]
        largest = _largest(at_risk or gradients)
        power = tf.clip_by_value(tf.floor(_AIM - tf.math.log(largest) / tf.math.log(2.0)), 0, most)
        return 2.0 ** tf.where(tf.math.is_finite(largest), power, _AFTER_OVERFLOW)


def _largest(gradients: list[Any]) -> tf.Tensor:
    """The largest magnitude, or infinity if any entry is not finite."""
    sizes = [tf.cast(tf.abs(tf.convert_to_tensor(each)), tf.float32) for each in gradients if each is not None]
    return tf.reduce_max([tf.reduce_max(tf.where(tf.math.is_nan(size), float("inf"), size)) for size in sizes])
