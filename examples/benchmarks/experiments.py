"""What scores.py runs. Settings that suit one task live in the presets and the examples, never in the library."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tomllib
import types
from collections.abc import Callable
from pathlib import Path

import a2c
import categorical_dqn
import common
import dqn
import functional_model
import gail
import gymnasium as gym
import ppo
import pqn
import recurrent_dqn
import sac

import rlphase
from rlphase import TRAIN, Phases

CARTPOLE, ACROBOT, PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"
PRESETS = Path(__file__).parents[1] / "presets"


@dataclasses.dataclass(frozen=True)
class Experiment:
    make_agent: Callable | None
    env: str
    steps: int
    envs: int = 1
    seeds: int = 5
    episodes: int = 50
    make_env: Callable = gym.make

    def make_training_env(self):
        return self.make_env(self.env)

    def train(self, seed, run_dir, **options):
        agent = self.make_agent(self.make_env(self.env), seed)
        with contextlib.closing(common.several(self.make_training_env, self.envs)) as env:
            agent.train(env, self.steps, run_dir=run_dir, resume=True, log_every=self.steps // 50, **options)
        return agent

    def baselines(self, seed):
        return {}


@dataclasses.dataclass(frozen=True)
class Preset(Experiment):
    """Trains a file of examples/presets through the command line."""

    file: Path | None = None

    @classmethod
    def read(cls, name, episodes=50):
        file = PRESETS / f"{name}.toml"
        preset = tomllib.loads(file.read_text())
        seeds = int(str(preset["seeds"]).split("-")[-1]) + 1
        return cls(None, preset["env"], preset["steps"], preset["envs"], seeds, episodes, file=file)

    def train(self, seed, run_dir):
        flags = ["--seeds", seed, "--run-dir", run_dir.parent, "--steps", self.steps, "--log-every", self.steps // 50]
        command = [sys.executable, "-m", "rlphase", "train", self.file, *flags, "--eval-episodes", 0]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        return rlphase.load(run_dir)


class Imitation(Experiment):
    """Trains with the env's reward set to zero, and scores from 0 for a random policy to 1 for the expert."""

    def make_training_env(self):
        return gym.wrappers.TransformReward(self.make_env(self.env), lambda _: 0.0)

    def train(self, seed, run_dir):
        """Evaluates along the way, since the training env has no return to draw."""
        watched = {"eval_env": self.make_env(self.env), "eval_every": self.steps // 10, "eval_episodes": 3}
        return super().train(seed, run_dir, **watched)

    def baselines(self, seed):
        env = self.make_env(self.env)
        env.action_space.seed(0)
        aimless = types.SimpleNamespace(act=lambda observation, state: (env.action_space.sample(), None))
        return {
            "random": rlphase.evaluate(aimless, env, self.episodes, seed=0).mean_return,
            "expert": demonstrations(self.env, seed).returns.mean(),
        }


def demonstrations(env_id, seed):
    if env_id == ACROBOT:
        return gail.record(env_id, seed)
    return rlphase.Demonstrations.load(Path(os.environ["RLPHASE_IMITATION_DATA"]) / f"{env_id[:-3].lower()}.npz")


def default(kind):
    return lambda env, seed: kind(env.observation_space, env.action_space, seed=seed)


def small_sac(env, seed):
    torso = functools.partial(rlphase.networks.MLP, (64, 64))
    config = rlphase.SACConfig(batch_size=128, train_every=8, updates_per_train=4, temperature=0.1)
    return rlphase.SAC(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)


def imitating(make_learner):
    return lambda env, seed: rlphase.GAIL(make_learner(env, seed), demonstrations(env.spec.id, seed))


in_train = Phases(act=TRAIN, next_action=TRAIN, target=TRAIN, loss=TRAIN)
always_training = functools.partial(functional_model.make_agent, phases=in_train)
hidden = {"make_env": recurrent_dqn.make_env, "envs": 8}

EXPERIMENTS = {
    "dqn/CartPole": Experiment(dqn.make_agent, CARTPOLE, 50_000),
    "dqn/Acrobot": Preset.read("acrobot_dqn"),
    "dqn/MountainCar": Preset.read("mountain_car_dqn"),
    "dqn/LunarLander": Preset.read("lunar_lander_dqn"),
    "categorical/CartPole": Experiment(categorical_dqn.make_agent, CARTPOLE, 50_000, envs=8),
    "categorical/Acrobot": Preset.read("acrobot_categorical_dqn"),
    "categorical/MountainCar": Preset.read("mountain_car_categorical_dqn"),
    "ppo/CartPole": Experiment(ppo.make_agent, CARTPOLE, 100_000, envs=8),
    "ppo/Acrobot": Preset.read("acrobot_ppo"),
    "ppo/MountainCar": Preset.read("mountain_car_ppo"),
    "ppo/LunarLander": Preset.read("lunar_lander_ppo"),
    "ppo/Pendulum": Experiment(ppo.make_agent, PENDULUM, 200_000, envs=8),
    "ppo/Hopper": Preset.read("hopper_ppo", episodes=20),
    "trpo/CartPole": Experiment(default(rlphase.TRPO), CARTPOLE, 100_000, envs=8),
    "trpo/Acrobot": Experiment(default(rlphase.TRPO), ACROBOT, 200_000, envs=16),
    "a2c/CartPole": Experiment(default(a2c.A2C), CARTPOLE, 150_000, envs=16),
    "pqn/CartPole": Experiment(default(pqn.PQN), CARTPOLE, 200_000, envs=16),
    "sac/Pendulum": Experiment(sac.sac, PENDULUM, 12_000),
    "td3/Pendulum": Experiment(sac.td3, PENDULUM, 20_000),
    "crossq/Pendulum": Experiment(sac.crossq, PENDULUM, 10_000),
    "droq/Pendulum": Experiment(sac.droq, PENDULUM, 5000),
    "memory/recurrent": Experiment(recurrent_dqn.make_agent, CARTPOLE, 40_000, **hidden),
    "memory/none": Experiment(functools.partial(recurrent_dqn.make_agent, memory=False), CARTPOLE, 40_000, **hidden),
    "batchnorm/phases": Experiment(functional_model.make_agent, CARTPOLE, 50_000, envs=8),
    "batchnorm/always-train": Experiment(always_training, CARTPOLE, 50_000, envs=8),
    "gail-trpo/Acrobot": Imitation(imitating(default(rlphase.TRPO)), ACROBOT, 100_000, envs=16),
    "gail-dqn/Acrobot": Imitation(imitating(default(rlphase.DQN)), ACROBOT, 50_000, envs=16),
    "gail-sac/Pendulum": Imitation(imitating(small_sac), PENDULUM, 50_000, envs=8),
}

# Others' scores for the same algorithm, and the steps that they took. docs/results.md names the sources.
PUBLISHED = {
    "dqn/CartPole": (500, 50_000),
    "dqn/Acrobot": (-74, 100_000),
    "dqn/MountainCar": (-107, 120_000),
    "dqn/LunarLander": (195, 100_000),
    "categorical/CartPole": (481, 500_000),
    "categorical/Acrobot": (-88, 500_000),
    "categorical/MountainCar": (-166, 500_000),
    "ppo/CartPole": (500, 100_000),
    "ppo/Acrobot": (-74, 1_000_000),
    "ppo/MountainCar": (-110, 1_000_000),
    "ppo/LunarLander": (242, 1_000_000),
    "ppo/Pendulum": (-172, 100_000),
    "ppo/Hopper": (2383, 1_000_000),
    "sac/Pendulum": (-157, 20_000),
}
