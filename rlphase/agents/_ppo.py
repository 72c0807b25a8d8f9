"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
from typing import Any

import tensorflow as tf
from gymnasium import spaces

from rlphase import Network, PhaseContext, parts
from rlphase.agents._on_policy import OnPolicy, adam, dense_torso, probability_ratios, rollout_metrics
from rlphase.objectives import Distribution, value_loss
from rlphase.parts import AnyOptimizer, Factory, Minibatch, Rollout, setting
from rlphase.schedules import Rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(parts.RolloutConfig):
    """The settings of `PPO`."""

    clip: Rate = setting(0.2, at_least=0)
    """How far the ratio of new to old probability may move from 1 and still gain."""
    target_kl: Rate | None = setting(None, above=0)
    """Ends the actor's updates on a rollout, once the mean KL from the policy that acted is above this."""
    value_weight: float = setting(1.0, at_least=0)
    """With `shared_torso`: the weight of the critic's loss, which is half the squared error."""


class PPO(OnPolicy[PPOConfig]):
    """PPO for any action space. Its networks are "actor" and "critic", or with a shared torso "actor_critic".

    To add a term to the loss, override `actor_loss`.

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of the actor and, called again, of the critic.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes the critic's.
        shared_torso: in place of those, makes one torso under both heads. True shares `torso`, or the default one.
        actor_optimizer: one of rlphase's or of Keras'. With a shared torso, it trains everything.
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
        shared_torso: Factory | bool | None = None,
        actor_optimizer: AnyOptimizer = None,
        critic_optimizer: AnyOptimizer = None,
        config: PPOConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed)
        self._shares_torso = bool(shared_torso)
        if not shared_torso:
            self._add_networks(torso, actor_torso, critic_torso)
        elif actor_torso or critic_torso or critic_optimizer:
            raise ValueError(
                "shared_torso= makes one network with one optimizer. Leave out actor_torso=, critic_torso= and "
                "critic_optimizer=."
            )
        else:
            torso = parts.choose_factory(torso=torso, shared_torso=None if shared_torso is True else shared_torso)
            self._actor_network = self._critic = self.add_network(
                "actor_critic", torso, head=lambda: _TwoHeads(action_space), dense=dense_torso
            )
        self._add_policy()
        self._actor_optimizer = self.add_optimizer(
            "actor_optimizer", actor_optimizer or adam(3e-4), self._actor_network, has_kl=True
        )
        if not shared_torso:
            self._add_critic_optimizer(critic_optimizer)
        self.buffer = parts.RolloutBuffer(self.spec, self.config)

    def train_step(self, batch: Rollout) -> dict[str, tf.Tensor]:
        rollout = self._before_learning(batch)
        objective = self._policy.objective(self._loss)

        def update_actor(batch: Minibatch) -> None:
            update = self._actor_optimizer.update(objective, batch, phase=self.phases.act, reference=())
            self.report(update.outputs | update.metrics)

        rollout.for_each_minibatch(update_actor, until=None if self.config.target_kl is None else self._has_gone_far)
        if not self._shares_torso:
            rollout.for_each_minibatch(self._update_critic)

        new_policy = self._policy.forward(rollout, phase=self.phases.act)
        rollout.update_statistics(self._actor_network, phase=self.phases.loss)
        clipped = tf.abs(probability_ratios(new_policy, rollout) - 1.0) > self.clock.value(self.config.clip)
        return rollout_metrics(new_policy, rollout) | {"clip_fraction": clipped}

    def actor_loss(self, policy: Distribution, batch: Minibatch) -> tf.Tensor:
        """The loss `[B]` of each transition.

        Args:
            policy: the actor's distribution now, with `log_prob(actions)`, `entropy()` and `kl(other)`.
            batch: the transitions, with `batch["advantages"]`, `batch["returns"]` and `batch["old_policy"]`.
        """
        ratios = probability_ratios(policy, batch)
        advantages = batch["advantages"]
        clip = self.clock.value(self.config.clip)
        surrogate = tf.minimum(ratios * advantages, tf.clip_by_value(ratios, 1.0 - clip, 1.0 + clip) * advantages)
        return -surrogate - self.clock.value(self.config.entropy_weight) * policy.entropy()

    def _loss(self, outputs: Any, batch: Minibatch) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """The actor's loss and, on a shared torso, the critic's with it."""
        losses = self.actor_loss(self._policy.distribution(outputs, batch.masks), batch)
        if not self._shares_torso:
            return losses, {}
        _, values = outputs
        critic_losses = value_loss(values[:, 0], batch["returns"])
        return losses + self.config.value_weight * critic_losses, {"critic_loss": critic_losses}

    def _has_gone_far(self, batch: Minibatch) -> tf.Tensor:
        assert self.config.target_kl is not None
        kl = batch["old_policy"].kl(self._policy.forward(batch, phase=self.phases.act))
        return tf.reduce_mean(kl) > self.clock.value(self.config.target_kl)


class _TwoHeads(Network):
    """Gives the outputs of an actor's head and of a critic's."""

    def __init__(self, action_space: spaces.Space[Any]) -> None:
        super().__init__()
        self.heads = [parts.DistributionPolicy.head(action_space), parts.LinearHead(1)]

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        return tuple(head(inputs, phase=phase)[0] for head in self.heads), state
