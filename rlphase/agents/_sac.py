"""Soft actor-critic (Haarnoja et al., 2018). DroQ and CrossQ are settings of it."""

import dataclasses
import math
from typing import Any, TypeVar

import tensorflow as tf
from gymnasium import spaces

from rlphase import EVAL, TRAIN, PhaseContext, Phases, parts
from rlphase.agents._actor_critic import ActorCritic, ActorCriticConfig
from rlphase.optimizers import Adam
from rlphase.parts import AnyOptimizer, Factory, Minibatch, setting
from rlphase.schedules import Rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftConfig(ActorCriticConfig):
    """The settings that SAC and XQC share."""

    temperature: float = setting(1.0, above=0)
    """The weight of entropy at the start."""
    temperature_learning_rate: Rate = setting(1e-3, at_least=0)
    """Adam's rate for the logarithm of that weight; 0 keeps it fixed."""
    target_entropy: float | None = setting(None)
    """The entropy that the temperature steers to. By default, minus the number of action entries."""


SoftConfigT = TypeVar("SoftConfigT", bound=SoftConfig)


class SoftActorCritic(ActorCritic[SoftConfigT]):
    """The base of SAC and XQC: a Gaussian actor that climbs the critics' value plus its own entropy."""

    def _add_temperature(self, usual_entropy: float) -> None:
        config = self.config
        self._target_entropy = usual_entropy if config.target_entropy is None else config.target_entropy
        self._log_temperature = self.add_variable("temperature", math.log(config.temperature))
        self._temperature_optimizer = self.add_optimizer(
            "temperature_optimizer", Adam(config.temperature_learning_rate), self._log_temperature
        )

    def _add_targets(self) -> None:
        self._targets = self.add_target("target_critic", self._critics)
        self._synchronization = self.add_synchronization(
            *self._targets, tau=self.config.target_tau, every=self.config.target_sync_every
        )

    def _add_policy(self) -> None:
        self.policy = self._policy = parts.SquashedGaussianPolicy(
            self._actor_network,
            self.action_space,
            random_steps=self.config.warmup_steps,
            judge=self._lowest_value,
            critics=self._critics,
            phase=self.phases.act,
        )

    def _lowest_value(self, forward: Any, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        """The lower `[B]` of the critics' values."""
        return self._critics.lowest(forward, actions, phase)

    def _with_next_actions(self, batch: Minibatch, phase: PhaseContext) -> Minibatch:
        """The batch with the "next_actions" to bootstrap from, their "entropy_bonus", and the "temperature"."""
        temperature = tf.exp(self._log_temperature.read_value())
        next_outputs = batch.forward_next(self._actor_network, phase=phase)
        next_actions, log_probs = self._policy.sample(next_outputs, batch.noise[:, 0])
        return batch.with_values(
            next_actions=next_actions,
            entropy_bonus=-temperature * log_probs,
            temperature=tf.fill(log_probs.shape, temperature),
        )

    def actor_loss(self, actions: tf.Tensor, log_probs: tf.Tensor, values: tf.Tensor, batch: Minibatch) -> tf.Tensor:
        """The actor's loss `[B]` for each observation.

        Args:
            actions: `[B, D]`, drawn from the policy, from -1 to 1.
            log_probs: `[B]`, their log densities.
            values: `[B]`, the lower of the critics' values for them.
            batch: the transitions, with `batch["temperature"]`.
        """
        return batch["temperature"] * log_probs - values

    def _update_actor(self, batch: Minibatch) -> None:
        def loss(batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            actions, log_probs = self._policy.sample(batch.forward(self._actor_network, phase=phase), batch.noise[:, 1])

            def losses_of(actions: tf.Tensor) -> tf.Tensor:
                values = self._lowest_value(batch.forward, actions, self._critics_phase(phase))
                return self.actor_loss(actions, log_probs, values, batch)

            losses = self._with_cloning_term(losses_of, actions, batch)
            return batch.weighted(losses, importance=False), {"log_probs": log_probs}

        update = self._actor_optimizer.update(loss, batch, phase=self.phases.loss)
        entropy = -batch.mean(update.outputs["log_probs"])
        self._temperature_optimizer.update(lambda *_: self._log_temperature * (entropy - self._target_entropy))
        self.report({"actor_loss": update.metrics["loss"], "entropy": entropy})


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACConfig(SoftConfig):
    """The settings of `SAC`."""

    joined_pass: bool = False
    """CrossQ: no targets; the critics see each step and its next step in one pass."""


class SAC(SoftActorCritic[SACConfig]):
    """Soft actor-critic for bounded Box actions, with twin critics and a learned temperature.

    Its networks are "actor", "critic_1" and "critic_2", and "target_critic_1" and "target_critic_2".

    To change a loss, override `critic_loss` or `actor_loss`.

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of the actor and of each critic.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes a critic's. It gets the observation and the action, scaled
            to -1..1, as one vector if the observation is flat, and else as a pair. If it has state, it gets
            the observation alone, and the action joins its outputs.
        actor_optimizer: one of rlphase's or of Keras'.
        critic_optimizer: the same, for both critics.
        config: the settings.
        seed: fixes the weights, the exploration, the replay's draws and the env's first reset.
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
        config: SACConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=_default_phases)
        config = self.config
        size = parts.SquashedGaussianPolicy.action_size(action_space)
        self._add_networks(2 * size, torso, actor_torso, critic_torso)
        self._add_optimizers(actor_optimizer, critic_optimizer)
        self._add_temperature(usual_entropy=-size)
        if not config.joined_pass:
            self._add_targets()
        self._add_policy()
        # One draw for the next action, and one for the actor's loss.
        self.buffer = parts.ReplayBuffer(self.spec, config, noise_shape=(2, size))

    def train_step(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        batch = self._with_next_actions(batch, self.phases.next_action)
        if self.config.joined_pass:
            metrics = self._update_critics(batch, self._in_joined_pass)
        else:
            next_values = self._targets.lowest(batch.forward_next, batch["next_actions"], self.phases.target)
            metrics = self._update_critics(batch.with_values(next_values=next_values), self._against_targets)
            self._synchronization.update()
        self.clock.every(self.config.policy_delay, lambda: self._update_actor(batch))
        return metrics | {"temperature": batch["temperature"][0]}

    def _against_targets(self, batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, tf.Tensor]:
        """The critics' values, and their targets by the target networks."""
        return self._critics.values(batch.forward, batch.actions, phase), _soft_targets(batch, batch["next_values"])

    def _in_joined_pass(self, batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, tf.Tensor]:
        """The critics' values, and their targets from the same pass."""
        actions = tf.concat([batch.actions, batch["next_actions"]], axis=0)
        values, next_values = tf.split(self._critics.values(batch.with_next().forward, actions, phase), 2)
        return values, _soft_targets(batch, tf.reduce_min(next_values, axis=1))


def _soft_targets(batch: Minibatch, next_values: tf.Tensor) -> tf.Tensor:
    return batch.rewards + batch.discounts * (next_values + batch["entropy_bonus"])


def _default_phases(config: SACConfig) -> Phases:
    target = None if config.joined_pass else EVAL
    return Phases(act=EVAL, next_action=EVAL, target=target, loss=TRAIN, critic_in_actor_loss=EVAL)
