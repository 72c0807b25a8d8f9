"""Warnings and refusals for observations on the wrong scale."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase.networks import MLP, Network
from tests.kit import TWO, VECTOR, Wander, layers, small

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Training ended without")


def scaled(unit=1.0, offset=0.0):
    return gym.wrappers.TransformObservation(Wander(), lambda seen: np.float32(offset + unit * seen), VECTOR)


def dqn(env, steps=0, torso=list, **settings):
    """It acts at random, and updates only once in 256 steps."""
    agent = small("DQN", env, torso=torso, settings={"train_every": 256, "epsilon": 1.0} | settings)
    agent.train(env, steps, progress=False)
    return agent


def recorded(env):
    return rlphase.Demonstrations.record(lambda _: 0, env, 6, seed=0)


class Dividing(Network):
    def call(self, inputs, state, *, phase):
        return inputs / 3000, state


@pytest.mark.parametrize(("unit", "offset"), [(100, 3000), (1e-6, 0), (np.array([1, 1e6, 1]), 0), (1, 100)])
def test_a_users_torso_is_warned_of_once(unit, offset):
    with pytest.warns(UserWarning, match="far from unit scale.*normalize_observations") as warned:
        dqn(scaled(unit, offset), 520, lambda: MLP((4,)))
    assert len(warned) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"torso": None},
        {"torso": lambda: [layers.BatchNormalization(), MLP((4,))]},
        {"torso": lambda: [Dividing(), MLP((4,))]},
        {"normalize_observations": True},
    ],
)
def test_a_torso_that_gets_normalised_inputs_is_not(options):
    assert dqn(scaled(100, 3000), 260, **options).updates


@pytest.mark.parametrize(
    ("norm", "unit", "offset"),
    [
        (layers.BatchNormalization, 1e-6, 0),  # Far below its epsilon.
        (layers.BatchNormalization, 0.1, 3000),  # Its variance is lost to rounding.
        (layers.LayerNormalization, np.array([1, 1e6, 1]), 0),
    ],
)
def test_a_normalisation_that_cannot_bring_them_to_unit_scale_is(norm, unit, offset):
    with pytest.warns(UserWarning, match="far from unit scale.*normalize_observations"):
        dqn(scaled(unit, offset), 260, lambda: [norm(), MLP((4,))])


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"])
def test_usual_tasks_draw_no_warning(name):
    agent = dqn(gym.make(name), 520)
    rlphase.evaluate(agent, gym.make(name), 2, seed=0, max_episode_steps=20)


@pytest.mark.parametrize("other", [{"unit": 1000}, {"unit": 1e-3}, {"offset": 50}])
@pytest.mark.parametrize(
    "use",
    [
        lambda agent, env: rlphase.evaluate(agent, env, 8, seed=0),
        lambda agent, env: agent.train(env, 40, progress=False),
        lambda agent, env: agent.fill_replay(recorded(env)),
    ],
    ids=["evaluate", "train", "fill_replay"],
)
def test_data_on_another_scale_are_warned_of(use, other):
    agent = dqn(scaled(), 500)
    use(agent, scaled())
    with pytest.warns(UserWarning, match="on another scale"):
        use(agent, scaled(**other))


def test_an_imitator_compares_its_demonstrations_with_the_env():
    env = scaled()
    agent = small(
        "GAIL", env, torso=list, learner=dqn(env), shown=recorded(scaled(1000)), settings={"train_every": 999}
    )
    with pytest.warns(UserWarning, match="from the demonstrations is on another scale"):
        agent.train(env, 530, log_every=10, progress=False)


def test_a_wrapper_that_normalises_is_missed_also_after_loading(tmp_path):
    env = gym.wrappers.NormalizeObservation(scaled(5, 50))
    dqn(env, 100).save(tmp_path / "agent")
    same = gym.wrappers.NormalizeObservation(scaled(5, 50))
    same.obs_rms = env.obs_rms
    rlphase.evaluate(rlphase.load(tmp_path / "agent"), same, 1)
    for other, difference in [(scaled(5, 50), "lacks"), (gym.wrappers.NormalizeObservation(scaled()), "other stat")]:
        agent = rlphase.load(tmp_path / "agent")
        with pytest.warns(UserWarning, match=f"NormalizeObservation.*{difference}"):
            rlphase.evaluate(agent, other, 1)
    with pytest.warns(UserWarning, match="NormalizeObservation, which is no part of the export"):
        agent.export(tmp_path / "policy")


def test_another_range_of_pixels_is_refused():
    bright, dim = (Wander(spaces.Box(0, high, (8, 8, 1)), TWO) for high in (255, 1))
    agent = small("DQN", bright, torso=None)
    for use in (
        lambda: agent.train(dim, 1),
        lambda: agent.train(bright, 1, eval_env=dim),
        lambda: rlphase.evaluate(agent, dim, 1),
        lambda: agent.fill_replay(recorded(dim)),
    ):
        with pytest.raises(ValueError, match="but the agent was built for .*0 to 255"):
            use()
    assert agent.steps == 0
