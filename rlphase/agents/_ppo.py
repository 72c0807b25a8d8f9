"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
import functools
from typing import Literal

import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics
from rlphase._types import AnyOptimizer, Factory, Nest, Space
from rlphase.acting._distribution_policy import DistributionPolicy
from rlphase.agents import _on_policy as shared
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._rollout import Rollout
from rlphase.building._maker import choose_factory
from rlphase.core._agent import Agent
from rlphase.core._config import RolloutConfig, rollout_buffer
from rlphase.networks import Network
from rlphase.networks._heads import LinearHead
from rlphase.objectives import value_loss
from rlphase.objectives._distributions import Distribution
from rlphase.phase import PhaseContext
from rlphase.schedules import Rate, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(RolloutConfig):
    """The settings of `PPO`."""

    clip: Rate = 0.2
    """How far the ratio of new to old probability may move from 1 and still gain."""
    target_kl: Rate | None = None
    """Ends the actor's updates in a round, once the mean KL from the policy that acted is above this."""
    value_weight: float = 1.0
    """With `shared_torso`: the weight of the critic's loss, which is half the squared error."""
    sequence_length: int = 16
    """For a network with state: consecutive steps that are learned from together. It divides `batch_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("clip", self.clip)
        if self.target_kl is not None:
            check_rate("target_kl", self.target_kl, above=True)
        check_number("value_weight", self.value_weight, 0.0)
        self._check_counts("sequence_length")


class PPO(Agent[PPOConfig]):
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
        observation_space: Space,
        action_space: Space,
        *,
        torso: Factory | None = None,
        actor_torso: Factory | None = None,
        critic_torso: Factory | None = None,
        shared_torso: Factory | Literal[True, False] | None = None,
        actor_optimizer: AnyOptimizer = None,
        critic_optimizer: AnyOptimizer = None,
        config: PPOConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=shared.PHASES)
        add_network = functools.partial(self.add_network, dense=shared.dense_torso)
        if shared_torso:
            if actor_torso or critic_torso or critic_optimizer:
                raise ValueError(
                    "shared_torso= makes one network with one optimizer. Leave out actor_torso=, critic_torso= and "
                    "critic_optimizer=."
                )
            torso = choose_factory(torso=torso, shared_torso=None if shared_torso is True else shared_torso)
            self._actor_network = self._critic = add_network(
                "actor_critic", torso, head=lambda: _TwoHeads(action_space)
            )
        else:
            actor_torso = choose_factory(torso=torso, actor_torso=actor_torso)
            critic_torso = choose_factory(torso=torso, critic_torso=critic_torso)
            self._actor_network = add_network("actor", actor_torso, head=lambda: DistributionPolicy.head(action_space))
            self._critic = add_network("critic", critic_torso, head=lambda: LinearHead(1))
        actor = self._actor_network
        shared.check_actor(actor, self._maker.example_for(actor), self.phases, type(self).__name__)
        actor_optimizer = actor_optimizer or shared.adam(3e-4)
        self._actor_optimizer = self.add_optimizer("actor_optimizer", actor_optimizer, actor, has_kl=True)
        if not shared_torso:
            critic_optimizer = critic_optimizer or shared.adam(3e-4 if self._has_images() else 1e-3)
            self._critic_optimizer = self.add_optimizer("critic_optimizer", critic_optimizer, self._critic)
        self._shares = bool(shared_torso)
        self.policy = self._policy = DistributionPolicy(
            actor, action_space, critic=None if shared_torso else self._critic, phase=self.phases.act
        )
        self.buffer = rollout_buffer(self.spec, self.config, self.config.sequence_length)

    def train_step(self, batch: Rollout) -> Metrics:
        phases, policy = self.phases, self._policy
        rollout = shared.with_advantages(batch, self._critic, self.config.gae_lambda, phases.target)
        rollout = rollout.with_values(old_policy=shared.distribution(policy, rollout, phases.act))
        actor_loss, critic_loss = shared.PolicyLoss(policy, self._loss), shared.critic_loss(self._critic)

        def update_actor(batch: Minibatch) -> None:
            self.report(self._actor_optimizer.update(actor_loss, batch, phase=phases.act, reference=()).metrics)

        def update_critic(batch: Minibatch) -> None:
            update = self._critic_optimizer.update(critic_loss, batch, phase=phases.loss)
            self.report({"critic_loss": update.metrics["loss"]})

        rollout.for_each_minibatch(update_actor, until=None if self.config.target_kl is None else self._has_gone_far)
        if not self._shares:
            rollout.for_each_minibatch(update_critic)
        new = shared.distribution(policy, rollout, phases.act)
        shared.refresh_statistics(self._actor_network, rollout, phases)
        clipped = tf.abs(shared.ratios(new, rollout) - 1.0) > self.clock.value(self.config.clip)
        return shared.round_metrics(new, rollout) | {"clip_fraction": clipped}

    def actor_loss(self, policy: Distribution, batch: Minibatch) -> tf.Tensor:
        """The loss `[B]` of each transition.

        Args:
            policy: the actor's distribution now, with `log_prob(actions)`, `entropy()` and `kl(other)`.
            batch: the transitions, with `batch["advantages"]`, `batch["returns"]` and `batch["old_policy"]`.
        """
        ratios, advantages, clip = shared.ratios(policy, batch), batch["advantages"], self.clock.value(self.config.clip)
        surrogate = tf.minimum(ratios * advantages, tf.clip_by_value(ratios, 1.0 - clip, 1.0 + clip) * advantages)
        return -surrogate - self.clock.value(self.config.entropy_weight) * policy.entropy()

    def _loss(self, outputs: Nest, batch: Minibatch) -> tf.Tensor:
        losses = self.actor_loss(self._policy.distribution(outputs, batch.masks), batch)
        if not self._shares:
            return losses
        critic_losses = value_loss(shared.values_in(outputs), batch["returns"])
        self.report({"critic_loss": critic_losses})
        return losses + self.config.value_weight * critic_losses

    def _has_gone_far(self, batch: Minibatch) -> tf.Tensor:
        assert self.config.target_kl is not None
        kl = batch["old_policy"].kl(shared.distribution(self._policy, batch, self.phases.act))
        return tf.reduce_mean(kl) > self.clock.value(self.config.target_kl)

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        return shared.passes(self._actor_network, self.phases, shared=self._shares)


class _TwoHeads(Network):
    """Gives the outputs of an actor's head and of a critic's."""

    def __init__(self, action_space: Space) -> None:
        super().__init__()
        self.heads = [DistributionPolicy.head(action_space), LinearHead(1)]

    def call(self, inputs: Nest, state: Nest, *, phase: PhaseContext) -> tuple[Nest, Nest]:
        return tuple(head(inputs, phase=phase)[0] for head in self.heads), state
