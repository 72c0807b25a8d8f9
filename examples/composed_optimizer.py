"""DQN with composed optimizers: two clipped Adam steps, each on half of the batch."""

import common

import rlphase
from rlphase.optimizers import Adam, Clip, MultiStep, Subsample
from rlphase.schedules import Linear


def make_agent(env, seed):
    step = Clip(Adam(Linear(1e-3, 1e-4, 50_000)), threshold=0.05)
    optimizer = MultiStep(Subsample(step, fraction=0.5), steps=2)
    return rlphase.DQN(env.observation_space, env.action_space, optimizer=optimizer, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=50_000).parse_args(), make_agent)
