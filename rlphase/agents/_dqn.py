"""Deep Q-learning (Mnih et al., 2015), with the extensions of Rainbow and R2D2."""

import dataclasses
import math
from typing import Any

import tensorflow as tf
from gymnasium import spaces

from rlphase import EVAL, EXPLORE, TRAIN, Agent, Batch, Network, PhaseContext, Phases, parts
from rlphase.networks import MLP
from rlphase.objectives import Softmax, value_loss
from rlphase.optimizers import Adam
from rlphase.parts import AnyOptimizer, Factory, Minibatch, of_actions, setting
from rlphase.schedules import Linear, Rate

_OFFLINE_CONSERVATIVE_WEIGHT = 1.0
_SHORTEST_EXPLORATION = 5000
_LONGEST_FOR_FEATURES = 15_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(parts.ReplayConfig):
    """The settings of `DQN`."""

    batch_size: int = setting(64, for_images=32)
    replay_capacity: int = 100_000
    train_every: int = 16
    updates_per_train: int = 4
    target_sync_every: int = setting(10, for_images=200)
    target_tau: Rate = 1.0
    n_step: int = setting(8, for_images=5)
    epsilon: Rate | None = setting(None, at_least=0, at_most=1)
    """The share of random actions. By default it falls from 1 over 5,000 to 50,000 steps, or is 0 if `noisy`."""
    cut_returns: bool | None = setting(None)
    """End an n-step return before a random action. By default True, except for image observations."""
    double: bool = True
    """Choose the next action with the online network (van Hasselt et al., 2016)."""
    dueling: bool | None = setting(None)
    """Split the agent's head into a value and advantages. By default True, unless `network=` brings its own head."""
    noisy: bool = False
    """Make the head a NoisyDense, and act and bootstrap in EXPLORE."""
    conservative_weight: Rate | None = setting(None, at_least=0)
    """The weight of CQL's penalty on actions that the data lacks. By default 1 in `train_offline`, and else 0."""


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
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        torso: Factory | None = None,
        network: Factory | None = None,
        optimizer: AnyOptimizer = None,
        config: DQNConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=_default_phases)
        config = self.config
        actions = _count_actions(action_space, type(self).__name__)
        self._online = self._add_online(actions, torso, network)
        # A default torso's only weights that are not trained are its statistics. That of an older checkpoint has none.
        standardizes = torso is None and network is None and bool(self._online.non_trainable_weights)
        epsilon, learning_rate = self._default_schedules(actions, standardizes=standardizes)
        self._target = self.add_target("target", self._online)
        self._optimizer = self.add_optimizer("optimizer", optimizer or Adam(learning_rate), self._online)
        self._synchronization = self.add_synchronization(
            self._target, tau=config.target_tau, every=config.target_sync_every
        )
        if config.epsilon is not None or config.noisy:
            epsilon = config.epsilon or 0.0
        self.policy = parts.EpsilonGreedy(self._online, epsilon, phase=self.phases.act, outputs=self._named_outputs)
        cut_returns = not self.has_images() if config.cut_returns is None else config.cut_returns
        self.buffer = parts.ReplayBuffer(self.spec, config, cut_returns=cut_returns)

    def train_step(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        targets = batch.forward_next(self._target, phase=self.phases.target)
        choosing = batch.forward_next(self._online, phase=self.phases.next_action) if self.config.double else targets
        next_actions = parts.best_actions(self.q_values(choosing), batch.next_masks)
        batch = batch.with_values(next_outputs=of_actions(targets, next_actions))

        def loss(batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            outputs = batch.forward(self._online, phase=phase)
            losses = self.loss_over_actions(outputs, batch["next_outputs"], batch.as_tuple())
            return batch.weighted(self._with_conservative_penalty(losses, outputs, batch)), {"online": outputs}

        update = self._optimizer.update(loss, batch, phase=self.phases.loss)
        self._synchronization.update()

        outputs = update.outputs["online"]
        if batch.prioritized:
            batch.prioritize(self._errors(of_actions(outputs, batch.actions), batch))
        mean_q = batch.mean(of_actions(self.q_values(outputs), batch.actions))
        return {"mean_q": mean_q} | update.metrics | self._further_metrics(batch)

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

    def _with_conservative_penalty(self, losses: tf.Tensor, outputs: tf.Tensor, batch: Minibatch) -> tf.Tensor:
        """Adds how far the soft maximum of the legal values lies above the value taken (Kumar et al., 2020)."""
        weight = self.config.conservative_weight
        if weight is None:
            weight = _OFFLINE_CONSERVATIVE_WEIGHT if batch.offline else 0.0
        if not weight:
            return losses
        values = self.q_values(outputs)
        legal = values if batch.masks is None else tf.where(batch.masks, values, values.dtype.min / 2)
        return losses - self.clock.value(weight) * Softmax(legal).log_prob(batch.actions)

    def _errors(self, outputs: tf.Tensor, batch: Minibatch) -> tf.Tensor:
        """What priorities follow, from the outputs for the actions taken: the TD error, or a distribution's loss."""
        if self.head_shape():
            return self.loss(outputs, batch["next_outputs"], batch.as_tuple())
        return batch.rewards + batch.discounts * batch["next_outputs"] - outputs

    def _further_metrics(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        return {}

    def _named_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """What `predict` gives."""
        return {"q_values": self.q_values(outputs)} | ({"outputs": outputs} if self.head_shape() else {})

    def _default_schedules(self, actions: int, *, standardizes: bool) -> tuple[Rate, Rate]:
        """The schedules of epsilon and of the learning rate, unless the user gives others.

        The rate falls, since large steps would keep flipping the choice between actions of nearly equal value.
        """
        if self.has_images():
            return Linear(1.0, 0.01, 20_000), Linear(4e-4, 1e-4, 200_000)
        steps = max(_exploration_steps(self.observation_space, actions), _SHORTEST_EXPLORATION)
        rate_steps = max(50_000, 3 * steps)
        has_many_features = steps == _LONGEST_FOR_FEATURES and not _count_states(self.observation_space)
        if has_many_features and standardizes:
            rate_steps = 7 * steps  # With less, some runs settle on a poor policy.
        return Linear(1.0, 0.05, steps), Linear(3e-3, 1e-4, rate_steps)

    def _add_online(self, actions: int, torso: Factory | None, network: Factory | None) -> Network:
        config = self.config
        factory = parts.choose_factory(torso=torso, network=network)
        if network is not None and config.dueling:
            raise ValueError("dueling=True shapes the agent's own head, but network= has its head. Pass torso=.")

        def head() -> Network:
            dueling = config.dueling is not False
            return parts.ActionValueHead(actions, self.head_shape(), dueling=dueling, noisy=config.noisy)

        online = self.add_network("online", factory, head=None if network else head, dense=_dense_torso)
        if network is not None:
            self.check_outputs(online, (actions, *self.head_shape()), logits=self._gives_logits)
        if config.noisy and not self.is_noisy(online):
            raise ValueError(
                "noisy=True explores by the network's noise, but network= has none. Put a NoisyDense in it."
            )
        return online


def _default_phases(config: DQNConfig) -> Phases:
    outside_loss = EXPLORE if config.noisy else EVAL
    return Phases(act=outside_loss, next_action=outside_loss, target=outside_loss, loss=TRAIN)


def _dense_torso() -> Network:
    return MLP((64, 64), layer_norm=True)


def _count_actions(space: spaces.Space[Any], agent: str) -> int:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    is_continuous = isinstance(space, spaces.Box) and space.dtype.kind == "f"
    fix = "Use SAC, TD3 or PPO for continuous actions." if is_continuous else "Use PPO."
    if isinstance(space, spaces.MultiDiscrete) and len(set(space.nvec.flat)) == 1:
        fix = (
            "If it is a vector env's, pass `env.single_observation_space` and `env.single_action_space`. Else use PPO."
        )
    raise ValueError(f"{agent} needs a Discrete action space, got {space}. {fix}")


def _exploration_steps(observation_space: spaces.Space[Any], actions: int) -> int:
    """How long epsilon takes to fall, which is longer where there is more to try."""
    if states := _count_states(observation_space):
        # Nothing carries over from one discrete state to another, so each action has to be tried in each of them.
        return min(15 * states * actions, 50_000)
    return min(500 * spaces.flatdim(observation_space) * actions, _LONGEST_FOR_FEATURES)


def _count_states(space: spaces.Space[Any]) -> int:
    """How many different observations there are, or 0 unless all their parts are discrete."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return math.prod(space.nvec.ravel().tolist())
    if isinstance(space, spaces.Dict):
        count = _count_positions if "action_mask" in space.spaces else _count_states
        return math.prod(count(part) for key, part in space.spaces.items() if key != "action_mask")
    return math.prod(map(_count_states, space.spaces)) if isinstance(space, spaces.Tuple) else 0


def _count_positions(space: spaces.Space[Any]) -> int:
    """`_count_states` beside an action mask, where a Box whose entries are one of three integers is a game's board."""
    if isinstance(space, spaces.Box) and space.dtype.kind in "biu":
        values = space.high.astype(float) - space.low + 1
        return math.prod(values.astype(int).ravel().tolist()) if values.max() <= 3 else 0
    return _count_states(space)
