"""Any number of critics, used together."""

from typing import Protocol

import tensorflow as tf

from rlphase._types import Nest
from rlphase.networks import Network
from rlphase.phase import PhaseContext


class Forward(Protocol):
    """Runs a network on some observations, as `Minibatch.forward` and `forward_next` do."""

    def __call__(self, network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> Nest: ...


class Critics(tuple[Network, ...]):
    """A tuple of networks that each value an observation with an action. `Agent.add_critics` makes one.

    Each method takes `forward`, which is a batch's `forward` or `forward_next`.
    """

    def outputs(self, forward: Forward, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        """What each of the N critics gives, as `[B, N, ...]`."""
        return tf.stack([forward(critic, actions, phase=phase) for critic in self], axis=1)

    def values(self, forward: Forward, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        """The values `[B, N]` of critics that each give one number."""
        return tf.concat([forward(critic, actions, phase=phase) for critic in self], axis=1)

    def lowest(self, forward: Forward, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        """The lowest `[B]` of those values, which counters overestimation."""
        return tf.reduce_min(self.values(forward, actions, phase), axis=1)
