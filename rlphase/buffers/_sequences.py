"""Replayed sequences, for networks with state."""

import dataclasses
from typing import NamedTuple, Self

import tensorflow as tf

from rlphase._compiled import fold_time, map_tensors, unfold_time
from rlphase._types import Array, Nest
from rlphase.buffers._minibatch import Minibatch
from rlphase.networks import Network
from rlphase.phase import EVAL, PhaseContext
from rlphase.spaces import Leaves

_SHARE_OF_LARGEST_ERROR = 0.9
"""A sequence's priority mixes its largest and its mean error (Kapturowski et al., 2019)."""


class Windows(NamedTuple):
    """The time of replayed sequences. A window is a burn-in, L steps to learn from, and `n_step` to bootstrap from."""

    resets: Array
    """`[S, W]`, true at the first row of an episode."""
    acted: Array
    """`[S, L]`, false at the final observation of an episode, which has no action and no loss."""
    bootstrap: Array
    """`[S, L]`, the position in the window that each step bootstraps from."""
    burn_in: Array
    """`[S, burn_in]`, of no use but its shape: all that a batch holds has a row for each example."""
    states: Leaves
    """`[S, ...]`, stored when the first row was acted on."""
    warm_states: Leaves = ()
    """The same after the burn-in."""


class ReplayedSequences(Minibatch):
    """S windows of one env each. It shows their `B = S * L` steps as one flat batch."""

    def after_burn_in(self) -> Self:
        time, warm = self._arrays.time, []
        for network in self._spec.networks:
            state = self._spec.state_of(network, time.states)
            if self._learned.start and tf.nest.flatten(state):
                state = self._unroll(network, slice(self._learned.start), time.states, EVAL)[1]
            warm += tf.nest.flatten(state)
        return dataclasses.replace(self, _arrays=self._arrays._replace(time=time._replace(warm_states=warm)))

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        acted = fold_time(self._arrays.time.acted)
        total, count = tf.reduce_sum(tf.where(acted, values, 0.0)), tf.reduce_sum(tf.cast(acted, tf.float32))
        return total / tf.maximum(count, 1.0)

    @property
    def _learned(self) -> slice:
        burn_in, length = self._arrays.time.burn_in.shape[1], self._arrays.time.acted.shape[1]
        return slice(burn_in, burn_in + length)

    def _by_step(self, nest: Nest) -> Nest:
        return fold_time(nest)

    def _by_example(self, nest: Nest) -> Nest:
        return unfold_time(nest, self._arrays.time.acted)

    def _mean_by_example(self, losses: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.where(self._arrays.time.acted, self._by_example(losses), 0.0), axis=1)

    def _error_by_example(self, errors: tf.Tensor) -> tf.Tensor:
        largest = tf.reduce_max(tf.where(self._arrays.time.acted, self._by_example(errors), 0.0), axis=1)
        return _SHARE_OF_LARGEST_ERROR * largest + (1 - _SHARE_OF_LARGEST_ERROR) * self._mean_by_example(errors)

    def _at_bootstrap(self, windows: Nest) -> Nest:
        return fold_time(map_tensors(lambda x: tf.gather(x, self._arrays.time.bootstrap, batch_dims=1), windows))

    def _leaves(self) -> Leaves:
        return fold_time([leaf[:, self._learned] for leaf in self._arrays.observations])

    def _next_leaves(self) -> Leaves:
        return self._at_bootstrap(self._arrays.observations)

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if actions is not None:
            return super()._forward(network, actions, phase)
        return fold_time(self._unroll(network, self._learned, self._arrays.time.warm_states, phase)[0])

    def _forward_next(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if actions is not None:
            return super()._forward_next(network, actions, phase)
        return self._at_bootstrap(self._unroll(network, slice(None), self._arrays.time.states, phase)[0])

    def _unroll(self, network: Network, times: slice, states: Leaves, phase: PhaseContext) -> tuple[Nest, Nest]:
        leaves, resets = map_tensors(lambda x: x[:, times], (self._arrays.observations, self._arrays.time.resets))
        inputs = unfold_time(self._spec.preprocessor.inputs(network, fold_time(leaves)), resets)
        return network.unroll(inputs, self._spec.state_of(network, states), resets, phase=phase)
