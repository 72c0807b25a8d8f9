"""Nothing is recorded that did not happen."""

import copy
import signal
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlphase
from tests.envs.kit import QUIET, Edited, Unstated, collect, counting, idle, moves, shared
from tests.kit import Counting, Wander

pytestmark = pytest.mark.filterwarnings("ignore:Training ended without")


def test_a_callback_that_plays_on_the_training_env_breaks_the_episode_off():
    agent, env = idle(), Counting(5)

    def evaluating(agent, row):
        if row["steps"] == 2:
            rlphase.evaluate(
                agent, env, 1, max_episode_steps=2
            )  # It leaves the env at the same time of another episode.

    with pytest.warns(UserWarning, match="has stepped or reset the training env"):
        agent.train(env, 3, log_every=2, callbacks=[evaluating], **QUIET)
    assert moves(agent.seen) == [(True, 0, 0, 0, 1), (False, 0, 1, 0, 2), (True, 2, 0, 2, 1)]


def test_a_callback_that_restores_the_agent_takes_the_env_back_too(tmp_path):
    agent, actions = idle(), [lambda: agent.save(tmp_path / "a"), lambda: agent.restore(tmp_path / "a")]
    agent.train(Wander(), 5, log_every=2, callbacks=[lambda *_: actions and actions.pop(0)()], **QUIET)
    seen = [t.observations[0].tolist() for t in agent.seen]
    assert len(seen) == 7 and seen[4:6] == seen[2:4]


@pytest.mark.parametrize(
    ("kind", "use", "episode"),
    [
        (SyncVectorEnv, lambda env: env.step(np.array([0])), 1),
        (SyncVectorEnv, lambda env: env.reset(), 2),
        (SyncVectorEnv, lambda env: env.envs[0].step(0), 1),
        (AsyncVectorEnv, lambda env: (env.step_async(np.array([0])), env.step_wait()), 1),
    ],
)
def test_a_vector_env_that_was_used_between_two_calls_starts_afresh(kind, use, episode):
    agent, env = idle(), counting(5, kind=kind)
    agent.train(env, 1, **QUIET)
    agent.train(env, 1, **QUIET)
    use(env)
    agent.train(env, 1, **QUIET)
    env.close()
    assert moves(agent.seen) == [(True, 0, 0, 0, 1), (False, 0, 1, 0, 2), (True, episode, 0, episode, 1)]


def test_a_deep_copy_of_the_env_is_an_env_of_its_own():
    agent, env = idle(), Counting(5)
    agent.train(env, 1, **QUIET)
    assert copy.deepcopy(env).step(0)[0].tolist() == [5, 0, 2]
    agent.train(env, 1, **QUIET)
    assert moves(agent.seen)[-1] == (False, 0, 1, 0, 2)


class Reusing(gym.Env):
    """Counts in one array that it always hands out, and writes over the actions that it gets."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.shown = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.shown[:] = 0
        return self.shown, {}

    def step(self, action):
        self.shown += 1
        action[:] = 7
        return self.shown, 1.0, bool(self.shown[0] == 3), False, {}


@pytest.mark.parametrize("make", [Reusing, lambda: SyncVectorEnv([Reusing], copy=False)])
def test_no_array_is_shared_with_the_env_or_a_policy(make):
    agent, constant = idle(Reusing(), "PPO"), np.float32([0.5])
    agent.train(make(), 3, **QUIET)
    assert [(t.observations[0][0], t.next_observations[0][0]) for t in agent.seen] == [(0, 1), (1, 2), (2, 3)]
    assert all(abs(t.actions[0]) < 7 for t in agent.seen)

    def scribbling(observation):
        observation[:] = 2
        return constant

    for episode in rlphase.Demonstrations.record(scribbling, make(), 2):
        assert (episode.observations.ravel().tolist(), episode.actions.ravel().tolist()) == ([0, 1, 2, 3], [0.5] * 3)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda x, *rest: (np.full(3, 1e39), *rest), "a number beyond"),
        (lambda x, _, *rest: (x, -1e39, *rest), "float32 cannot hold it"),
    ],
)
def test_a_number_that_float32_cannot_hold_is_refused_before_it_is_recorded(edit, words):
    env = Edited(Counting(3), edit)
    env.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    agent = idle(env, normalize_observations=True)
    for each in (env, SyncVectorEnv([lambda: env])):
        with pytest.raises(ValueError, match=words):
            agent.train(each, 2, **QUIET)
    assert agent.steps == agent.actor.preprocessor.normalizer.moments[0].count == 0


@pytest.mark.parametrize("times", [2, 3])
def test_further_ctrl_cs_wait_until_the_replay_is_whole(times):
    def pressing(*result):
        if times == 3 and result[1] == 3:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return result

    def add(transitions):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        adding(transitions)

    agent = idle()
    adding, agent.buffer.add = agent.buffer.add, add
    with pytest.raises(KeyboardInterrupt):
        agent.train(Edited(Counting(9), pressing), 4, **QUIET)
    assert agent.steps == agent.buffer.contents()["added"] == len(agent.seen) > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("mode", "stated"),
    [("SameStep", None), ("SameStep", "SameStep"), ("NextStep", "NextStep"), ("Disabled", "Disabled")],
)
@pytest.mark.filterwarnings("error")
@pytest.mark.lowest
def test_a_vector_env_that_does_not_state_its_mode(mode, stated):
    transitions = collect(Unstated(2, mode=mode), 3, autoreset_mode=stated)
    assert moves(transitions) == [(True, 0, 0, 0, 1), (False, 0, 1, 0, 2), (True, 1, 0, 1, 1)]
    result = rlphase.evaluate(shared(), Unstated(2, 3, mode=mode), 4, autoreset_mode=stated)
    assert sorted(result.returns) == [3, 3, 6, 6]


def test_a_guess_at_the_mode_is_told():
    with pytest.warns(UserWarning, match="does not state its autoreset mode"):
        assert moves(collect(Unstated(1, mode="NextStep"), 2)) == [(True, 0, 0, 0, 1), (True, 1, 0, 1, 1)]


class ResettingAll(Unstated):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


@pytest.mark.parametrize(
    ("env", "stated", "words"),
    [
        (Unstated(2, mode="SameStep"), "NextStep", "put its final observation"),
        (Unstated(2, mode="SameStep"), "Disabled", "put its final observation"),
        (Unstated(2, mode="NextStep"), "SameStep", "without its final observation"),
        (Unstated(2, mode="SameStep", gives_final=False), "NextStep", "gave a reward"),
        (ResettingAll(2, 3, mode="Disabled"), "Disabled", "env 1 was reset too"),
        (counting(2), "SameStep", "was made with NextStep"),
        (counting(2), "same", "no autoreset mode"),
    ],
)
def test_a_mode_that_the_data_contradicts_is_refused(env, stated, words):
    with pytest.raises(ValueError, match=words):
        collect(env, 8, autoreset_mode=stated)
    with pytest.raises(ValueError, match=words):
        rlphase.evaluate(shared(), env, 4, autoreset_mode=stated)


def test_the_old_api_is_named():
    old = Edited(Counting(2), lambda x, reward, terminated, truncated, info: (x, reward, terminated, info))
    for use in (lambda: collect(old, 1), lambda: rlphase.evaluate(shared(), old)):
        with pytest.raises(TypeError, match="gave 4 values. Split the old `done`"):
            use()
    old.reset = lambda seed: np.zeros(3)
    with pytest.raises(TypeError, match=r"must return \(observation, info\)"):
        collect(old, 1)


@pytest.mark.parametrize("info", [None, types.MappingProxyType({})])
def test_info_may_be_none_or_any_mapping(info):
    env = Edited(Counting(2), lambda *result: (*result[:4], info))
    assert [t.rewards for t in collect(env, 3)] == [1, 2, 1]
    assert rlphase.evaluate(shared(), env, 1).mean_return == 3
