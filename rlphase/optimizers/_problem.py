"""What an optimizer is asked, and what it answers."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from rlphase.networks._network import Network, penalties
from rlphase.objectives._objective import Objective, fixed_reference, split_outputs
from rlphase.optimizers._loss_scaling import ScalingTape
from rlphase.optimizers._variables import Served, Tensors, Unpacked, added, all_finite, dense, norm, pack, read, write
from rlphase.phase import PhaseContext
from rlphase.schedules import Rate, value_at

LossInspector: TypeAlias = Callable[[Callable[[], tf.Tensor]], tf.Tensor]
"""Is given the function that makes the step's real forward pass. It calls that once, and returns the loss."""


_in_dry_run = contextvars.ContextVar("in_dry_run", default=False)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Marks a block whose traces are only looked at, so that they fix no optimizer's settings."""
    token = _in_dry_run.set(True)
    try:
        yield
    finally:
        _in_dry_run.reset(token)


def is_tracing_for_use() -> bool:
    """Whether the running code is being compiled, so that the Python values it reads become constants."""
    return not tf.executing_eagerly() and not _in_dry_run.get()


class Outcome(NamedTuple):
    """A step that is not yet taken. The pass's writes are already in the variables; its noise is not spent.

    So a wrapper can try the step, under the noise that it was computed with, and change it alone.

    Attributes:
        step: what to add to each trainable variable.
        seeds: the values that the layers' seeds take with the step.
        loss: the mean loss before the step.
        gradient_norm: the global norm of its gradient, or 0 if none was computed.
        finite: whether the step may be taken. True, and no tensor, for a step that cannot fail.
        should_move: whether the variables are meant to move: not after a rejected step, nor between synchronisations.
        exact_values: where the step leads, if adding it would round away from there.
        outputs: the loss's further outputs, if its pass saw the whole batch and was in no loop.
    """

    step: Tensors
    seeds: Tensors
    loss: tf.Tensor
    gradient_norm: tf.Tensor
    finite: Any
    should_move: Any
    exact_values: Tensors | None = None
    outputs: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """One objective on one batch, which an optimizer hands on to those inside it.

    Attributes:
        clock: the step that schedules are read at.
        penalized: the networks whose regularisers count in the loss.
        output_names: the further outputs that the loss has been seen to return.
    """

    served: Served
    objective: Objective
    batch: Any
    reference: Any
    phase: PhaseContext
    clock: tf.Tensor
    penalized: tuple[Network, ...] = ()
    inspect_loss: LossInspector | None = None
    output_names: set[str] = dataclasses.field(default_factory=set)

    def evaluate(self, phase: PhaseContext) -> tuple[tf.Tensor, dict[str, Any]]:
        """The mean loss with the networks' penalties, and the loss's further outputs."""
        losses, outputs = split_outputs(self.objective.loss(self.batch, phase, self.reference))
        self.output_names.update(outputs)
        loss = tf.reduce_mean(losses)
        return loss + penalties(*self.penalized) if self.penalized else loss, outputs

    def mean_loss(self, phase: PhaseContext) -> tf.Tensor:
        return self.evaluate(phase)[0]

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
        """Takes the step, and spends the noise of its pass."""
        trainable = self.served.trainable
        write(trainable, outcome.exact_values or added(read(trainable), outcome.step))
        write(self.served.seeds, outcome.seeds)

    def rate(self, setting: Rate) -> tf.Tensor:
        return tf.cast(value_at(setting, self.clock), tf.float32)

    def count(self, setting: Rate) -> tf.Tensor:
        return tf.cast(tf.round(self.rate(setting)), tf.int32)

    def standing_still(self) -> Outcome:
        """The outcome of no step at all."""
        zero = tf.constant(0.0)
        return Outcome(self.served.zero_step(), read(self.served.seeds), zero, zero, finite=True, should_move=False)


def fails_only_by_rate(served: Served, epsilon: float) -> bool:
    """Whether a stock rule's step from a finite gradient is finite unless `Problem._finite_at` says otherwise.

    Then its slots can be guarded before the step. To rewind them after it makes a small update a third slower.
    """
    constraints = [given.constraint for given in served.only_trainable(served.given)]
    # A user's constraint may give NaN. UnitNorm cannot.
    return epsilon > 1e-30 and all(each is None or type(each) is keras.constraints.UnitNorm for each in constraints)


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
            self.loss: tf.Tensor = task.inspect_loss(self._forward) if task.inspect_loss else self._forward()
        statistics = task.served.statistics
        self._finite_pass = tf.math.is_finite(tf.cast(self.loss, tf.float32))
        if statistics:  # A huge input can make a variance infinite, and leave the loss finite.
            self._finite_pass &= all_finite(read(statistics))
        self._next_seeds = read(task.served.seeds)
        write(task.served.seeds, seeds)
        self._gradients: Tensors | None = None
        self._gradient_norm = tf.constant(0.0)

    def _forward(self) -> tf.Tensor:
        loss, self._outputs = self._task.evaluate(self._task.phase)
        return loss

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
        return Outcome(
            step=step,
            seeds=self._next_seeds,
            loss=tf.cast(self.loss, tf.float32),
            gradient_norm=self._gradient_norm,
            finite=finite & tf.math.is_finite(norm(step)),
            should_move=tf.constant(True),
            outputs=self._outputs,
        )

    def _clipping(self, clip_norm: Rate | None) -> tf.Tensor:
        """The factor that brings the gradients' global norm within a limit."""
        if clip_norm is None:
            return tf.constant(1.0)
        limit = self.rate(clip_norm)
        return limit / tf.maximum(self._gradient_norm, limit)

    @property
    def _finite(self) -> tf.Tensor:
        """Whether the loss and the statistics are finite, and the gradients too if they have been asked for."""
        return self._finite_pass & tf.math.is_finite(self._gradient_norm)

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
