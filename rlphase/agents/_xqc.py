"""XQC (Palenicek et al., 2025): SAC with BatchNorm, weights of unit length, and critics that learn distributions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import EVAL, TRAIN, PhaseContext, Phases, parts
from rlphase.agents._sac import SoftActorCritic, SoftConfig
from rlphase.networks import MLP
from rlphase.objectives import categorical_loss, project
from rlphase.parts import AnyOptimizer, Critics, Factory, Minibatch, setting
from rlphase.schedules import Linear, Rate

_PHASES = Phases(act=EVAL, next_action=EVAL, target=TRAIN.probe(), loss=TRAIN, critic_in_actor_loss=EVAL)
_SHARE_FOR_REWARDS = 0.8
"""Of the support. The rest is for the entropy bonus, and for returns above all those so far."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class XQCConfig(SoftConfig):
    """The settings of `XQC`. The defaults suit a CPU, and `XQCConfig.published()` gives the paper's."""

    batch_size: int = 128
    warmup_steps: int = 2000
    train_every: int = 4
    updates_per_train: int = 8
    n_step: int = 4
    n_step_recent: int | None = 5000
    normalize_rewards: bool = True
    target_tau: Rate = 0.01
    policy_delay: int = 3
    temperature: float = 0.03
    temperature_learning_rate: Rate = Linear(6e-4, 3e-4, 100_000)
    target_entropy: float | None = None
    """The entropy that the temperature steers to. By default, minus half the number of action entries."""
    learning_rate: Rate = setting(Linear(1.5e-3, 1.5e-4, 50_000), at_least=0)
    """Adam's rate for the actor and the critics, unless they are given optimizers."""
    blocks: int = setting(2, at_least=1)
    """The hidden layers of a network that is given no torso. Each is a dense layer, BatchNorm and ReLU."""
    actor_width: int = setting(128, at_least=1)
    """The units of each of the actor's blocks."""
    critic_width: int = setting(192, at_least=1)
    """The units of each of a critic's blocks."""
    atoms: int = setting(101, at_least=2)
    """Evenly spaced returns that a critic can predict."""
    v_max: float = setting(5.0, above=0)
    """The atoms run from minus this to this, in the unit of the scaled rewards."""

    @classmethod
    def published(cls, **changes: Any) -> Self:
        """The settings of the paper, for a million steps in episodes of 1,000. They call for a GPU."""
        rate = Linear(3e-4, 3e-5, 1_000_000)
        settings: dict[str, Any] = {
            "discount": 0.995,
            "batch_size": 256,
            "warmup_steps": 5000,
            "train_every": 1,
            "updates_per_train": 2,
            "n_step": 1,
            "n_step_recent": None,
            "target_tau": 0.005,
            "policy_delay": 3,
            "temperature": 0.01,
            "temperature_learning_rate": rate,
            "learning_rate": rate,
            "blocks": 4,
            "actor_width": 256,
            "critic_width": 512,
        }
        return cls(**settings | changes)


class XQC(SoftActorCritic[XQCConfig]):
    """XQC for bounded Box actions, which is designed to learn from fewer steps than SAC.

    Its networks are "actor", "critic_1" and "critic_2", and "target_critic_1" and "target_critic_2". In its own dense
    layers, each unit's weights keep a length of 1. A torso of yours is trained as it is.

    To change a loss, override `critic_loss` or `actor_loss`.

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of the actor and of each critic.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes a critic's. It gets what that of `SAC` gets.
        actor_optimizer: one of rlphase's or of Keras'.
        critic_optimizer: the same, for both critics.
        config: the settings.
        seed: fixes the weights, the exploration, the replay's draws and the env's first reset.

    Attributes:
        support: the return `[atoms]` that each atom stands for, in the unit of the scaled rewards.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        torso: Factory | None = None,
        actor_torso: Factory | None = None,
        critic_torso: Factory | None = None,
        actor_optimizer: AnyOptimizer = None,
        critic_optimizer: AnyOptimizer = None,
        config: XQCConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=_PHASES)
        config = self.config
        size = parts.SquashedGaussianPolicy.action_size(action_space)
        self.support = np.linspace(-config.v_max, config.v_max, config.atoms, dtype=np.float32)
        self.add_constant("v_max", float(config.v_max))

        actor_torso = parts.choose_factory(torso=torso, actor_torso=actor_torso)
        critic_torso = parts.choose_factory(torso=torso, critic_torso=critic_torso)
        actor_layers = _layers(actor_torso, [config.actor_width] * config.blocks, 2 * size)
        critic_layers = _layers(critic_torso, [config.critic_width] * config.blocks, config.atoms)
        self._actor_network = self.add_network("actor", actor_torso, head=actor_layers.head, dense=actor_layers.dense)
        self._critics = self.add_critics("critic", critic_torso, head=critic_layers.head, dense=critic_layers.dense)

        self._add_optimizers(actor_optimizer, critic_optimizer, config.learning_rate)
        self._add_temperature(usual_entropy=-size / 2)
        self._add_targets()
        self._add_policy()
        value_limit = _SHARE_FOR_REWARDS * config.v_max
        self.buffer = parts.ReplayBuffer(self.spec, config, noise_shape=(2, size), value_limit=value_limit)

    def train_step(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        batch = self._with_next_actions(batch, self.phases.next_action)
        _, next_logits = _in_joined_pass(self._targets, batch, self.phases.target)
        first, second = tf.unstack(tf.nn.softmax(next_logits), axis=1)
        lower = tf.where((self._mean(first) <= self._mean(second))[:, None], first, second)
        returns = batch.rewards[:, None] + batch.discounts[:, None] * (self.support + batch["entropy_bonus"][:, None])
        batch = batch.with_values(targets=project(returns, lower, self.support))

        def loss(batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            logits, _ = _in_joined_pass(self._critics, batch, phase)
            losses = self.critic_loss(logits, batch["targets"], batch)
            return batch.weighted(losses), {"values": self._mean(tf.nn.softmax(logits))}

        update = self._critic_optimizer.update(loss, batch, phase=self.phases.loss)
        self._synchronization.update()
        self.clock.every(self.config.policy_delay, lambda: self._update_actor(batch))

        values = update.outputs["values"]
        batch.prioritize(tf.reduce_mean(tf.abs(values - self._mean(batch["targets"])[:, None]), axis=1))
        outside = tf.reduce_sum(tf.where(tf.abs(returns) > self.config.v_max, lower, 0.0), axis=1)
        return update.metrics | {
            "mean_q": batch.mean(tf.reduce_mean(values, axis=1)),
            "outside_support": batch.mean(outside),
            "temperature": batch["temperature"][0],
        }

    def critic_loss(self, logits: tf.Tensor, targets: tf.Tensor, batch: Minibatch) -> tf.Tensor:
        """The critics' loss `[B]` for each transition.

        Args:
            logits: `[B, 2, atoms]`, each critic's distribution of the return of the action taken.
            targets: `[B, atoms]`, the probabilities that they should give.
            batch: the transitions.
        """
        return tf.reduce_mean([categorical_loss(each, targets) for each in tf.unstack(logits, axis=1)], axis=0)

    def _lowest_value(self, forward: Any, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        return tf.reduce_min(self._mean(tf.nn.softmax(self._critics.outputs(forward, actions, phase))), axis=1)

    def _mean(self, probabilities: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(probabilities * self.support, axis=-1)


def _in_joined_pass(critics: Critics, batch: Minibatch, phase: PhaseContext) -> list[tf.Tensor]:
    """The logits `[B, 2, atoms]` of the steps and of the next steps, which BatchNorm sees as one batch."""
    actions = tf.concat([batch.actions, batch["next_actions"]], axis=0)
    return tf.split(critics.outputs(batch.with_next().forward, actions, phase), 2)


class _Layers(NamedTuple):
    """The arguments of `add_network`."""

    dense: Factory
    head: Factory


def _layers(torso: Factory | None, widths: Sequence[int], outputs: int) -> _Layers:
    """Puts the blocks in place of a torso, or else where a critic's action joins a torso that has state."""

    def flatten() -> MLP:
        return MLP(())

    def blocks() -> list[Any]:
        layers = [flatten(), keras.layers.BatchNormalization()]
        for width in widths:
            layers += [_unit_dense(width, use_bias=False), keras.layers.BatchNormalization(), keras.layers.ReLU()]
        return layers

    def linear() -> list[Any]:
        return [flatten(), _unit_dense(outputs, dtype="float32")]

    if torso is not None:
        return _Layers(dense=blocks, head=linear)
    # In the head, they also follow the encoder of a lone image, which `dense` does not.
    return _Layers(dense=flatten, head=lambda: [*blocks(), *linear()])


def _unit_dense(units: int, **options: Any) -> keras.layers.Dense:
    """A dense layer whose kernel has columns of length 1, at the start and after each step."""
    constraint = keras.constraints.UnitNorm(axis=0)
    return keras.layers.Dense(units, kernel_initializer=_UnitColumns(), kernel_constraint=constraint, **options)


class _UnitColumns(keras.initializers.Orthogonal):
    """An orthogonal kernel, with each column scaled to length 1."""

    def __call__(self, shape: Sequence[int], dtype: Any = None) -> tf.Tensor:
        return tf.math.l2_normalize(super().__call__(shape, dtype), axis=0)
