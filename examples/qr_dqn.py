"""QR-DQN (Dabney et al., 2018) as a subclass of DQN: a head, its values and a loss."""

import common
import tensorflow as tf

import rlphase


class QRDQN(rlphase.DQN):
    quantiles = 16

    def head_shape(self):
        return (self.quantiles,)

    def q_values(self, outputs):
        return tf.reduce_mean(outputs, axis=-1)

    def loss(self, outputs, next_outputs, batch: rlphase.Batch):
        targets = batch.rewards[:, None] + batch.discounts[:, None] * next_outputs
        errors = targets[:, None, :] - outputs[:, :, None]  # [B, predicted, target]
        levels = (tf.range(self.quantiles, dtype=tf.float32)[:, None] + 0.5) / self.quantiles
        huber = rlphase.objectives.value_loss(errors, tf.zeros_like(errors), huber=1.0)
        return tf.reduce_mean(tf.where(errors < 0, 1 - levels, levels) * huber, axis=[1, 2])


def make_agent(env, seed):
    return QRDQN(env.observation_space, env.action_space, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=50_000).parse_args(), make_agent)
