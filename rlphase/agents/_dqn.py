"""Deep Q-learning (Mnih et al., 2015), with the extensions of Rainbow and R2D2."""

import dataclasses
import math
from typing import NamedTuple

import tensorflow as tf
from gymnasium import spaces

from rlphase._checks import check_type
from rlphase._compiled import Metrics
from rlphase._defaults import UnlessImages
from rlphase._types import AnyOptimizer, Factory, Space
from rlphase.acting._policies import EpsilonGreedy
from rlphase.buffers._minibatch import Batch, Minibatch
from rlphase.building._audit import is_noisy
from rlphase.building._maker import check_outputs, choose_factory
from rlphase.core._agent import Agent
from rlphase.core._config import ReplayConfig, offline_weight, replay_buffer
from rlphase.networks import MLP, Network
from rlphase.networks._heads import ActionValueHead
from rlphase.objectives._values import best_actions, conservative_loss, of_actions, value_loss
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, EXPLORE, TRAIN, PhaseContext, Phases
from rlphase.schedules import Linear, Rate, check_rate
from rlphase.spaces import Actions, Observations
from rlphase.spaces._members import discrete_ranges

_CONSERVATIVE_WEIGHT = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(ReplayConfig):
    """The settings of `DQN`."""

    batch_size: int = UnlessImages(64, 32)
    replay_capacity: int = 100_000
    train_every: int = 16
    updates_per_train: int = 4
    target_sync_every: int = UnlessImages(10, 200)
    target_tau: Rate = 1.0
    n_step: int = UnlessImages(8, 5)
    epsilon: Rate | None = None
    """The share of random actions. None falls from 1 over 5,000 to 50,000 steps, or is 0 if `noisy`."""
    cut_returns: bool | None = None
    """End an n-step return before a random action, which is not the policy's fault. None is True but for images."""
    double: bool = True
    """Choose the next action with the online network (van Hasselt et al., 2016)."""
    dueling: bool | None = None
    """Split the agent's head into a value and advantages. None is True, unless `network=` brings its own head."""
    noisy: bool = False
    """Make the head a NoisyDense, and act and bootstrap in EXPLORE."""
    conservative_weight: Rate | None = None
    """The weight of CQL's penalty on actions that the data lacks. None is 1 in `train_offline`, and else 0."""
    sequence_length: int = 8
    """For a network with state: consecutive steps that are learned from together."""
    burn_in: int = 4
    """For a network with state: steps before those, which only bring the stored state up to date."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is not None:
            check_rate("epsilon", self.epsilon, 0.0, 1.0)
        if self.conservative_weight is not None:
            check_rate("conservative_weight", self.conservative_weight)
        for name in ("dueling", "cut_returns"):
            if getattr(self, name) is not None:
                check_type(name, getattr(self, name), bool)
        self._check_counts("sequence_length")
        self._check_counts("burn_in", minimum=0)


class DQN(Agent[DQNConfig]):
    """Deep Q-learning for Discrete actions. Its networks are "online" and "target".

    For another kind of value, override `head_shape`, `q_values` and `loss`. For a loss that sees the outputs
    for all actions, override `loss_over_actions`.

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes a network that gives features, to which the agent appends its head.
        network: in place of `torso`, makes the whole network, which gives `[B, A, *head_shape()]`.
        optimizer: one of rlphase's or of Keras'.
        config: the settings.
        seed: fixes the weights, the exploration, the replay's draws and the env's first reset.
    """

    _gives_logits = False

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        torso: Factory | None = None,
        network: Factory | None = None,
        optimizer: AnyOptimizer = None,
        config: DQNConfig | None = None,
        seed: int | None = None,
    ) -> None:
        looking = EXPLORE if self._checked_config(config).noisy else EVAL
        phases = Phases(act=looking, next_action=looking, target=looking, loss=TRAIN)
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=phases)
        config, actions = self.config, _count_actions(action_space, type(self).__name__)
        self._online = self._add_online(actions, torso, network)
        self._target = self.add_target("target", self._online)
        schedules = FOR_IMAGES if self._has_images() else default_schedules(self._preprocessor.observations, actions)
        self._optimizer = self.add_optimizer("optimizer", optimizer or Adam(schedules.learning_rate), self._online)
        self._synchronization = self.add_synchronization(
            self._target, tau=config.target_tau, every=config.target_sync_every
        )
        epsilon = self._epsilon(schedules.epsilon)
        self.policy = EpsilonGreedy(self._online, epsilon, phase=self.phases.act, outputs=self._named)
        self.buffer = replay_buffer(
            self.spec,
            config,
            cut_returns=not self._has_images() if config.cut_returns is None else config.cut_returns,
            sequence_length=config.sequence_length,
            burn_in=config.burn_in,
        )

    def train_step(self, batch: Minibatch) -> Metrics:
        targets = batch.forward_next(self._target, phase=self.phases.target)
        judged = batch.forward_next(self._online, phase=self.phases.next_action) if self.config.double else targets
        best = best_actions(self.q_values(judged), batch.next_masks)
        batch = batch.with_values(next_outputs=of_actions(targets, best))

        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            outputs = batch.forward(self._online, phase=phase)
            if phase == self.phases.loss:  # Not in an optimizer's trials.
                self.report({"mean_q": batch.mean(of_actions(self.q_values(outputs), batch.actions))})
            losses = self.loss_over_actions(outputs, batch["next_outputs"], batch.as_tuple())
            if weight := offline_weight(self.config.conservative_weight, _CONSERVATIVE_WEIGHT, batch):
                gaps = conservative_loss(self.q_values(outputs), batch.actions, batch.masks)
                losses += self.clock.value(weight) * gaps
            return batch.weighted(losses)

        if batch.prioritized:
            batch.prioritize(self._errors(batch))
        update = self._optimizer.update(loss, batch, phase=self.phases.loss)
        self._synchronization.update()
        return update.metrics | self._diagnose(batch)

    def head_shape(self) -> tuple[int, ...]:
        """The shape of the network's outputs for one action."""
        return ()

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """The values `[B, A]` that outputs `[B, A, *head_shape()]` stand for."""
        return outputs

    def loss(self, outputs: tf.Tensor, next_outputs: tf.Tensor, batch: Batch) -> tf.Tensor:
        """The loss `[B]` of each transition.

        Args:
            outputs: `[B, *head_shape()]`, the online network's for the actions taken.
            next_outputs: the same shape, the target network's for the best next actions.
            batch: the transitions.
        """
        # Not Huber: that fits the median, and so discounts the rare steps that end an episode.
        return value_loss(outputs, batch.rewards + batch.discounts * next_outputs)

    def loss_over_actions(self, outputs: tf.Tensor, next_outputs: tf.Tensor, batch: Batch) -> tf.Tensor:
        """As `loss`, but `outputs` `[B, A, *head_shape()]` are those for all actions."""
        return self.loss(of_actions(outputs, batch.actions), next_outputs, batch)

    def _errors(self, batch: Minibatch) -> tf.Tensor:
        """What priorities follow: the TD error, or for a distribution the loss."""
        outputs = of_actions(batch.forward(self._online, phase=self.phases.loss.probe()), batch.actions)
        if self.head_shape():
            return self.loss(outputs, batch["next_outputs"], batch.as_tuple())
        return batch.rewards + batch.discounts * batch["next_outputs"] - outputs

    def _diagnose(self, batch: Minibatch) -> Metrics:
        return {}

    def _named(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"q_values": self.q_values(outputs)} | ({"outputs": outputs} if self.head_shape() else {})

    def _epsilon(self, default: Rate) -> Rate:
        if self.config.epsilon is not None:
            return self.config.epsilon
        return 0.0 if self.config.noisy else default

    def _add_online(self, actions: int, torso: Factory | None, network: Factory | None) -> Network:
        config, factory = self.config, choose_factory(torso=torso, network=network)
        if network is not None and config.dueling:
            raise ValueError("dueling=True shapes the agent's own head, but network= has its head. Pass torso=.")

        def head() -> ActionValueHead:
            return ActionValueHead(actions, self.head_shape(), dueling=config.dueling is not False, noisy=config.noisy)

        online = self.add_network("online", factory, head=None if network else head, dense=_dense_torso)
        example = self._maker.example_for(online)
        if network is not None:
            check_outputs(online, example, [(actions, *self.head_shape())], logits=self._gives_logits)
        if config.noisy and not is_noisy(online, example):
            raise ValueError(
                "noisy=True explores by the network's noise, but network= has none. Put a NoisyDense in it."
            )
        return online

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        names = [name for name in self.phases.names if name != "next_action" or self.config.double]
        passes = [(name, "target" if name == "target" else "online", getattr(self.phases, name)) for name in names]
        return passes + [("burn-in", "online", EVAL)] * bool(self.policy.recurrent and self.config.burn_in)


def _dense_torso() -> Network:
    return MLP((64, 64), layer_norm=True)


def _count_actions(space: Space, agent: str) -> int:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    fix = "Use SAC, TD3 or PPO for continuous actions." if Actions(space).continuous else "Use PPO."
    if isinstance(space, spaces.MultiDiscrete) and len(set(space.nvec.flat)) == 1:
        fix = (
            "If it is a vector env's, pass `env.single_observation_space` and `env.single_action_space`. Else use PPO."
        )
    raise ValueError(f"{agent} needs a Discrete action space, got {space}. {fix}")


_SHORTEST_EXPLORATION, _LONGEST_EXPLORATION = 5000, 50_000
_STEPS_PER_STATE_AND_ACTION = 15


class Schedules(NamedTuple):
    epsilon: Linear
    learning_rate: Linear
    """Fast at first. Later, large steps would keep flipping the choice between actions of nearly equal value."""


FOR_IMAGES = Schedules(Linear(1.0, 0.01, 20_000), Linear(4e-4, 1e-4, 200_000))


def default_schedules(observations: Observations, actions: int) -> Schedules:
    """Nothing carries over from one discrete state to another, so each action has to be tried in each of them."""
    steps = _STEPS_PER_STATE_AND_ACTION * _count_states(observations) * actions
    steps = min(max(steps, _SHORTEST_EXPLORATION), _LONGEST_EXPLORATION)
    return Schedules(Linear(1.0, 0.05, steps), Linear(3e-3, 1e-4, max(50_000, 3 * steps)))


def _count_states(observations: Observations) -> int:
    """0 unless the observations are all choices."""
    if not all(isinstance(space, spaces.Discrete | spaces.MultiDiscrete) for space in observations.spaces):
        return 0
    return math.prod(size for space in observations.spaces for size in discrete_ranges(space)[1].ravel().tolist())
