"""Adam (Kingma and Ba, 2015), on packed variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import fused
from rlphase.optimizers._optimizer import WithLearningRate
from rlphase.optimizers._problem import Outcome, Problem, Task, fails_only_by_rate
from rlphase.optimizers._variables import Served, Tensors, Unpacked, pack, read, scaled
from rlphase.schedules import Rate, check_rate


class Adam(WithLearningRate):
    """The steps of `Gradient(keras.optimizers.Adam(...))`, but faster, and with rates that take schedules.

    Args:
        learning_rate: the size of the step. It can be assigned to later.
        beta_1: the decay of the mean of the gradients.
        beta_2: the decay of the mean of their squares.
        epsilon: added to the root of the latter.
        weight_decay: shrinks the variables by this times the learning rate (AdamW).
        clip_norm: the largest global norm of the gradients.
    """

    def __init__(
        self,
        learning_rate: Rate = 1e-3,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Rate = 0.0,
        clip_norm: Rate | None = None,
    ) -> None:
        self.learning_rate = learning_rate
        check_number("beta_1", beta_1, 0.0, 1 - 1e-7)
        check_number("beta_2", beta_2, 0.0, 1 - 1e-7)
        check_number("epsilon", epsilon, 0.0, above=True)
        check_rate("weight_decay", weight_decay)
        if clip_norm is not None:
            check_rate("clip_norm", clip_norm, above=True)
        self._weight_decay = weight_decay
        self._clip_norm = clip_norm
        self._beta_1 = beta_1
        self._beta_2 = beta_2
        self._epsilon = epsilon

    def _prepare(self, served: Served, seed: int) -> None:
        super()._prepare(served, seed)
        zeros = pack(served.zero_step())
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._means = [tf.Variable(zero, trainable=False) for zero in zeros]
        self._squares = [tf.Variable(zero, trainable=False) for zero in zeros]

    def _own_slots(self) -> list[tf.Variable]:
        return [self._count, *self._means, *self._squares]

    def _guarded_by_itself(self, served: Served) -> list[tf.Variable]:
        return self._own_slots() if fails_only_by_rate(served, self._epsilon) else []

    def _run(self, task: Task) -> Outcome:
        problem = Problem(task)
        rate = self._rate.value(task)
        problem.gradients()
        clipping = problem._clipping(self._clip_norm)
        finite = problem._finite_at(rate * (1 + task.rate(self._weight_decay)))
        count = tf.cast(self._count.assign_add(tf.cast(finite, tf.int64)), tf.float32)
        size = rate * tf.sqrt(1 - self._beta_2**count) / (1 - self._beta_1**count)

        def average(slot: tf.Variable, value: tf.Tensor, decay: float) -> tf.Tensor:
            return slot.assign(tf.where(finite, slot + (value - slot) * (1 - decay), slot))

        def packed_step() -> Tensors:
            gradients = scaled(problem._packed_gradients, clipping)
            means = [average(slot, each, self._beta_1) for slot, each in zip(self._means, gradients)]
            squares = [average(slot, tf.square(each), self._beta_2) for slot, each in zip(self._squares, gradients)]
            return [mean / (tf.sqrt(square) + self._epsilon) for mean, square in zip(scaled(means, -size), squares)]

        step: Tensors = Unpacked(fused(packed_step), problem.variables)
        if self._weight_decay:
            decay = scaled(read(problem.variables), rate * task.rate(self._weight_decay))
            step = [entry - less if used else entry for entry, less, used in zip(step, decay, problem._has_gradient)]
        step = _constrained(step, task.served.only_trainable(task.served.given))
        return problem._outcome(step, finite)._replace(should_move=rate > 0)

    def __repr__(self) -> str:
        return f"Adam({self.learning_rate})"


def _constrained(step: Tensors, variables: Sequence[Any]) -> Tensors:
    """The step, changed so that each variable keeps to its Keras constraint."""
    if all(variable.constraint is None for variable in variables):
        return step
    return [
        entry if variable.constraint is None else variable.constraint(variable + entry) - variable
        for entry, variable in zip(step, variables)
    ]
