import contextlib

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import Demonstrations
from rlphase._defaults import Defaults
from rlphase.envs._checks import step_limit
from rlphase.imitation._adversarial import AbsorbingState
from rlphase.imitation._steps import PastSteps, Steps
from rlphase.inputs._normalizer import Normalizer
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.optimizers import Adam
from rlphase.spaces import Observations
from tests.kit import AGENTS, IMITATORS, TWO, Wander, agent_values, env_for, everything, identical, layers, small

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")
X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def plain():
    return layers.Dense(4)


@pytest.mark.parametrize("name", [name for name in AGENTS if name not in IMITATORS])
def test_no_learner_learns_from_the_envs_reward(name):
    results = []
    for scale in (100.0, np.nan):
        env = gym.wrappers.TransformReward(env_for(name), lambda reward, scale=scale: scale * (reward + 1))
        agent = small("GAIL", env, torso=plain, learner=small(name, env, torso=plain))
        history = agent.train(env, 16, progress=False)
        assert (history[-1]["train/return"] >= 100) == (scale == 100) and agent.updates == (1 if name == "A2C" else 2)
        results.append(agent_values(agent))
    assert identical(*results)


def test_rewards_change_nothing_and_an_update_moves_statistics_and_vector():
    agent = small("GAIL")
    network = agent.networks["discriminator"]
    before, state = everything(network), [weight.numpy() for weight in network.non_trainable_weights]
    assert np.array_equal(agent.reward(X, [0, 1, 0, 1, 1]), agent.reward(X, [0, 1, 0, 1, 1]))
    assert identical(everything(network), before)
    agent.train(Wander(), 16, progress=False)
    assert len(state) == 3 and not any(map(np.array_equal, state, [w.numpy() for w in network.non_trainable_weights]))


@pytest.mark.parametrize("only", [False, True])
def test_one_transition_has_the_same_features_everywhere(only):
    rows = []

    class Watcher(layers.Layer):
        def call(self, inputs):
            rows.extend(map(tuple, inputs.numpy()))
            return inputs

    env, action = env_for("SAC"), np.float32([0.25])
    shown = Demonstrations.from_arrays([X[:2].astype(np.float64)], [action], terminated=[False])
    agent = small(
        "GAIL",
        env,
        learner=small("PPO", env, torso=plain),
        shown=shown,
        torso=Watcher,
        settings={"observations_only": only, "normalize_observations": False},
    )
    rows.clear()
    for _ in range(16):
        agent.observe(X[0], action, 0.0, X[1], terminated=False)
    agent.reward(X[:1], action[None], next_observations=X[1:2])
    agent.update()
    assert len(rows) == 1 + 8 + 16 and set(rows) == {(*X[0], *(X[1] if only else [0.5]))}


def test_the_discriminator_standardises_by_the_learners_observations():
    agent = small("GAIL", torso=lambda: [])
    for step in range(16):
        agent.observe(np.full(3, 4.0 * (step % 2)), 0, 0.0, X[0], terminated=False)
    agent.update()
    agent.networks["discriminator"].set_weights([np.array([[1.0], [0], [0], [0], [0]]), np.zeros(1)])
    assert agent.reward([[8.0, 0, 0]], [0]) == pytest.approx((8 - 2) / 2)


def test_the_absorbing_state_is_judged_by_a_smoothed_rate_of_terminations():
    shown = Demonstrations.from_arrays([X[:3]], [[0, 1]], terminated=[True])
    agent = small("GAIL", learner=small("PPO", torso=plain), shown=shown, torso=plain, settings={"past_share": 0.0})
    for terminations, rate in ((4, 0.25), (0, 0.9 * 0.25)):
        for step in range(16):
            agent.observe(X[0], 0, 0.0, X[1], terminated=step < terminations)
        agent.update()
        assert agent._absorbing.logit == pytest.approx(np.log(0.5001 / (rate + 0.0001)))


@pytest.mark.parametrize("form", [tf.identity, tf.nn.softplus, tf.math.log_sigmoid])
@pytest.mark.parametrize("logit", [-1000.0, 1000.0])
def test_extreme_logits_stay_finite(form, logit):
    agent = small("GAIL", torso=lambda: [], settings={"reward_form": form})
    agent.networks["discriminator"].set_weights([np.zeros((5, 1)), np.array([logit])])
    assert agent.reward(X[:1], [0]) == float(form(logit))
    assert np.isfinite(list(agent.train(Wander(), 16, progress=False)[-1].values())).all()


def test_the_gradient_penalty_adds_the_squared_distance_of_the_slope_from_one():
    def loss(penalty):
        agent = small("GAIL", torso=lambda: [], settings={"gradient_penalty": penalty})
        agent.networks["discriminator"].set_weights([np.array([[3.0], [4], [0], [0], [0]]), np.zeros(1)])
        return agent.train(Wander(), 16, progress=False)[-1]["discriminator_loss"]

    assert loss(0.5) - loss(0.0) == pytest.approx(0.5 * (5 - 1) ** 2)


class StayOrLeave(gym.Env):
    observation_space, action_space = spaces.Discrete(1), TWO

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 0.0, bool(action), False, {}


@pytest.mark.parametrize("form", [tf.identity, tf.nn.softplus])
@pytest.mark.parametrize(("action", "length"), [(0, 20), (1, 1)])
def test_an_expert_who_leaves_and_one_who_stays_are_both_imitated(action, length, form):
    env = gym.wrappers.TimeLimit(StayOrLeave(), 20)
    learner = small(
        "PPO",
        env,
        mode="graph",
        torso=lambda: [],
        actor_optimizer=Adam(0.05),
        settings={"train_every": 128, "batch_size": 64},
    )
    config = rlphase.GAILConfig(compile="graph", reward_form=form)
    agent = rlphase.GAIL(learner, Demonstrations.record(lambda _: action, env, 4), config=config)
    agent.train(env, 1024, progress=False)
    assert rlphase.evaluate(agent, env, 2).lengths.tolist() == [length, length]


def test_a_tuple_for_each_step_is_a_row_of_a_box():
    rows = [(0.0, 1.0, 2.0), (10.0, 11.0, 12.0), (20.0, 21.0, 22.0)]
    agent = small("GAIL", learner=small("PPO", torso=plain), shown=Demonstrations.from_arrays([rows], [[0, 1]]))
    assert agent._expert._observations[0].tolist() == list(map(list, rows))


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_the_step_limit_is_found_inside_a_vector_env(vector):
    for make_env, limit in ((lambda: gym.wrappers.TimeLimit(StayOrLeave(), 50), 50), (StayOrLeave, None)):
        with contextlib.closing(vector([make_env] * 2)) as env:
            assert step_limit(env) == limit


def test_bytes_are_standardised_unless_they_are_an_image():
    space = spaces.Tuple([spaces.Box(0, 255, (128,), np.uint8), spaces.Box(0, 255, (8, 8), np.uint8)])
    assert list(Normalizer(Observations(space), True, Defaults()).moments) == [0]


@pytest.mark.parametrize(
    ("expert_rates", "own_rate", "logit"),
    [
        ((0.0, 0.02), 0.01, -3.0),  # Any ending may be a clip's, so ending is worth as much as going on.
        ((0.0, 0.02), 0.04, -3.0 + np.log(0.0201 / 0.0401)),  # But the expert ends less often than this.
        ((0.01, 0.02), 0.0, -1.5 + np.log(0.0101 / 0.0001)),
    ],
)
def test_unknown_endings_are_neither_sought_nor_avoided(expert_rates, own_rate, logit):
    absorbing = AbsorbingState(1e-4)
    absorbing.update(expert_rates, own_rate, usual_logit=lambda: -3.0)
    assert absorbing.logit == pytest.approx(logit)


def test_the_nth_burst_has_a_part_of_one_nth_in_the_past_steps():
    past, generator = PastSteps(Preprocessor(spaces.Discrete(4), TWO), 0.5), np.random.default_rng(0)
    for burst in range(3):
        seen = [np.full(4000, burst)]
        mixed = past.mixed_into(Steps(seen, np.zeros(4000, np.int32), seen, seen[0] == 0), generator)
    # The parts are 6, 3 and 2 in 11, and they replace half of the latest steps.
    assert np.bincount(mixed.observations[0]) / 4000 == pytest.approx([3 / 11, 1.5 / 11, 6.5 / 11], abs=0.02)
    assert past.mixed_termination_rate(0.0) == pytest.approx(3 / 11, abs=0.01)
