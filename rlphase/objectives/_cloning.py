"""Losses that draw a policy to demonstrated actions. A policy that is certain of them could learn nothing more."""

import tensorflow as tf

from rlphase.objectives._distributions import ILLEGAL, Gaussian, Softmax

_SMOOTHING = 0.02
_LEAST_DEVIATION = 0.15


def discrete_cloning_loss(logits: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """The cross-entropy `[...]` of logits `[..., A]`, with a little of the label spread over the legal choices."""
    legal = logits > ILLEGAL / 2
    total = tf.reduce_sum(tf.where(legal, tf.nn.log_softmax(logits), 0.0), axis=-1)
    spread = total / tf.reduce_sum(tf.cast(legal, tf.float32), axis=-1)
    return -(1 - _SMOOTHING) * Softmax(logits).log_prob(actions) - _SMOOTHING * spread


def gaussian_cloning_loss(gaussian: Gaussian, actions: tf.Tensor) -> tf.Tensor:
    """The negative log likelihood `[B]` that actions `[B, D]` would have on average, with a little noise added."""
    blur = 0.5 * tf.square(_LEAST_DEVIATION * tf.exp(-gaussian.log_std))
    return tf.reduce_sum(blur, axis=-1) - gaussian.log_prob(actions)


def squared_distance(amounts: tf.Tensor, wanted: tf.Tensor | float) -> tf.Tensor:
    """`[B]`, the mean over the entries of `[B, D]`."""
    return tf.reduce_mean(tf.square(amounts - wanted), axis=-1)
