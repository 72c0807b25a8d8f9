"""Policies: in tensors, from observations and state to actions."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from rlphase._types import Nest, Row
from rlphase.networks import Network
from rlphase.networks._network import has_state
from rlphase.objectives._cloning import discrete_cloning_loss
from rlphase.objectives._distributions import ILLEGAL
from rlphase.objectives._values import best_actions
from rlphase.phase import EVAL, PhaseContext, check_phase
from rlphase.schedules import Rate, check_rate, value_at


class Inputs(Protocol):
    """Gives what a network takes for the observations at hand; for a critic, together with actions."""

    def __call__(self, network: Network, actions: tf.Tensor | None = None) -> Nest: ...


class Policy:
    """Turns a network's outputs into actions. To write a new kind, override `choose`, and `noise` if it explores.

    Noise is drawn on the host and passed in. Without it the same code acts greedily, and is exported.
    `clone_behavior` also needs `cloning_loss`, and AIRL needs `log_prob`.

    Args:
        networks: the one that chooses, and then any others whose state must be carried from step to step.
        phase: the phase of an exploring pass. A greedy one is always EVAL.
    """

    def __init__(self, networks: Sequence[Network], *, phase: PhaseContext = EVAL) -> None:
        check_phase(phase)
        self.networks, self.phase = tuple(networks), phase
        self.recurrent = any(map(has_state, networks))

    def choose(self, outputs: Nest, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        """Actions in the agent's form, for the first network's outputs. With `noise` None, they are greedy."""
        raise NotImplementedError(f"{type(self).__name__} must define choose(self, outputs, masks, noise).")

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray | None:
        """What `choose` explores with, after `steps` env steps."""
        return None

    def cloning_loss(self, outputs: Nest, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        """`[B]`: how far the outputs are from choosing these actions, while they still explore a little."""
        raise NotImplementedError(
            f"To be cloned, {type(self).__name__} must define cloning_loss(self, outputs, masks, actions)."
        )

    def log_prob(self, outputs: Nest, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        """`[B]`: the log probability, or density, that it explores with these actions."""
        raise NotImplementedError(f"{type(self).__name__} gives its actions no probabilities.")

    @property
    def has_probabilities(self) -> bool:
        """Whether it defines `log_prob`."""
        return type(self).log_prob is not Policy.log_prob

    def random_share(self, steps: int) -> float:
        """The probability that an exploring action is drawn uniformly from the legal ones instead."""
        return 0.0

    def metrics(self, steps: int) -> Row:
        """The settings of exploration that are worth logging."""
        return {}

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        """What `predict` gives beside the actions, by name, for the outputs of each network."""
        return {"outputs": outputs[0]}

    @property
    def acting_networks(self) -> list[Network]:
        """Those that run at every step."""
        return [self.networks[0], *filter(has_state, self.networks[1:])]

    def initial_state(self, batch_size: int | tf.Tensor) -> Nest:
        """The networks' state at the start of an episode."""
        return self._joined([network.initial_state(batch_size) for network in self.networks])

    def _joined(self, states: list[Nest]) -> Nest:
        if len(states) == 1:
            return states[0]
        return tuple(states) if self.recurrent else ()

    def run(self, inputs: Inputs, state: Nest, phase: PhaseContext, *, everything: bool) -> tuple[list[Nest], Nest]:
        """The float32 outputs of the acting networks, or of all of them, and the next state."""
        outputs, states = [], [state] if len(self.networks) == 1 else list(state or [()] * len(self.networks))
        for index, network in enumerate(self.networks):
            if everything or index == 0 or has_state(network):
                own, states[index] = network(inputs(network), states[index], phase=phase)
                outputs.append(tf.nest.map_structure(lambda x: tf.cast(x, tf.float32), own))
        return outputs, self._joined(states)


class EpsilonGreedy(Policy):
    """Takes the legal action of the highest value, or with probability `epsilon` a random one.

    Args:
        network: gives the values `[B, A]`.
        epsilon: a number or a schedule.
        phase: the phase of an exploring pass.
        outputs: for a network that gives something else, names its outputs. "q_values" are the values.
    """

    def __init__(
        self,
        network: Network,
        epsilon: Rate,
        *,
        phase: PhaseContext = EVAL,
        outputs: Callable[[tf.Tensor], dict[str, tf.Tensor]] = lambda values: {"q_values": values},
    ) -> None:
        super().__init__([network], phase=phase)
        check_rate("epsilon", epsilon, 0.0, 1.0)
        self._epsilon, self._named = epsilon, outputs

    def choose(self, outputs: tf.Tensor, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        return best_actions(self._named(outputs)["q_values"], masks)

    def cloning_loss(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        values = self._named(outputs)["q_values"]
        return discrete_cloning_loss(values if masks is None else tf.where(masks, values, ILLEGAL), actions)

    def random_share(self, steps: int) -> float:
        return float(value_at(self._epsilon, steps))

    def metrics(self, steps: int) -> Row:
        return {"epsilon": self.random_share(steps)}

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        return self._named(outputs[0])
