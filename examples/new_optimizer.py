"""A new optimizer: the sign of a running mean of the gradients (Signum; Bernstein et al., 2018)."""

import common
import tensorflow as tf

import rlphase
from rlphase.schedules import Linear


class Signum(rlphase.optimizers.Optimizer):
    def __init__(self, learning_rate, momentum=0.9):
        self.learning_rate, self.momentum = learning_rate, momentum

    def build(self, variables):
        self.means = [tf.Variable(tf.zeros_like(variable), trainable=False) for variable in variables]

    def compute_step(self, problem):
        for mean, gradient in zip(self.means, problem.gradients()):
            mean.assign(self.momentum * mean + (1 - self.momentum) * gradient)
        return [-problem.rate(self.learning_rate) * tf.sign(mean) for mean in self.means]


def make_agent(env, seed):
    optimizer = Signum(Linear(5e-4, 5e-5, 50_000))
    return rlphase.DQN(env.observation_space, env.action_space, optimizer=optimizer, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=50_000).parse_args(), make_agent)
