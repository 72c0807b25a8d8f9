"""Measures continuous control: XQC's scores, CPU minutes until a score beside the peers' SAC, and SAC with memory.

    python -m venv .venv-peers && .venv-peers/bin/pip install stable-baselines3 sbx-rl "gymnasium[mujoco]"
    python examples/benchmarks/control.py runs/control --peers .venv-peers/bin/python

It needs "gymnasium[mujoco]", and "shimmy[dm-control]" for two of the tasks. All of it takes many hours of one core.
Run it again to go on: finished runs are kept, rlphase's resume, and a peer's unfinished run starts over. Each run is
a process on one core, whose CPU time counts from its start, less the evaluations.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

EVERY = 5000
"""Steps between evaluations."""
EPISODES = 5
FINAL_EPISODES = 10
XQC_STEPS = 50_000
MEMORY_STEPS = 30_000
GOALS = {"Hopper-v5": 2500, "Walker2d-v5": 2000, "HalfCheetah-v5": 4500}
OTHER_TASKS = ("Ant-v5", "shimmy:dm_control/cheetah-run-v0", "shimmy:dm_control/walker-walk-v0")
NO_VELOCITY = "Pendulum without velocity"
PEERS = ("sbx", "stable_baselines3")
TABLES = {
    "scores": (["XQC"], [*GOALS, *OTHER_TASKS], 5),
    "minutes": (["XQC", "SAC", *PEERS], list(GOALS), 5),
    "memory": (["SAC with a GRU", "SAC without memory"], [NO_VELOCITY], 3),
}
"""For each: its agents, its tasks and its number of seeds."""


def make_env(task):
    if task != NO_VELOCITY:
        return gym.make(task)
    angle = gym.spaces.Box(-1, 1, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda observation: observation[:2], angle)


class Record:
    """One run's evaluations, as a file: for every `EVERY` steps, the CPU minutes so far and the greedy score."""

    def __init__(self, folder, agent, task, seed):
        self.agent, self.task, self.seed = agent, task, seed
        self.folder = Path(folder, agent, task.rpartition("/")[2], str(seed))
        self.file = self.folder.with_suffix(".json")
        self.points = json.loads(self.file.read_text()) if self.file.exists() else []
        self.scored_at = MEMORY_STEPS if task == NO_VELOCITY else XQC_STEPS if agent == "XQC" else 0
        self._clock = 0.0

    def evaluate(self, steps, play):
        """Adds a point. `play(episodes, seed)` gives the mean return of fresh episodes."""
        del self.points[steps // EVERY - 1 :]  # A resumed run may pass a point again.
        minutes = (self.points[-1]["minutes"] if self.points else 0) + (time.process_time() - self._clock) / 60
        score = play(FINAL_EPISODES if steps == self.scored_at else EPISODES, 10_000 + steps + self.seed)
        self.points.append({"steps": steps, "minutes": minutes, "score": score})
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.with_suffix(".new").write_text(json.dumps(self.points))
        self.file.with_suffix(".new").replace(self.file)
        print(self.agent, self.task, f"seed {self.seed}: {steps:,} steps, {minutes:.1f} min, {score:.0f}", flush=True)
        self._clock = time.process_time()

    def score(self):
        return next((point["score"] for point in self.points if point["steps"] == self.scored_at), None)

    def minutes_to_goal(self, limit):
        """Infinite if the run was cut off, and None if it has not got that far."""
        for point in self.points:
            if point["minutes"] > limit:
                return math.inf
            if point["score"] >= GOALS[self.task]:
                return point["minutes"]
        return None

    def result(self, table, limit):
        return self.minutes_to_goal(limit) if table == "minutes" else self.score()


def run_ours(record, is_done):
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    import rlphase
    from rlphase.networks import MLP

    env = make_env(record.task)
    spaces = env.observation_space, env.action_space
    if record.task == NO_VELOCITY:

        def torso():
            return [MLP((32,)), keras.layers.GRU(32), MLP((32,))] if "GRU" in record.agent else MLP((64, 64))

        agent = rlphase.SAC(*spaces, torso=torso, config=rlphase.SACConfig(batch_size=128), seed=record.seed)
    else:
        agent = getattr(rlphase, record.agent)(*spaces, seed=record.seed)

    def play(episodes, seed):
        return rlphase.evaluate(agent, make_env(record.task), episodes, seed=seed).mean_return

    def evaluate(agent, metrics):
        record.evaluate(agent.steps, play)
        if is_done():
            raise rlphase.StopTraining

    options = {"run_dir": record.folder, "checkpoint_every": EVERY, "resume": True, "progress": False}
    agent.train(env, 10_000_000, log_every=EVERY, callbacks=[evaluate], **options)


def run_peer(record, is_done):
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    model = __import__(record.agent).SAC("MlpPolicy", make_env(record.task), seed=record.seed)

    def play(episodes, seed):
        return float(evaluate_policy(model, make_vec_env(record.task, seed=seed), episodes)[0])

    record.points.clear()
    while not is_done():
        model.learn(EVERY, reset_num_timesteps=False)
        record.evaluate(model.num_timesteps, play)


def cell(results, table, limit):
    """The median, and each seed's result. A seed that has not run is a dash."""

    def shown(result):
        if result is None:
            return "-"
        return f"over {limit:g}" if result == math.inf else f"{result:,.1f}" if table == "minutes" else f"{result:,.0f}"

    known = [result for result in results if result is not None]
    return f"{shown(statistics.median(known) if known else None)} ({'; '.join(map(shown, results))})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="keeps the runs")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--peers", help="the Python that has the peers; without it they are left out")
    parser.add_argument("--limit", type=float, default=30, help="CPU minutes after which a run to a score is cut off")
    parser.add_argument("--show", action="store_true", help="print what has been measured, and run nothing")
    parser.add_argument("--run", nargs=3, metavar=("AGENT", "TASK", "SEED"), help="one run, for the first of --tables")
    args = parser.parse_args()

    if args.run:
        agent, task, seed = args.run
        record = Record(args.folder, agent, task, int(seed))
        if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads.
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
        run = run_peer if agent in PEERS else run_ours
        run(record, lambda: record.result(args.tables[0], args.limit) is not None)
        return

    for table in args.tables:
        agents, tasks, seeds = TABLES[table]

        def result(agent, task, seed, table=table):
            python = args.peers if agent in PEERS else sys.executable
            if Record(args.folder, agent, task, seed).result(table, args.limit) is None and python and not args.show:
                options = ["--tables", table, "--limit", str(args.limit), "--run", agent, task, str(seed)]
                subprocess.run([python, __file__, args.folder, *options], check=False)
            return Record(args.folder, agent, task, seed).result(table, args.limit)

        rows = [[table, *agents], ["---"] * (1 + len(agents))]
        for task in tasks:
            cells = [cell([result(agent, task, seed) for seed in range(seeds)], table, args.limit) for agent in agents]
            rows.append([f"{task} to {GOALS[task]:,}" if table == "minutes" else task, *cells])
        print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
