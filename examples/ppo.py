"""PPO on eight envs. Try --env Pendulum-v1 --steps 200000 too."""

import common

import rlphase
from rlphase.optimizers import Adam
from rlphase.schedules import Linear


def make_agent(env, seed):
    spaces = env.observation_space, env.action_space
    if env.spec.id == "Pendulum-v1":  # Its returns are settled within a few dozen steps.
        return rlphase.PPO(
            *spaces,
            torso=lambda: rlphase.networks.MLP((64, 64), activation="relu"),
            actor_optimizer=Adam(Linear(1e-3, 0.0, 200_000), clip_norm=0.5),
            config=rlphase.PPOConfig(discount=0.95, normalize_observations=True),
            seed=seed,
        )
    return rlphase.PPO(*spaces, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="CartPole-v1", steps=100_000, envs=8).parse_args(), make_agent)
