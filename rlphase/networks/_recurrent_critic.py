"""A critic with memory: its state follows the observations alone, so that it can value any action at any step."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rlphase.networks._adapters import Composite
from rlphase.networks._blocks import join
from rlphase.networks._network import Network
from rlphase.phase import PhaseContext


class RecurrentCritic(Composite):
    """Takes an observation and an action. Its first part reads the observation, and the action joins its outputs."""

    def then(self, head: Network) -> Network:
        return RecurrentCritic([*self.parts, head])

    def _combine(self, inputs: Any, run: Any, *, time_axes: int) -> Any:
        observations, actions = inputs
        features = join([run(0, observations), actions], batch_axes=1 + time_axes)
        for index in range(1, len(self.parts)):
            features = run(index, features)
        return features

    def at_steps(
        self,
        inputs: Any,
        state: Any,
        resets: tf.Tensor,
        pick: Callable[[Any], Any],
        *,
        phase: PhaseContext,
    ) -> Any:
        """The outputs `[N, ...]` for some steps of sequences, each with its own action. A step may come twice.

        Args:
            inputs: the observations `[B, T, ...]`, and the actions `[N, D]`.
            state: that before the first step.
            resets: as in `unroll`.
            pick: takes the N steps from tensors `[B, T, ...]`.
            phase: that of the pass.
        """
        observations, actions = inputs

        def run(index: int, features: Any) -> Any:
            if index == 0:
                return pick(self.parts[0].unroll(features, state[0], resets, phase=phase)[0])
            return self.parts[index](features, phase=phase)[0]

        def example() -> Any:
            return pick(observations), actions

        return self._run(phase, example, lambda: self._combine(inputs, run, time_axes=0))
