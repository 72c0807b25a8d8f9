"""PPO on eight envs. Try --env Pendulum-v1 too."""

import common

import rlphase
from rlphase.optimizers import Adam
from rlphase.schedules import Linear


def make_agent(env, seed):
    spaces = env.observation_space, env.action_space
    if env.spec.id == "Pendulum-v1":  # Its returns are settled within a few dozen steps.
        config = rlphase.PPOConfig(discount=0.9, normalize_observations=True)
        return rlphase.PPO(
            *spaces, actor_optimizer=Adam(Linear(1e-3, 0.0, 120_000), clip_norm=0.5), config=config, seed=seed
        )
    return rlphase.PPO(*spaces, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=100_000, envs=8).parse_args(), make_agent)
