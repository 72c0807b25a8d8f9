"""A goal env, and a small agent for it."""

import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlphase
from tests.kit import TWO


class Ladder(gym.Env):
    """Climbs up or down to a rung. Its goals are nests, and it cannot be pickled."""

    goal_space = spaces.Dict(rung=spaces.Discrete(4))
    observation_space = spaces.Dict(achieved_goal=goal_space, desired_goal=goal_space)
    action_space = TWO

    def __init__(self):
        self.lock = threading.Lock()

    def compute_reward(self, achieved, desired, info):
        return 0.0 if achieved["rung"] == desired["rung"] else -1.0

    def _show(self):
        return {"achieved_goal": {"rung": self.rung}, "desired_goal": {"rung": self.goal}}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung, self.goal = self.np_random.choice(4, 2, replace=False)
        return self._show(), {}

    def step(self, action):
        self.rung = np.clip(self.rung + 2 * action - 1, 0, 3)
        return self._show(), self.compute_reward(*self._show().values(), {}), self.rung == self.goal, False, {}


def ladder():
    return gym.wrappers.TimeLimit(Ladder(), 5)


def dqn(hindsight=True, **settings):
    small = {"compile": "eager", "warmup_steps": 12, "train_every": 8, "updates_per_train": 1, "replay_capacity": 30}
    config = rlphase.DQNConfig(hindsight=hindsight, n_step=3, **small | settings)
    return rlphase.DQN(Ladder.observation_space, TWO, torso=lambda: rlphase.networks.MLP((4,)), config=config, seed=0)
