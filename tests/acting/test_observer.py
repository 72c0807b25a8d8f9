import warnings

import numpy as np
import pytest

from tests.envs.kit import idle, moves
from tests.kit import Wander, small


def observe_in_turn(agent, steps, env_ids):
    for time in range(steps):
        for episode, env_id in enumerate(env_ids):
            before, after = np.array([[0, episode, time], [0, episode, time + 1]])
            agent.observe(before, 0, 1.0, after, terminated=False, env_id=env_id)


@pytest.mark.filterwarnings("error")
def test_each_env_id_has_its_own_episode_also_after_a_restore(tmp_path):
    agent = idle()
    observe_in_turn(agent, 12, [np.int64(1), "1"])
    assert [t.first for t in agent.seen] == [True] * 2 + [False] * 22
    assert [t.env_ids for t in agent.seen] == [-1, -2] * 12
    agent.save(tmp_path / "saved")
    agent.restore(tmp_path / "saved")
    agent.observe([0, 1, 12], 0, 1.0, [0, 1, 13], terminated=False, env_id="1")
    assert moves(agent.seen[-1:]) == [(False, 1, 12, 1, 13)]
    with pytest.raises(TypeError, match="env_id must be"):
        observe_in_turn(agent, 1, [0.5])


def test_episodes_that_keep_breaking_off_get_one_warning():
    with pytest.warns(UserWarning, match="keep breaking off.*env_id=") as caught:
        observe_in_turn(idle(), 12, [0, 0])
    assert [warning.filename for warning in caught] == [__file__]


def test_observe_copies_what_it_is_given():
    agent, before, after = idle(), np.zeros(3, np.float32), np.ones(3, np.float32)
    agent.observe(before, 0, 1.0, after, terminated=False)
    before[:] = after[:] = 9
    assert moves(agent.seen) == [(True, 0, 0, 1, 1)]


def warnings_of_a_loop(agent, *, explore=True, passes_state=True, resets_state=True):
    env, state = Wander(), None
    observation, _ = env.reset(seed=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(120):
            action, state = agent.act(observation, state if passes_state else None, explore=explore)
            after, reward, terminated, truncated, _ = env.step(action)
            agent.observe(observation, action, reward, after, terminated=terminated, truncated=truncated)
            observation = after
            if terminated or truncated:
                observation, _ = env.reset()
                state = None if resets_state else state
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("name", "settings", "slip", "words"),
    [
        ("PPO", {}, {}, None),
        ("PPO", {}, {"explore": False}, "explore=True"),
        ("DQN", {"warmup_steps": 150}, {"explore": False}, "explore=True"),
        ("DQN", {}, {"explore": False}, None),  # Past its warm-up, a replay may be fed greedily.
        ("DQN", {}, {"passes_state": False}, "action, state = "),
        ("PPO", {}, {"resets_state": False}, "state=None after each reset"),
    ],
)
def test_each_slip_of_a_loop_is_named_once(name, settings, slip, words):
    agent = small(name, torso=list, settings={"frame_stack": 2, "act_with": "numpy", **settings})
    assert [words in message for message in warnings_of_a_loop(agent, **slip)] == [True] * (words is not None)
