import gymnasium as gym
import numpy as np
import pytest

import rlphase
from tests.buffers.test_replay import add, draw, replay


def played(rewards, length, *, terminates=False, discount=0.99, **options):
    """A replay of episodes of `length` steps."""
    memory = replay(2 * len(rewards) + 9, discount=discount, normalize_rewards=True, **options)
    for index, reward in enumerate(rewards):
        is_last = index % length == length - 1
        add(memory, index, reward=reward, first=index % length == 0, terminated=terminates and is_last)
    return memory


def test_rewards_are_divided_by_the_deviation_of_the_return():
    memory = played([2.0, 5.0], 2, discount=0.5)  # The returns are 2 and 6.
    assert set(draw(memory).rewards) == {1.0, 2.5}
    memory.example()
    assert set(draw(memory).rewards) == {1.0, 2.5}


@pytest.mark.parametrize("unit", [1e-6, -1.0, 1e6])
@pytest.mark.parametrize("length", [1, 50, 10_000])
def test_the_value_of_a_constant_reward_stays_within_the_limit(unit, length):
    memory = played([unit] * 1000, length, value_limit=4.0)
    assert draw(memory).rewards / (1 - 0.99) == pytest.approx(4.0 * np.sign(unit), rel=1e-3)


def test_a_rare_final_reward_stays_within_the_limit_and_is_not_taken_to_go_on():
    memory = played([0.0] * 99 + [7.0] + [0.0] * 20, 10, terminates=True, value_limit=4.0, batch_size=4000)
    assert draw(memory).rewards.max() == pytest.approx(4.0)


def test_a_stray_reward_leaves_the_others_within_reach_of_the_atoms():
    memory = played([1.0] * 500 + [1e12] + [1.0] * 500, 50, value_limit=4.0)
    assert np.median(draw(memory).rewards) == pytest.approx(0.02, rel=1e-3)  # A value of 2, where 4 was due.


def test_learned_rewards_have_a_scale_of_their_own():
    memory = played([np.nan] * 200, 50, value_limit=4.0)
    sample = memory.sample(np.random.default_rng(0), 0, lambda steps: np.full(steps.size, 1e3, np.float32))
    assert sample.arrays.rewards == pytest.approx(0.04)


def agent_that_scales():
    env = gym.make("CartPole-v1")
    config = rlphase.DQNConfig(normalize_rewards=True, warmup_steps=10, batch_size=4, compile="eager")
    return rlphase.DQN(env.observation_space, env.action_space, config=config, seed=0)


@pytest.mark.parametrize("weights_only", [False, True])
def test_demonstrations_set_the_scale_which_is_saved_without_the_replay(tmp_path, weights_only):
    agent = agent_that_scales()
    agent.fill_replay(rlphase.Demonstrations.record(agent, gym.make("CartPole-v1"), 2, seed=0))
    scales = agent.buffer.snapshot()["reward_scales"]
    assert scales[0]["return_moments"]["count"] > 10
    agent.save(tmp_path / "agent", replay=False)
    loaded = rlphase.load(tmp_path / "agent", weights_only=weights_only)
    np.testing.assert_equal(loaded.buffer.snapshot()["reward_scales"], scales)


def test_a_resumed_offline_run_counts_each_step_once(tmp_path):
    demonstrations = rlphase.Demonstrations.record(agent_that_scales(), gym.make("CartPole-v1"), 2, seed=0)
    for updates in (1, 2):
        agent = agent_that_scales()
        agent.train_offline(demonstrations, updates, run_dir=tmp_path, resume=True, progress=False)
        count = agent.buffer.snapshot()["reward_scales"][0]["return_moments"]["count"]
        assert count == sum(map(len, demonstrations))
