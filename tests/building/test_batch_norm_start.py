"""BatchNorm's moving statistics start near the data, if those are far from 0 and 1."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rlphase.networks import BatchRenorm, unwrap
from tests.kit import Wander, layers, small

STILL = 1.0
"""A momentum at which the statistics stay as they started."""


def prices(**wander):
    """The first feature is 3000 ± 100, and the others are 0 ± 1."""
    env = Wander(spaces.Box(-np.inf, np.inf, (3,)), **wander)
    return gym.wrappers.TransformObservation(env, lambda x: np.float32(x * [100, 1, 1] + [3000, 0, 0]), None)


def statistics(agent, name, position=0):
    norm = unwrap(agent.networks[name])[position]
    return norm.moving_mean.numpy(), norm.moving_variance.numpy()


@pytest.mark.keras2
@pytest.mark.parametrize("norm", [layers.BatchNormalization, BatchRenorm])
def test_the_first_update_bootstraps_from_inputs_of_unit_scale(norm):
    env = prices()
    agent = small("DQN", env, torso=lambda: [norm(momentum=STILL)], settings={"warmup_steps": 64})
    rows = agent.train(env, 72, log_every=72, progress=False)
    assert rows[-1]["loss"] < 100  # Under 0 and 1, the targets are in the hundreds.
    for name in ("online", "target"):
        mean, variance = statistics(agent, name)
        assert mean == pytest.approx([3000, 0, 0], rel=0.02)
        assert np.sqrt(variance) == pytest.approx([100, 1, 1], rel=0.3)
        assert variance[1] == 1


def test_a_critic_and_a_hidden_layer_start_near_their_inputs_too():
    env = prices(action_space=spaces.Box(-1, 1, (1,)))
    agent = small("TD3", env, torso=lambda: [layers.Dense(4), layers.BatchNormalization(momentum=STILL)])
    agent.train(env, 24, progress=False)
    for name, usual in (("actor", [[3000.0, 0, 0]]), ("target_critic_2", [[3000.0, 0, 0, 0]])):
        dense, norm = unwrap(agent.networks[name])
        assert np.abs(norm(dense(np.float32(usual)))).max() < 3


def test_a_rollout_is_learned_from_under_the_statistics_that_played_it():
    env = prices()
    agent = small("PPO", env, torso=lambda: [layers.BatchNormalization(momentum=STILL), layers.Rescaling(1e-3)])
    agent.learning_rate = 0.0
    rows = agent.train(env, agent.config.train_every, log_every=agent.config.train_every, progress=False)
    assert rows[-1]["kl"] == pytest.approx(0, abs=1e-7)
    assert statistics(agent, "actor")[0] == pytest.approx([3000, 0, 0], rel=0.05)


def test_pixels_count_as_spread_over_their_range():
    env = Wander(spaces.Box(0, 255, (8, 8, 2), np.uint8))
    agent = small("DQN", env, torso=lambda: [layers.BatchNormalization(momentum=STILL), layers.Flatten()])
    agent.train(env, 24, progress=False)
    assert statistics(agent, "target")[0] == pytest.approx([127, 127], rel=0.1)


@pytest.mark.parametrize("kept", [{"trainable": False}, {"moving_mean_initializer": "ones"}])
def test_frozen_statistics_and_given_ones_stay(kept):
    env = prices()
    agent = small("DQN", env, torso=lambda: [layers.BatchNormalization(momentum=STILL, **kept)])
    before = statistics(agent, "online")
    agent.train(env, 24, progress=False)
    assert agent.updates and np.array_equal(statistics(agent, "online"), before)
