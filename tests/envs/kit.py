"""Envs that bend Gymnasium's conventions, and the cheapest agent that records them."""

import functools

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlphase.parts import Collector
from tests.kit import TWO, VECTOR, Counting, small

QUIET = {"progress": False}


def idle(env=None, name="DQN", **settings):
    """An agent that explores at random and never updates. `agent.seen` lists what it records."""
    settings = (
        {"warmup_steps": 10_000, "replay_capacity": 10_000, "epsilon": 1.0} | settings if name == "DQN" else settings
    )
    agent = small(name, env, torso=list, settings=settings)
    agent.seen, record = [], agent.record

    def noting(transitions):
        agent.seen += [transitions.take(row) for row in range(transitions.size)]
        record(transitions)

    agent.record = noting
    return agent


@functools.cache
def shared():
    """For the tests that only act with it."""
    return idle()


def collect(env, steps, **options):
    collector = Collector(env, shared().actor, np.random.default_rng(0), **options)
    whole = collector.collect(steps)
    return [whole.take(row) for row in range(whole.size)]


def moves(transitions):
    """For `Counting`: whether each is a first step, and the episode and time before and after it."""
    return [(bool(t.first), *t.observations[0][1:].tolist(), *t.next_observations[0][1:].tolist()) for t in transitions]


def counting(*lengths, mode=AutoresetMode.NEXT_STEP, wrap=lambda env: env, kind=SyncVectorEnv):
    return kind([lambda length=length: wrap(Counting(length)) for length in lengths], autoreset_mode=mode)


class Edited(gym.Wrapper):
    """Passes the result of each step through a function."""

    def __init__(self, env, edit):
        super().__init__(env)
        self.edit = edit

    def step(self, action):
        return self.edit(*self.env.step(action))


class Unstated(gym.vector.VectorEnv):
    """As SuperSuit's: no autoreset mode, the spaces of one env, flags as bytes, and a list of infos."""

    observation_space, action_space = VECTOR, TWO

    def __init__(self, *lengths, mode, gives_final=True):
        self.inner, self.num_envs, self.gives_final = counting(*lengths, mode=mode), len(lengths), gives_final
        self.metadata = {}

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed, options=options)[0], [{} for _ in range(self.num_envs)]

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.inner.step(actions)
        finals = info.get("final_obs", [None] * self.num_envs)
        infos = [{"terminal_observation": x} if x is not None and self.gives_final else {} for x in finals]
        return observations, rewards, terminated.astype(np.uint8), truncated.astype(np.uint8), infos
