"""Trust region policy optimisation (Schulman et al., 2015)."""

import dataclasses
from typing import Any

import tensorflow as tf
from gymnasium import spaces

from rlphase import parts
from rlphase.agents._on_policy import OnPolicy, probability_ratios, rollout_metrics
from rlphase.optimizers import LineSearch, NaturalGradient
from rlphase.parts import AnyOptimizer, Factory, Minibatch, Rollout, setting
from rlphase.schedules import Rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRPOConfig(parts.RolloutConfig):
    """The settings of `TRPO`. `batch_size` and `epochs` are the critic's."""

    train_every: int = setting(2048, grows_with_envs=True)
    max_kl: Rate = setting(0.01, above=0)
    """The bound on the mean KL of each step of the default actor optimizer."""


class TRPO(OnPolicy[TRPOConfig]):
    """TRPO: one step of `LineSearch(NaturalGradient(...))` on each rollout. Its networks are "actor" and "critic".

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of the actor and, called again, of the critic. It can have no state.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes the critic's.
        actor_optimizer: one of rlphase's or of Keras'.
        critic_optimizer: the same, for the critic.
        config: the settings.
        seed: fixes the weights, the exploration, the batches and the env's first reset.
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
        config: TRPOConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed)
        self._add_networks(torso, actor_torso, critic_torso)
        self._add_policy()
        if self.policy.recurrent:
            raise ValueError("TRPO does not train networks with state. Use PPO, or remove the recurrent layer.")
        max_kl = self.config.max_kl
        actor_optimizer = actor_optimizer or LineSearch(NaturalGradient(max_kl), max_kl=max_kl)
        self._actor_optimizer = self.add_optimizer("actor_optimizer", actor_optimizer, self._actor_network, has_kl=True)
        self._add_critic_optimizer(critic_optimizer)
        self.buffer = parts.RolloutBuffer(self.spec, self.config)

    def train_step(self, batch: Rollout) -> dict[str, tf.Tensor]:
        rollout = self._before_learning(batch)

        def actor_loss(outputs: tf.Tensor, batch: Minibatch) -> tf.Tensor:
            policy = self._policy.distribution(outputs, batch.masks)
            surrogate = probability_ratios(policy, batch) * batch["advantages"]
            return -surrogate - self.clock.value(self.config.entropy_weight) * policy.entropy()

        objective = self._policy.objective(actor_loss)
        update = self._actor_optimizer.update(objective, rollout, phase=self.phases.act, reference=())
        rollout.for_each_minibatch(self._update_critic)

        new_policy = self._policy.forward(rollout, phase=self.phases.act)
        rollout.update_statistics(self._actor_network, phase=self.phases.loss)
        return update.metrics | rollout_metrics(new_policy, rollout)
