"""Every agent learns a tiny task, in which the best action depends on the observation and pays a step later."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase.networks import MLP
from rlphase.optimizers import Adam
from tests.kit import TORQUE, TWO, VECTOR

CUES = (-1.0, 1.0)


class Cue(gym.Env):
    """Shows a cue, which the first action must answer. The second step shows the miss, and only then charges it."""

    observation_space = VECTOR

    def __init__(self, action_space, cost=1.0):
        self.action_space, self.cost = action_space, cost

    def answer(self, observation):
        if self.action_space == TWO:
            return int(observation[0] > 0)
        return np.array([0.25 if observation[0] > 0 else -1.25], np.float32)

    def miss_of(self, action, observation):
        return float(np.abs(action - self.answer(observation)).sum())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, self.miss = cue(self.np_random.choice(CUES)), None
        return self.shown, {}

    def step(self, action):
        if self.miss is None:
            self.miss = self.miss_of(action, self.shown)
            return np.array([0, 1, self.miss], np.float32), 0.0, False, False, {}
        return np.zeros(3, np.float32), -self.cost * self.miss, True, False, {}


def cue(side):
    return np.array([side, 0, 0], np.float32)


def torso():
    return MLP((32,))


# With one-step targets, the reward reaches the first action only through the value of the second observation.
REPLAYING = {"discount": 0.9, "n_step": 1, "batch_size": 32, "replay_capacity": 2000, "warmup_steps": 100}
BURSTS = {"train_every": 8, "updates_per_train": 8, "compile": "graph"}
ROUNDS = {"discount": 0.9, "gae_lambda": 0.5, "train_every": 64, "batch_size": 32, "epochs": 4, "compile": "graph"}
SETTINGS = {
    "DQN": REPLAYING | BURSTS | {"epsilon": 0.5},
    "CategoricalDQN": REPLAYING | BURSTS | {"epsilon": 0.5, "atoms": 11, "v_min": -2.0, "v_max": 2.0},
    "PPO": ROUNDS,
    "TRPO": ROUNDS | {"max_kl": 0.05},
    "SAC": REPLAYING | BURSTS | {"target_tau": 0.1, "temperature": 0.05},
    "TD3": REPLAYING | BURSTS | {"target_tau": 0.1, "exploration_noise": 0.3},
}


def build(name, action_space, seed):
    if "DQN" in name:
        optimizers = {"optimizer": Adam(0.01)}
    else:
        optimizers = {"critic_optimizer": Adam(0.01), "actor_optimizer": None if name == "TRPO" else Adam(0.003)}
    config = getattr(rlphase, f"{name}Config")(**SETTINGS[name])
    return getattr(rlphase, name)(VECTOR, action_space, torso=torso, config=config, seed=seed, **optimizers)


def assert_answers_the_cues(agent, env):
    """A policy that ignores the cue misses by 1 with two actions, and by at least 0.75 with a Box."""
    misses = [env.miss_of(agent.act(cue(side))[0], cue(side)) for side in CUES]
    assert max(misses) < 0.3
    if env.action_space == TWO:  # An untrained network may lean the right way by luck, but not by this much.
        outputs, _ = agent.predict(np.array([cue(side) for side in CUES]), phase=rlphase.EVAL)
        scores = outputs["q_values"] if "q_values" in outputs else outputs["logits"]
        leads = scores.max(axis=1) - scores.min(axis=1)
        assert leads.min() > (0.6 if "q_values" in outputs else 1.5)


@pytest.fixture
def seed():
    return 0


@pytest.mark.parametrize(
    ("name", "action_space", "steps"),
    [
        ("DQN", TWO, 400),
        ("CategoricalDQN", TWO, 400),
        ("PPO", TWO, 640),
        ("PPO", TORQUE, 1920),
        ("TRPO", TWO, 640),
        ("TRPO", TORQUE, 1280),
        ("SAC", TORQUE, 800),
        ("TD3", TORQUE, 800),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, spaces.Space) else None,
)
def test_an_agent_learns_to_answer_the_cue(name, action_space, steps, seed):
    agent, env = build(name, action_space, seed), Cue(action_space)
    agent.train(env, steps, progress=False)
    assert_answers_the_cues(agent, env)


@pytest.mark.parametrize(("name", "steps"), [("PPO", 640), ("DQN", 400)])
def test_gail_learns_the_experts_answers_though_the_env_pays_for_the_others(name, steps, seed):
    env = Cue(TWO, cost=-10.0)
    shown = rlphase.Demonstrations.record(env.answer, env, 20, seed=0)
    config = rlphase.GAILConfig(batch_size=32, train_every=64, updates_per_train=8, compile="graph")
    agent = rlphase.GAIL(build(name, TWO, seed), shown, torso=torso, optimizer=Adam(0.01), config=config)
    agent.train(env, steps, progress=False)
    assert_answers_the_cues(agent, env)
