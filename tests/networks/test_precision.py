"""Every agent learns, with each of its heads, under each of Keras' dtype policies."""

import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase._keras_compat import under_policy
from tests.kit import AGENTS, IMITATORS, ROUNDS, TORQUE, TWO, VECTOR, Wander, env_for, identical, layers, small, values

pytestmark = pytest.mark.keras2

IMAGE = spaces.Box(0, 255, (6, 6, 1), np.uint8)
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), TORQUE])


class Paying(Wander):
    """Takes actions of any space."""

    def step(self, action):
        self.left -= 1
        return self._show()[0], 1.0, self.left == 0, False, {}


def dense():
    return layers.Dense(4)


CASES = {name: (name, VECTOR, env_for(name).action_space, dense, {}) for name in AGENTS if hasattr(rlphase, name)}
CASES |= {
    "noisy head": ("DQN", VECTOR, TWO, dense, {"noisy": True, "dueling": False}),
    "noisy categorical head": ("CategoricalDQN", VECTOR, TWO, dense, {"noisy": True}),
    "Gaussian head": ("PPO", VECTOR, TORQUE, dense, {}),
    "Gaussian head in TRPO": ("TRPO", VECTOR, TORQUE, dense, {}),
    "mixed actions": ("PPO", VECTOR, MIXED, dense, {}),
    "images": ("DQN", IMAGE, TWO, None, {}),
    "state": ("PPO", VECTOR, TWO, lambda: layers.GRU(2), {"sequence_length": 2}),
}


def one_update_in_four_steps(name, env, torso, settings):
    settings = {"train_every": 4, "batch_size": 4, **settings}
    if name in IMITATORS:
        return small(name, env, torso=torso, settings=settings, learner=one_update_in_four_steps("PPO", env, list, {}))
    if name not in ROUNDS:
        settings |= {"warmup_steps": 2, "train_every": 2}
    return small(name, env, torso=torso, settings=settings)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_it_builds_acts_and_learns(case, policy):
    name, observation_space, action_space, torso, settings = CASES[case]
    env = Paying(observation_space, action_space)
    with under_policy(policy):
        agent = one_update_in_four_steps(name, env, torso, settings)
        weights = [weight for network in agent.networks.values() for weight in network.trainable_weights]
        before = values(weights)
        agent.train(env, 4, progress=False)
        assert action_space.contains(agent.act(env.reset()[0])[0])
    assert all(np.isfinite(value).all() for value in values(weights))
    assert not identical(before, values(weights))
