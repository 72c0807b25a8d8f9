"""An agent does not depend on TensorFlow's private names, and keeps to its device and to TensorFlow's switches.

What must be set before TensorFlow or rlphase starts is tested in a new process.
"""

import numpy as np
import pytest
import tensorflow as tf

from rlphase import _tf_internals
from rlphase._compiled import Compiler
from tests.kit import Wander, agent_values, env_for, identical, layers, python, small, values

pytestmark = pytest.mark.keras2

WITHOUT_PRIVATE_NAMES = """
import pkgutil, sys, warnings
import numpy as np
import tensorflow

def renamed(name):
    raise ImportError(name)

pkgutil.resolve_name, resolve_name = renamed, pkgutil.resolve_name
from rlphase import _tf_internals
pkgutil.resolve_name = resolve_name

from tests.test_tf_internals import trained_weights
with warnings.catch_warnings(record=True) as caught:
    np.savez(sys.argv[1], *trained_weights())
assert not _tf_internals.write_methods()
print(sum("fast calls do not work" in str(each.message) for each in caught))
"""

ON_A_SECOND_DEVICE = """
import warnings
import numpy as np
import tensorflow as tf
import rlphase
from tests.kit import Wander, layers, small

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
warnings.filterwarnings("error", "XLA cannot")
with tf.device("/CPU:1"):
    agent = small("DQN", mode="auto", torso=lambda: layers.Dense(2))
agent.train(Wander(), 12, progress=False)
with tf.device("/CPU:0"):
    agent.train(Wander(), 4, progress=False)
demonstrations = rlphase.Demonstrations.record(lambda _: 0, Wander(), 2, seed=0)
rlphase.clone_behavior(agent, demonstrations, updates=1, progress=False)
print(*{variable.device[-5:] for group in agent.registry.all_variables().values() for variable in group})

def elsewhere():
    with tf.device("/CPU:1"):
        layer = layers.Dense(2)
        layer.build((None, 3))
    return layer

print(small("DQN", mode="auto", torso=elsewhere).act(np.ones(3))[0] in (0, 1))
"""


def trained_weights():
    """The variables of an agent that acts in NumPy and learns under XLA, with layers whose writes have to be undone."""

    def torso():
        return [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.2)]

    agent = small("DQN", mode="xla", torso=torso, settings={"epsilon": 0.2})
    agent.train(Wander(), 24, progress=False)
    return agent_values(agent)


@pytest.mark.lowest
def test_this_tensorflow_has_the_private_names():
    inside = tf.function(lambda: _tf_internals.inside_xla(), jit_compile=True)
    assert inside()
    assert _tf_internals.has_fast_calls()
    assert _tf_internals.write_methods()


def test_an_agent_learns_the_same_without_the_private_names(tmp_path):
    assert python("-c", WITHOUT_PRIVATE_NAMES, tmp_path / "weights.npz") == "1\n"
    with np.load(tmp_path / "weights.npz") as public:
        for found, expected in zip(public.values(), trained_weights(), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("changed", [lambda name: None, lambda *arguments: []], ids=["signature", "behaviour"])
def test_a_private_function_that_has_changed_is_not_used(changed, monkeypatch):
    monkeypatch.setattr(_tf_internals, "_quick_execute", changed)
    _tf_internals.has_fast_calls.cache_clear()
    try:
        with pytest.warns(UserWarning, match="uses public ones"):
            assert Compiler("graph").run(lambda x: [x + 1], np.array([1.0]))[0].tolist() == [2.0]
    finally:
        _tf_internals.has_fast_calls.cache_clear()


def test_an_agent_keeps_the_device_that_it_was_built_on():
    assert python("-c", ON_A_SECOND_DEVICE).split() == ["CPU:1", "True"]


def test_the_paths_follow_the_agents_device_and_not_the_visible_ones(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [tf.config.LogicalDevice("GPU:0", "GPU")])
    with tf.device("/CPU:0"):
        agent = small("DQN", mode="auto", torso=list)
    assert agent.actor.why_tensorflow(explore=False) is None
    monkeypatch.setattr(_tf_internals, "current_device", lambda: "/device:GPU:0")
    assert small("DQN", mode="auto", torso=list).actor.why_tensorflow(explore=False) == "the weights are on a GPU"


def test_run_functions_eagerly_is_obeyed_while_it_is_set():
    modes = []

    def noting(x):
        modes.append(tf.executing_eagerly())
        return x

    agent = small("DQN", mode="graph", torso=lambda: layers.Activation(noting))
    agent.train(Wander(), 12, progress=False)
    before = values(agent.networks["online"].weights)
    tf.config.run_functions_eagerly(True)
    try:
        for run in (lambda: agent.act(np.ones(3)), lambda: agent.train(Wander(), 4, progress=False)):
            modes.clear()
            run()
            assert modes
            assert all(modes)
    finally:
        tf.config.run_functions_eagerly(False)
    assert not identical(before, values(agent.networks["online"].weights))
    modes.clear()
    agent.train(Wander(), 4, progress=False)
    assert not any(modes)


@pytest.mark.parametrize("name", ["DQN", "PPO", "TD3"])
def test_a_healthy_agent_passes_tensorflows_check_of_numerics(name):
    tf.debugging.enable_check_numerics()
    try:
        env = env_for(name)
        agent = small(name, env, mode="graph", torso=list)
        agent.train(env, 20, progress=False)
    finally:
        tf.debugging.disable_check_numerics()
    assert agent.updates


def test_a_compiled_call_finds_its_arrays_and_constants_in_any_nest():
    def digits(nest, last):
        return [1000 * nest["a"] + 100 * nest["b"][0] + 10 * nest["b"][1]["c"] + last]

    compiler = Compiler("graph")
    one, two, three = map(np.array, (1, 2, 3))
    assert compiler.run(digits, {"b": [two, {"c": three}], "a": one}, 4) == [1234]
    assert compiler.run(digits, {"a": three, "b": [one, {"c": two}]}, 4) == [3124]
    assert compiler.run(digits, {"a": one, "b": [5, {"c": three}]}, 6) == [1536]
    assert compiler.run(digits, {"a": one, "b": [7, {"c": three}]}, 6) == [1736]
