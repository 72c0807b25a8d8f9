"""A recurrent DQN on CartPole with both velocities hidden, which takes memory to balance."""

import common
import gymnasium as gym
import keras

import rlphase


def make_env(env_id, **options):
    """Shows every other entry of the observation: for CartPole, the position and the angle."""
    env = gym.make(env_id, **options)
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


def make_agent(env, seed, memory=True):
    def torso():
        core = keras.layers.GRU(32) if memory else keras.layers.Dense(32, activation="tanh")
        return [keras.layers.Dense(32), core, rlphase.networks.MLP((64,), layer_norm=True)]

    config = rlphase.DQNConfig(normalize_observations=True)
    return rlphase.DQN(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=40_000, envs=8).parse_args(), make_agent, make_env)
