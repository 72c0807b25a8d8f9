"""Categorical DQN, which learns the distribution of returns, with its default settings."""

import common

import rlphase


def make_agent(env, seed):
    return rlphase.CategoricalDQN(env.observation_space, env.action_space, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=50_000).parse_args(), make_agent)
