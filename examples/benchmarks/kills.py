"""Kills a run with SIGKILL at random moments, and checks that it resumes each time, to the unbroken result.

The run saves at every step, and every second kill waits for a write to begin. This needs a system with fork.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium as gym
import numpy as np

from rlphase import DQN, DQNConfig
from rlphase.networks import MLP


def train(run_dir, steps, started=None):
    env = gym.make("CartPole-v1")
    config = DQNConfig(warmup_steps=8, train_every=8, updates_per_train=1, batch_size=8, compile="eager")
    agent = DQN(
        env.observation_space,
        env.action_space,
        torso=lambda: MLP((8,), dropout=0.1),
        config=config,
        seed=0,
    )
    callbacks = [] if started is None else [lambda *_: started.set()]
    every = None if started is None else 1
    agent.train(
        env,
        steps,
        run_dir=run_dir,
        resume=True,
        checkpoint_every=every,
        log_every=4,
        callbacks=callbacks,
        progress=False,
    )
    return agent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    # Forking spares each child the import of TensorFlow, and is safe until this process first uses it.
    context, moments, in_a_save = multiprocessing.get_context("fork"), random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder) / "killed"
        for kill in range(kills):
            started = context.Event()
            child = context.Process(target=train, args=(run_dir, 10**9, started))
            child.start()
            resumed = started.wait(120)
            time.sleep(moments.uniform(0, 0.2))
            while kill % 2 and child.is_alive() and not any(run_dir.glob(".*.partial")):
                pass
            child.kill()
            child.join()
            if not resumed:
                raise SystemExit(f"The run did not resume after kill {kill}.")
            in_a_save += any(run_dir.glob(".*.partial"))
        steps = train(run_dir, 0).steps + 20
        killed, unbroken = (
            train(path, steps).networks["online"].get_weights() for path in (run_dir, Path(folder) / "whole")
        )
    if not all(map(np.array_equal, killed, unbroken)):
        raise SystemExit("The killed run differs from the unbroken one.")
    print(
        f"{kills} of {kills} kills resumed, {in_a_save} of them from inside a write; "
        f"after {steps} steps the weights equal the unbroken run's."
    )


if __name__ == "__main__":
    main()
