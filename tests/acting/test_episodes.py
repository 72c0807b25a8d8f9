"""`train/return` is what the env itself has paid."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import ClipReward, NormalizeReward, RecordEpisodeStatistics, TimeLimit, vector

from rlphase.parts import Collector
from tests.envs.kit import Edited, counting, shared
from tests.kit import Counting


def episodes(env, steps):
    collector = Collector(env, shared().actor, np.random.default_rng(0))
    collector.collect(steps)
    return [(episode.total, episode.length) for episode in collector.statistics.episodes]


def single_or_vector(length, mode, wrap):
    return wrap(Counting(length)) if mode is None else counting(length, mode=mode, wrap=wrap)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("key", ["episode", "other"])
def test_statistics_around_a_vector_env_survive_the_resets_of_other_envs(mode, key):
    env = vector.ClipReward(vector.RecordEpisodeStatistics(counting(2, 5, mode=mode), stats_key=key), 0, 1)
    assert set(episodes(env, 24)) == {(3, 2), (15, 5)}


class Lives(gym.Wrapper):
    """Terminates at every second step, but resets the env only when that has ended."""

    is_over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.is_over else (self.unwrapped._show(), {})

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return observation, reward, observation[2] % 2 == 0, truncated, info


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_lives_count_as_one_episode_from_the_first_game_on(mode):
    env = single_or_vector(6, mode, lambda env: Lives(RecordEpisodeStatistics(env)))
    assert episodes(env, 12) == [(21, 6), (21, 6)]


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize(
    "ending", [lambda env: TimeLimit(env, 3), lambda env: Edited(env, lambda x, r, _, *rest: (x, r, x[2] == 3, *rest))]
)
def test_an_episode_that_a_wrapper_ends_has_its_true_return(mode, ending):
    env = single_or_vector(9, mode, lambda env: ClipReward(ending(RecordEpisodeStatistics(env)), 0, 1))
    assert episodes(env, 7) == [(6, 3), (6, 3)]


def test_normalised_rewards_without_a_record_draw_a_warning():
    with pytest.warns(UserWarning, match="sum of normalised rewards"):
        episodes(RecordEpisodeStatistics(NormalizeReward(Counting(3))), 1)
