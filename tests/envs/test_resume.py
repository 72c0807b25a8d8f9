"""A restored agent finds its env as it left it, or says that it does not."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from rlphase.envs._wrappers import WrapperStatistics
from tests.envs.kit import QUIET, counting, idle
from tests.kit import Wander

pytestmark = [
    pytest.mark.filterwarnings("ignore:Training ended|train/return"),
    pytest.mark.filterwarnings("error:The agent is"),
]


class Legacy(Wander):
    """As dm_control's: its generator is a RandomState."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        self.left = 6
        return self._show()

    def _show(self):
        return self.np_random.rand(3).astype(np.float32), {}


class Scaling(gym.RewardWrapper):
    """A user's own normaliser."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = 0

    def reward(self, reward):
        self.steps += 1
        return 1 / self.steps


def saved_and_restored(make, path):
    agent, env, restored = idle(), make(), idle()
    agent.train(env, 15, **QUIET)
    agent.save(path / "saved")
    restored.restore(path / "saved")
    return agent, env, restored


@pytest.mark.parametrize(
    "make",
    [
        Legacy,
        lambda: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(Wander())),
        lambda: wrappers.DelayObservation(wrappers.NormalizeReward(wrappers.NormalizeObservation(Wander())), 1),
    ],
)
def test_resume_is_exact(make, tmp_path):
    agent, env, restored = saved_and_restored(make, tmp_path)
    agent.train(env, 15, **QUIET)
    restored.train(make(), 15, **QUIET)
    unbroken, resumed = ([(t.rewards, *t.observations[0]) for t in each.seen[-15:]] for each in (agent, restored))
    assert unbroken == resumed


def test_a_wrapper_that_cannot_be_restored_is_told(tmp_path):
    *_, restored = saved_and_restored(lambda: Scaling(Wander()), tmp_path)
    with pytest.warns(UserWarning, match="afresh: the env paid other rewards"):
        restored.train(Scaling(Wander()), 1, **QUIET)


def test_a_vector_env_gets_its_statistics_back(tmp_path):
    def make():
        return wrappers.vector.NormalizeReward(counting(50, wrap=wrappers.NormalizeObservation))

    *_, restored = saved_and_restored(make, tmp_path)
    with pytest.warns(UserWarning, match="afresh"):
        restored.train(env := make(), 1, **QUIET)
    # 16 steps, and for observations two resets.
    assert (env.return_rms.count, env.unwrapped.envs[0].obs_rms.count) == pytest.approx((16, 18), abs=0.01)


def test_one_more_step_takes_no_more_memory_late_in_an_episode():
    def peak():
        tracemalloc.start()
        agent.train(env, 1, **QUIET)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    agent, env = idle(), counting(10**6).envs[0]
    agent.train(env, 10, **QUIET)
    early = min(peak(), peak())
    agent.train(env, 4000, **QUIET)
    assert min(peak(), peak()) < early + 4000  # To go over the episode would take several bytes for each step.
    assert (env.episode, env.time) == (0, 4014)


def test_a_checkpoint_of_0_2_with_checksums_of_wrappers_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        state = {"statistics": {}, "statistics_at_reset": {}, "checksums": {"0:Scaling.steps": 7}}
        patch.setattr(WrapperStatistics, "state", lambda _: state)
        agent, env, restored = saved_and_restored(Wander, tmp_path)
    agent.train(env, 1, **QUIET)
    restored.train(Wander(), 1, **QUIET)
    assert restored.seen[-1].observations[0].tolist() == agent.seen[-1].observations[0].tolist()
