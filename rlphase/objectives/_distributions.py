"""Distributions over actions. They are named tuples, so that an old policy can serve as a reference."""

import math
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

ILLEGAL = -1e30
"""The logit of an illegal action. It is finite, so that its share of the entropy is 0 and not NaN."""
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Softmax(NamedTuple):
    """One discrete action, with `logits` `[..., A]`. Actions are indices `[...]`."""

    logits: tf.Tensor

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        """The log probability `[...]` of the actions."""
        chosen = tf.one_hot(actions, self.logits.shape[-1], True, False)
        return tf.reduce_sum(tf.where(chosen, tf.nn.log_softmax(self.logits), 0.0), axis=-1)

    def entropy(self) -> tf.Tensor:
        """The entropy `[...]`, in nats."""
        log_probs = tf.nn.log_softmax(self.logits)
        return -tf.reduce_sum(tf.exp(log_probs) * log_probs, axis=-1)

    def kl(self, other: "Softmax") -> tf.Tensor:
        """KL(self || other)."""
        own = tf.nn.log_softmax(self.logits)
        others = tf.nn.log_softmax(other.logits)
        return tf.reduce_sum(tf.exp(own) * (own - others), axis=-1)


class Softmaxes(NamedTuple):
    """K independent discrete actions, with `logits` `[..., K, A]`. Actions are indices `[..., K]`."""

    logits: tf.Tensor

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(Softmax(self.logits).log_prob(actions), axis=-1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(Softmax(self.logits).entropy(), axis=-1)

    def kl(self, other: "Softmaxes") -> tf.Tensor:
        return tf.reduce_sum(Softmax(self.logits).kl(Softmax(other.logits)), axis=-1)


class Gaussian(NamedTuple):
    """Independent normal entries. `mean`, `log_std` and actions are `[..., D]`."""

    mean: tf.Tensor
    log_std: tf.Tensor

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        """The log density `[...]` of the actions."""
        deviations = (actions - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * tf.square(deviations) + self.log_std + _HALF_LOG_TWO_PI, axis=-1)

    def entropy(self) -> tf.Tensor:
        """The entropy `[...]`, in nats."""
        return tf.reduce_sum(self.log_std + 0.5 + _HALF_LOG_TWO_PI, axis=-1)

    def kl(self, other: "Gaussian") -> tf.Tensor:
        """KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * tf.exp(-other.log_std)
        return tf.reduce_sum(0.5 * (tf.exp(2 * log_ratio) + tf.square(shift) - 1) - log_ratio, axis=-1)


class Mixed(NamedTuple):
    """Continuous and discrete actions together. Actions `[..., D + K]` hold the values, and then the indices."""

    mean: tf.Tensor
    log_std: tf.Tensor
    logits: tf.Tensor

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(self.mean, self.log_std)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        values, indices = tf.split(actions, [self.mean.shape[-1], self.logits.shape[-2]], axis=-1)
        return self.gaussian.log_prob(values) + Softmaxes(self.logits).log_prob(tf.cast(indices, tf.int32))

    def entropy(self) -> tf.Tensor:
        return self.gaussian.entropy() + Softmaxes(self.logits).entropy()

    def kl(self, other: "Mixed") -> tf.Tensor:
        return self.gaussian.kl(other.gaussian) + Softmaxes(self.logits).kl(Softmaxes(other.logits))


class Distribution(Protocol):
    """The type of any distribution over actions, such as `Softmax` or `Gaussian`."""

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        """The log probability, or log density, `[B]` of the actions."""

    def entropy(self) -> tf.Tensor:
        """The entropy `[B]`, in nats."""

    def kl(self, other: Any) -> tf.Tensor:
        """KL(self || other) `[B]`, for another distribution of the same kind."""


def squashed_sample(gaussian: Gaussian, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The tanh of a draw made with standard normal `noise`, and its log density."""
    drawn = gaussian.mean + tf.exp(gaussian.log_std) * noise
    log_slope = 2.0 * (math.log(2.0) - drawn - tf.nn.softplus(-2.0 * drawn))  # log(1 - tanh²), kept finite
    log_density = -0.5 * tf.square(noise) - gaussian.log_std - _HALF_LOG_TWO_PI - log_slope
    return tf.tanh(drawn), tf.reduce_sum(log_density, axis=-1)
