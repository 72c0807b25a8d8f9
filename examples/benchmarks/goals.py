"""Measures how often an agent with hindsight replay ends a fresh episode at its goal.

    python examples/benchmarks/goals.py bits FetchReach

The continuous tasks need: pip install gymnasium-robotics "mujoco==3.3.*" highway-env
Run it again to go on, since each run keeps its checkpoints in --out.
"""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import gymnasium as gym
import hindsight

import rlphase
from rlphase.networks import MLP
from rlphase.optimizers import Adam
from rlphase.schedules import Linear

EPISODES = 100


@dataclasses.dataclass(frozen=True)
class Task:
    env: str
    steps: int
    settings: dict = dataclasses.field(default_factory=dict)
    """Changes to the config of examples/hindsight.py."""
    widths: tuple[int, ...] = (64, 64)
    """Those of SAC's networks."""
    final_rate: float = 1e-3
    """What SAC's learning rate falls to, from 1e-3."""

    def make_agent(self, env, seed):
        example = hindsight.make_agent(env, seed)
        spaces = env.observation_space, env.action_space
        config = dataclasses.replace(example.config, **self.settings)
        if isinstance(example, rlphase.DQN):
            return rlphase.DQN(*spaces, config=config, seed=seed)
        rate = Linear(1e-3, self.final_rate, self.steps)
        optimizers = {"actor_optimizer": Adam(rate), "critic_optimizer": Adam(rate)}
        return rlphase.SAC(*spaces, torso=functools.partial(MLP, self.widths), config=config, seed=seed, **optimizers)


MAZE = {"discount": 0.99, "n_step": 3, "train_every": 32}
PARKING = {"discount": 0.98, "temperature": 0.02, "target_tau": 0.02}
TASKS = {
    "bits": Task("BitFlipping-v0", 50_000),
    "bits-without": Task("BitFlipping-v0", 50_000, {"hindsight": False}),
    "FetchReach": Task("gymnasium_robotics:FetchReach-v4", 7500),
    "PointMaze": Task("gymnasium_robotics:PointMaze_UMaze-v3", 80_000, MAZE),
    "parking": Task("highway_env:parking-v0", 60_000, PARKING, (128, 128, 128), final_rate=1e-4),
    "FetchPush": Task("gymnasium_robotics:FetchPush-v4", 100_000, {"train_every": 16, "target_tau": 0.02}, (256, 256)),
}


def success_rate(agent, env, seed):
    successes = 0
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=10_000 + EPISODES * seed + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, info = env.step(agent.act(observation)[0])
        successes += bool(info.get("is_success", info.get("success")))
    return successes / EPISODES


def measure(task, seed, run_dir):
    env = gym.make(task.env)
    agent = task.make_agent(env, seed)
    agent.train(env, task.steps, log_every=2500, run_dir=run_dir, resume=True, progress=False)
    return success_rate(agent, gym.make(task.env), seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/goals"))
    args = parser.parse_args()
    for name in args.tasks:
        for seed in args.seeds:
            print(f"{name}, seed {seed}: {measure(TASKS[name], seed, args.out / name / str(seed)):.0%}", flush=True)
