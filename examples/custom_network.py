"""A torso of your own: a subclass of Network. Its layers need no training flag."""

import common
import keras

import rlphase


class Residual(rlphase.Network):
    def __init__(self, units):
        super().__init__()
        self.embed = keras.layers.Dense(units, activation="relu")
        self.norm = keras.layers.LayerNormalization()
        self.dense = keras.layers.Dense(units, activation="relu")
        self.dropout = keras.layers.Dropout(0.01)

    def call(self, inputs, state, *, phase):
        features = self.norm(self.embed(inputs))
        return features + self.dropout(self.dense(features)), state


def make_agent(env, seed):
    return rlphase.DQN(env.observation_space, env.action_space, torso=lambda: Residual(64), seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=50_000).parse_args(), make_agent)
