"""PQN (Gallici et al., 2024), written from rlphase's public parts: Q(lambda) on rollouts, with no replay or target."""

import dataclasses

import common
import tensorflow as tf

import rlphase
from rlphase import parts
from rlphase.objectives import value_loss
from rlphase.optimizers import Adam
from rlphase.schedules import Linear


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQNConfig(parts.Config):
    train_every: int = 1024  # env steps in a rollout, over all envs
    batch_size: int = 128
    epochs: int = 4
    discount: float = 0.99
    q_lambda: float = 0.95
    epsilon: float | Linear = Linear(1.0, 0.1, 40_000)
    learning_rate: float | Linear = Linear(1e-3, 1e-5, 200_000)


def dense():
    """Layer normalisation is what keeps Q-learning stable without a target network."""
    return rlphase.networks.MLP((64, 64), layer_norm=True)


class PQN(rlphase.Agent[PQNConfig]):
    def __init__(self, observation_space, action_space, *, torso=None, config=None, seed=None):
        super().__init__(observation_space, action_space, config=config, seed=seed)
        config = self.config
        self.online = self.add_network("online", torso, head=lambda: parts.LinearHead(action_space.n), dense=dense)
        self.optimizer = self.add_optimizer("optimizer", Adam(config.learning_rate, clip_norm=10.0), self.online)
        self.policy = parts.EpsilonGreedy(self.online, config.epsilon, phase=self.phases.act)
        self.buffer = parts.RolloutBuffer(
            self.spec,
            size=config.train_every,
            batch_size=config.batch_size,
            epochs=config.epochs,
            discount=config.discount,
            normalize_rewards=True,
        )

    def train_step(self, rollout):
        values = highest(rollout.forward(self.online, phase=self.phases.target), rollout.masks)
        next_values = highest(rollout.forward_next(self.online, phase=self.phases.target), rollout.next_masks)
        rollout = rollout.with_values(returns=values + rollout.advantages(values, next_values, self.config.q_lambda))

        def loss(batch, phase):
            taken = parts.of_actions(batch.forward(self.online, phase=phase), batch.actions)
            return value_loss(taken, batch["returns"])

        def update(batch):
            self.report(self.optimizer.update(loss, batch, phase=self.phases.loss).metrics)

        rollout.for_each_minibatch(update)
        return {"mean_q": tf.reduce_mean(values)}


def highest(q_values, masks):
    return parts.of_actions(q_values, parts.best_actions(q_values, masks))


if __name__ == "__main__":
    args = common.parser(__doc__, env="CartPole-v1", steps=200_000, envs=16).parse_args()
    common.run(args, lambda env, seed: PQN(env.observation_space, env.action_space, seed=seed))
