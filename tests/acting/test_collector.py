import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlphase.parts import Collector, Transitions
from tests.kit import Counting, StepCounter, Wander, small


def play(env, steps):
    """The collector, and what it gave one transition at a time. The actor's state counts the steps of an episode."""
    collector = Collector(env, small("DQN", torso=StepCounter).actor, np.random.default_rng(0))
    whole = collector.collect(steps)
    assert isinstance(whole, Transitions)
    return collector, [whole.take(row) for row in range(whole.size)]


def returns(collector):
    return sorted(episode.total for episode in collector.statistics.episodes)


def plain_loop(length, steps):
    env, rows = Counting(length), []
    observation, _ = env.reset()
    for _ in range(steps):
        after, reward, terminated, truncated, _ = env.step(0)
        rows.append((observation[2] == 0, observation.tolist(), reward, after.tolist(), terminated, observation[2]))
        observation = env.reset()[0] if terminated or truncated else after
    return rows


def summary(t):
    return t.first, t.observations[0].tolist(), t.rewards, t.next_observations[0].tolist(), t.terminated, t.states[0][0]


@pytest.mark.parametrize("autoreset", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_envs_give_the_transitions_of_a_plain_loop(kind, autoreset):
    env = kind([functools.partial(Counting, 3), functools.partial(Counting, 5)], autoreset_mode=autoreset, copy=False)
    counts = (18, 20) if autoreset is AutoresetMode.NEXT_STEP else (24, 24)
    collector, transitions = play(env, sum(counts))
    env.close()
    for env_id, (length, count) in enumerate(zip((3, 5), counts)):
        assert [summary(t) for t in transitions if t.env_ids == env_id] == plain_loop(length, count)
    assert returns(collector) == [6] * (counts[0] // 3) + [15] * (counts[1] // 5)


def test_a_single_env_does_too():
    collector, transitions = play(Counting(3), 10)
    assert list(map(summary, transitions)) == plain_loop(3, 10)
    assert returns(collector) == [6, 6, 6]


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
    assert all(t.masks[1] == (t.observations[0][0] > 0) for t in transitions)
    assert all(t.next_masks[1] == (t.next_observations[0][0] > 0) for t in transitions)
