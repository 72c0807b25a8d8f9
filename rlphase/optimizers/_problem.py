"""What an optimizer is asked, and what it answers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rlphase.networks._network import Network, penalties
from rlphase.objectives._objective import Objective, fixed_reference
from rlphase.optimizers._loss_scaling import ScalingTape
from rlphase.optimizers._variables import Served, Tensors, Unpacked, added, dense, norm, pack, read, write
from rlphase.phase import PhaseContext
from rlphase.schedules import Rate, value_at


class Outcome(NamedTuple):
    """A step that is not yet taken. The pass's writes are already in the variables; its noise is not spent.

    So a wrapper can try the step, under the noise that it was computed with, and change it alone.
    """

    step: Tensors
    seeds: Tensors
    """The values that the seeds take with the step."""
    loss: tf.Tensor
    gradient_norm: tf.Tensor
    finite: Any
    meant: Any
    """Whether the variables were meant to move: not so after a rejected step or between synchronisations."""
    landing: Tensors | None = None
    """Where the step leads, if adding it would round away from there."""


@dataclasses.dataclass(frozen=True)
class Task:
    """One objective on one batch."""

    served: Served
    objective: Objective
    batch: Any
    reference: Any
    phase: PhaseContext
    clock: tf.Tensor
    penalized: tuple[Network, ...]

    def mean_loss(self, phase: PhaseContext) -> tf.Tensor:
        loss = tf.reduce_mean(self.objective.loss(self.batch, phase, self.reference))
        return loss + penalties(*self.penalized) if self.penalized else loss

    def trial_loss(self, step: Sequence[tf.Tensor] | None) -> tf.Tensor:
        with self.moved(step):
            return self.mean_loss(self.phase.probe())

    def divergence(self) -> Callable[[], tf.Tensor]:
        """A function that gives the batch-mean KL from the policy as it is now."""
        with self.moved(None):
            here = fixed_reference(self.objective, self.batch, self.phase)
        return lambda: tf.reduce_mean(self.objective.kl(self.batch, self.phase.probe(), here))

    @contextlib.contextmanager
    def moved(self, step: Sequence[tf.Tensor] | None) -> Iterator[None]:
        """Takes a step for the length of a block, which leaves no trace in the variables."""
        saved = read(self.served.all)
        if step is not None:
            write(self.served.trainable, added(self.served.only_trainable(saved), step))
        yield
        write(self.served.all, saved)

    def take(self, outcome: Outcome) -> None:
        trainable = self.served.trainable
        write(trainable, outcome.landing or added(read(trainable), outcome.step))
        write(self.served.seeds, outcome.seeds)

    def rate(self, setting: Rate) -> tf.Tensor:
        return tf.cast(value_at(setting, self.clock), tf.float32)

    def count(self, setting: Rate) -> tf.Tensor:
        return tf.cast(tf.round(self.rate(setting)), tf.int32)

    def standing_still(self) -> Outcome:
        zero = tf.constant(0.0)
        return Outcome(self.served.zero_step(), read(self.served.seeds), zero, zero, True, False)


def fails_only_by_rate(served: Served, epsilon: float) -> bool:
    """Whether a stock rule's step from a finite gradient is finite unless `Problem._finite_at` says otherwise.

    Then its slots can be guarded before the step. To rewind them after it makes a small update a third slower.
    """
    return epsilon > 1e-30 and all(given.constraint is None for given in served.only_trainable(served.given))


class Problem:
    """What `Optimizer.compute_step` is given. The step's one real forward pass has been made.

    Attributes:
        variables: the trainable variables. Read them; do not assign to them.
        loss: the mean loss in that pass.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self.variables: list[tf.Variable] = task.served.trainable
        seeds = read(task.served.seeds)
        self._tape = ScalingTape(self.variables)
        with self._tape.recording():
            self.loss: tf.Tensor = task.mean_loss(task.phase)
        self._next_seeds = read(task.served.seeds)
        write(task.served.seeds, seeds)
        self._gradients: Tensors | None = None
        self._gradient_norm = tf.constant(0.0)

    def gradients(self) -> Tensors:
        """The gradient of the loss for each variable; zeros where the loss does not depend on it."""
        if self._gradients is None:
            found = self._tape.gradients([self.loss])
            self._has_gradient = [gradient is not None for gradient in found]
            if not any(self._has_gradient):
                raise ValueError(
                    "The loss does not depend on the variables, so it has no gradient. Compute it from them "
                    "inside the objective, with TensorFlow ops, or use Evolutionary, which needs no gradient."
                )
            self._gradients = dense(found, self.variables)
            self._packed_gradients = pack(self._gradients)
            self._gradient_norm = norm(Unpacked(self._packed_gradients, self.variables))
        return list(self._gradients)

    def _outcome(self, step: Tensors, finite: tf.Tensor) -> Outcome:
        loss, finite = tf.cast(self.loss, tf.float32), finite & tf.math.is_finite(norm(step))
        return Outcome(step, self._next_seeds, loss, self._gradient_norm, finite, tf.constant(True))

    def _clipping(self, clip_norm: Rate | None) -> tf.Tensor:
        """The factor that brings the gradients' global norm within a limit."""
        if clip_norm is None:
            return tf.constant(1.0)
        return self.rate(clip_norm) / tf.maximum(self._gradient_norm, self.rate(clip_norm))

    @property
    def _finite(self) -> tf.Tensor:
        """Whether the loss is finite, and the gradients too if they have been asked for."""
        return tf.math.is_finite(tf.cast(self.loss, tf.float32)) & tf.math.is_finite(self._gradient_norm)

    def _finite_at(self, rate: tf.Tensor) -> tf.Tensor:
        """Whether a step at this rate will be finite, be it the size of the gradient or of order 1 in each entry."""
        entries = sum(math.prod(variable.shape) for variable in self.variables)
        return self._finite & tf.math.is_finite(tf.square(rate * tf.maximum(self._gradient_norm, entries**0.5)))

    def trial_loss(self, step: Sequence[tf.Tensor] | None = None) -> tf.Tensor:
        """The mean loss if `step` were taken, under the same noise. It changes nothing."""
        return self._task.trial_loss(step)

    def rate(self, setting: Rate) -> tf.Tensor:
        """The present value of a number or a schedule."""
        return self._task.rate(setting)
