"""What an agent does with an optimizer, apart from asking it for updates."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from rlphase import _stack
from rlphase.optimizers._gradient import Gradient, as_optimizer
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._wrappers import Wrapper


def attach(
    optimizer: Any, variables: Sequence[Any], *, seed: int, clock: Callable[[], tf.Tensor], has_kl: bool, holder: str
) -> Optimizer:
    """Ties one of rlphase's or Keras' optimizers to its variables and to its agent's clock."""
    optimizer = as_optimizer(optimizer)
    optimizer._check_kl(has_kl, holder)
    optimizer._bind(variables, seed)
    optimizer._agent_clock = clock
    return optimizer


def state_variables(optimizer: Optimizer) -> list[tf.Variable]:
    """Its counters, slots and seeds, in the order that checkpoints keep them in."""
    return optimizer._state()


def unattached(optimizer: Any) -> Any:
    """A new optimizer with the same settings, which serves no variables yet."""
    if isinstance(optimizer, _stack.OPTIMIZER_TYPES):
        return type(optimizer).from_config(optimizer.get_config())
    fresh = copy.copy(optimizer)
    fresh._served = fresh._agent_clock = None
    if isinstance(fresh, Gradient):
        fresh._keras = unattached(fresh._keras)
    if isinstance(fresh, Wrapper):
        fresh._wrapped = list(map(unattached, fresh._wrapped))
    return fresh
