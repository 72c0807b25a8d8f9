"""What an agent does with an optimizer, apart from asking it for updates."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _keras_compat, _tf_internals
from rlphase._types import AnyOptimizer
from rlphase.networks import Network
from rlphase.optimizers._gradient import Gradient, as_optimizer, wrapped_by
from rlphase.optimizers._learning_rate import LearningRate
from rlphase.optimizers._optimizer import Attachment, Optimizer, WithLearningRate
from rlphase.optimizers._wrappers import Wrapper
from rlphase.schedules import Linear, value_at


def attach(
    optimizer: AnyOptimizer, variables: Sequence[Any], attachment: Attachment, *, has_kl: bool, loss_name: str
) -> Optimizer:
    """Ties one of rlphase's or Keras' optimizers to its variables and to its agent.

    Args:
        has_kl: whether the loss that it will get has a KL divergence.
        loss_name: what an error calls that loss.
    """
    optimizer = as_optimizer(optimizer)
    optimizer._check_kl(has_kl, loss_name)
    optimizer._bind(variables, attachment.seed)
    optimizer._attachment = attachment
    return optimizer


def also_train(optimizer: Optimizer, network: Network) -> None:
    """Adds a network to those that an attached optimizer trains. Its slots start again."""
    served = optimizer._served
    attachment = optimizer._attachment
    assert served is not None and attachment is not None
    if optimizer._has_been_called:
        raise ValueError("This optimizer has begun to train. Add the network in the agent's constructor.")
    for part in optimizer._parts():
        part._served = None
        if isinstance(part, Gradient):
            part._keras = unattached(part._keras)
    optimizer._bind([*served.given, *network.weights], attachment.seed)
    optimizer._attachment = attachment._replace(penalized=(*attachment.penalized, network))


def trained_variables(optimizer: Optimizer) -> list[tf.Variable]:
    """The variables that an attached optimizer's steps move."""
    assert optimizer._served is not None
    return optimizer._served.trainable


def has_been_called(optimizer: Optimizer) -> bool:
    """Whether an update of this optimizer has been run or traced."""
    return optimizer._has_been_called


class SkippedSteps:
    """The sum of some optimizers' `skipped`. An update gives it among its results, which spares the log a reading."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self.optimizers = optimizers
        self._given = 0
        self._given_in: object = None
        """The epoch of `op_watch` in which an update gave the sum."""

    def in_graph(self) -> tf.Tensor:
        return sum((each._counts_in_graph().skipped for each in self.optimizers.values()), tf.constant(0, tf.int64))

    def take(self, count: int) -> bool:
        """Takes the value of `in_graph` from the update that has just run. Returns whether it has changed."""
        has_changed = count != self._given
        self._given = count
        self._given_in = _tf_internals.op_watch.epoch
        return has_changed

    def count(self) -> int:
        if _tf_internals.op_watch.is_still(self._given_in):
            return self._given
        return sum(optimizer.skipped for optimizer in self.optimizers.values())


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


def parts_with_rate(optimizer: Optimizer) -> list[Any]:
    """The optimizer itself, or those inside it, whose `learning_rate` can be assigned to."""
    return [part for part in optimizer._parts() if isinstance(part, WithLearningRate | Gradient)]


def rate_settings(optimizer: Optimizer) -> list[Any]:
    """The number or schedule that each part with a learning rate has now."""
    parts = parts_with_rate(optimizer)
    schedules = [_keras_compat.learning_rate_setting(x._keras) if isinstance(x, Gradient) else None for x in parts]
    return [schedule if callable(schedule) else part.learning_rate for part, schedule in zip(parts, schedules)]


def trains_networks(optimizer: Optimizer) -> bool:
    """Whether its agent has tied it to a network, and not just to a lone variable such as a temperature."""
    return optimizer._attachment is not None and bool(optimizer._attachment.penalized)


def unattached(optimizer: Any) -> Any:
    """A new optimizer with the same settings, which serves no variables yet."""
    if isinstance(optimizer, _keras_compat.OPTIMIZER_TYPES):
        return _keras_compat.fresh_optimizer(optimizer)
    fresh = copy.copy(optimizer)
    fresh._served = fresh._attachment = None
    fresh._traced = fresh._has_been_called = False
    if isinstance(fresh, WithLearningRate):
        fresh._rate = LearningRate(fresh.learning_rate)
    if isinstance(fresh, Gradient):
        fresh._keras = unattached(fresh._keras)
    if isinstance(fresh, Wrapper):
        fresh._wrapped = list(map(unattached, fresh._wrapped))
    return fresh


_SETTINGS_THAT_ADD_SLOTS = ("momentum", "centered", "amsgrad", "use_ema")
_COPIES_OF_THE_WEIGHTS = {"Lookahead": "slow", "MovingAverage": "average"}


def slot_kinds(optimizer: Optimizer) -> list[str]:
    """The kind of each part that has slots. Parts without any, such as `Clip`, may come and go."""
    return [
        _keras_kind(part._keras) if isinstance(part, Gradient) else type(part).__name__
        for part in optimizer._parts()
        if part._own_slots()
    ]


def _keras_kind(optimizer: Any) -> str:
    attributes = vars(optimizer)
    details = [name for name in _SETTINGS_THAT_ADD_SLOTS if attributes.get(name, attributes.get(f"_{name}"))]
    if (inner := wrapped_by(optimizer)) is not None:
        details.append(_keras_kind(inner))
    family = "legacy Keras" if "_hyper" in attributes else "Keras"
    return f"{family} {type(optimizer).__name__}({', '.join(details)})"


def state_in_format_1(optimizer: Optimizer) -> list[tf.Variable]:
    """Format 1 has the slots that a Keras optimizer lists itself, in its order."""
    slots = [
        _keras_compat.optimizer_variables(part._keras) if isinstance(part, Gradient) else part._own_slots()
        for part in optimizer._parts()
    ]
    return [optimizer._counters, *(slot for own in slots for slot in own), *optimizer._generators()]


def why_inexact(optimizer: Optimizer, *, format_1: bool) -> str | None:
    """Why the optimizer does not go on exactly as it would have, if it does not."""
    if any(hasattr(each, "_u_product_counter") for each in _keras_optimizers(optimizer)):
        return "Keras 2's Nadam counts its steps outside its variables. Use keras.optimizers.legacy.Nadam"
    if format_1 and len(state_in_format_1(optimizer)) < len(optimizer._state()):
        return "format 1 lacks the slots of the optimizer inside an Addons wrapper. New checkpoints have them"
    return None


def start_from_weights(optimizer: Optimizer) -> None:
    """After the weights were replaced: renews the slots that start as copies of them, and would pull them back."""
    assert optimizer._served is not None
    for each in _keras_optimizers(optimizer):
        if wrapped_by(each) is not None and (name := _COPIES_OF_THE_WEIGHTS.get(type(each).__name__)):
            for variable in optimizer._served.only_trainable(optimizer._served.given):
                each.get_slot(variable, name).assign(variable)


def _keras_optimizers(optimizer: Optimizer) -> list[Any]:
    found = [part._keras for part in optimizer._parts() if isinstance(part, Gradient)]
    for each in found:
        if (inner := wrapped_by(each)) is not None:
            found.append(inner)
    return found
