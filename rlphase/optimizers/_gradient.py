"""Keras' optimizers as sources of deltas."""

import itertools
from typing import Any

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _keras_compat
from rlphase._checks import check_number
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._problem import Outcome, Problem, Task, fails_only_by_rate
from rlphase.optimizers._variables import Served, Tensors, only_if, read, scaled, subtracted, write
from rlphase.schedules import Rate, check_rate

_CLAIMED = "_rlphase_claimed"


class Gradient(Optimizer):
    """The step of a Keras optimizer, with its weight decay and the variables' constraints.

    Args:
        keras_optimizer: a new one, used nowhere else.
        clip_norm: the largest global norm of the gradients.
    """

    def __init__(self, keras_optimizer: Any, clip_norm: Rate | None = None) -> None:
        if not isinstance(keras_optimizer, _keras_compat.OPTIMIZER_TYPES):
            raise TypeError(
                f"Expected an optimizer from rlphase.optimizers or Keras, got {keras_optimizer!r}. "
                "Pass an instance, such as rlphase.optimizers.Adam(1e-3)."
            )
        if hasattr(keras_optimizer, "inner_optimizer") or getattr(keras_optimizer, "loss_scale_factor", None):
            raise ValueError(
                "This Keras optimizer expects a scaled loss, and would shrink every step. Leave out its loss scaling: "
                "rlphase scales the gradients of float16 layers itself."
            )
        rate = _keras_compat.learning_rate_setting(keras_optimizer)
        if rate is not None and not callable(rate):
            with tf.init_scope():
                check_number("learning_rate", float(tf.convert_to_tensor(rate)), 0.0)
        if clip_norm is not None:
            check_rate("clip_norm", clip_norm, above=True)
        self._keras = keras_optimizer
        self._clip_norm = clip_norm

    @property
    def learning_rate(self) -> float | None:
        """The rate of the Keras optimizer's next step. A number can be assigned, unless it follows a schedule."""
        rate = self._next_rate()
        return None if rate is None else float(rate)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate, 0.0)
        if callable(_keras_compat.learning_rate_setting(self._keras)):
            raise ValueError("This Keras optimizer follows a schedule. To assign its rate, create it with a number.")
        self._keras.learning_rate = rate

    def _prepare(self, served: Served, seed: int) -> None:
        if vars(self._keras).get(_CLAIMED) or int(self._keras.iterations) > 0:
            raise ValueError(
                f"This Keras {type(self._keras).__name__} already serves a set of variables, and its slots "
                "belong to them. Create a new optimizer for each use."
            )
        _keras_compat.build_optimizer(self._keras, served.only_trainable(served.given))
        vars(self._keras)[_CLAIMED] = True

    def _own_slots(self) -> list[tf.Variable]:
        return keras_slots(self._keras)

    def _guarded_by_itself(self, served: Served) -> list[tf.Variable]:
        epsilon = getattr(self._keras, "epsilon", 1.0)
        is_stock = _keras_compat.is_stock(type(self._keras)) and isinstance(epsilon, int | float)
        return self._own_slots() if is_stock and fails_only_by_rate(served, epsilon) else []

    def _next_rate(self) -> tf.Tensor | None:
        rate = _keras_compat.learning_rate_setting(self._keras)
        if isinstance(rate, LearningRateSchedule):
            rate = rate(tf.convert_to_tensor(self._keras.iterations))
        elif callable(rate):
            rate = rate()
        return None if rate is None else tf.convert_to_tensor(rate)

    def _run(self, task: Task) -> Outcome:
        variables = task.served.trainable
        given = task.served.only_trainable(task.served.given)
        problem = Problem(task)
        gradients = scaled(problem.gradients(), problem._clipping(self._clip_norm))

        def apply(_: Tensors) -> Tensors:
            self._keras.apply_gradients(itertools.compress(zip(gradients, given), problem._has_gradient))
            return []

        rate = self._next_rate()
        finite = problem._finite if rate is None else problem._finite_at(tf.cast(rate, tf.float32))
        # Keras applies its step at once, so the step is read off the variables and then taken back.
        before = read(variables)
        only_if(finite, apply, [])
        after = read(variables)
        write(variables, before)
        return problem._outcome(subtracted(after, before), finite)._replace(exact_values=after)

    def __repr__(self) -> str:
        return f"Gradient({type(self._keras).__name__})"


def as_optimizer(optimizer: Any) -> Optimizer:
    return optimizer if isinstance(optimizer, Optimizer) else Gradient(optimizer)


def wrapped_by(optimizer: Any) -> Any:
    """The optimizer inside one of Addons' wrappers, such as Lookahead; or else None."""
    inner = vars(optimizer).get("_optimizer")
    return inner if isinstance(inner, _keras_compat.OPTIMIZER_TYPES) else None


def keras_slots(optimizer: Any) -> list[tf.Variable]:
    """All its slots and counters, in an order that is the same in every version of Keras."""
    slots = _keras_compat.optimizer_variables(optimizer)
    if (inner := wrapped_by(optimizer)) is not None:
        # At each step, the wrapper replaces the inner count with its own.
        return [*slots, *(slot for slot in keras_slots(inner) if not slot.name.endswith("iter:0"))]
    if hasattr(optimizer, "_u_product"):  # Nadam's is listed first, last or not at all.
        product = _keras_compat.raw(optimizer._u_product)
        return [*(slot for slot in slots if slot is not product), product]
    return slots
