import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlphase
from rlphase.acting._playing import play
from rlphase.runs._evaluation import Evaluation
from tests.envs.kit import QUIET, Edited, counting, shared
from tests.kit import AGENTS, Counting, Recorder, StepCounter, Wander, env_for, recorded, small


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_gives_short_episodes_no_more_than_their_share(mode):
    def wrap(env):  # Only the short episodes succeed.
        return Edited(env, lambda x, *rest: (x, *rest[:3], {"is_success": x[0] == x[2] == 1}))

    result = rlphase.evaluate(shared(), counting(1, 6, mode=mode, wrap=wrap), 5)
    assert (sorted(result.lengths), result.mean_return, result.success_rate) == ([1, 1, 1, 6, 6], 9, 0.6)
    cut = rlphase.evaluate(shared(), counting(1, 6, mode=mode), 4, max_episode_steps=2)
    assert sorted(cut.returns) == [1, 1, 3, 3]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_recording_from_a_vector_env_has_the_final_observations(mode):
    episodes = rlphase.Demonstrations.record(lambda _: 0, counting(2, mode=mode), 2)
    assert [(each.observations[:, 1:].tolist(), each.terminated) for each in episodes] == [
        ([[0, 0], [0, 1], [0, 2]], True),
        ([[1, 0], [1, 1], [1, 2]], False),
    ]


@pytest.mark.parametrize("make", [Wander, lambda: SyncVectorEnv([Wander] * 2)])
def test_a_numpy_integer_is_a_seed(make):
    lengths = rlphase.evaluate(lambda _: 0, make(), 4, seed=3).lengths.tolist()
    assert rlphase.evaluate(lambda _: 0, make(), np.int32(4), seed=np.int64(3)).lengths.tolist() == lengths
    assert list(map(len, rlphase.Demonstrations.record(lambda _: 0, make(), 4, seed=np.uint8(3)))) == lengths


def test_a_recording_takes_the_nest_of_the_space():
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))]))
    env = gym.wrappers.TransformObservation(Wander(), lambda _: {"a": [1, [2.0, 3.0]], "mission": "go"}, space)
    ((key, (numbers, pairs)),) = rlphase.Demonstrations.record(lambda _: 0, env, 1)[0].observations.items()
    assert (key, numbers[0], pairs[0].tolist()) == ("a", 1, [2, 3])


def test_batched_spaces_and_missing_batch_axes_are_named():
    env = counting(2, 2)
    with pytest.raises((TypeError, ValueError), match="single_action_space"):
        small("DQN", env, torso=list)
    with pytest.raises(ValueError, match="batched observation space.*single_observation_space"):
        small("PPO", env, torso=list).train(env, 1, **QUIET)
    with pytest.raises(ValueError, match="got a single one"):
        shared().predict(np.zeros(3), phase=rlphase.EVAL)


@pytest.mark.parametrize("name", AGENTS)
def test_predict_gives_the_actions_of_act(name):
    agent, observations = small(name, torso=list), np.float32([[1, -2, 3], [-3, 2, -1]])
    actions = agent.predict(observations, phase=rlphase.EVAL)[0]["actions"]
    assert actions == pytest.approx(np.array([agent.act(row)[0] for row in observations]), abs=1e-6)
    assert all(action in env_for(name).action_space for action in actions)


def test_predict_takes_masks_by_rows():
    masks = np.array([[1, 0], [1, 0], [1, 0], [0, 1]])

    def actions(masks):
        return shared().predict(np.ones((len(masks), 3)), phase=rlphase.EVAL, action_mask=masks)[0]["actions"].tolist()

    assert actions(masks) == actions(masks.tolist()) == actions(tuple(masks)) == [0, 0, 0, 1]
    assert actions(tuple(masks[:2])) == [0, 0]
    with pytest.raises(ValueError, match=r"one array of shape \(4, 2\)"):
        shared().predict(np.ones((4, 3)), phase=rlphase.EVAL, action_mask=masks.T)


def test_predict_is_traced_once():
    agent = small("DQN", torso=Recorder, mode="graph")
    agent.predict(np.ones((2, 3)), phase=rlphase.EVAL)
    assert recorded(agent.networks["online"])
    agent.predict(np.zeros((2, 3)), phase=rlphase.EVAL)
    assert recorded(agent.networks["online"]) == []


def test_an_agent_acts_for_all_envs_in_one_call_with_a_state_for_each(monkeypatch):
    agent = small("DQN", torso=StepCounter)
    select, calls = agent.actor.select_actions, []

    def noting(situation, *rest):
        calls.append((situation.observed.leaves[0][:, 2].tolist(), situation.state[0][:, 0].tolist()))
        return select(situation, *rest)

    monkeypatch.setattr(agent.actor, "select_actions", noting)
    rlphase.evaluate(agent, counting(2, 3, mode="SameStep"), 4)
    assert calls == [(times, times) for times in ([0, 0], [1, 1], [0, 2], [1, 0], [0, 1], [1, 2])]


def test_an_override_of_act_is_what_plays():
    class Stubborn(rlphase.DQN):
        def act(self, observation, state=None, **options):
            return 1, state

    env = counting(2, 2)
    agent = Stubborn(env.single_observation_space, env.single_action_space, torso=list)
    assert [each.actions.tolist() for each in rlphase.Demonstrations.record(agent, env, 2)] == [[1, 1], [1, 1]]


def test_a_function_is_not_called_for_spare_envs():
    calls = []
    assert rlphase.evaluate(lambda x: calls.append(x) or 0, counting(*[3] * 8), 2).lengths.tolist() == [3, 3]
    assert len(calls) == 6


@pytest.mark.parametrize("vector", [False, True])
def test_a_function_plays_in_spaces_that_agents_do_not_support(vector):
    class Echo(gym.Env):
        observation_space = action_space = spaces.Text(5)

        def reset(self, *, seed=None, options=None):
            return "hello", {}

        def step(self, action):
            return "bye", float(action == "HELLO"), True, False, {}

    assert rlphase.evaluate(str.upper, SyncVectorEnv([Echo] * 2) if vector else Echo(), 3).mean_return == 1


def test_an_evaluation_stops_at_once_when_it_is_told_to():
    env = Counting(9)
    assert list(play(lambda _: 0, env, 2, None, stop=lambda: env.time == 3)) == []
    assert (env.episode, env.time) == (0, 3)


def test_an_evaluation_prints_its_success_rate():
    assert str(Evaluation(np.array([1.0, 4.0]), np.array([1, 1]), 0.5)) == (
        "2 episodes, from 1.0 to 4.0, success rate 50.0%, mean return 2.5"
    )
