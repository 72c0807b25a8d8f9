"""Rainbow on MinAtar's 10x10 images. It needs: pip install minatar"""

import common
import gymnasium as gym
import keras

import rlphase
from rlphase.networks import NoisyDense
from rlphase.schedules import Linear


def make_env(env_id, **options):
    if env_id.startswith("MinAtar/") and env_id not in gym.registry:
        import minatar.gym

        minatar.gym.register_envs()
    return gym.make(env_id, max_episode_steps=5000, **options)


def torso():
    return [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.Flatten(), NoisyDense(64, activation="relu")]


def make_agent(env, seed):
    config = rlphase.CategoricalDQNConfig(
        dueling=True,
        noisy=True,
        prioritized=True,
        priority_beta=Linear(0.4, 1.0, 400_000),
        n_step=3,
        atoms=51,
        v_min=0.0,
        v_max=20.0,
        batch_size=64,
        warmup_steps=5000,
        train_every=8,
        updates_per_train=1,
        target_sync_every=200,
    )
    optimizer = rlphase.optimizers.Adam(Linear(1e-3, 1e-4, 400_000), epsilon=1e-5)
    return rlphase.CategoricalDQN(
        env.observation_space, env.action_space, torso=torso, optimizer=optimizer, config=config, seed=seed
    )


if __name__ == "__main__":
    common.run(
        common.parser(__doc__, env="MinAtar/Breakout-v1", steps=400_000, envs=8).parse_args(), make_agent, make_env
    )
