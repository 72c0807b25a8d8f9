"""What an agent does with an optimizer, apart from asking it for updates."""

import copy
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _keras_compat
from rlphase._types import AnyOptimizer
from rlphase.networks import Network
from rlphase.optimizers._gradient import Gradient, as_optimizer
from rlphase.optimizers._learning_rate import LearningRate
from rlphase.optimizers._optimizer import Optimizer, WithLearningRate
from rlphase.optimizers._wrappers import Wrapper
from rlphase.schedules import Linear, value_at


def attach(
    optimizer: AnyOptimizer,
    variables: Sequence[Any],
    *,
    seed: int,
    clock: Callable[[], tf.Tensor],
    penalized: Sequence[Network],
    has_kl: bool,
    holder: str,
) -> Optimizer:
    """Ties one of rlphase's or Keras' optimizers to its variables and to its agent's clock.

    The regularisers of the `penalized` networks count in each loss.
    """
    optimizer = as_optimizer(optimizer)
    optimizer._check_kl(has_kl, holder)
    optimizer._bind(variables, seed)
    optimizer._agent_clock, optimizer._penalized = clock, tuple(penalized)
    return optimizer


def state_variables(optimizer: Optimizer) -> list[tf.Variable]:
    """Its counters, slots and seeds, in the order that checkpoints keep them in."""
    return optimizer._state()


def current_learning_rate(optimizer: Optimizer, steps: int) -> float | None:
    """The learning rate of the first part that has one, at the agent's `steps`. Keras' optimizers count updates."""
    for part in optimizer._parts():
        rate: Any = getattr(part, "learning_rate", None)
        if isinstance(rate, (numbers.Real, Linear, LearningRateSchedule, tf.Variable)):
            return float(value_at(rate, steps))
    return None


def unattached(optimizer: Any) -> Any:
    """A new optimizer with the same settings, which serves no variables yet."""
    if isinstance(optimizer, _keras_compat.OPTIMIZER_TYPES):
        return _keras_compat.fresh_optimizer(optimizer)
    fresh = copy.copy(optimizer)
    fresh._served = fresh._agent_clock = None
    fresh._traced = False
    if isinstance(fresh, WithLearningRate):
        fresh._rate = LearningRate(fresh.learning_rate)
    if isinstance(fresh, Gradient):
        fresh._keras = unattached(fresh._keras)
    if isinstance(fresh, Wrapper):
        fresh._wrapped = list(map(unattached, fresh._wrapped))
    return fresh
