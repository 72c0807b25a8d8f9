"""Measures costs that need no peer. Run it on an idle Linux machine.

optimizer   Gradient(Adam) against the bare Keras optimizer, in the same compiled loop
variants    categorical DQN, priorities and ten times the replay, against plain DQN
memory      the memory of a long run after its replay is full, and of a replay of stacked frames
checkpoint  the time and peak memory of saving replays of 0.1 and 1 GB
workers     four Ray workers against one, on an env that waits 5 ms a step
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from workloads import PLAIN_DQN

import rlphase
from rlphase.networks import MLP
from rlphase.optimizers import Adam, Gradient


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def megabytes(field="VmRSS"):
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)
        / 1024
    )


def optimizer():
    def loop(width, optimizer):
        inputs, network = (
            tf.random.normal((128, 64, 4)),
            rlphase.as_network([MLP((width, width)), keras.layers.Dense(1)]),
        )
        network(inputs[0], phase=rlphase.EVAL)

        def loss(batch, phase):
            return tf.reduce_mean((network(batch, phase=phase)[0] - tf.sin(batch[:, :1])) ** 2)

        def step(index):
            if isinstance(optimizer, rlphase.optimizers.Optimizer):
                optimizer.step(network.weights, loss, inputs[index])
            else:
                with tf.GradientTape() as tape:
                    value = loss(inputs[index], rlphase.TRAIN)
                optimizer.apply_gradients(zip(tape.gradient(value, network.weights), network.weights))
            return [index + 1]

        step(0)
        compiled = tf.function(lambda: tf.while_loop(lambda index: index < 128, step, [0]), jit_compile=True)
        return lambda: compiled()[0].numpy()

    for width in (64, 256):
        loops = [loop(width, each) for each in (keras.optimizers.Adam(), Gradient(keras.optimizers.Adam()), Adam())]
        times = np.array([[seconds(each) for each in loops] for _ in range(200)])[1:]
        wrapped, own = np.median(times[:, 1:] / times[:, :1], axis=0)
        print(f"{width}x{width}: Gradient(Keras Adam) {wrapped:.2f}x, Adam {own:.2f}x the bare Keras optimizer")


def variants():
    def trainer(name="DQN", capacity=100_000, **settings):
        """The `step` workload of speed.py, once the replay is full."""
        env, many = gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 100)
        replay = {"replay_capacity": capacity, "warmup_steps": capacity, "train_every": 1, "updates_per_train": 1}
        config = getattr(rlphase, f"{name}Config")(batch_size=32, **replay, **PLAIN_DQN, **settings)
        agent = getattr(rlphase, name)(env.observation_space, env.action_space, torso=MLP, config=config, seed=0)
        agent.train(many, capacity - 100, progress=False)
        return lambda: agent.train(env, 1000, progress=False)

    trainers = [trainer(), trainer("CategoricalDQN"), trainer(prioritized=True)]
    trainers += [trainer(capacity=10**6), trainer(capacity=10**6, prioritized=True)]
    plain, categorical, prioritized, *large = np.array([[seconds(each) for each in trainers] for _ in range(16)])[1:].T
    print(f"categorical {np.median(categorical / plain):.2f}x, prioritised {np.median(prioritized / plain):.2f}x")
    uniformly, by_priority = np.median(np.divide(large, [plain, prioritized]), axis=1)
    print(f"ten times the replay: {uniformly:.2f}x, with priorities {by_priority:.2f}x")


def filled(steps):
    """An agent whose replay holds that many steps of 84x84 frames, to be stacked by four."""
    config = rlphase.DQNConfig(replay_capacity=steps, warmup_steps=10**9, frame_stack=4)
    space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    agent, frame = rlphase.DQN(space, gym.spaces.Discrete(2), torso=list, config=config), space.sample()
    before = megabytes()
    for step in range(steps):
        agent.observe(frame, 0, 0.0, frame, terminated=step % 200 == 199)
    return agent, megabytes() - before


def memory():
    env, sizes = gym.make_vec("CartPole-v1", 8), []
    agent = rlphase.DQN(
        env.single_observation_space, env.single_action_space, config=rlphase.DQNConfig(replay_capacity=5000)
    )
    agent.train(
        env, 40_000, log_every=10_000, callbacks=[lambda *_: sizes.append(round(megabytes(), 1))], progress=False
    )
    print(f"MB every 10,000 steps with a replay of 5,000: {sizes}")
    print(f"frame_stack=4: {filled(30_000)[1] * 2**20 / 30_000 / 84**2:.3f} bytes per pixel of one frame per step")


def checkpoint():
    for steps in (14_200, 142_000):
        agent, _ = filled(steps)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = megabytes()
        with tempfile.TemporaryDirectory() as folder:
            taken = statistics.median(seconds(agent.save, Path(folder) / "agent") for _ in range(3))
        print(
            f"{steps * 84**2 / 1e9:.1f} GB: saved in {taken:.2f} s, "
            f"peak memory up by {(megabytes('VmHWM') / before - 1):.1%}"
        )


def workers():
    def make_env():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: time.sleep(0.005) or reward)

    def speed(count):
        env, marks, started = make_env(), [], []

        def mark(agent, metrics):
            started.append(time.perf_counter())
            if started[-1] > started[0] + 10 * (count > 1):  # By then every worker has compiled.
                marks.append((started[-1], agent.steps))
            if marks and started[-1] > marks[0][0] + 12:
                raise rlphase.StopTraining

        def make_agent(seed):
            config = rlphase.DQNConfig(warmup_steps=0, epsilon=0.05)
            return rlphase.DQN(env.observation_space, env.action_space, config=config, seed=seed)

        rlphase.distributed.train(make_agent, make_env, count, 10**9, log_every=1, callbacks=[mark], progress=False)
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])

    one, four = speed(1), speed(4)
    print(f"one worker {one:.0f} steps/s, four {four:.0f}: {four / one:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {measure.__name__: measure for measure in (optimizer, variants, memory, checkpoint, workers)}
    parser.add_argument("measures", nargs="+", choices=measures)
    for name in parser.parse_args().measures:
        measures[name]()
