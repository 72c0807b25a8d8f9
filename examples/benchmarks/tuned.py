"""Settings that suit one task each. scores.py reports seeds from 0.

They were chosen on seeds from 100, except Hopper's, which had no tuning.
"""

import functools

import rlphase
from rlphase.networks import MLP
from rlphase.optimizers import Adam
from rlphase.schedules import Linear

Q_LEARNING = {
    "Acrobot-v1": {
        "rate": Linear(2e-3, 5e-5, 100_000),
        "epsilon": Linear(1.0, 0.02, 12_000),
        "replay_capacity": 50_000,
    },
    "MountainCar-v0": {
        "rate": Linear(3e-3, 5e-5, 120_000),
        "epsilon": Linear(1.0, 0.05, 24_000),
        "replay_capacity": 20_000,
        "discount": 0.98,
        "normalize_observations": True,
    },
    "LunarLander-v3": {
        "rate": Linear(1e-3, 3e-5, 100_000),
        "epsilon": Linear(1.0, 0.05, 12_000),
        "discount": 0.995,
        "updates_per_train": 16,
    },
}
CATEGORICAL = {
    "Acrobot-v1": {"v_min": -100.0, "v_max": 0.0},
    # Values start at the middle of the support. Only if that lies far above the truth does the agent explore.
    "MountainCar-v0": {"discount": 0.99, "n_step": 8, "epsilon": Linear(1.0, 0.02, 5000)},
}

PPO = {
    "Acrobot-v1": {"rate": Linear(3e-4, 0.0, 500_000), "normalize_observations": True},
    "MountainCar-v0": {
        "rate": Linear(1e-3, 0.0, 1_000_000),
        "normalize_observations": True,
        "train_every": 512,
        "epochs": 4,
        "gae_lambda": 0.98,
    },
    "LunarLander-v3": {
        "rate": Linear(3e-4, 1e-4, 600_000),
        "train_every": 4096,
        "epochs": 6,
        "gae_lambda": 0.98,
        "discount": 0.999,
        "entropy_weight": 0.01,
    },
    # The settings behind CleanRL's published figure, but for a batch twice as large.
    "Hopper-v5": {"rate": Linear(3e-4, 0.0, 1_000_000), "normalize_observations": True, "train_every": 2048},
}


def q_learner(kind, config, env, seed, rate, **settings):
    shared = {"batch_size": 128, "n_step": 4, "cut_returns": False, "updates_per_train": 8, "target_sync_every": 100}
    return kind(
        env.observation_space,
        env.action_space,
        torso=functools.partial(MLP, (128, 128), layer_norm=True),
        optimizer=Adam(rate, clip_norm=10.0),
        config=config(**shared | settings),
        seed=seed,
    )


def dqn(env, seed):
    return q_learner(rlphase.DQN, rlphase.DQNConfig, env, seed, **Q_LEARNING[env.spec.id])


def categorical_dqn(env, seed):
    settings = Q_LEARNING[env.spec.id] | CATEGORICAL[env.spec.id]
    return q_learner(rlphase.CategoricalDQN, rlphase.CategoricalDQNConfig, env, seed, **settings)


def ppo(env, seed):
    settings = dict(PPO[env.spec.id])
    optimizer = Adam(settings.pop("rate"), epsilon=1e-5, clip_norm=0.5)
    config = rlphase.PPOConfig(**settings)
    return rlphase.PPO(env.observation_space, env.action_space, actor_optimizer=optimizer, config=config, seed=seed)


def cheetah_sac(env, seed):
    config = rlphase.SACConfig(warmup_steps=5000, policy_delay=2, temperature=0.2)
    return rlphase.SAC(env.observation_space, env.action_space, config=config, seed=seed)


def hopper_sac(env, seed):
    """As for the cheetah, with a smaller network and batch, so that a run takes minutes."""
    torso = functools.partial(MLP, (128, 128))
    config = rlphase.SACConfig(
        warmup_steps=5000, policy_delay=2, temperature=0.2, batch_size=128, train_every=8, updates_per_train=8
    )
    return rlphase.SAC(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)


def imitating_sac(env, seed):
    torso = functools.partial(MLP, (64, 64))
    config = rlphase.SACConfig(batch_size=128, train_every=8, updates_per_train=4, temperature=0.1)
    return rlphase.SAC(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)
