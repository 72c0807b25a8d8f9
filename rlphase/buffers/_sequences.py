"""Batches whose examples are sequences of steps, for networks with state. They show their steps as flat rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from rlphase._compiled import fold_time, map_tensors, unfold_time
from rlphase._types import Array, Nest
from rlphase.buffers._minibatch import Arrays, Minibatch, UpdateContext
from rlphase.inputs._spec import Spec
from rlphase.networks import Network
from rlphase.networks._network import has_state, unroll_from
from rlphase.networks._recurrent_critic import RecurrentCritic
from rlphase.phase import EVAL, PhaseContext, naming_passes
from rlphase.spaces import Leaves

_SHARE_OF_LARGEST_ERROR = 0.9
"""A sequence's priority mixes its largest and its mean error (Kapturowski et al., 2019)."""


class ConsecutiveSteps(Minibatch):
    """Steps that each have their stored state. If the arrays are `[S, L, ...]`, a network unrolls over each row."""

    @property
    def _has_sequences(self) -> bool:
        return self._first.shape.rank == 2

    @property
    def _first(self) -> tf.Tensor:
        return self._arrays.first

    def _by_step(self, nest: Nest) -> Nest:
        return fold_time(nest) if self._has_sequences else nest

    def _by_example(self, nest: Nest) -> Nest:
        return unfold_time(nest, self._first) if self._has_sequences else nest

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if not self._has_sequences:
            return super()._forward(network, actions, phase)
        stored = self._spec.state_of(network, self._arrays.states)
        start = map_tensors(lambda x: x[:, 0], stored)
        inputs = self._by_example(self._spec.preprocessor.inputs(network, self._leaves(), actions))
        # A sequence may run on into another env's steps, so a reset takes the state that was stored there.
        outputs, _ = unroll_from(network, inputs, start, self._first, stored, phase)
        return fold_time(outputs)


class Windows(NamedTuple):
    """How S replayed sequences lie in time. Each is a window of W rows of one env:

        | burn-in | L steps to learn from | n_step rows to bootstrap from |

    Attributes:
        resets: `[S, W]`, true at the first row of an episode.
        acted: `[S, L]`, false at the final observation of an episode, which has no action and no loss.
        bootstrap: `[S, L]`, the position in the window that each step bootstraps from.
        burn_in: `[S, burn_in]`, of no use but its shape: all that a batch holds has a row for each example.
        states: `[S, ...]`, the networks' state when the first row was acted on.
        warm_states: the same after the burn-in.
    """

    resets: Array
    acted: Array
    bootstrap: Array
    burn_in: Array
    states: Leaves
    warm_states: Leaves = ()


@dataclasses.dataclass(frozen=True)
class UnpackWindows:
    """Makes `ReplayedSequences` of a sample's tensors, and runs their burn-in."""

    spec: Spec

    def __call__(self, arrays: Arrays, context: UpdateContext) -> Minibatch:
        with naming_passes("burn-in"):
            warm = ReplayedSequences(self.spec, arrays, context).states_after_burn_in()
        return ReplayedSequences(self.spec, arrays._replace(windows=arrays.windows._replace(warm_states=warm)), context)


class ReplayedSequences(Minibatch):
    """S windows of a replay. It shows the `B = S * L` steps to learn from."""

    def states_after_burn_in(self) -> Leaves:
        stored = self._arrays.windows.states
        warm = []
        for network in self._spec.networks:
            state = self._spec.state_of(network, stored)
            if self._learned.start and tf.nest.flatten(state):
                _, state = self._unroll(network, slice(self._learned.start), stored, EVAL)
            warm += tf.nest.flatten(state)
        return warm

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        acted = fold_time(self._arrays.windows.acted)
        count = tf.reduce_sum(tf.cast(acted, tf.float32))
        return tf.reduce_sum(tf.where(acted, values, 0.0)) / tf.maximum(count, 1.0)

    @property
    def _learned(self) -> slice:
        """The positions in a window of the steps to learn from."""
        burn_in = self._arrays.windows.burn_in.shape[1]
        return slice(burn_in, burn_in + self._arrays.windows.acted.shape[1])

    def _by_step(self, nest: Nest) -> Nest:
        return fold_time(nest)

    def _by_example(self, nest: Nest) -> Nest:
        return unfold_time(nest, self._arrays.windows.acted)

    def _mean_by_example(self, losses: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.where(self._arrays.windows.acted, self._by_example(losses), 0.0), axis=1)

    def _error_by_example(self, errors: tf.Tensor) -> tf.Tensor:
        largest = tf.reduce_max(tf.where(self._arrays.windows.acted, self._by_example(errors), 0.0), axis=1)
        return _SHARE_OF_LARGEST_ERROR * largest + (1 - _SHARE_OF_LARGEST_ERROR) * self._mean_by_example(errors)

    def _at_bootstrap(self, windows: Nest) -> Nest:
        """Of `[S, W, ...]`, the row that each step bootstraps from, as `[B, ...]`."""
        return fold_time(map_tensors(lambda x: tf.gather(x, self._arrays.windows.bootstrap, batch_dims=1), windows))

    def _leaves(self) -> Leaves:
        return fold_time([leaf[:, self._learned] for leaf in self._arrays.observations])

    def _next_leaves(self) -> Leaves:
        return self._at_bootstrap(self._arrays.observations)

    def with_next(self) -> Minibatch:
        return _JoinedSequences(self._spec, self._arrays, self._context)

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if actions is not None and not has_state(network):
            return super()._forward(network, actions, phase)
        return self._at_steps(network, self._learned, self._arrays.windows.warm_states, fold_time, actions, phase)

    def _forward_next(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if actions is not None and not has_state(network):
            return super()._forward_next(network, actions, phase)
        return self._at_steps(network, slice(None), self._arrays.windows.states, self._at_bootstrap, actions, phase)

    def _at_steps(
        self,
        network: Network,
        times: slice,
        states: Leaves,
        pick: Callable[[Nest], Nest],
        actions: tf.Tensor | None,
        phase: PhaseContext,
    ) -> Nest:
        """Unrolls a network over a part of the windows, and gives its outputs at the steps that `pick` takes."""
        if actions is None:
            return pick(self._unroll(network, times, states, phase)[0])
        assert isinstance(network, RecurrentCritic)
        (observations, _), resets = self._inputs(network, times)
        _, actions = self._spec.preprocessor.inputs(network, self._leaves(), actions)
        state = self._spec.state_of(network, states)
        return network.at_steps((observations, actions), state, resets, pick, phase=phase)

    def _unroll(self, network: Network, times: slice, states: Leaves, phase: PhaseContext) -> tuple[Nest, Nest]:
        inputs, resets = self._inputs(network, times)
        return network.unroll(inputs, self._spec.state_of(network, states), resets, phase=phase)

    def _inputs(self, network: Network, times: slice) -> tuple[Nest, tf.Tensor]:
        """A network's inputs `[S, T, ...]` and the resets. A critic's state ignores actions, so it gets zeros."""
        leaves, resets = map_tensors(lambda x: x[:, times], (self._arrays.observations, self._arrays.windows.resets))
        actions = None
        if isinstance(network, RecurrentCritic):
            zeros = tf.zeros((resets.shape.num_elements(), *self.actions.shape[1:]), self.actions.dtype)
            actions = self._features_of(zeros)
        return unfold_time(self._spec.preprocessor.inputs(network, fold_time(leaves), actions), resets), resets


class _JoinedSequences(ReplayedSequences):
    """What `ReplayedSequences.with_next` gives. One unrolling yields both the steps and those to bootstrap from."""

    def _leaves(self) -> Leaves:
        return [tf.concat(halves, axis=0) for halves in zip(super()._leaves(), self._next_leaves())]

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if not has_state(network):
            return self._step(network, self._leaves(), actions, (), phase)
        windows = self._arrays.windows
        start = self._learned.start
        stop = self._learned.stop

        def both(sequences: tf.Tensor) -> tf.Tensor:
            following = tf.gather(sequences, windows.bootstrap - start, batch_dims=1)
            return tf.concat(fold_time([sequences[:, : stop - start], following]), axis=0)

        pick = functools.partial(map_tensors, both)
        return self._at_steps(network, slice(start, None), windows.warm_states, pick, actions, phase)
