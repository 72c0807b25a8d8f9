"""What an on-policy update sees: a whole round of transitions."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from rlphase._compiled import fold_time, map_tensors, repeat, unfold_time
from rlphase._types import Array, Nest
from rlphase.buffers._minibatch import Minibatch
from rlphase.networks import Network
from rlphase.networks._network import unroll_from
from rlphase.phase import PhaseContext
from rlphase.spaces import Leaves


class Runs(NamedTuple):
    """The time of a round, which lies env after env."""

    first: Array
    """True at each step that does not continue the one before it."""
    states: Leaves
    """The networks' state before each step."""
    next_states: Leaves


class RolloutSteps(Minibatch):
    """Steps of a round. If a network has state, an example is a sequence of them, shown as flat steps."""

    @property
    def _recurrent(self) -> bool:
        return self._arrays.time.first.shape.rank == 2

    def _by_step(self, nest: Nest) -> Nest:
        return fold_time(nest) if self._recurrent else nest

    def _by_example(self, nest: Nest) -> Nest:
        return unfold_time(nest, self._arrays.time.first) if self._recurrent else nest

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if not self._recurrent:
            return super()._forward(network, actions, phase)
        first, stored = self._arrays.time.first, self._spec.state_of(network, self._arrays.time.states)
        inputs = self._by_example(self._spec.preprocessor.inputs(network, self._leaves(), actions))
        # A sequence may run on into another env's steps, so a reset takes the state that was stored there.
        return fold_time(unroll_from(network, inputs, map_tensors(lambda x: x[:, 0], stored), first, stored, phase)[0])

    def _forward_next(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        return self._step(network, self._next_leaves(), actions, self._by_step(self._arrays.time.next_states), phase)


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout(RolloutSteps):
    """A round of transitions that the present policy collected: a `Minibatch` of all of them, env after env."""

    _orders: tf.Tensor | None = None
    """`[updates, examples]`, the rows of each minibatch."""
    _discount: float = 1.0

    @classmethod
    def __tf_unflatten__(cls, fixed: Nest, tensors: Nest) -> RolloutSteps:  # type: ignore[override]
        """What an optimizer draws from a round is no longer one."""
        return RolloutSteps.__tf_unflatten__(fixed, tensors)

    def advantages(self, values: tf.Tensor, next_values: tf.Tensor, gae_lambda: float) -> tf.Tensor:
        """Generalised advantage estimates `[B]` (Schulman et al., 2016). With `values` added, they are λ-returns."""
        errors = self.rewards + self.discounts * self._checked("value", next_values) - self._checked("value", values)
        return discounted_sums(errors, self._by_step(self._arrays.time.first), self._discount * gae_lambda)

    def for_each_minibatch(
        self, update: Callable[[Minibatch], object], *, until: Callable[[Minibatch], tf.Tensor] | None = None
    ) -> None:
        """Calls `update` on each shuffled minibatch of each epoch, in a loop that compiles.

        Args:
            update: takes the optimizers' steps, and gives its metrics to `Agent.report`.
            until: is asked before each call. Once it gives true, the rest are left out.
        """
        assert self._orders is not None
        orders, whole = self._orders, RolloutSteps(self._spec, self._arrays, self._values)
        count = orders.shape[0]

        def minibatch(index: tf.Tensor) -> Minibatch:
            return map_tensors(lambda x: tf.gather(x, tf.gather(orders, index)), whole)

        if until is None:
            repeat(count, lambda index: update(minibatch(index)))
            return

        def step(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            update(minibatch(index))
            return index + 1, until(minibatch((index + 1) % count))

        start = tf.constant(0), until(minibatch(tf.constant(0)))
        tf.while_loop(lambda index, stop: (index < count) & ~stop, step, start, parallel_iterations=1)


def discounted_sums(terms: tf.Tensor, first: tf.Tensor, decay: float) -> tf.Tensor:
    """For each of `[N]` terms, its sum with the decayed terms after it, up to where `first` starts another run."""
    sums, carry = terms, tf.where(tf.concat([first[1:], [True]], axis=0), 0.0, decay)
    # Each pass doubles how far the sums reach, so N steps take log N vector operations and no loop.
    for reach in (2**power for power in range((sums.shape[0] - 1).bit_length())):
        sums, carry = sums + carry * tf.pad(sums[reach:], [[0, reach]]), carry * tf.pad(carry[reach:], [[0, reach]])
    return sums
