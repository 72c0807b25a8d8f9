"""Implicit Q-learning (Kostrikov et al., 2022), for learning from logs."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import Agent, Network, PhaseContext, parts
from rlphase.networks import MLP
from rlphase.objectives import value_loss
from rlphase.optimizers import Adam
from rlphase.parts import AnyOptimizer, Factory, Minibatch, setting
from rlphase.schedules import Rate

_ACTOR_RATE = 2e-4
"""A few steps of each batch carry most of its weight, so at the critics' rate the policy swings."""
_SMOOTH_ACTOR_RATE = 6e-4
"""A tanh network fits more slowly than one with layer normalisation."""
_LARGEST_WEIGHT = 20.0
_LEAST_CONTINUOUS_SPREAD = 0.25
"""In deviations of the return. Advantages of continuous actions that spread less are mostly the critics' noise."""
_LONGEST_MEMORY = 10_000
"""Of the statistics of the rewards, in updates. They have to follow a policy that improves online."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQLConfig(parts.ReplayConfig):
    """The settings of `IQL`."""

    n_step: int = 5
    target_tau: Rate = 0.02
    expectile: float = setting(0.8, above=0, at_most=1)
    """How far a state's value leans from the mean of its logged actions, at 0.5, towards the best of them, at 1."""
    sharpness: Rate = setting(3.0, at_least=0)
    """How strongly the actor prefers good actions, for each standard deviation of advantage. At 0 it clones all."""


class IQL(Agent[IQLConfig]):
    """Learns from logged episodes, good and bad, in any action space. It never values an action that the logs lack.

    Train it with `train_offline`. Its networks are "actor", "value", "critic_1" and "critic_2", and a "target_..." of
    each critic. They learn values on a scale of their own, so the unit and the offset of rewards do not matter.

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of each network. It can have no state.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes a critic's. It gets the observation and the action, as one vector
            if the observation is flat, and else as a pair. Discrete actions are one-hot.
        value_torso: in place of `torso`, makes that of the state's value.
        actor_optimizer: one of rlphase's or of Keras'.
        critic_optimizer: the same, for both critics and the value.
        config: the settings.
        seed: fixes the weights, the replay's draws, the exploration and the env's first reset.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        torso: Factory | None = None,
        actor_torso: Factory | None = None,
        critic_torso: Factory | None = None,
        value_torso: Factory | None = None,
        actor_optimizer: AnyOptimizer = None,
        critic_optimizer: AnyOptimizer = None,
        config: IQLConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed)
        config = self.config
        actor_torso = parts.choose_factory(torso=torso, actor_torso=actor_torso)
        critic_torso = parts.choose_factory(torso=torso, critic_torso=critic_torso)
        value_torso = parts.choose_factory(torso=torso, value_torso=value_torso)
        self._is_discrete = parts.DistributionPolicy.is_discrete(action_space)
        smooth = self._is_discrete and actor_torso is None and not self.has_images()
        self._actor_network = self.add_network(
            "actor",
            actor_torso,
            head=lambda: parts.DistributionPolicy.head(action_space),
            dense=_smooth_torso if smooth else _dense_torso,
        )
        self._value = self.add_network("value", value_torso, head=lambda: parts.LinearHead(1), dense=_dense_torso)
        self._critics = self.add_critics("critic", critic_torso, dense=_dense_torso)
        if any(tf.nest.flatten(network.initial_state(1)) for network in self.networks.values()):
            raise ValueError("IQL does not train networks with state. Remove the recurrent layer, and set frame_stack.")
        self._targets = self.add_target("target_critic", self._critics)
        actor_optimizer = actor_optimizer or Adam(_SMOOTH_ACTOR_RATE if smooth else _ACTOR_RATE)
        critic_optimizer = critic_optimizer or Adam(3e-4 if self.has_images() else 1e-3)
        self._actor_optimizer = self.add_optimizer("actor_optimizer", actor_optimizer, self._actor_network)
        self._critic_optimizer = self.add_optimizer("critic_optimizer", critic_optimizer, self._value, *self._critics)
        self._synchronization = self.add_synchronization(
            *self._targets, tau=config.target_tau, every=config.target_sync_every
        )
        self._reward_statistics = self.add_variable("reward_statistics", np.zeros(4, np.float32), trainable=False)
        self.policy = self._policy = parts.DistributionPolicy(self._actor_network, action_space, phase=self.phases.act)
        self.buffer = parts.ReplayBuffer(self.spec, config)

    def train_step(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        rewards, offset, unit = self._standardized_rewards(batch)
        next_values = batch.forward_next(self._value, phase=self.phases.target)[:, 0]
        batch = batch.with_values(
            targets=rewards + batch.discounts * next_values,
            logged_q=self._targets.lowest(batch.forward, batch.actions, self.phases.target),
        )
        critics = self._critic_optimizer.update(self._critic_loss, batch, phase=self.phases.loss)
        self._synchronization.update()
        batch.prioritize(critics.outputs["errors"])

        advantages = critics.outputs["advantages"]
        least_spread = 0.0 if self._is_discrete else _LEAST_CONTINUOUS_SPREAD
        spread = tf.maximum(tf.sqrt(tf.reduce_mean(tf.square(advantages))), least_spread)
        standardized = tf.math.divide_no_nan(advantages, spread)
        log_weights = tf.minimum(self.clock.value(self.config.sharpness) * standardized, math.log(_LARGEST_WEIGHT))
        batch = batch.with_values(weights=tf.exp(log_weights))
        actor = self._actor_optimizer.update(self._actor_loss, batch, phase=self.phases.loss)
        return critics.metrics | {"actor_loss": actor.metrics["loss"], "mean_q": offset + unit * batch["logged_q"]}

    def _critic_loss(self, batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """The value fits an upper expectile of the logged actions' Q, and Q fits the reward and the next value."""
        advantages = batch["logged_q"] - batch.forward(self._value, phase=phase)[:, 0]
        expectile = self.config.expectile
        value_losses = tf.where(advantages > 0, expectile, 1 - expectile) * tf.square(advantages)
        q_values = self._critics.values(batch.forward, batch.actions, phase)
        targets = tf.broadcast_to(batch["targets"][:, None], q_values.shape)
        losses = value_losses + tf.reduce_sum(value_loss(q_values, targets), axis=1)
        errors = tf.reduce_mean(tf.abs(q_values - targets), axis=1)
        return batch.weighted(losses), {"advantages": advantages, "errors": errors}

    def _actor_loss(self, batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
        """Cloning, in which each logged action counts by its advantage."""
        outputs = batch.forward(self._actor_network, phase=phase)
        return batch.weighted(batch["weights"] * self._policy.cloning_loss(outputs, batch.masks, batch.actions))

    def _standardized_rewards(self, batch: Minibatch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The rewards under which a value V becomes `(V - offset) / unit`, with that offset and unit.

        The offset is the one value that fits all steps best. A terminating step loses all of it, so what it is worth
        to stay alive, or to finish, stays as it was. Subtracting the mean reward would change that.
        """
        batches, mean_reward, mean_decay, variance = tf.unstack(self._reward_statistics.read_value())
        share = 1 / tf.minimum(batches + 1, _LONGEST_MEMORY)
        decays = 1 - batch.discounts
        mean_reward += share * (tf.reduce_mean(batch.rewards) - mean_reward)
        mean_decay += share * (tf.reduce_mean(decays) - mean_decay)
        offset = tf.math.divide_no_nan(mean_reward, mean_decay)
        centred = batch.rewards - offset * decays
        variance += share * (tf.reduce_mean(tf.square(centred)) - variance)
        self._reward_statistics.assign(tf.stack([batches + 1, mean_reward, mean_decay, variance]))
        unit = tf.sqrt(tf.math.divide_no_nan(variance, tf.maximum(mean_decay, 1e-3)))  # About a return's deviation.
        return tf.math.divide_no_nan(centred, unit), offset, unit


def _dense_torso() -> Network:
    return MLP((128, 128), layer_norm=True)


def _smooth_torso() -> Network:
    """The actor's for discrete actions. It carries what a few good episodes do over to states that they lack."""
    return MLP((64, 64), activation="tanh")
