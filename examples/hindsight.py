"""Hindsight replay on goal envs: DQN flips 15 bits into a given pattern, and SAC takes continuous actions."""

import functools

import common
import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlphase


class BitFlipping(gym.Env):
    """Each action flips one bit, and costs 1 unless it completes the pattern (Andrychowicz et al., 2017)."""

    def __init__(self, bits=15):
        pattern = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict({"achieved_goal": pattern, "desired_goal": pattern})
        self.action_space = spaces.Discrete(bits)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.pattern = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        return self._observation(), {}

    def step(self, action):
        self.bits[action] ^= 1
        reward = self.compute_reward(self.bits, self.pattern, {})
        terminated = bool(self.compute_terminated(self.bits, self.pattern, {}))
        return self._observation(), reward, terminated, False, {"is_success": terminated}

    def _observation(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.pattern.copy()}


gym.register("BitFlipping-v0", BitFlipping, max_episode_steps=15)


def make_agent(env, seed):
    if isinstance(env.action_space, spaces.Discrete):
        config = rlphase.DQNConfig(hindsight=True)
        return rlphase.DQN(env.observation_space, env.action_space, config=config, seed=seed)
    config = rlphase.SACConfig(
        hindsight=True,
        discount=0.95,
        normalize_observations=True,
        temperature=0.1,
        batch_size=128,
        train_every=8,
        updates_per_train=8,
    )
    torso = functools.partial(rlphase.networks.MLP, (64, 64))
    return rlphase.SAC(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)


if __name__ == "__main__":
    common.run(common.parser(__doc__, env="BitFlipping-v0", steps=50_000).parse_args(), make_agent)
