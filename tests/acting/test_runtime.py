"""Acting in NumPy gives what TensorFlow gives, on the weights as they are now."""

import re

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EXPLORE, Phases, _keras_compat
from rlphase._numpy import NumPyProgram, Untranslatable
from rlphase._numpy._ops import TRANSLATIONS
from tests.kit import AGENTS, TORQUE, Wander, agent_values, env_for, identical, layers, recurrent, small, tricky

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")
raw = tf.raw_ops
ONE_OPERAND = (
    "Abs Cos Elu Exp Expm1 Floor LeakyRelu Log Log1p LogSoftmax Neg Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid "
    "Sign Sin Softmax Softplus Softsign Sqrt Square Tanh ZerosLike"
)
TWO_OPERANDS = (
    "Add AddV2 Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual Pow RealDiv "
    "SquaredDifference Sub"
)
ARGUMENT = {"LogSoftmax": "logits", "Softmax": "logits"}
ARGUMENT |= dict.fromkeys(("Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus", "Softsign"), "features")


def every_op(x, y, ids, table):
    results = [getattr(raw, name)(**{ARGUMENT.get(name, "x"): x}) for name in ONE_OPERAND.split()]
    results += [getattr(raw, name)(x=x, y=y) for name in TWO_OPERANDS.split()]
    results += [reduce(x, axis) for reduce in (tf.reduce_sum, tf.reduce_min, tf.reduce_max) for axis in (None, -1)]
    results += [tf.reduce_mean(x, [0, 2], keepdims=True), tf.reduce_all(x > y, 1), tf.reduce_any(x > y, 0)]
    results += [
        (x > 0) & (y > 0),
        (x > 0) | ~(y > 0),
        tf.where(x > y, x, 1.0),
        tf.add_n([x, y, x]),
        tf.cast(x, "int32"),
    ]
    results += [x[1], x[:, ::-1, None], x[..., 1:-1:2], x[0, 1, 2], tf.slice(x, [1, 0, 1], [-1, 2, 2])]
    results += [*tf.unstack(x, axis=-2), *tf.split(x, 2, -1), *tf.split(x, [1, -1], 1), *tf.split(x, 1, 0)]
    results += [tf.stack([x, y], -1), tf.concat([x, y], 1), tf.transpose(x, [2, 0, 1]), tf.tile(x, [1, 2, 1])]
    results += [tf.squeeze(tf.expand_dims(x, 1)), tf.broadcast_to(x[:1], x.shape), tf.fill([2], x[0, 0, 0])]
    results += [tf.reshape(x, [-1, 6])]
    results += [tf.argmax(x, 1), tf.one_hot(ids - 1, 2), tf.gather(x, ids, axis=1), table.sparse_read(ids)]
    results += [tf.matmul(x, y, adjoint_b=True), tf.matmul(x[0], y[1], transpose_a=True), x[0] @ tf.exp(table)]
    rows = tf.tile(x[0], [100, 64])  # Enough to be multiplied in blocks.
    results += [tf.einsum("abc,cd->abd", x, table), tf.nn.bias_add(x, y[0, 0]), rows @ tf.transpose(rows[:8]) / 64]
    return results


def test_each_op_gives_what_tensorflow_gives():
    generator = np.random.default_rng(0)
    x, y = generator.normal(0, 4, (2, 2, 3, 4)).astype(np.float32)
    x[0, 0, :2] = y[0, 0, 0], 0.0
    ids, table = np.array([2, 0], np.int32), tf.Variable(generator.normal(size=(4, 2)), dtype=tf.float32)
    trace = tf.function(lambda *arrays: every_op(*arrays, table), autograph=False).get_concrete_function(x, y, ids)
    assert set(TRANSLATIONS) <= {op.type for op in trace.graph.get_operations()}
    program = NumPyProgram(trace)
    for found, expected in zip(program(program.read_weights(), [x, y, ids]), every_op(x, y, ids, table), strict=True):
        assert (found.dtype, found.shape) == (np.asarray(expected).dtype, np.shape(expected))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, variable: x + tf.random.normal([2]), "RandomStandardNormal"),
        (lambda x, variable: x + variable.assign_add(1.0), "AssignAddVariableOp"),
        (lambda x, variable: x + variable.assign(x[0]), "changes a variable"),
        (lambda x, variable: tf.cast(x, tf.bfloat16), "bfloat16"),
        (lambda x, variable: tf.cumsum(x), "Cumsum"),
        (lambda x, variable: tf.numpy_function(np.sin, [x], tf.float32), "PyFunc"),
    ],
)
def test_what_numpy_cannot_do_is_named(function, words):
    variable = tf.Variable(1.0)
    trace = tf.function(lambda x: [function(x, variable)], autograph=False).get_concrete_function(tf.ones(2))
    with pytest.raises(Untranslatable, match=words):
        NumPyProgram(trace)


NESTED = spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(-1, 1, (2,), np.float64), c=spaces.MultiBinary(2))
MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 3]), TORQUE])


class Summed(Wander):
    def step(self, action):
        self.left -= 1
        return self._show()[0], 0.0, self.left == 0, False, {}


CASES = {name: (name, lambda name=name: env_for(name), tricky, {}) for name in AGENTS if name not in ("GAIL", "AIRL")}
CASES |= {
    "default torso": ("DQN", lambda: Wander(NESTED), None, {"normalize_observations": True, "frame_stack": 2}),
    "masks": ("PPO", lambda: Wander(action_space=spaces.Discrete(4), masks="info"), None, {}),
    "mixed actions": ("PPO", lambda: Summed(action_space=MIXED), None, {}),
    "LSTM": ("DQN", Wander, recurrent, {}),
    "GRU": ("PPO", Wander, lambda: layers.GRU(3, dropout=0.2), {"sequence_length": 4}),
    "Embedding": ("DQN", lambda: Wander(spaces.Discrete(9)), lambda: layers.Embedding(9, 3), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_ways_of_acting_agree(case):
    if case == "default torso" and not _keras_compat.KERAS_3:
        pytest.skip("Keras 2's layer normalisation acts in TensorFlow")
    name, make_env, torso, settings = CASES[case]
    quiet = {"epsilon": 0.0} if "QN" in name else {"warmup_steps": 0} if name in ("SAC", "TD3") else {}
    played = []
    for act_with in ("numpy", "tensorflow"):
        agent = small(name, make_env(), torso=torso, settings=settings | quiet | {"act_with": act_with})
        generator = np.random.default_rng(0)
        for weight in (weight for network in agent.networks.values() for weight in network.trainable_weights):
            weight.assign(generator.normal(size=weight.shape).astype(np.float32) / 2)
        collector = rlphase.parts.Collector(gym.vector.SyncVectorEnv([make_env] * 2), agent.actor, generator)
        steps = collector.collect(16)
        greedy = agent.act(make_env().reset(seed=0)[0])
        played.append(tf.nest.flatten([steps.actions, steps.next_states, greedy]))
    for in_numpy, in_tensorflow in zip(*played, strict=True):
        np.testing.assert_allclose(in_numpy, in_tensorflow, atol=1e-5)


def favouring(agent, action):
    """Changes the head's bias inside a compiled function, where no Python code can see it."""
    bias = agent.networks["online"].trainable_weights[-1]
    tf.function(lambda: bias.assign(1e3 * tf.one_hot(action, 2)), autograph=False)()


class Noting(gym.Wrapper):
    def __init__(self):
        super().__init__(Wander())
        self.actions = []

    def step(self, action):
        self.actions.append(int(action))
        return super().step(action)


@pytest.mark.parametrize("act_with", ["numpy", "tensorflow"])
def test_it_never_acts_on_stale_weights(act_with, tmp_path):
    settings = {"epsilon": 0.0, "dueling": False, "act_with": act_with}
    agent, env = small("DQN", mode="graph", torso=lambda: layers.Dense(2), settings=settings), Noting()
    favouring(agent, 1)
    agent.save(tmp_path / "one.ckpt")
    agent.train(env, 16, log_every=4, callbacks=[lambda agent, row: favouring(agent, row["steps"] // 4 % 2)])
    favouring(agent, 1)
    agent.train(env, 2)
    assert env.actions == [1] * 8 + [0] * 4 + [1] * 4 + [1] * 2
    favouring(agent, 0)
    assert agent.act(np.ones(3))[0] == 0
    agent.restore(tmp_path / "one.ckpt")
    assert agent.act(np.ones(3))[0] == 1


def test_a_loop_that_changes_weights_after_an_update_acts_on_them():
    class Meddling(rlphase.DQN):
        def train_loop(self, collector):
            for transitions in collector:
                self.record(transitions)
                self.update()
                favouring(self, self.steps % 2)

    env = Noting()
    config = rlphase.DQNConfig(epsilon=0.0, dueling=False, warmup_steps=0, train_every=1, compile="graph")
    Meddling(env.observation_space, env.action_space, torso=list, config=config).train(env, 6, progress=False)
    assert env.actions[1:] == [1, 0, 1, 0, 1]


@pytest.mark.parametrize("act_with", ["numpy", "tensorflow"])
def test_two_calls_and_a_resume_equal_one_call(act_with, tmp_path):
    def make():
        return small("SAC", mode="graph", torso=lambda: layers.Dense(4), settings={"act_with": act_with})

    whole, first, resumed = make(), make(), make()
    whole.train(env_for("SAC"), 24, progress=False)
    first.train(env := env_for("SAC"), 16, run_dir=tmp_path, progress=False)
    first.train(env, 8, progress=False)
    resumed.train(env_for("SAC"), 24, run_dir=tmp_path, resume=True, progress=False)
    assert identical(agent_values(whole), agent_values(first))
    assert identical(agent_values(whole), agent_values(resumed))


def cumulative():
    return [layers.Dense(2), layers.Activation(lambda x: tf.cumsum(x, axis=1))]


@pytest.mark.parametrize(
    ("torso", "settings", "words"),
    [
        (tricky, {}, "Acts with NumPy."),
        (tricky, {"phases": Phases(act=EXPLORE)}, "Explores with TensorFlow, since .*. Acts greedily with NumPy."),
        (cumulative, {}, "Acts with TensorFlow, since NumPy cannot run the op Cumsum."),
        (lambda: keras.Sequential([layers.Dense(600), layers.Dense(600)]), {}, "since the network is large"),
        (tricky, {"compile": "eager"}, 'since compile is "eager"'),
    ],
)
def test_the_summary_says_how_it_acts(torso, settings, words, capsys):
    small("DQN", mode="auto", torso=torso, settings=settings).summary()
    assert re.search(words, capsys.readouterr().out)


def test_numpy_by_force_names_what_it_cannot_run():
    with pytest.raises(ValueError, match='Cumsum. Set act_with="auto"'):
        small("DQN", torso=cumulative, settings={"act_with": "numpy"}).act(np.ones(3))
    with pytest.raises(ValueError, match="act_with must be one of"):
        rlphase.DQNConfig(act_with="litert")
