"""The work that speed.py times. DQN is plain: one step, no double Q, Adam, gradient norm 10, epsilon 0.05."""

import dataclasses

import gymnasium as gym
import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    algorithm: str
    layers: tuple[int, ...]
    """The widths of a ReLU network; empty for each library's default, the convolutional one of Mnih et al."""
    batch_size: int
    train_every: int
    updates: int
    """For PPO, epochs."""
    steps: int
    """Timed in each round."""
    envs: int = 1
    capacity: int = 20_000
    vectorized: bool = False
    """Whether the envs are Gymnasium's own vector CartPole, which steps them all in NumPy."""
    hindsight: bool = False
    """Whether the env is bit flipping, and the replay gives four in five steps a goal from their future."""

    @property
    def runs_on_sbx(self):
        """SBX has no convolutional PPO, and its DQN is ten times slower on frames. Its hindsight replay is SB3's."""
        return bool(self.layers) and not self.hindsight

    def make_vector_env(self):
        if self.vectorized:
            return gym.make_vec("CartPole-v1", self.envs, vectorization_mode="vector_entry_point")
        return gym.vector.SyncVectorEnv([self.make_env] * self.envs, autoreset_mode="SameStep")

    def make_env(self):
        if self.hindsight:
            return gym.wrappers.TimeLimit(BitFlipping(), 15)
        return gym.make("Pendulum-v1" if self.algorithm == "sac" else "CartPole-v1") if self.layers else Frames()


class Frames(gym.Env):
    """Atari-size observations, without the emulator's time, which is the same for all."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = self.np_random.integers(256, size=(8, 84, 84, 4), dtype=np.uint8)
        return self.frames[0], {}

    def step(self, action):
        return (
            self.frames[self.np_random.integers(8)],
            self.np_random.random(),
            self.np_random.random() < 0.005,
            False,
            {},
        )


class BitFlipping(gym.Env):
    """That of examples/hindsight.py, which the peers cannot import, without `compute_terminated`, which they ignore."""

    action_space = gym.spaces.Discrete(15)
    observation_space = gym.spaces.Dict(
        achieved_goal=gym.spaces.MultiBinary(15), desired_goal=gym.spaces.MultiBinary(15)
    )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.pattern = self.np_random.integers(2, size=(2, 15), dtype=np.int8)
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.pattern}, {}

    def step(self, action):
        self.bits[action] ^= 1
        reward = self.compute_reward(self.bits, self.pattern, {})
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.pattern}, reward, bool(reward == 0), False, {}


PLAIN_DQN = {"n_step": 1, "double": False, "dueling": False, "epsilon": 0.05, "target_sync_every": 500}
WORKLOADS = {
    "step": Workload("dqn", (64, 64), 32, 1, 1, steps=2000),
    "classic": Workload("dqn", (120, 84), 128, 10, 1, steps=8000),
    "burst": Workload("dqn", (256, 256), 64, 256, 128, steps=4096),
    "16-envs": Workload("dqn", (64, 64), 128, 16, 1, steps=16_000, envs=16),
    "frames": Workload("dqn", (), 32, 4, 1, steps=100, capacity=1000),
    "dqn-frames": Workload("dqn", (), 32, 16, 4, steps=96, capacity=1000),
    "dqn-256": Workload("dqn", (64, 64), 256, 256, 1, steps=102_400, envs=256, capacity=100_000, vectorized=True),
    "hindsight": Workload("dqn", (64, 64), 64, 16, 4, steps=4000, hindsight=True),
    "ppo": Workload("ppo", (64, 64), 256, 1024, 4, steps=20_480, envs=8),
    "ppo-frames": Workload("ppo", (), 128, 256, 4, steps=256, envs=8),
    "ppo-256": Workload("ppo", (64, 64), 1024, 8192, 4, steps=81_920, envs=256, vectorized=True),
    "sac": Workload("sac", (256, 256), 256, 1, 1, steps=300),
}
