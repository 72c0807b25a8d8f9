"""First-order steps."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase import _stack
from rlphase._checks import check_number
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._problem import Problem, Task
from rlphase.optimizers._variables import Served, Tensors, read, scaled, write
from rlphase.schedules import Rate, check_rate

_CLAIMED = "_rlphase_claimed"


class Gradient(Optimizer):
    """The step of a Keras optimizer, with its weight decay and the variables' constraints.

    Args:
        keras_optimizer: a new one, used nowhere else.
        clip_norm: the largest global norm of the gradients.
    """

    _finite_with_its_gradient = True

    def __init__(self, keras_optimizer: Any, clip_norm: Rate | None = None) -> None:
        if not isinstance(keras_optimizer, _stack.OPTIMIZER_TYPES):
            raise TypeError(
                f"Expected an optimizer from rlphase.optimizers or Keras, got {keras_optimizer!r}. "
                "Pass an instance, such as rlphase.optimizers.Adam(1e-3)."
            )
        if isinstance(rate := keras_optimizer.get_config().get("learning_rate"), float):
            check_number("learning_rate", rate, 0.0)
        self._keras = keras_optimizer
        self._set_clip_norm(clip_norm)

    def _set_clip_norm(self, clip_norm: Rate | None) -> None:
        if clip_norm is not None:
            check_rate("clip_norm", clip_norm, above=True)
        self._clip_norm = clip_norm

    def _clipped_gradients(self, problem: Problem) -> Tensors:
        gradients = problem.gradients()
        if self._clip_norm is None:
            return gradients
        limit = problem.rate(self._clip_norm)
        return scaled(gradients, limit / tf.maximum(problem._gradient_norm, limit))

    def _prepare(self, served: Served, seed: int) -> None:
        if vars(self._keras).get(_CLAIMED) or int(self._keras.iterations) > 0:
            raise ValueError(
                f"This Keras {type(self._keras).__name__} already serves a set of variables, and its slots "
                "belong to them. Create a new optimizer for each use."
            )
        _stack.build_optimizer(self._keras, served.only_trainable(served.given))
        vars(self._keras)[_CLAIMED] = True

    def _own_slots(self) -> list[tf.Variable]:
        return _stack.optimizer_variables(self._keras)

    def compute_step(self, problem: Problem) -> Tensors:
        served, gradients = problem._task.served, self._clipped_gradients(problem)
        entries = zip(gradients, served.only_trainable(served.given), problem._gradients or ())
        before = read(problem.variables)
        self._keras.apply_gradients([(gradient, given) for gradient, given, found in entries if found is not None])
        after = read(problem.variables)
        write(problem.variables, before)
        return [new - old for new, old in zip(after, before)]

    def __repr__(self) -> str:
        return f"Gradient({type(self._keras).__name__})"


class Adam(Gradient):
    """`Gradient(keras.optimizers.Adam(...))` for short, with rates that take schedules.

    Args:
        learning_rate: the size of the step.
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
        check_rate("learning_rate", learning_rate)
        check_number("beta_1", beta_1, 0.0, 1 - 1e-7)
        check_number("beta_2", beta_2, 0.0, 1 - 1e-7)
        check_number("epsilon", epsilon, 0.0, above=True)
        check_rate("weight_decay", weight_decay)
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._beta_1, self._beta_2, self._epsilon = beta_1, beta_2, epsilon
        self._set_clip_norm(clip_norm)

    def _prepare(self, served: Served, seed: int) -> None:
        self._means, self._squares = (
            [tf.Variable(tf.zeros_like(variable), trainable=False) for variable in served.trainable] for _ in range(2)
        )
        self._count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def _own_slots(self) -> list[tf.Variable]:
        return [self._count, *self._means, *self._squares]

    def _means_to_move(self, task: Task) -> Any:
        return task.rate(self._learning_rate) > 0

    def compute_step(self, problem: Problem) -> Tensors:
        count, rate = tf.cast(self._count.assign_add(1), tf.float32), problem.rate(self._learning_rate)
        size = rate * tf.sqrt(1 - self._beta_2**count) / (1 - self._beta_1**count)
        step = []
        for gradient, mean, square in zip(self._clipped_gradients(problem), self._means, self._squares):
            new_mean = mean.assign(mean + (gradient - mean) * (1 - self._beta_1))
            new_square = square.assign(square + (tf.square(gradient) - square) * (1 - self._beta_2))
            step.append(-tf.cast(size, gradient.dtype) * new_mean / (tf.sqrt(new_square) + self._epsilon))
        if self._weight_decay:
            decay = scaled(read(problem.variables), rate * problem.rate(self._weight_decay))
            step = [entry - shrink for entry, shrink in zip(step, decay)]
        served = problem._task.served
        return _constrained(step, served.only_trainable(served.given))

    def __repr__(self) -> str:
        return f"Adam({self._learning_rate})"


def _constrained(step: Tensors, variables: Sequence[Any]) -> Tensors:
    return [
        entry if variable.constraint is None else variable.constraint(variable + entry) - variable
        for entry, variable in zip(step, variables)
    ]


def as_optimizer(optimizer: Any) -> Optimizer:
    return optimizer if isinstance(optimizer, Optimizer) else Gradient(optimizer)
