"""The forward passes of Q-learning, over single steps and over sequences."""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from rlphase._compiled import fold_time, map_tensors
from rlphase.agents._policy import Policy
from rlphase.experience._transitions import Batch, Sequences
from rlphase.networks._network import Network, penalties
from rlphase.objectives import Objective
from rlphase.phase import EVAL, PhaseContext

_SHARE_OF_LARGEST_ERROR = 0.9
"""A sequence's priority mixes its largest and its mean error (Kapturowski et al., 2019)."""


class QAgent(Protocol):
    config: Any
    _policy: Policy
    _phases: dict[str, PhaseContext]

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor: ...
    def loss(self, outputs: tf.Tensor, next_outputs: tf.Tensor, batch: Batch) -> tf.Tensor: ...


class Examples(NamedTuple):
    drawn: Any
    """A `Batch` or `Sequences`, with observations as they are stored."""
    weights: Any
    """`[B]` importance weights, or None."""


def best_actions(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    legal = values if mask is None else tf.where(mask, values, values.dtype.min)
    return tf.argmax(legal, axis=-1, output_type=tf.int32)


def of_actions(outputs: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """`[B, A, ...]` to `[B, ...]`. Unlike a gather, this has a dense gradient."""
    chosen = tf.one_hot(actions, outputs.shape[1], True, False)
    chosen = tf.reshape(chosen, [-1, outputs.shape[1]] + [1] * (outputs.shape.rank - 2))
    return tf.reduce_sum(tf.where(chosen, outputs, 0.0), axis=1)


class QLearning(Objective):
    """The agent's `loss` between the online network's outputs and the target's for the best next action."""

    def __init__(self, agent: QAgent, online: Network, target: Network) -> None:
        self._agent, self._online, self._target = agent, online, target

    def reference(self, examples: Examples, phase: PhaseContext) -> Any:
        batch = self.transitions(examples)
        return self._bootstrap(
            lambda network, phase: network(batch.next_observations, phase=phase)[0], batch.next_masks
        )

    def _bootstrap(self, run: Any, masks: tf.Tensor | None) -> tf.Tensor:
        agent = self._agent
        outputs = tf.cast(run(self._target, agent._phases["target"]), tf.float32)
        judged = (
            tf.cast(run(self._online, agent._phases["next_action"]), tf.float32) if agent.config.double else outputs
        )
        return of_actions(outputs, best_actions(agent.q_values(judged), masks))

    def loss(self, examples: Examples, phase: PhaseContext, reference: Any) -> tf.Tensor:
        batch = self.transitions(examples)
        losses = self._agent.loss(self._outputs(examples, phase, reference), self.next_outputs(reference), batch)
        if losses.shape != batch.rewards.shape:
            raise ValueError(
                f"`loss` must give one loss for each transition, {batch.rewards.shape}; got {losses.shape}."
            )
        losses = self._per_example(losses, examples)
        return (losses if examples.weights is None else examples.weights * losses) + penalties(self._online)

    def errors(self, examples: Examples, phase: PhaseContext, reference: Any) -> tf.Tensor:
        """What priorities follow: the size of the TD error, or for a distribution the loss."""
        outputs, next_outputs = self._outputs(examples, phase.probe(), reference), self.next_outputs(reference)
        batch = self.transitions(examples)
        if outputs.shape.rank == 1:
            return tf.abs(batch.rewards + batch.discounts * next_outputs - outputs)
        return self._agent.loss(outputs, next_outputs, batch)

    def transitions(self, examples: Examples) -> Batch:
        batch, features = examples.drawn, self._agent._policy.features
        return batch._replace(
            observations=features(batch.observations), next_observations=features(batch.next_observations)
        )

    def next_outputs(self, reference: Any) -> tf.Tensor:
        return reference

    def _outputs(self, examples: Examples, phase: PhaseContext, reference: Any) -> tf.Tensor:
        batch = self.transitions(examples)
        return of_actions(tf.cast(self._online(batch.observations, phase=phase)[0], tf.float32), batch.actions)

    def _per_example(self, losses: tf.Tensor, examples: Examples) -> tf.Tensor:
        return losses


class RecurrentQLearning(QLearning):
    """Unrolls from the stored state. Its reference is the next outputs `[B, L, ...]` and the burnt-in state."""

    def _features(self, drawn: Sequences) -> Any:
        return self._agent._policy.features_over_time(drawn.observations, drawn.resets)

    def _unroll(self, network: Network, drawn: Sequences, times: slice, state: Any, phase: PhaseContext) -> tuple:
        features, resets = map_tensors(lambda x: x[:, times], (self._features(drawn), drawn.resets))
        return network.unroll(features, state, resets, phase=phase)

    def reference(self, examples: Examples, phase: PhaseContext) -> Any:
        drawn, burn_in = examples.drawn, self._agent.config.burn_in
        state = burnt_in = tf.nest.pack_sequence_as(self._online.initial_state(1), drawn.state)
        if burn_in:
            burnt_in = self._unroll(self._online, drawn, slice(burn_in), state, EVAL)[1]

        def run(network: Network, phase: PhaseContext) -> tf.Tensor:
            outputs, _ = self._unroll(network, drawn, slice(None), state, phase)
            return fold_time(tf.gather(outputs, drawn.bootstrap, batch_dims=1))

        outputs = self._bootstrap(run, fold_time(drawn.steps.next_masks))
        return tf.reshape(outputs, [*drawn.acted.shape, *outputs.shape[1:]]), burnt_in

    def errors(self, examples: Examples, phase: PhaseContext, reference: Any) -> tf.Tensor:
        acted = examples.drawn.acted
        errors = tf.where(acted, tf.reshape(super().errors(examples, phase, reference), acted.shape), 0.0)
        largest, mean = tf.reduce_max(errors, axis=1), self._per_example(errors, examples)
        return _SHARE_OF_LARGEST_ERROR * largest + (1 - _SHARE_OF_LARGEST_ERROR) * mean

    def transitions(self, examples: Examples) -> Batch:
        drawn = examples.drawn
        features = self._features(drawn)
        observations = map_tensors(lambda x: x[:, self._learned(drawn)], features)
        next_observations = map_tensors(lambda x: tf.gather(x, drawn.bootstrap, batch_dims=1), features)
        return fold_time(drawn.steps._replace(observations=observations, next_observations=next_observations))

    def next_outputs(self, reference: Any) -> tf.Tensor:
        return fold_time(reference[0])

    def _learned(self, drawn: Sequences) -> slice:
        return slice(self._agent.config.burn_in, self._agent.config.burn_in + drawn.acted.shape[1])

    def _outputs(self, examples: Examples, phase: PhaseContext, reference: Any) -> tf.Tensor:
        drawn = examples.drawn
        outputs, _ = self._unroll(self._online, drawn, self._learned(drawn), reference[1], phase)
        return of_actions(tf.cast(fold_time(outputs), tf.float32), fold_time(drawn.steps.actions))

    def _per_example(self, losses: tf.Tensor, examples: Examples) -> tf.Tensor:
        acted = examples.drawn.acted
        return tf.reduce_mean(tf.where(acted, tf.reshape(losses, acted.shape), 0.0), axis=1)
