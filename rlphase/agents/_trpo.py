"""Trust region policy optimisation (Schulman et al., 2015)."""

import dataclasses
import functools

import tensorflow as tf

from rlphase._compiled import Metrics
from rlphase._types import AnyOptimizer, Factory, Nest, Space
from rlphase.acting._distribution_policy import DistributionPolicy
from rlphase.agents import _on_policy as shared
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._rollout import Rollout
from rlphase.building._maker import choose_factory
from rlphase.core._agent import Agent
from rlphase.core._config import RolloutConfig, rollout_buffer
from rlphase.networks._heads import LinearHead
from rlphase.optimizers import LineSearch, NaturalGradient
from rlphase.phase import PhaseContext
from rlphase.schedules import Rate, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRPOConfig(RolloutConfig):
    """The settings of `TRPO`. `batch_size` and `epochs` are the critic's."""

    train_every: int = 2048
    max_kl: Rate = 0.01
    """The bound on the mean KL of each step of the default actor optimizer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("max_kl", self.max_kl, above=True)


class TRPO(Agent[TRPOConfig]):
    """TRPO: one step of `LineSearch(NaturalGradient(...))` on each round. Its networks are "actor" and "critic".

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
        observation_space: Space,
        action_space: Space,
        *,
        torso: Factory | None = None,
        actor_torso: Factory | None = None,
        critic_torso: Factory | None = None,
        actor_optimizer: AnyOptimizer = None,
        critic_optimizer: AnyOptimizer = None,
        config: TRPOConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=shared.PHASES)
        add_network, max_kl = functools.partial(self.add_network, dense=shared.dense_torso), self.config.max_kl
        actor_torso = choose_factory(torso=torso, actor_torso=actor_torso)
        critic_torso = choose_factory(torso=torso, critic_torso=critic_torso)
        actor = self._actor_network = add_network(
            "actor", actor_torso, head=lambda: DistributionPolicy.head(action_space)
        )
        self._critic = add_network("critic", critic_torso, head=lambda: LinearHead(1))
        self.policy = self._policy = DistributionPolicy(actor, action_space, critic=self._critic, phase=self.phases.act)
        if self.policy.recurrent:
            raise ValueError("TRPO does not train networks with state. Use PPO, or remove the recurrent layer.")
        shared.check_actor(actor, self._maker.example_for(actor), self.phases, type(self).__name__)
        actor_optimizer = actor_optimizer or LineSearch(NaturalGradient(max_kl), max_kl=max_kl)
        critic_optimizer = critic_optimizer or shared.adam(3e-4 if self._has_images() else 1e-3)
        self._actor_optimizer = self.add_optimizer("actor_optimizer", actor_optimizer, actor, has_kl=True)
        self._critic_optimizer = self.add_optimizer("critic_optimizer", critic_optimizer, self._critic)
        self.buffer = rollout_buffer(self.spec, self.config)

    def train_step(self, batch: Rollout) -> Metrics:
        phases, policy = self.phases, self._policy
        rollout = shared.with_advantages(batch, self._critic, self.config.gae_lambda, phases.target)
        rollout = rollout.with_values(old_policy=shared.distribution(policy, rollout, phases.act))

        def actor_loss(outputs: Nest, batch: Minibatch) -> tf.Tensor:
            new = policy.distribution(outputs, batch.masks)
            surrogate = shared.ratios(new, batch) * batch["advantages"]
            return -surrogate - self.clock.value(self.config.entropy_weight) * new.entropy()

        def update_critic(batch: Minibatch) -> None:
            update = self._critic_optimizer.update(shared.critic_loss(self._critic), batch, phase=phases.loss)
            self.report({"critic_loss": update.metrics["loss"]})

        objective = shared.PolicyLoss(policy, actor_loss)
        update = self._actor_optimizer.update(objective, rollout, phase=phases.act, reference=())
        rollout.for_each_minibatch(update_critic)
        new = shared.distribution(policy, rollout, phases.act)
        shared.refresh_statistics(self._actor_network, rollout, phases)
        return update.metrics | shared.round_metrics(new, rollout)

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        return shared.passes(self._actor_network, self.phases)
