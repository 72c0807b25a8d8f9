"""Agents learn the same in any units, and running scales shrug off outliers."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL
from rlphase.buffers._reward_scale import RewardScale
from rlphase.inputs._moments import RobustMoments
from rlphase.networks import MLP, unwrap
from rlphase.parts import Transitions
from tests.kit import AGENTS, TORQUE, TWO, Wander, env_for, identical, small

WIDE = spaces.Box(-np.inf, np.inf, (3,), np.float64)
UNITS = np.array([1e6, 1e-6, 20.0])
OFFSETS = np.array([-3e6, 1.0, 1.7e9])
PROBES = np.random.default_rng(0).normal(size=(5, 3))


def in_units(name, units=UNITS, offsets=OFFSETS):
    return gym.wrappers.TransformObservation(env_for(name), lambda seen: offsets + units * seen, WIDE)


def trained(name, env, **settings):
    agent = small(name, env, torso=None, settings=settings)
    agent.train(env, 32, progress=False)
    return agent


def outputs(agent, observations):
    return np.concatenate([np.ravel(x) for x in tf.nest.flatten(agent.predict(observations, phase=EVAL)[0])])


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_learns_the_same_in_any_units(name):
    plain, other = trained(name, in_units(name, 1, np.zeros(3))), trained(name, in_units(name))
    assert plain.updates and len(np.unique(outputs(plain, PROBES))) > len(PROBES)
    assert outputs(other, OFFSETS + UNITS * PROBES) == pytest.approx(outputs(plain, PROBES), abs=2e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("PPO", {}), ("SAC", {}), ("DQN", {"normalize_observations": True, "epsilon": 1.0})],
)
def test_the_padding_of_a_stack_is_the_same_in_any_units(name, settings):
    plain = trained(name, in_units(name, 1, np.zeros(3)), frame_stack=3, **settings)
    other = trained(name, in_units(name), frame_stack=3, **settings)
    assert outputs(other, OFFSETS + UNITS * PROBES) == pytest.approx(outputs(plain, PROBES), abs=2e-3)


def test_a_default_network_takes_raw_observations_and_carries_its_statistics():
    env, raw = in_units("DQN"), OFFSETS + UNITS * PROBES
    agent = trained("DQN", env)
    online = agent.networks["online"]
    expected = agent.predict(raw, phase=EVAL)[0]["q_values"]
    assert online(raw, phase=EVAL)[0].numpy() == pytest.approx(expected, abs=1e-5)
    assert online.parts[1].parts[1](unwrap(online)(raw, phase=EVAL)[0], phase=EVAL)[0].numpy() == pytest.approx(
        expected
    )

    heir = small("DQN", env, torso=None)
    heir.networks["online"].set_weights(online.get_weights())
    assert heir.predict(raw, phase=EVAL)[0]["q_values"] == pytest.approx(expected)
    heir.train(env, 16, progress=False)
    assert identical(*(unwrap(each.networks["online"]).parts[0].get_weights() for each in (heir, agent)))


def filled(name, space, observations, action_space=TWO, **arguments):
    """An agent that has seen two observations."""
    agent = small(name, Wander(space, action_space), **{"torso": None} | arguments)
    actions = np.zeros((2, *action_space.shape), action_space.dtype)
    episode = rlphase.Demonstrations.from_arrays([observations], [actions], rewards=[np.zeros(2)], terminated=[True])
    agent.fill_replay(episode)
    return agent


def seen_by(agent, name, leaves, beside=None):
    """What comes out of the layer that standardises, as lists."""
    network = agent.networks[name]
    inputs = agent.actor.preprocessor.inputs(network, leaves, beside)
    return [x.numpy().tolist() for x in tf.nest.flatten(network.parts[0](inputs, phase=EVAL)[0])]


@pytest.mark.parametrize(
    ("offset", "unit", "dtype"),
    [(1.7e9, 20, np.float64), (1_700_000_001, 20, np.int64), (0, 5e-9, np.float32), (0, 1e-12, np.float64)],
)
def test_two_equally_common_values_become_minus_one_and_one(offset, unit, dtype):
    pair = np.array([[offset - unit], [offset + unit]], dtype)
    space = spaces.Box(pair.min(), pair.max(), (1,), dtype)
    assert np.ravel(seen_by(filled("DQN", space, pair), "online", [pair])) == pytest.approx([-1, 1])
    agent = filled("DQN", space, pair, settings={"normalize_observations": True})
    assert np.ravel(agent.actor.preprocessor.features([pair])) == pytest.approx([-1, 1])
    assert not agent.actor.preprocessor.standardizing


def test_only_boxes_are_standardised_and_only_for_default_torsos():
    space = spaces.Dict(a=spaces.Box(0, 100, (2,)), b=TWO, c=spaces.Box(0, 100, ()))
    observations = {"a": np.float32([[10, 7], [14, 7]]), "b": np.array([0, 1]), "c": np.float32([50, 70])}
    agent = filled("SAC", space, observations, TORQUE, actor_torso=lambda: MLP((4,)), settings={"frame_stack": 2})
    leaves = [np.float32([[[10, 7], [16, 9]]]), np.array([[1, 0]]), np.float32([[40, 1e6]])]
    # The second entry of "a" has never moved, so its unit is not known.
    expected = [[[-1, 0, 2, 0]], [[0, 1, 1, 0]], [[-2, 10]], [[25]]]
    for name in ("critic_1", "target_critic_2"):
        assert seen_by(agent, name, leaves, tf.constant([[25.0]])) == expected
    preprocessor = agent.actor.preprocessor
    assert preprocessor.inputs(agent.networks["actor"], leaves)["a"].numpy().tolist() == [[10, 7, 16, 9]]
    assert preprocessor.features(leaves)["c"].numpy().tolist() == [[40, 1e6]]


@pytest.mark.parametrize("normalize", [False, True])
def test_padding_is_an_earlier_frame_in_which_every_box_is_zero(normalize):
    space = spaces.Tuple([spaces.Box(0, 9, (1, 2)), spaces.Box(0, 9, (), np.int64)])
    observations = np.float32([[[1, 2], [3, 6]]]).reshape(2, 1, 2), np.array([2, 4])
    settings = {"frame_stack": 4, "normalize_observations": normalize, "act_with": "numpy"}
    agent = filled("DQN", space, observations, settings=settings, mode="graph")
    leaves = [np.float32([[0, 0], [0, 0], [0, 4], [0, 0]]).reshape(1, 4, 1, 2), np.array([[0, 3, 0, 0]])]
    first, second = agent.actor.preprocessor.features(leaves) if normalize else seen_by(agent, "online", leaves)
    assert np.array_equal(first, [[[[0, -2, -2, -2], [0, -2, 0, -2]]]])
    assert np.array_equal(second, [[0, 0, -3, -3]])
    assert agent.actor.why_tensorflow(explore=False) is None


def test_the_stack_of_the_next_observation_has_its_own_padding():
    agent = filled("DQN", spaces.Box(0, 9, (1,)), np.float32([[2], [4]]), settings={"frame_stack": 2})
    agent.add_network("pair", beside="next_observations")
    assert seen_by(agent, "pair", [np.float32([[[0], [2]]])], tf.constant([[2.0, 4.0]])) == [[[0, -1, -1, 1]]]


def test_numpy_and_an_export_take_the_offset_off_first(tmp_path):
    pair = np.array([[1.7e9 - 20], [1.7e9 + 20]])
    agent = filled("TD3", spaces.Box(0, 2e9, (1,), np.float64), pair, TORQUE, mode="graph")
    expected = agent.predict(pair, phase=EVAL)[0]["actions"]
    assert expected[0] != expected[1] and agent.actor.why_tensorflow(explore=False) is None
    assert np.array([agent.act(row)[0] for row in pair]) == pytest.approx(expected, abs=1e-6)
    agent.export(tmp_path / "policy")
    policy = tf.saved_model.load(str(tmp_path / "policy"))
    assert policy.signatures["serving_default"](observation=pair)["action"].numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rows", [[0], [300, 301, 302], [0, 255, 256, 700], [779]])
def test_outliers_do_not_move_the_statistics(rows):
    clean = np.random.default_rng(0).normal(size=(780, 3)) * [1e-6, 1, 1] + [1, 0, 0]
    clean[:400, 2] = 0  # It starts to move late.
    data = clean.copy()
    data[rows] = 1e30
    whole, cut = RobustMoments((3,)), RobustMoments((3,))
    whole.add(data)
    for piece in np.split(data, [1, 2, 255, 600]):
        cut.add(piece)
    assert identical(*(tf.nest.flatten(each.snapshot()) for each in (whole, cut)))
    moments = whole.current()
    assert moments.deviation == pytest.approx(clean.std(axis=0), rel=0.05)
    assert (np.abs(moments.mean - clean.mean(axis=0)) < 0.05 * clean.std(axis=0)).all()


def test_a_rare_flag_is_no_outlier_and_merged_moments_are_those_of_all_values():
    data = np.random.default_rng(0).normal(size=(1000, 2))
    data[:, 1] = np.arange(1000) % 250 == 7
    first, second = RobustMoments((2,)), RobustMoments((2,))
    first.add(data[:300])
    second.add(data[300:])
    first.merge(second.snapshot())
    assert first.current().mean == pytest.approx(data.mean(axis=0))
    assert first.current().deviation == pytest.approx(data.std(axis=0))


def scale_after(rewards, cuts=()):
    """With a discount of 0, so that returns are rewards."""
    scale = RewardScale(0.0)
    for piece in np.split(np.float32(rewards), cuts):
        zeros = np.zeros(len(piece), int)
        steps = Transitions(zeros, zeros.astype(bool), *[None] * 4, piece, *[None] * 4)
        scale.add(steps)
    return scale


@pytest.mark.parametrize("rows", [[0], [5000], [0, 1, 700, 5000]])
def test_a_stray_reward_hardly_moves_the_scale_and_is_cut_down(rows):
    rewards = np.resize([1.0, -1.0], 10_000)
    rewards[rows] = -1e9
    scale = scale_after(rewards)
    assert scale.moments.snapshot() == scale_after(rewards, [1, 2, 3, 4999]).moments.snapshot()
    later = sum(row > 1 for row in rows)  # Each counts as -100. Those at the very start are forgotten.
    deviation = np.sqrt(1 + later * 100**2 / 10_000)
    assert scale.scaled(np.float32([1, -1e9])) == pytest.approx(np.array([1, -1000]) / deviation, rel=0.01)


def test_a_rare_large_reward_keeps_its_weight():
    def ratio(crash, times):
        rewards = np.resize([0.125] * 199 + [crash], 200 * times)
        usual, rare = scale_after(rewards).scaled(np.float32([0.125, crash]))
        return rare / usual

    assert ratio(-100, times=1) == pytest.approx(-800)
    assert ratio(-1e6, times=16) == pytest.approx(-1000)
    assert ratio(-1e6, times=17) == pytest.approx(-8e6)
    sparse = scale_after([0] * 99 + [1e6])
    assert sparse.scaled(np.float32([1e6])) == pytest.approx(1 / np.sqrt(0.01 * 0.99))
