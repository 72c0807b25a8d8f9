"""Policies: in tensors, from observations and state to actions."""

import copy
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase._types import Nest, Row, Space
from rlphase.acting._critics import Forward
from rlphase.networks import Network
from rlphase.networks._network import has_state
from rlphase.objectives._distributions import ILLEGAL, Gaussian, squashed_sample
from rlphase.objectives._policies import discrete_cloning_loss, squared_distance
from rlphase.objectives._values import best_actions
from rlphase.phase import EVAL, PhaseContext, check_phase
from rlphase.schedules import Rate, check_rate, value_at
from rlphase.spaces import Actions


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

    Attributes:
        prefilled_steps: those that `fill_replay` has given the agent, which count towards a warm-up.
    """

    prefilled_steps = 0

    def __init__(self, networks: Sequence[Network], *, phase: PhaseContext = EVAL) -> None:
        check_phase(phase)
        self.networks = tuple(networks)
        self.phase = phase
        self.recurrent = any(map(has_state, networks))

    def choose(self, outputs: Nest, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        """Actions as `Minibatch.actions` has them, for the first network's outputs. Greedy without `noise`."""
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
        """What `predict` gives with the actions, by name, for the outputs of each network."""
        return {"outputs": outputs[0]}

    @property
    def acting_networks(self) -> list[Network]:
        """The networks that run at every step: the one that chooses, and those with state."""
        return [self.networks[0], *filter(has_state, self.networks[1:])]

    def initial_state(self, batch_size: int | tf.Tensor) -> Nest:
        """The networks' state at the start of an episode."""
        return self._joined([network.initial_state(batch_size) for network in self.networks])

    def _joined(self, states: list[Nest]) -> Nest:
        """The policy's state, from that of each network."""
        if len(states) == 1:
            return states[0]
        return tuple(states) if self.recurrent else ()

    def run(self, inputs: Inputs, state: Nest, phase: PhaseContext, *, everything: bool) -> tuple[list[Nest], Nest]:
        """The float32 outputs of the acting networks, or of all of them, and the next state."""
        outputs: list[Nest] = []
        states = [state] if len(self.networks) == 1 else list(state or [()] * len(self.networks))
        for index, network in enumerate(self.networks):
            if everything or index == 0 or has_state(network):
                own, states[index] = network(self._inputs_of(network, inputs, outputs), states[index], phase=phase)
                outputs.append(tf.nest.map_structure(lambda x: tf.cast(x, tf.float32), own))
        return outputs, self._joined(states)

    def _inputs_of(self, network: Network, inputs: Inputs, earlier_outputs: list[Nest]) -> Nest:
        return inputs(network)

    def deployed(self) -> "Policy":
        """The policy to export. It may leave out networks that have no part in choosing."""
        return self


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
        self._epsilon = epsilon
        self._named = outputs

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


_LOG_STD_RANGE = (-20.0, 2.0)
_CLONED_LOG_STD = -1.5
_NEAREST_TO_BOUND = 0.999
"""A tanh never reaches its bounds, where demonstrations often are."""


ActionValues: TypeAlias = Callable[[Forward, tf.Tensor, PhaseContext], tf.Tensor]
"""Gives the values `[B]` of actions, as `Critics.lowest` does."""


class _Bounded(Policy):
    """The base of the policies that keep continuous actions within -1 and 1."""

    def __init__(
        self,
        actor: Network,
        action_space: Space,
        random_steps: int,
        judge: ActionValues | None,
        critics: Sequence[Network],
        phase: PhaseContext,
    ) -> None:
        super().__init__([actor, *filter(has_state, critics)], phase=phase)
        self._size = self.action_size(action_space)
        self._random_steps = random_steps
        self._action_values = judge

    @classmethod
    def action_size(cls, action_space: Space) -> int:
        """D, the number of entries of an action. A space that is not continuous and bounded is refused."""
        actions = Actions(action_space)
        if not actions.continuous:
            raise ValueError(
                f"This agent needs continuous actions, got {action_space}. Use DQN or PPO for discrete ones."
            )
        if not actions.bounded:
            raise ValueError(
                f"This agent needs bounded actions, got {action_space}. Give the Box finite bounds, or use PPO."
            )
        return actions.size

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray:
        return generator.standard_normal((rows, self._size), np.float32)

    def random_share(self, steps: int) -> float:
        return float(steps + self.prefilled_steps < self._random_steps)

    def _inputs_of(self, network: Network, inputs: Inputs, earlier_outputs: list[Nest]) -> Nest:
        """A critic gets the greedy action, which its state does not depend on."""
        return inputs(network, self.choose(earlier_outputs[0], None, None) if earlier_outputs else None)

    def deployed(self) -> Policy:
        actor_alone = copy.copy(self)
        Policy.__init__(actor_alone, self.networks[:1], phase=self.phase)
        return actor_alone

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        def forward(network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> tf.Tensor:
            if network in self.networks:  # It has run, from its state.
                return outputs[self.networks.index(network)]
            return network(inputs(network, actions), phase=phase)[0]

        if self._action_values is None:
            return {}
        return {"q_values": self._action_values(forward, self.choose(outputs[0], masks, None), phase)}


class SquashedGaussianPolicy(_Bounded):
    """The tanh of a Gaussian, as in SAC.

    Args:
        actor: gives `[B, 2 * D]`: the means, and then the log standard deviations.
        action_space: the env's.
        random_steps: for so many env steps, it explores uniformly.
        judge: gives the "q_values" of `predict`, as `Critics.lowest` does.
        critics: those of them that have state run at every step too, so that the replay can store it.
        phase: the phase of an exploring pass.
    """

    def __init__(
        self,
        actor: Network,
        action_space: Space,
        *,
        random_steps: int = 0,
        judge: ActionValues | None = None,
        critics: Sequence[Network] = (),
        phase: PhaseContext = EVAL,
    ) -> None:
        super().__init__(actor, action_space, random_steps, judge, critics, phase)

    def sample(self, outputs: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Actions drawn with standard normal `noise`, and their log densities."""
        return squashed_sample(_gaussian(outputs), noise)

    def choose(self, outputs: tf.Tensor, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        return tf.tanh(_gaussian(outputs).mean) if noise is None else self.sample(outputs, noise)[0]

    def log_prob(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        inside = tf.clip_by_value(actions, -_NEAREST_TO_BOUND, _NEAREST_TO_BOUND)
        log_slopes = tf.reduce_sum(tf.math.log1p(-tf.square(inside)), axis=1)
        return _gaussian(outputs).log_prob(tf.atanh(inside)) - log_slopes

    def cloning_loss(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        """Not the likelihood, which the actions at the bounds would rule."""
        mean, log_std = tf.split(outputs, 2, axis=1)
        return squared_distance(tf.tanh(mean), actions) + squared_distance(log_std, _CLONED_LOG_STD)

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        return _gaussian(outputs[0])._asdict() | super().describe(outputs, masks, inputs, phase)


def _gaussian(outputs: tf.Tensor) -> Gaussian:
    mean, log_std = tf.split(outputs, 2, axis=1)
    return Gaussian(mean, tf.clip_by_value(log_std, *_LOG_STD_RANGE))


class DeterministicPolicy(_Bounded):
    """The tanh of the actor's outputs, with Gaussian noise when it explores, as in TD3.

    Args:
        actor: gives `[B, D]`.
        action_space: the env's.
        noise: its standard deviation, a number or a schedule.
        random_steps: for so many env steps, it explores uniformly.
        judge: gives the "q_values" of `predict`, as `Critics.lowest` does.
        critics: those of them that have state run at every step too, so that the replay can store it.
        phase: the phase of an exploring pass.
    """

    def __init__(
        self,
        actor: Network,
        action_space: Space,
        noise: Rate,
        *,
        random_steps: int = 0,
        judge: ActionValues | None = None,
        critics: Sequence[Network] = (),
        phase: PhaseContext = EVAL,
    ) -> None:
        super().__init__(actor, action_space, random_steps, judge, critics, phase)
        check_rate("noise", noise)
        self._deviation = noise

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray:
        return super().noise(generator, rows, steps) * np.float32(value_at(self._deviation, steps))

    def metrics(self, steps: int) -> Row:
        return {"exploration_noise": float(value_at(self._deviation, steps))}

    def choose(self, outputs: tf.Tensor, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        return tf.tanh(outputs) if noise is None else tf.clip_by_value(tf.tanh(outputs) + noise, -1.0, 1.0)

    def cloning_loss(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        return squared_distance(tf.tanh(outputs), actions)
