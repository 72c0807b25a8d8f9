"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import dataclasses
from typing import Any

import tensorflow as tf
from gymnasium import spaces

from rlphase import EVAL, TRAIN, PhaseContext, Phases, parts
from rlphase.agents._actor_critic import ActorCritic, ActorCriticConfig
from rlphase.parts import AnyOptimizer, Factory, Minibatch, setting
from rlphase.schedules import Rate

_PHASES = Phases(act=EVAL, next_action=EVAL, target=EVAL, loss=TRAIN, critic_in_actor_loss=EVAL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Config(ActorCriticConfig):
    """The settings of `TD3`. Noise is measured on actions scaled to -1..1."""

    policy_delay: int = 2
    target_sync_every: int = 2
    exploration_noise: Rate = setting(0.1, at_least=0)
    """The standard deviation of the noise on exploring actions."""
    target_noise: float = setting(0.2, at_least=0)
    """The standard deviation of the noise on the action to bootstrap from."""
    target_noise_clip: float = setting(0.5, at_least=0)
    """The largest size of the noise on that action."""


class TD3(ActorCritic[TD3Config]):
    """TD3 for bounded Box actions. Its networks are "actor", "critic_1" and "critic_2", and a "target_..." of each.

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
        config: TD3Config | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=_PHASES)
        config = self.config
        size = parts.DeterministicPolicy.action_size(action_space)
        self._add_networks(size, torso, actor_torso, critic_torso)
        self._add_optimizers(actor_optimizer, critic_optimizer)
        self._target_actor = self.add_target("target_actor", self._actor_network)
        self._targets = self.add_target("target_critic", self._critics)
        self._synchronization = self.add_synchronization(
            self._target_actor, *self._targets, tau=config.target_tau, every=config.target_sync_every
        )
        self.policy = self._policy = parts.DeterministicPolicy(
            self._actor_network,
            action_space,
            config.exploration_noise,
            random_steps=config.warmup_steps,
            judge=self._critics.lowest,
            critics=self._critics,
            phase=self.phases.act,
        )
        # Only the first of the two draws is used. Their number is part of what a seed means.
        self.buffer = parts.ReplayBuffer(self.spec, config, noise_shape=(2, size))

    def train_step(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        limit = self.config.target_noise_clip
        noise = tf.clip_by_value(self.config.target_noise * batch.noise[:, 0], -limit, limit)
        next_outputs = batch.forward_next(self._target_actor, phase=self.phases.next_action)
        next_actions = self._policy.choose(next_outputs, None, noise)
        next_values = self._targets.lowest(batch.forward_next, next_actions, self.phases.target)
        batch = batch.with_values(targets=batch.rewards + batch.discounts * next_values)

        def values_and_targets(batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, tf.Tensor]:
            return self._critics.values(batch.forward, batch.actions, phase), batch["targets"]

        metrics = self._update_critics(batch, values_and_targets)
        self.clock.every(self.config.policy_delay, lambda: self._update_actor(batch))
        self._synchronization.update()
        return metrics

    def actor_loss(self, actions: tf.Tensor, values: tf.Tensor, batch: Minibatch) -> tf.Tensor:
        """The actor's loss `[B]` for each observation.

        Args:
            actions: `[B, D]`, the actor's, from -1 to 1.
            values: `[B]`, the first critic's values for them.
            batch: the transitions.
        """
        return -values

    def _update_actor(self, batch: Minibatch) -> None:
        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            actions = tf.tanh(batch.forward(self._actor_network, phase=phase))

            def losses_of(actions: tf.Tensor) -> tf.Tensor:
                values = batch.forward(self._critics[0], actions, phase=self._critics_phase(phase))[:, 0]
                return self.actor_loss(actions, values, batch)

            losses = self._with_cloning_term(losses_of, actions, batch)
            return batch.weighted(losses, importance=False)

        update = self._actor_optimizer.update(loss, batch, phase=self.phases.loss)
        self.report({"actor_loss": update.metrics["loss"]})
