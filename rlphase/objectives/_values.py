"""Objectives for values and their distributions."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rlphase._checks import check_number
from rlphase.objectives._objective import Forward, OnOutputs, check_same_shape
from rlphase.phase import PhaseContext


def best_actions(values: tf.Tensor, masks: tf.Tensor | None = None) -> tf.Tensor:
    """The legal action `[B]` with the highest of `values` `[B, A]`."""
    legal = values if masks is None else tf.where(masks, values, values.dtype.min)
    return tf.argmax(legal, axis=-1, output_type=tf.int32)


def of_actions(outputs: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Of outputs `[B, A, ...]`, those `[B, ...]` for `actions` `[B]`. Unlike a gather, this has a dense gradient."""
    chosen = tf.one_hot(actions, outputs.shape[1], True, False)
    chosen = tf.reshape(chosen, [-1, outputs.shape[1]] + [1] * (outputs.shape.rank - 2))
    return tf.reduce_sum(tf.where(chosen, outputs, 0.0), axis=1)


def value_loss(values: tf.Tensor, targets: tf.Tensor, *, huber: float | None = None) -> tf.Tensor:
    """Half the squared error of each entry; with `huber`, it grows linearly beyond that error."""
    check_same_shape(values=values, targets=targets)
    errors = values - tf.stop_gradient(targets)
    if huber is None:
        return 0.5 * tf.square(errors)
    return tf.where(tf.abs(errors) <= huber, 0.5 * tf.square(errors), huber * (tf.abs(errors) - 0.5 * huber))


def categorical_loss(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """The cross-entropy `[B]` of logits `[B, atoms]` against target probabilities."""
    check_same_shape(logits=logits, targets=targets)
    return -tf.reduce_sum(tf.stop_gradient(targets) * tf.nn.log_softmax(logits), axis=-1)


def project(returns: tf.Tensor, probabilities: tf.Tensor, support: Any) -> tf.Tensor:
    """Moves mass from `returns` `[B, N]` to the nearest atoms of an evenly spaced `support` `[atoms]`.

    This is the projection of Bellemare et al. (2017). Mass beyond the support goes to its ends.
    """
    check_same_shape(returns=returns, probabilities=probabilities)
    support = tf.cast(support, tf.float32)
    atoms = support.shape[0]
    rows = tf.shape(returns)[0]
    position = (returns - support[0]) / (support[-1] - support[0]) * (atoms - 1)
    position = tf.clip_by_value(position, 0.0, atoms - 1.0)
    lower = tf.minimum(tf.floor(position), atoms - 2.0)
    upper_mass = probabilities * (position - lower)
    # A scatter costs `N` per row, where comparing each return with each atom costs `N * atoms`.
    slots = tf.clip_by_value(tf.cast(lower, tf.int32), 0, atoms - 2) + atoms * tf.range(rows)[:, None]
    masses = tf.stack([probabilities - upper_mass, upper_mass], axis=-1)
    summed = tf.reshape(tf.math.unsorted_segment_sum(masses, slots, rows * atoms), [-1, atoms, 2])
    return summed[..., 0] + tf.pad(summed[:, :-1, 1], [[0, 0], [1, 0]])


class _Regression(OnOutputs):
    def __init__(self, forward: Forward, targets: Callable[[Any], tf.Tensor]) -> None:
        super().__init__(forward)
        self._targets = targets

    def reference(self, batch: Any, phase: PhaseContext) -> tf.Tensor:
        return self._targets(batch)


class Value(_Regression):
    """Moves `values(batch, phase)` towards `targets(batch)` by `value_loss`. The targets are its reference."""

    def __init__(self, values: Forward, targets: Callable[[Any], tf.Tensor], *, huber: float | None = None) -> None:
        super().__init__(values, targets)
        if huber is not None:
            check_number("huber", huber, 0.0, above=True)
        self._huber = huber

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        return value_loss(outputs, reference, huber=self._huber)


class Categorical(_Regression):
    """Moves `logits(batch, phase)` towards the probabilities `targets(batch)`, which are its reference."""

    def __init__(self, logits: Forward, targets: Callable[[Any], tf.Tensor]) -> None:
        super().__init__(logits, targets)

    def _loss_of(self, outputs: Any, batch: Any, reference: Any) -> tf.Tensor:
        return categorical_loss(outputs, reference)
