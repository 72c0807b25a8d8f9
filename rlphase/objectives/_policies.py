"""Objectives and losses for policies."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rlphase._checks import check_number
from rlphase.objectives._distributions import ILLEGAL, Gaussian, Softmax
from rlphase.objectives._objective import Forward, OnOutputs, check_same_shape
from rlphase.phase import PhaseContext


class PolicyGradient(OnOutputs):
    """Makes actions likelier in proportion to their advantages. Its reference is the old policy.

    Args:
        policy: `policy(batch, phase)` gives a distribution, such as `Softmax` or `Gaussian`.
        actions: `actions(batch)` gives the actions taken.
        advantages: `advantages(batch)` gives their advantages `[B]`.
        importance: weigh by the ratio of new to old probability, in place of the log probability.
        clip: also clip that ratio to within this of 1 (Schulman et al., 2017). Implies `importance`.
    """

    def __init__(
        self,
        policy: Forward,
        actions: Callable[[Any], tf.Tensor],
        advantages: Callable[[Any], tf.Tensor],
        *,
        importance: bool = False,
        clip: Any = None,
    ) -> None:
        super().__init__(policy)
        if clip is not None and not tf.is_tensor(clip):
            check_number("clip", clip, 0.0)
        self._actions = actions
        self._advantages = advantages
        self._importance = importance or clip is not None
        self._clip = clip

    def reference(self, batch: Any, phase: PhaseContext) -> Any:
        return self._forward(batch, phase)

    def kl(self, batch: Any, phase: PhaseContext, reference: Any) -> tf.Tensor:
        return reference.kl(self._forward(batch, phase))

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        actions = self._actions(batch)
        advantages = tf.stop_gradient(self._advantages(batch))
        log_probs = outputs.log_prob(actions)
        check_same_shape(log_probabilities=log_probs, advantages=advantages)
        if not self._importance:
            return -log_probs * advantages
        ratios = tf.exp(log_probs - reference.log_prob(actions))
        if self._clip is None:
            return -ratios * advantages
        clipped = tf.clip_by_value(ratios, 1.0 - self._clip, 1.0 + self._clip)
        return -tf.minimum(ratios * advantages, clipped * advantages)


class Entropy(OnOutputs):
    """Minus the entropy of `policy(batch, phase)`, so that adding it to a loss rewards entropy."""

    def __init__(self, policy: Forward) -> None:
        super().__init__(policy)

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        return -outputs.entropy()


class DeterministicPolicyGradient(OnOutputs):
    """Minus the value of the actor's actions (Silver et al., 2014).

    Args:
        actor: `actor(batch, phase)` gives actions.
        critic: `critic(batch, actions)` gives their values `[B]`, in a phase of its own choosing.
    """

    def __init__(self, actor: Forward, critic: Callable[[Any, Any], tf.Tensor]) -> None:
        super().__init__(actor)
        self._critic = critic

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        return -self._critic(batch, outputs)


# A clone that is certain of the demonstrated actions would never explore, so its losses blur them a little.
_SMOOTHING = 0.02
_LEAST_DEVIATION = 0.15


def discrete_cloning_loss(logits: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """The cross-entropy `[...]` of logits `[..., A]`, with a little of the label spread over the legal actions."""
    legal = logits > ILLEGAL / 2
    total = tf.reduce_sum(tf.where(legal, tf.nn.log_softmax(logits), 0.0), axis=-1)
    spread = total / tf.reduce_sum(tf.cast(legal, tf.float32), axis=-1)
    return -(1 - _SMOOTHING) * Softmax(logits).log_prob(actions) - _SMOOTHING * spread


def gaussian_cloning_loss(gaussian: Gaussian, actions: tf.Tensor) -> tf.Tensor:
    """The negative log likelihood `[B]` that actions `[B, D]` would have on average, with a little noise added."""
    blur = 0.5 * tf.square(_LEAST_DEVIATION * tf.exp(-gaussian.log_std))
    return tf.reduce_sum(blur, axis=-1) - gaussian.log_prob(actions)


def squared_distance(values: tf.Tensor, wanted: tf.Tensor | float) -> tf.Tensor:
    """The mean squared difference `[B]` over the entries of `values` `[B, D]`."""
    return tf.reduce_mean(tf.square(values - wanted), axis=-1)
