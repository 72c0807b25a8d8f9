"""Unusual spaces, from training through to saving."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

import rlphase
from rlphase.demonstrations._encoding import encode_episodes
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.spaces import Actions, Observations
from tests.envs.kit import QUIET
from tests.kit import VECTOR, Wander, agent_values, identical, small

pytestmark = [pytest.mark.filterwarnings("error:The agent is restored"), pytest.mark.filterwarnings("ignore:.*Casting")]

LEAVES = [
    Box(0, 1, (2,), bool),
    Box(-5, 5, (), np.int64),
    Box(0, 1000, (2,), np.uint64),
    Box(2**40, 2**40 + 1000, (1,), np.int64),
    Box(0, 3, (1, 2), np.uint16),
    Box(-1, 1, (), np.float64),
    Box(-3, 0.1, (1,), np.float16),
    Box(10, np.inf, (1,)),
    Box(2, 2, (1,)),
    Discrete(3, start=-7),
    Discrete(1),
    MultiDiscrete([[2, 3]], start=[[250, 1]], dtype=np.uint8),
    MultiBinary([1, 2]),
]
if "dtype" in Discrete.__init__.__code__.co_varnames:  # Since Gymnasium 1.2.
    LEAVES.append(Discrete(3, start=253, dtype=np.uint8))
BIT = Discrete(2)
NESTS = Dict(
    {
        "": Dict({3: BIT, 1: Box(0, 1, (1,))}),
        "$array": Dict({(0, "a"): BIT, (1, "b"): Dict()}),
        "a b/é": Tuple([Tuple([BIT, BIT]), Tuple([]), Dict(x=BIT)]),
    }
)
OBSERVATIONS = Dict(leaves=Tuple(LEAVES), nests=NESTS, nothing=Tuple([Box(0, 1, (0,)), BIT]))
ACTIONS = Dict(leaves=Tuple(LEAVES), nests=NESTS)


class Strict(Wander):
    """Takes any action space, and nothing but its members."""

    def step(self, action):
        assert self.action_space.contains(action), action
        self.left -= 1
        return self._show()[0], 1.0, self.left == 0, False, {}


def learner(name, env, **settings):
    rounds = {"train_every": 8, "batch_size": 8} if name in ("PPO", "TRPO") else {}
    return small(name, env, torso=list, settings=rounds | settings)


@pytest.mark.parametrize(
    ("name", "observations", "actions", "settings"),
    [
        ("PPO", OBSERVATIONS, ACTIONS, {"normalize_observations": True}),
        ("TRPO", VECTOR, Dict(a=Box(0, 3, (2,), np.int8), b=Tuple([BIT, Box(0, 1, ())])), {}),
        ("DQN", OBSERVATIONS, Discrete(3, start=-7), {"frame_stack": 2}),
        ("TD3", Box(0, 1, (), bool), Dict({1: Box(-1, 1, ()), 2: Box(0, 1000, (2,), np.uint64)}), {}),
    ],
)
def test_training_saving_and_going_on(name, observations, actions, settings, tmp_path):
    agent, restored = (learner(name, Strict(observations, actions), **settings) for _ in range(2))
    env = Strict(observations, actions)
    agent.train(env, 6, **QUIET)
    agent.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved")
    assert np.isfinite(agent.train(env, 6, **QUIET)[-1]["loss"])
    restored.train(Strict(observations, actions), 6, **QUIET)
    assert identical(agent_values(agent), agent_values(restored))


def test_vector_envs_and_a_loop_of_ones_own():
    actions = Tuple([*LEAVES, Dict({3: BIT})])
    agent = learner("PPO", Strict(OBSERVATIONS, actions), train_every=64)
    envs, env = SyncVectorEnv([lambda: Strict(OBSERVATIONS, actions)] * 2), Strict(OBSERVATIONS, actions)
    agent.train(envs, 2, **QUIET)
    assert rlphase.evaluate(agent, envs, 2, max_episode_steps=1).returns.tolist() == [1, 1]
    observation, _ = env.reset(seed=0)
    for action in (agent.act(observation, explore=True)[0], actions.sample()):
        agent.observe(observation, action, 1.0, observation, terminated=True)
    assert agent.steps == 4


def test_demonstrations_are_saved_and_imitated(tmp_path):
    env = Strict(OBSERVATIONS, ACTIONS)
    shown = rlphase.Demonstrations.record(lambda _: ACTIONS.sample(), env, 1, seed=0)
    shown.save(tmp_path / "shown")
    loaded = rlphase.Demonstrations.load(tmp_path / "shown")
    before, after = ((each[0].observations, each[0].actions) for each in (shown, loaded))
    tf.nest.assert_same_structure(before, after)
    assert identical(tf.nest.flatten(before), tf.nest.flatten(after))
    gail = small("GAIL", env, torso=list, learner=learner("PPO", env), shown=loaded)
    assert np.isfinite(gail.train(env, 8, **QUIET)[-1]["discriminator_loss"])
    observations = tf.nest.map_structure(lambda rows: rows[:-1], after[0])
    assert gail.reward(observations, after[1]).shape == (len(shown[0]),)


PAIR = Tuple([Discrete(9), Discrete(9)])


@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        (PAIR, [(1, 2), (3, 4)], [[1, 2], [3, 4]]),
        (PAIR, ((1, 2), (3, 4)), [[1, 2], [3, 4]]),
        (PAIR, (np.array([1, 3]), np.array([2, 4])), [[1, 2], [3, 4]]),
        (PAIR, ([1, 3, 5], [2, 4, 6]), [[1, 2], [3, 4], [5, 6]]),
        (Tuple([PAIR, PAIR]), [((1, 2), (3, 4)), ((5, 6), (7, 8))], [[1, 2, 3, 4], [5, 6, 7, 8]]),
        (MultiDiscrete([9, 9]), (np.array([1, 2]), np.array([3, 4])), [[1, 2], [3, 4]]),
    ],
)
def test_steps_are_not_mistaken_for_the_entries_of_a_tuple(space, given, expected):
    shown = rlphase.Demonstrations.from_arrays([np.zeros((len(expected) + 1, 3))], [given])
    assert encode_episodes(shown, Preprocessor(VECTOR, space))[0].actions.tolist() == expected


@pytest.mark.parametrize(
    "space",
    [
        *LEAVES,
        Box(0, 2**64 - 1, (1,), np.uint64),
        Box(-np.inf, np.inf, (1,), np.int64),
        Box(0, 2**31 - 2, (1,), np.int32),
        Box(-128, 127, (1,), np.int8),
        Box(-np.inf, -5, (1,), np.float64),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:.*Casting")
def test_any_output_becomes_a_member(space):
    codec = Actions(space)
    own = codec.sample(np.random.default_rng(0), 4)
    if codec.continuous:
        own[:2] = [[-1e30], [1e30]]
    assert all(codec.first_to_env(own[row:]) in space for row in range(4))
    assert all(np.asarray(member) in space for member in codec.to_env_in_graph(tf.constant(own)).numpy())


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(10, np.inf, (1,)), [10, 11, 12]),
        (Box(-np.inf, -100, (1,)), [-120, -110, -100]),
        (Box(-5, np.inf, (1,)), [-1, 0, 1]),
        (Box(0, 2 * 10**9, (1,), np.int64), [0, 10**9, 2 * 10**9]),
    ],
)
def test_the_range_that_is_explored_lies_inside_the_bounds(space, expected):
    assert Actions(space).to_env(np.float32([[-1], [0], [1]])).ravel().tolist() == expected


def test_a_nested_mask_has_none_for_a_box():
    codec = Actions(Dict(a=Box(0, 1, (1,)), b=BIT, c=Discrete(3)))
    assert codec.masks.read({"c": [0, 0, 1], "a": None, "b": [1, 0]}, 1).tolist() == [[1, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("codec", "space", "words"),
    [
        (Observations, Dict({1: BIT, "a": BIT}), "keys of one type"),
        (Observations, Dict(), "holds nothing"),
        (Actions, Tuple([BIT, Box(0, 1, (0,))]), "holds nothing"),
    ],
)
def test_what_cannot_work_is_refused(codec, space, words):
    with pytest.raises((TypeError, ValueError), match=words):
        codec(space)
