"""Trains rlphase or Stable-Baselines3 with no settings at all, on ten tasks, and on three of them in other units.

    python examples/benchmarks/defaults.py rlphase
    .venv-peers/bin/python examples/benchmarks/defaults.py sb3

Scores collect in --out, so a second call runs only what is missing, and the table covers all that is there.
Both environments need: pip install box2d "gymnasium[mujoco]" minatar
"""

import argparse
import dataclasses
import importlib
import os
import statistics
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium as gym
import numpy as np


class WithoutInfo(gym.Wrapper):
    """Hides Taxi's action mask, which only one of the libraries would use."""

    def reset(self, **options):
        return self.env.reset(**options)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}


def in_other_units(env):
    """Gives the features units from 1e-6 to 1e6, and offsets from 1,000 of those units down to -1,000."""
    (size,) = env.observation_space.shape
    units, offsets = np.logspace(-6, 6, size), np.linspace(1000, -1000, size)
    space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda seen: np.float32(units * (seen + offsets)), space)


@dataclasses.dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    steps: int
    kind: str
    tuned_on: bool
    time_limit: int | None = None
    """For an env that has none of its own."""
    other_units: bool = False

    def make_env(self):
        if self.env.startswith("MinAtar/") and self.env not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
        env = WithoutInfo(gym.make(self.env, max_episode_steps=self.time_limit))
        return in_other_units(env) if self.other_units else env


TASKS = {
    "CartPole": Task("DQN", "CartPole-v1", 50_000, "dense reward", True),
    "Taxi": Task("DQN", "Taxi-v4", 150_000, "tabular; costly random actions", True),
    "FrozenLake": Task("DQN", "FrozenLake-v1", 50_000, "tabular; sparse, by chance", True),
    "MountainCar": Task("DQN", "MountainCar-v0", 100_000, "sparse; long horizon", True),
    "Pendulum": Task("PPO", "Pendulum-v1", 100_000, "continuous", True),
    "Acrobot": Task("DQN", "Acrobot-v1", 50_000, "sparse; long horizon", False),
    "CliffWalking": Task("DQN", "CliffWalking-v1", 50_000, "tabular; costly random actions", False, time_limit=200),
    "LunarLander": Task("DQN", "LunarLander-v3", 100_000, "shaped reward", True),
    "Reacher": Task("PPO", "Reacher-v5", 50_000, "continuous; short horizon", False),
    "Breakout": Task("DQN", "MinAtar/Breakout-v1", 50_000, "pixels", False, time_limit=5000),
}
TASKS |= {
    f"{name}-units": dataclasses.replace(TASKS[name], kind="each feature in a unit of its own", other_units=True)
    for name in ("CartPole", "Pendulum", "LunarLander")
}
SEEDS, EPISODES = 3, 30


def train_rlphase(task, seed):
    import rlphase

    env = task.make_env()
    agent = getattr(rlphase, task.algorithm)(env.observation_space, env.action_space, seed=seed)
    agent.train(env, task.steps, progress=False)
    return lambda observation: agent.act(observation)[0]


def train_sb3(task, seed):
    """Its convolutional policy takes no image as small as MinAtar's."""
    import stable_baselines3

    model = getattr(stable_baselines3, task.algorithm)("MlpPolicy", task.make_env(), seed=seed).learn(task.steps)
    return lambda observation: model.predict(observation, deterministic=True)[0][()]


LIBRARIES = {"rlphase": train_rlphase, "sb3": train_sb3}


def score(policy, task, seed):
    """The mean return of greedy episodes, which start alike for both libraries."""
    env, total = task.make_env(), 0.0
    for episode in range(EPISODES):
        observation, ended = env.reset(seed=10_000 + EPISODES * seed + episode)[0], False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, ended = total + float(reward), terminated or truncated
    return total / EPISODES


def print_table(out):
    print("| task | kind | agent | steps | tuned on | rlphase | Stable-Baselines3 |\n" + "|---" * 7 + "|")
    for name, task in TASKS.items():
        cells = [name, task.kind, task.algorithm, f"{task.steps:,}", "yes" if task.tuned_on else "no"]
        for library in LIBRARIES:
            scores = [float(path.read_text()) for path in sorted((out / library / name).glob("*"))]
            each = ", ".join(f"{value:.4g}" for value in scores)
            cells.append(f"**{statistics.median(scores):.4g}** ({each})" if scores else "")
        print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=" ".join(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    for name in args.tasks:
        for seed in range(SEEDS):
            if not (path := args.out / args.library / name / str(seed)).exists():
                value = score(LIBRARIES[args.library](TASKS[name], seed), TASKS[name], seed)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{value:.2f}")
    print_table(args.out)


if __name__ == "__main__":
    main()
