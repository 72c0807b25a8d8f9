"""Acting in NumPy gives what TensorFlow gives, on the weights as they are now."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from tensorflow.python import pywrap_tfe

import rlphase
from rlphase import EXPLORE, Phases, _keras_compat
from rlphase._numpy import NumPyProgram
from rlphase.acting import _weight_cache
from tests.kit import AGENTS, TORQUE, Wander, agent_values, env_for, identical, layers, recurrent, small, tricky

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")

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
@pytest.mark.lowest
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


@pytest.mark.parametrize("way", ["assign", "raw op", "compiled", "thread"])
@pytest.mark.lowest
def test_weights_that_change_between_the_steps_of_one_batch_are_used(way):
    agent = small("DQN", mode="graph", torso=list, settings={"epsilon": 0.0, "dueling": False, "act_with": "numpy"})
    bias = _keras_compat.raw(agent.networks["online"].trainable_weights[-1])
    biases = [tf.constant([1e3, 0.0]), tf.constant([0.0, 1e3])]
    write = {
        "assign": bias.assign,
        "raw op": lambda value: tf.raw_ops.AssignVariableOp(resource=bias.handle, value=value),
        "compiled": tf.function(bias.assign, autograph=False),
        "thread": lambda value: ThreadPoolExecutor(1).submit(bias.assign, value).result(),
    }[way]

    class Switching(Noting):
        def step(self, action):
            write(biases[len(self.actions) % 2])
            return super().step(action)

    env = Switching()
    write(biases[1])
    rlphase.parts.Collector(env, agent.actor, np.random.default_rng(0)).collect(6)
    assert env.actions == [1, 0, 1, 0, 1, 0]
    assert inspect.isbuiltin(pywrap_tfe.TFE_Py_Execute), "TensorFlow is left as it was found"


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


def test_the_choice_counts_arithmetic_and_not_weights():
    def reason(space, torso):
        return small("DQN", Wander(space), mode="auto", torso=torso).actor.why_tensorflow(explore=False)

    assert reason(spaces.Discrete(50_000), lambda: layers.Embedding(50_000, 8)) is None
    assert reason(spaces.Box(-1, 1, (256, 32)), lambda: layers.Dense(64)) == "the network is large"


def test_numpy_by_force_names_what_it_cannot_run():
    with pytest.raises(ValueError, match='Cumsum. Set act_with="auto"'):
        small("DQN", torso=cumulative, settings={"act_with": "numpy"}).act(np.ones(3))
    with pytest.raises(ValueError, match="act_with must be one of"):
        rlphase.DQNConfig(act_with="litert")


@pytest.mark.parametrize("meddles", [False, True])
def test_the_weights_that_an_update_gives_act_as_those_that_are_read(meddles, monkeypatch):
    """Each step has an update with a large rate. A loop that meddles also writes a weight after it."""

    def actions_and_readings():
        settings = {"epsilon": 0.0, "dueling": False, "train_every": 1, "updates_per_train": 1, "warmup_steps": 4}
        agent = small("DQN", mode="graph", torso=list, settings=settings, optimizer=rlphase.optimizers.Adam(0.5))
        bias = agent.networks["online"].trainable_weights[-1]

        def train_loop(collector):
            for transitions in collector:
                agent.record(transitions)
                agent.update()
                if meddles:
                    bias.assign([1e3, 0.0] if agent.steps % 2 else [0.0, 1e3])

        agent.train_loop = train_loop
        env = Noting()
        readings.clear()
        agent.train(env, 40)
        return env.actions, sum(readings)

    readings = []
    read_weights = NumPyProgram.read_weights
    monkeypatch.setattr(
        NumPyProgram,
        "read_weights",
        lambda self, known=None: readings.append(known is None) or read_weights(self, known),
    )
    actions, count = actions_and_readings()
    monkeypatch.setattr(_weight_cache, "_MOST_ENTRIES_FROM_AN_UPDATE", 0)
    expected_actions, usual_count = actions_and_readings()
    assert actions == expected_actions and set(actions[5:]) == {0, 1}
    assert count == usual_count if meddles else count < usual_count / 4
