"""Envs, layers and small agents that the tests share."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import _keras_compat

layers = keras.layers
ROOT = Path(__file__).parents[1]
VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)
TWO = spaces.Discrete(2)
TORQUE = spaces.Box(-2.0, 1.0, (1,), np.float32)
keras_3_only = pytest.mark.skipif(not _keras_compat.KERAS_3, reason="needs Keras 3")
spectral = _keras_compat.spectral_normalization


def compiled(function, mode):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", autograph=False)


def values(variables):
    return [np.array(variable.numpy()) for variable in variables]


def everything(network):
    return values([*network.weights, *_keras_compat.seeds(network)])


def identical(first, second):
    return len(first) == len(second) and all(np.array_equal(a, b) for a, b in zip(first, second))


def agent_values(agent):
    return values([variable for group in agent.registry.all_variables().values() for variable in group])


def without_speed(history):
    return [{key: value for key, value in row.items() if key != "steps_per_second"} for row in history]


def python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, **options
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


class Wander(gym.Env):
    """Random observations in any space, with episodes of random length. Deterministic given its generator."""

    def __init__(self, observation_space=VECTOR, action_space=TWO, masks=False):
        self.observation_space, self.action_space, self.masks = observation_space, action_space, masks

    def _show(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        observation, info = self.observation_space.sample(), {}
        if self.masks:
            self.mask = np.ones(self.action_space.n, np.int8)
            self.mask[self.np_random.integers(self.action_space.n)] = 0
            if self.masks == "info":
                info["action_mask"] = self.mask
            else:
                observation["action_mask"] = self.mask
        return observation, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(5, 12))
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masks or self.mask[action], "an illegal action"
        self.left -= 1
        observation, info = self._show()
        ended, timed_out = self.left == 0, self.np_random.random() < 0.5
        return observation, float(np.sum(action)) / 4, ended and not timed_out, ended and timed_out, info


class Counting(gym.Env):
    """Shows [its length, the episode, the step], and rewards the step's number. Odd episodes time out."""

    observation_space, action_space = VECTOR, TWO

    def __init__(self, length):
        self.length, self.episode = length, -1

    def _show(self):
        return np.array([self.length, self.episode, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self._show(), {}

    def step(self, action):
        self.time += 1
        ended = self.time == self.length
        return self._show(), float(self.time), ended and self.episode % 2 == 0, ended and self.episode % 2 == 1, {}


class Recorder(layers.Layer):
    """Notes the phase and the batch size of each pass."""

    def __init__(self):
        super().__init__()
        self.log = Log()

    def call(self, inputs, phase=None):
        self.log.entries.append((phase, inputs.shape[0]))
        return inputs


class Log:
    def __init__(self):
        self.entries = []


def recorded(network):
    """The (phase, batch size) of each pass since the last call."""
    (recorder,) = [layer for layer in _keras_compat.sublayers(network) if isinstance(layer, Recorder)]
    entries, recorder.log.entries = recorder.log.entries, []
    return entries


class StepCounter(rlphase.Network):
    """Gives its input's first entry and the number of steps that it has seen."""

    def initial_state(self, batch_size):
        return [tf.zeros((batch_size, 1))]

    def call(self, inputs, state, *, phase):
        return tf.concat([inputs[:, :1], state[0]], axis=1), [state[0] + 1]


def tricky():
    """A torso with each kind of layer that depends on the phase."""
    return keras.Sequential(
        [
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            spectral(layers.Dense(8, activation="tanh")),
        ]
    )


def recurrent():
    return [layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.2), layers.LSTM(4)]


OFF_POLICY = {"batch_size": 8, "warmup_steps": 8, "train_every": 4, "updates_per_train": 1, "replay_capacity": 200}
ON_POLICY = {"train_every": 16, "batch_size": 8, "epochs": 1}


def example(name):
    """The names that an example defines."""
    sys.path.insert(0, str(ROOT / "examples"))
    try:
        return vars(importlib.import_module(name))
    finally:
        sys.path.pop(0)


CLASSES = {name: getattr(rlphase, name) for name in rlphase.__all__} | example("a2c") | example("pqn")
AGENTS = [name for name, kind in CLASSES.items() if isinstance(kind, type) and rlphase.Agent in kind.__mro__[1:]]
"""The library's, and the two that the examples make of its public parts."""
IMITATORS = ("GAIL", "AIRL")
ROUNDS = {"PPO": ON_POLICY, "TRPO": ON_POLICY, "PQN": ON_POLICY, "A2C": {"train_every": 16}}


def env_for(name):
    return Wander(action_space=TORQUE if name in ("SAC", "TD3", "XQC") else TWO)


def small(name, env=None, *, seed=0, mode="eager", torso=tricky, settings=None, **arguments):
    """Any agent, with settings that make it learn within a few dozen steps."""
    env = env or env_for(name)
    if name in IMITATORS:
        learner = arguments.pop("learner", None) or small("PPO", env, seed=seed, mode=mode, torso=torso)
        env.action_space.seed(0)
        shown = arguments.pop("shown", None) or rlphase.Demonstrations.record(
            lambda _: env.action_space.sample(), env, 3, seed=0
        )
        config = CLASSES[f"{name}Config"](
            **{"batch_size": 4, "updates_per_train": 1, "train_every": 16, "compile": mode, **(settings or {})}
        )
        return CLASSES[name](learner, shown, torso=torso, config=config, **arguments)
    if name == "XQC":
        settings = {"policy_delay": 2, **(settings or {})}  # So that two updates reach the actor, as they do in TD3.
    config = CLASSES[f"{name}Config"](**{**ROUNDS.get(name, OFF_POLICY), "compile": mode, **(settings or {})})
    return CLASSES[name](env.observation_space, env.action_space, torso=torso, config=config, seed=seed, **arguments)
