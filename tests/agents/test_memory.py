"""SAC, TD3 and XQC with networks that have state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL
from rlphase.buffers._minibatch import UpdateContext
from tests.kit import TORQUE, VECTOR, Wander, agent_values, identical, layers, small

SEQUENCES = {"sequence_length": 4, "burn_in": 2, "n_step": 3, "policy_delay": 1, "warmup_steps": 16}
every_agent = pytest.mark.parametrize("name", ["SAC", "TD3", "XQC"])


def gru():
    return layers.GRU(3)


def with_memory(name, env=None, *, torso=gru, settings=None, **arguments):
    blocks = {"critic_width": 4, "actor_width": 4} if name == "XQC" else {}
    return small(name, env, torso=torso, settings=SEQUENCES | blocks | (settings or {}), **arguments)


def filled(name, **settings):
    """An agent that has not learned, so that all stored states are those of its present weights."""
    agent = with_memory(name, settings={"warmup_steps": 1000, "batch_size": 64} | settings)
    with pytest.warns(UserWarning, match="without a single update"):
        agent.train(Wander(action_space=TORQUE), 40, progress=False)
    return agent


@pytest.mark.keras2
@pytest.mark.parametrize("burn_in", [0, 2])
def test_a_critic_values_each_action_from_the_state_that_its_episode_led_to(burn_in):
    agent = filled("SAC", burn_in=burn_in)
    critic = agent.networks["critic_1"]
    sample = agent.buffer.sample(np.random.default_rng(0), 0)
    batch = sample.unpack(
        tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), sample.arrays), UpdateContext()
    )
    # Each observation is unique, so it tells the state before it: here from the start of its episode, step by step.
    states = {}
    columns = agent.buffer.contents()["columns"]
    state = None
    for observation, acted in zip(columns["observation_0"], columns["acted"]):
        states[observation.tobytes()] = state
        state = critic((observation[None], np.zeros((1, 1))), state, phase=EVAL)[1] if acted else None

    def expected(observations, actions):
        pairs = zip(observations.numpy(), actions)
        return np.array([critic((o[None], a[None]), states[o.tobytes()], phase=EVAL)[0][0] for o, a in pairs])

    actions, next_actions = np.random.default_rng(1).uniform(-1, 1, (2, 64, 1)).astype(np.float32)
    now = expected(batch.observations, actions)
    following = expected(batch.next_observations, next_actions)
    assert batch.forward(critic, actions, phase=EVAL).numpy() == pytest.approx(now, abs=1e-5)
    target = agent.networks["target_critic_1"]
    assert batch.forward_next(target, next_actions, phase=EVAL).numpy() == pytest.approx(following, abs=1e-5)
    joined = batch.with_next().forward(critic, np.concatenate([actions, next_actions]), phase=EVAL)
    assert joined.numpy() == pytest.approx(np.concatenate([now, following]), abs=1e-5)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_padding_counts_in_no_loss_and_no_metric(name):
    results = []
    for junk in (0.0, 0.9):
        agent = filled(name, prioritized=True)
        sample = agent.buffer.sample(np.random.default_rng(0), 0)
        padding = ~sample.arrays.windows.acted
        assert padding.any()
        for array in (sample.arrays.actions, sample.arrays.rewards, sample.arrays.noise):
            array[padding] = junk
        agent.buffer.sample = lambda *_, agent=agent, sample=sample: agent.buffer.load({"updates_due": 0}) or sample
        agent.buffer.load({"updates_due": 1})
        results.append((agent.update(), agent_values(agent), agent.buffer.contents()["priorities"]))
    np.testing.assert_equal(*results)


@every_agent
def test_a_run_with_memory_resumes_exactly(name, tmp_path):
    def agent():
        return with_memory(name, settings={"prioritized": True, "frame_stack": 2})

    whole = agent()
    whole.train(Wander(action_space=TORQUE), 24, progress=False)
    agent().train(Wander(action_space=TORQUE), 20, progress=False, run_dir=tmp_path)
    resumed = rlphase.load(tmp_path)
    resumed.train(Wander(action_space=TORQUE), 24, progress=False, run_dir=tmp_path, resume=True)
    assert whole.updates == 2 and identical(agent_values(resumed), agent_values(whole))


def test_predict_uses_the_critics_state_and_an_export_needs_only_the_actors(tmp_path):
    agent = with_memory("SAC")
    agent.export(tmp_path / "policy")
    exported = tf.saved_model.load(str(tmp_path / "policy"))
    own_state = exported.initial_state(1)
    assert len(tf.nest.flatten(own_state)) == 1
    state = None
    critics = {agent.networks[name]: None for name in ("critic_1", "critic_2")}
    for observation in np.random.default_rng(0).normal(size=(3, 1, 3)).astype(np.float32):
        outputs, state = agent.predict(observation, state, phase=EVAL)
        action, own_state = exported.act(observation, own_state)
        assert action.numpy() == pytest.approx(outputs["actions"], abs=1e-6)
        q_values = []
        for critic, before in critics.items():
            value, critics[critic] = critic((observation, np.tanh(outputs["mean"])), before, phase=EVAL)
            q_values.append(float(value[0, 0]))
        assert outputs["q_values"] == pytest.approx([min(q_values)], abs=1e-6)


def explicit_state():
    observation, state = keras.Input((3,)), keras.Input((2,))
    outputs = layers.GRU(2, return_state=True)(layers.Reshape((1, 3))(observation), initial_state=state)
    return keras.Model([observation, state], list(outputs))


@pytest.mark.parametrize(
    ("space", "arguments"),
    [
        (VECTOR, {"torso": None, "actor_torso": gru}),
        (VECTOR, {"torso": None, "critic_torso": explicit_state, "settings": {"joined_pass": True}}),
        (spaces.Discrete(5), {"torso": lambda: [layers.Embedding(5, 2), layers.LSTM(2)]}),
        (spaces.Dict(a=VECTOR, b=spaces.Discrete(2)), {"torso": lambda: [rlphase.networks.MLP((2,)), gru()]}),
    ],
)
def test_memory_in_either_network_and_on_any_observations(space, arguments):
    env = Wander(space, TORQUE)
    agent = with_memory("SAC", env, **arguments)
    assert np.isfinite(agent.train(env, 20, progress=False)[-1]["actor_loss"])


def test_an_rnn_over_a_window_of_a_critics_inputs_is_no_memory():
    def windowed():
        return keras.Sequential([keras.Input((4,)), layers.Reshape((2, 2)), gru()])

    assert not with_memory("TD3", torso=None, critic_torso=windowed).policy.recurrent


def test_memory_learns_from_demonstrations():
    agent = with_memory("TD3")
    demonstrations = rlphase.Demonstrations.record(lambda _: np.float32([0.5]), Wander(action_space=TORQUE), 4, seed=0)
    assert np.isfinite(rlphase.clone_behavior(agent, demonstrations, updates=1, progress=False)[-1]["loss"])
    assert np.isfinite(agent.train_offline(demonstrations, 1, progress=False)[-1]["actor_loss"])
