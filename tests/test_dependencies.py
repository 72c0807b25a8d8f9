"""The main path through each dependency, short enough to run on its lowest version too."""

import numpy as np
import pytest
import tensorflow as tf

import rlphase
from tests.kit import agent_values, env_for, identical, layers, small

pytestmark = pytest.mark.lowest


def torso():
    return [layers.Dense(4, "tanh"), layers.BatchNormalization()]


@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_an_agent_learns_under_xla_and_loads_again(name, tmp_path):
    agent = small(name, mode="xla", torso=torso)
    agent.train(env_for(name), 16, progress=False)
    agent.save(tmp_path / "agent.ckpt")
    assert agent.updates > 0
    assert identical(agent_values(rlphase.load(tmp_path / "agent.ckpt")), agent_values(agent))


def with_tensorflow(path, observations):
    return tf.saved_model.load(path).signatures["serving_default"](observation=observations)["action"]


def with_litert(path, observations):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(path).get_signature_runner()(observation=observations)["action"]


def with_onnx(path, observations):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(["action"], {"observation": observations})[0]


@pytest.mark.parametrize(
    ("format", "module", "play"),
    [
        ("saved_model", "tensorflow", with_tensorflow),
        ("litert", "ai_edge_litert", with_litert),
        ("onnx", "onnxruntime", with_onnx),
    ],
)
def test_an_export_acts_as_the_agent(format, module, play, tmp_path):
    pytest.importorskip(module)
    agent = small("TD3", torso=lambda: layers.Dense(4))
    agent.export(tmp_path / "policy", format=format)
    observation = np.float32([0.5, -1.0, 2.0])
    np.testing.assert_allclose(play(str(tmp_path / "policy"), observation[None])[0], agent.act(observation)[0], 1e-5)
