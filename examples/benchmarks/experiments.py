"""What scores.py runs. Settings that suit one task live here and in the examples, never in the library."""

import dataclasses
import functools
import os
import types
from collections.abc import Callable
from pathlib import Path

import categorical_dqn
import dqn
import functional_model
import gail
import gymnasium as gym
import ppo
import rainbow
import recurrent_dqn
import sac

import rlphase
from rlphase import TRAIN, Phases

CARTPOLE, ACROBOT, PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"


@dataclasses.dataclass(frozen=True)
class Experiment:
    make_agent: Callable
    env: str
    steps: int
    envs: int = 1
    seeds: int = 5
    episodes: int = 20
    make_env: Callable = gym.make
    published: str = ""

    def make_training_env(self):
        return self.make_env(self.env)

    def baselines(self, seed):
        return {}


class Imitation(Experiment):
    """Trains with the env's reward set to zero, and scores from 0 for a random policy to 1 for the expert."""

    def make_training_env(self):
        return gym.wrappers.TransformReward(self.make_env(self.env), lambda _: 0.0)

    def baselines(self, seed):
        env = self.make_env(self.env)
        env.action_space.seed(0)
        aimless = types.SimpleNamespace(act=lambda observation, state: (env.action_space.sample(), None))
        return {
            "random": rlphase.evaluate(aimless, env, 20, seed=0).mean_return,
            "expert": demonstrations(self.env, seed).returns.mean(),
        }


class Control(Imitation):
    """The learner alone, on a reward of 1 at every step: what could be had without looking at the expert."""

    def make_training_env(self):
        return gym.wrappers.TransformReward(self.make_env(self.env), lambda _: 1.0)


def demonstrations(env_id, seed):
    if env_id == ACROBOT:
        return gail.record(env_id, seed)
    return rlphase.Demonstrations.load(Path(os.environ["RLPHASE_IMITATION_DATA"]) / f"{env_id[:-3].lower()}.npz")


def default(kind):
    return lambda env, seed: kind(env.observation_space, env.action_space, seed=seed)


def imitating(make_learner, **settings):
    def make_agent(env, seed):
        return rlphase.GAIL(
            make_learner(env, seed), demonstrations(env.spec.id, seed), config=rlphase.GAILConfig(**settings)
        )

    return make_agent


def small_sac(env, seed):
    torso = functools.partial(rlphase.networks.MLP, (64, 64))
    config = rlphase.SACConfig(batch_size=128, train_every=8, updates_per_train=4, temperature=0.1)
    return rlphase.SAC(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)


def cheetah_sac(env, seed):
    config = rlphase.SACConfig(batch_size=128, warmup_steps=5000, policy_delay=2, target_tau=0.01, temperature=0.2)
    return rlphase.SAC(env.observation_space, env.action_space, config=config, seed=seed)


in_train = Phases(act=TRAIN, next_action=TRAIN, target=TRAIN, loss=TRAIN)
always_training = functools.partial(functional_model.make_agent, phases=in_train)
gail_ppo = imitating(default(rlphase.PPO))
hidden = {"make_env": recurrent_dqn.make_env, "envs": 8}

EXPERIMENTS = {
    "dqn/CartPole": Experiment(dqn.make_agent, CARTPOLE, 50_000, seeds=10, published="500"),
    "dqn/Acrobot": Experiment(dqn.make_agent, ACROBOT, 100_000, envs=16, published="-74"),
    "categorical/CartPole": Experiment(categorical_dqn.make_agent, CARTPOLE, 50_000, envs=8, seeds=10, published="481"),
    "categorical/Acrobot": Experiment(categorical_dqn.make_agent, ACROBOT, 100_000, envs=16, published="-88"),
    "memory/recurrent": Experiment(recurrent_dqn.make_agent, CARTPOLE, 40_000, **hidden),
    "memory/none": Experiment(functools.partial(recurrent_dqn.make_agent, memory=False), CARTPOLE, 40_000, **hidden),
    "batchnorm/phases": Experiment(functional_model.make_agent, CARTPOLE, 50_000, envs=8),
    "batchnorm/always-train": Experiment(always_training, CARTPOLE, 50_000, envs=8),
    "rainbow/Breakout": Experiment(
        rainbow.make_agent, "MinAtar/Breakout-v1", 400_000, envs=8, seeds=1, make_env=rainbow.make_env
    ),
    "ppo/CartPole": Experiment(ppo.make_agent, CARTPOLE, 100_000, envs=8, published="500"),
    "ppo/Pendulum": Experiment(ppo.make_agent, PENDULUM, 100_000, envs=8, episodes=50, published="-172"),
    "trpo/CartPole": Experiment(default(rlphase.TRPO), CARTPOLE, 100_000, envs=8),
    "gail/CartPole": Imitation(gail_ppo, CARTPOLE, 80_000, envs=16),
    "gail/Pendulum": Imitation(gail_ppo, PENDULUM, 200_000, envs=16, episodes=50),
    "gail/Acrobot": Imitation(gail_ppo, ACROBOT, 60_000, envs=16),
    "constant-reward/CartPole": Control(default(rlphase.PPO), CARTPOLE, 80_000, envs=16),
    "constant-reward/Pendulum": Control(default(rlphase.PPO), PENDULUM, 200_000, envs=16, seeds=1, episodes=50),
    "constant-reward/Acrobot": Control(default(rlphase.PPO), ACROBOT, 60_000, envs=16),
    "gail-trpo/Acrobot": Imitation(imitating(default(rlphase.TRPO)), ACROBOT, 50_000, envs=16),
    "gail-dqn/Acrobot": Imitation(imitating(default(rlphase.DQN)), ACROBOT, 20_000, envs=16),
    "gail-sac/Pendulum": Imitation(imitating(small_sac), PENDULUM, 30_000, envs=8, episodes=50),
    "sac/Pendulum": Experiment(sac.sac, PENDULUM, 6000, episodes=50, published="-157"),
    "td3/Pendulum": Experiment(sac.td3, PENDULUM, 15_000, episodes=50),
    "crossq/Pendulum": Experiment(sac.crossq, PENDULUM, 8000, episodes=50),
    "droq/Pendulum": Experiment(sac.droq, PENDULUM, 3000, episodes=50),
    "sac/HalfCheetah": Experiment(cheetah_sac, "HalfCheetah-v5", 120_000, envs=4, seeds=1, episodes=10),
}
