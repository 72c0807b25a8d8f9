"""A Functional model with BatchNorm and dropout, as DQN's torso."""

import common
import keras

import rlphase


def model(shape):
    inputs = keras.Input(shape)
    features = keras.layers.BatchNormalization()(inputs)
    features = keras.layers.Dense(64, activation="relu")(features)
    features = keras.layers.Dropout(0.01)(features)
    features = keras.layers.LayerNormalization()(keras.layers.Dense(64)(features))
    return keras.Model(inputs, keras.layers.ReLU()(features))


def make_agent(env, seed, phases=None):
    return rlphase.DQN(
        env.observation_space,
        env.action_space,
        torso=lambda: model(env.observation_space.shape),
        config=rlphase.DQNConfig(phases=phases),
        seed=seed,
    )


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=50_000).parse_args(), make_agent)
