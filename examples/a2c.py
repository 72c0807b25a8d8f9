"""Advantage actor-critic (Mnih et al., 2016), written from rlphase's public parts."""

import dataclasses

import common

import rlphase
from rlphase import parts
from rlphase.objectives import value_loss
from rlphase.optimizers import Adam
from rlphase.schedules import Linear


@dataclasses.dataclass(frozen=True, kw_only=True)
class A2CConfig(parts.Config):
    train_every: int = 128  # env steps in a rollout, over all envs; each rollout is one update
    discount: float = 0.99
    gae_lambda: float = 0.95
    entropy_weight: float = 0.001
    learning_rate: float | Linear = Linear(2e-3, 1e-4, 150_000)


class A2C(rlphase.Agent[A2CConfig]):
    def __init__(self, observation_space, action_space, *, torso=None, config=None, seed=None):
        super().__init__(observation_space, action_space, config=config, seed=seed)
        config = self.config
        self.actor_net = self.add_network("actor", torso, head=lambda: parts.DistributionPolicy.head(action_space))
        self.critic_net = self.add_network("critic", torso, head=lambda: parts.LinearHead(1))
        self.actor_optimizer = self.add_optimizer("actor_optimizer", Adam(config.learning_rate), self.actor_net)
        self.critic_optimizer = self.add_optimizer("critic_optimizer", Adam(config.learning_rate), self.critic_net)
        self.policy = parts.DistributionPolicy(
            self.actor_net, action_space, critic=self.critic_net, phase=self.phases.act
        )
        self.buffer = parts.RolloutBuffer(
            self.spec, size=config.train_every, discount=config.discount, normalize_rewards=True
        )

    def train_step(self, rollout):
        values = rollout.forward(self.critic_net, phase=self.phases.target)[:, 0]
        next_values = rollout.forward_next(self.critic_net, phase=self.phases.target)[:, 0]
        advantages = rollout.advantages(values, next_values, self.config.gae_lambda)
        rollout = rollout.with_values(advantages=advantages, returns=values + advantages)

        def actor_loss(batch, phase):
            policy = self.policy.distribution(batch.forward(self.actor_net, phase=phase), batch.masks)
            bonus = self.config.entropy_weight * policy.entropy()
            return -policy.log_prob(batch.actions) * batch["advantages"] - bonus

        def critic_loss(batch, phase):
            return value_loss(batch.forward(self.critic_net, phase=phase)[:, 0], batch["returns"])

        actor = self.actor_optimizer.update(actor_loss, rollout, phase=self.phases.loss)
        critic = self.critic_optimizer.update(critic_loss, rollout, phase=self.phases.loss)
        return actor.metrics | {"critic_loss": critic.metrics["loss"]}


if __name__ == "__main__":
    args = common.parser(__doc__, env="CartPole-v1", steps=150_000, envs=16).parse_args()
    common.run(args, lambda env, seed: A2C(env.observation_space, env.action_space, seed=seed))
