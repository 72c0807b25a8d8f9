import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlphase.experience._stepper import Stepper
from rlphase.spaces import Actions, Observations
from tests.kit import TWO, VECTOR, Counting, Wander


def play(env, steps, actions=TWO):
    stepper = Stepper(env, Observations(VECTOR), Actions(actions), [np.zeros((1, 1))])
    stepper.start(0)
    return stepper, [
        t for _ in range(steps) for t in stepper.step(np.zeros(stepper.count, np.int32), [stepper.state[0] + 1])
    ]


def plain_loop(length, steps):
    env, rows = Counting(length), []
    observation, _ = env.reset()
    for _ in range(steps):
        after, reward, terminated, truncated, _ = env.step(0)
        rows.append((observation[2] == 0, observation.tolist(), reward, after.tolist(), terminated, observation[2]))
        observation = env.reset()[0] if terminated or truncated else after
    return rows


def summary(t):
    return t.first, t.before.leaves[0].tolist(), t.reward, t.after.leaves[0].tolist(), t.terminated, t.state[0][0]


@pytest.mark.parametrize("autoreset", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_envs_give_the_transitions_of_a_plain_loop(kind, autoreset):
    env = kind([functools.partial(Counting, 3), functools.partial(Counting, 5)], autoreset_mode=autoreset, copy=False)
    stepper, transitions = play(env, 24)
    env.close()
    counts = (18, 20) if autoreset is AutoresetMode.NEXT_STEP else (24, 24)
    for stream, (length, count) in enumerate(zip((3, 5), counts)):
        assert [summary(t) for t in transitions if t.stream == stream] == plain_loop(length, count)
    assert sorted(stepper.returns) == [6] * (counts[0] // 3) + [15] * (counts[1] // 5)


def test_a_single_env_does_too():
    stepper, transitions = play(Counting(3), 10)
    assert list(map(summary, transitions)) == plain_loop(3, 10)
    assert stepper.returns == [6, 6, 6]


@pytest.mark.parametrize("autoreset", AutoresetMode)
def test_masks_belong_to_their_observations(autoreset):
    class Masked(gym.Wrapper):
        def reset(self, **options):
            observation, _ = self.env.reset(**options)
            return observation, {"action_mask": np.array([1, observation[0] > 0])}

        def step(self, action):
            observation, *rest, _ = self.env.step(action)
            return observation, *rest, {"action_mask": np.array([1, observation[0] > 0])}

    _, transitions = play(SyncVectorEnv([lambda: Masked(Wander())] * 2, autoreset_mode=autoreset), 40)
    assert all(sight.mask[1] == (sight.leaves[0][0] > 0) for t in transitions for sight in (t.before, t.after))
