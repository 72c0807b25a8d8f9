"""Measures training on Ray. It needs: pip install ".[ray]"

scaling  eight actors against one, on an env that waits 5 ms a step; run it on an idle machine
learner  the CPU time that a transition costs the learner, for vectors and for frames
actors   the final return of examples/distributed_actors.py, with PPO and with DQN, for each of --seeds
workers  the same for examples/distributed_dqn.py
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.insert(0, str(Path(__file__).parents[1]))

import distributed_actors
import distributed_dqn
import gymnasium as gym
import numpy as np

import rlphase
from rlphase.distributed import Actors

CARTPOLE = "CartPole-v1"
NEVER = 10**9


def dqn(env, **settings):
    return rlphase.DQN(env.observation_space, env.action_space, config=rlphase.DQNConfig(**settings), seed=0)


def waiting_cartpole():
    return gym.wrappers.TransformReward(gym.make(CARTPOLE), lambda reward: time.sleep(0.005) or reward)


def scaling(_):
    speeds = {}
    for count in (1, 8):
        agent, stretch = dqn(waiting_cartpole(), warmup_steps=0, epsilon=0.05), 640 * count
        history = agent.train(Actors(waiting_cartpole, count), 6 * stretch, log_every=stretch, progress=False)
        rows = history[3:]  # By then, everything has compiled.
        speeds[count] = statistics.harmonic_mean(row["steps_per_second"] for row in rows)
        learner, actors = (statistics.mean(row[f"{who}/waiting"] for row in rows) for who in ("learner", "actors"))
        print(
            f"{count} actor(s): {speeds[count]:.0f} steps/s; the learner waits {learner:.0%}, the actors {actors:.0%}"
        )
    print(f"{speeds[8] / speeds[1]:.2f}x")


class Frames(gym.Env):
    """Shows noise of the size of an Atari frame."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8), gym.spaces.Discrete(6)

    def _frame(self):
        return self.np_random.integers(256, size=(84, 84, 1), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action):
        return self._frame(), 0.0, self.np_random.random() < 0.002, False, {}


def print_cost(name, agent, actors, steps):
    """Over `steps`, after as many that let it compile. All the threads of this process count."""
    marks = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training ended without a single update")
        agent.train(
            actors, 2 * steps, log_every=steps, callbacks=[lambda *_: marks.append(time.process_time())], progress=False
        )
    print(f"{name}: {(marks[1] - marks[0]) / steps * 1e6:,.0f} µs per transition", flush=True)


def learner(_):
    env, as_for_eight = gym.make(CARTPOLE), {"weights_every": 8 * 64}
    with Actors(lambda: gym.make(CARTPOLE), 1, **as_for_eight) as actors:
        print_cost("vectors, no updates", dqn(env, warmup_steps=NEVER, epsilon=1.0), actors, 20_480)
        print_cost("vectors, DQN", dqn(env), actors, 5120)
        print_cost("vectors, PPO", rlphase.PPO(env.observation_space, env.action_space, seed=0), actors, 5120)
    with Actors(Frames, 1, **as_for_eight) as actors:
        print_cost("frames, no updates", dqn(Frames, frame_stack=4, warmup_steps=NEVER, epsilon=1.0), actors, 10_240)
        print_cost("frames, DQN", dqn(Frames, frame_stack=4, warmup_steps=256, epsilon=1.0), actors, 512)


def print_return(agent, seed):
    """As the examples score it."""
    result = rlphase.evaluate(agent, gym.make(CARTPOLE), episodes=20, seed=10_000 + seed)
    print(f"{type(agent).__name__}, seed {seed}: {result.mean_return:.1f}", flush=True)


def actors(seeds):
    with distributed_actors.make_actors() as running:
        for name, steps in (("ppo", distributed_actors.STEPS), ("dqn", 50_000)):
            for seed in seeds:
                agent = distributed_actors.make_agent(gym.make(CARTPOLE), seed, name)
                agent.train(running, steps, log_every=5000, progress=False)
                print_return(agent, seed)


def workers(seeds):
    for seed in seeds:
        print_return(distributed_dqn.train(CARTPOLE, 60_000, seed, envs=8, log_every=5000, progress=False), seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {measure.__name__: measure for measure in (scaling, learner, actors, workers)}
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    args = parser.parse_args()
    for name in args.measures:
        measures[name](args.seeds)
