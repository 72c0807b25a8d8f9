"""Models as people write them: each works in an agent, or is refused with the fix."""

import random
import sys
import threading
import time
import types

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, EXPLORE, TRAIN, as_network
from rlphase import optimizers as o
from rlphase.networks import NestMap, unwrap
from tests.kit import TWO, VECTOR, Wander, agent_values, compiled, identical, layers, small, values
from tests.networks.models import Doubling, Through, TracedCall, X, built

pytestmark = pytest.mark.keras2

SEQUENCES = np.random.default_rng(1).normal(size=(4, 5, 3)).astype(np.float32)
WINDOW = gym.spaces.Box(-1, 1, (5, 3))


def dqn(space=VECTOR, *, seed=0, mode="eager", **factories):
    config = rlphase.DQNConfig(
        batch_size=4, warmup_steps=8, train_every=4, updates_per_train=1, sequence_length=2, burn_in=0,
        target_sync_every=1, compile=mode,
    )  # fmt: skip
    return rlphase.DQN(space, TWO, config=config, seed=seed, **factories)


def trained(agent, steps=16):
    agent.train(Wander(agent.observation_space), steps, progress=False)
    assert agent.updates
    return agent


def weights(agent, name="online"):
    return values(agent.networks[name].weights)


def test_hidden_layers_are_trained_synchronised_and_saved(tmp_path):
    def torso():
        dense, dropout = layers.Dense(4, name="hidden"), layers.Dropout(0.5)
        return TracedCall(Through(lambda x: dropout(dense(x))))

    agent, other = dqn(torso=torso, mode="xla"), dqn(torso=torso, seed=1)
    kernel = unwrap(agent.networks["online"], name="hidden").kernel
    start = kernel.numpy()
    trained(agent).save(tmp_path / "agent")
    assert not np.array_equal(kernel.numpy(), start)
    assert identical(weights(agent), weights(agent, "target"))
    other.restore(tmp_path / "agent")
    assert np.array_equal(*(each.networks["online"](X, phase=EXPLORE)[0] for each in (agent, other)))


def test_a_hidden_layer_that_runs_in_training_alone_is_found_in_the_target_too():
    def torso():
        dense = built(layers.Dense(3))
        return layers.Lambda(lambda x, training=False: dense(x) if training else x)

    agent = dqn(torso=torso)
    assert len(weights(agent)) == len(weights(agent, "target")) == 4


def test_a_frozen_global_may_be_shared_but_one_that_learns_may_not():
    dense = built(layers.Dense(4))
    with pytest.raises(ValueError, match="share the variable.*inside the factory"):
        dqn(torso=lambda: Through(dense))
    dense.trainable = False
    assert len(weights(dqn(torso=lambda: Through(dense)))) == 2  # Those of the head


def test_a_hidden_frozen_layer_with_random_weights_is_copied_to_the_target():
    agent = dqn(torso=lambda: Through(layers.Dense(4, trainable=False)))
    assert np.array_equal(*(agent.networks[name](X, phase=EVAL)[0] for name in ("online", "target")))


def test_a_layer_made_in_every_call_is_refused_unless_nothing_is_lost():
    for make in (lambda: layers.Dropout(0.5, name="culprit"), lambda: layers.Dense(2, name="culprit")):
        report = rlphase.audit(lambda make=make: Through(lambda x: make()(x)), VECTOR)
        assert "'culprit'" in report.problems[0] and "Create it once" in report.problems[0]
    assert rlphase.audit(lambda: Through(lambda x: layers.Dropout(0.0)(layers.Flatten()(x))), VECTOR).ok


def test_a_concrete_function_is_refused_or_warned_of():
    def frozen(layer, tracked):
        return Through(tf.function(lambda x: layer(x)).get_concrete_function(tf.TensorSpec((None, 3))), tracked)

    dropout = layers.Dropout(0.5, name="culprit")
    with pytest.raises(ValueError, match="'culprit'.*get_concrete_function"):
        dqn(torso=lambda: frozen(dropout, dropout))
    with pytest.warns(UserWarning, match="keeps the mode that it was traced in"):
        dqn(torso=lambda: frozen(dropout, None))


def test_keywords_get_the_flag_unless_they_go_to_code_that_takes_none():
    class Reading(layers.Layer):
        def call(self, inputs, **kwargs):
            return inputs + float(bool(kwargs.get("training")))

    class Passing(layers.Dropout):
        def call(self, *args, **kwargs):
            return super().call(*args, **kwargs)

    class Activating(layers.Layer):
        def call(self, inputs, **kwargs):
            return tf.nn.relu(inputs, **kwargs)

    reading, passing = as_network(Reading()), as_network(Passing(0.5))
    assert [float(reading(X * 0, phase=phase)[0][0, 0]) for phase in (TRAIN, EVAL, EXPLORE)] == [1, 0, 0]
    assert [passing(X, phase=phase)[0].numpy().all() for phase in (TRAIN, EVAL, EXPLORE)] == [False, True, False]
    if rlphase._keras_compat.KERAS_3:  # Keras 2 itself passes the flag.
        assert np.array_equal(as_network(Activating())(X, phase=TRAIN)[0], np.maximum(X, 0))


def test_a_pass_leaves_keras_and_tensorflow_as_it_found_them():
    kinds = (layers.Layer, type(tf.function(print)), type(tf.Variable(0)))
    before = [dict(vars(kind)) for kind in kinds]
    network = as_network([layers.BatchNormalization(), Through(lambda x: x + 1 / (len(x) - 1))])
    network(X, phase=TRAIN.probe())
    with pytest.raises(ZeroDivisionError):
        network(X[:1], phase=TRAIN.probe())
    assert [dict(vars(kind)) for kind in kinds] == before


class Shifted(layers.LSTM):
    def call(self, inputs):
        return super().call(inputs + 1)[0] - 1


class StartingAtOne(layers.GRU):
    def get_initial_state(self, *args, **kwargs):
        return [state + 1 for state in super().get_initial_state(*args, **kwargs)]


@pytest.mark.parametrize(
    "make",
    [lambda: Doubling(2, return_sequences=True), lambda: Shifted(2, return_state=True), lambda: StartingAtOne(2)],
)
def test_a_subclassed_rnn_unrolls_as_keras_runs_it(make):
    layer = make()
    outputs, _ = as_network([layer]).unroll(SEQUENCES, phase=EVAL)
    np.testing.assert_allclose(outputs if layer.return_sequences else outputs[:, -1], layer(SEQUENCES), atol=1e-5)


def test_a_subclassed_rnn_that_looks_across_time_is_refused():
    class Pooling(layers.GRU):
        def call(self, inputs):
            return tf.reduce_mean(super().call(inputs), axis=1)

    with pytest.raises(ValueError, match="'culprit' gives other outputs.*Subclass rlphase.Network"):
        dqn(torso=lambda: [Pooling(2, return_sequences=True, name="culprit")])


def explicit_lstm():
    inputs, state = keras.Input((None, 3)), [keras.Input((2,)), keras.Input((2,))]
    outputs, *next_state = layers.LSTM(2, return_sequences=True, return_state=True)(inputs, initial_state=state)
    return keras.Model([inputs, *state], [layers.Dense(4)(outputs), *next_state])


def test_explicit_state_is_carried_and_reset():
    model, zeros = explicit_lstm(), np.zeros((4, 2), np.float32)
    outputs, state = as_network(model).unroll(SEQUENCES, resets=np.tile([0, 0, 1, 0, 0], (4, 1)), phase=EVAL)
    first, (second, *last) = model([SEQUENCES[:, :2], zeros, zeros])[0], model([SEQUENCES[:, 2:], zeros, zeros])
    np.testing.assert_allclose(outputs, np.concatenate([first, second], axis=1), atol=1e-5)
    np.testing.assert_allclose(state, last, atol=1e-5)


@pytest.mark.filterwarnings("error:XLA cannot compile")
def test_an_agent_trains_a_model_with_explicit_state_under_xla():
    agent = dqn(torso=explicit_lstm, mode="xla")
    start = weights(agent)
    assert not any(np.array_equal(old, new) for old, new in zip(start, weights(trained(agent))))


def functional_window():
    inputs = keras.Input((5, 3))
    return keras.Model(inputs, layers.LSTM(2)(inputs))


@pytest.mark.parametrize(
    "make",
    [
        functional_window,
        lambda: keras.Sequential([keras.Input((5, 3)), layers.Conv1D(2, 2), layers.GRU(2)]),
        lambda: keras.Sequential([keras.Input((5, 3)), layers.GRU(2, go_backwards=True)]),
        lambda: layers.Bidirectional(layers.GRU(2)),
    ],
)
def test_an_rnn_over_a_window_has_no_state(make):
    network = dqn(WINDOW, network=lambda: [make(), layers.Dense(2)]).networks["online"]
    (model, dense), (outputs, state) = unwrap(network), network(SEQUENCES, phase=EVAL)
    assert state == ()
    np.testing.assert_allclose(outputs, dense(model(SEQUENCES)), atol=1e-6)
    np.testing.assert_allclose(network.unroll(SEQUENCES[None], phase=EVAL)[0][0], outputs, atol=1e-6)


def test_a_sequential_model_that_makes_its_own_time_axis_has_state():
    network = as_network(keras.Sequential([keras.Input((3,)), layers.Reshape((1, 3)), layers.GRU(2)]))
    assert len(tf.nest.flatten(network(X, phase=EVAL)[1])) == 1


class Latch(layers.Layer):
    """Remembers whether it has been trained."""

    def build(self, shape):
        self.seen = self.add_weight(name="seen", shape=(), dtype="bool", initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.seen.assign(True)
        return inputs


def test_a_boolean_weight_has_deltas_and_is_shared_and_synchronised():
    local, shared = (as_network([Latch(), layers.Dense(1)]) for _ in range(2))
    local(X, phase=EVAL), shared(X, phase=EVAL)
    deltas = o.Global(o.Adam(), shared.weights).propose(local.weights, lambda _, phase: local(X, phase=phase)[0])
    assert [unwrap(network)[0].seen.numpy() for network in (local, shared)] == [False, True]
    o.apply_deltas(local.weights, deltas)
    assert unwrap(local)[0].seen.numpy()
    assert unwrap(trained(dqn(torso=Latch)).networks["target"]).seen.numpy()


@pytest.mark.skipif(rlphase._keras_compat.KERAS_3, reason="needs Addons")
def test_addons_weight_normalization_trains():
    import tensorflow_addons as tfa

    agent = dqn(torso=lambda: tfa.layers.WeightNormalization(layers.Dense(4)), mode="auto")
    scale = unwrap(agent.networks["online"]).g
    start = scale.numpy()
    trained(agent)
    assert not np.array_equal(scale.numpy(), start)
    assert np.array_equal(*(agent.networks[name](X, phase=EVAL)[0] for name in ("online", "target")))


def test_a_whole_network_may_end_in_half_precision():
    agent = trained(dqn(network=lambda: layers.Dense(2, dtype=keras.mixed_precision.Policy("mixed_float16"))))
    assert isinstance(unwrap(agent.networks["online"]), layers.Dense)


def test_threads_that_build_agents_each_get_their_own_seed():
    def torso():
        time.sleep(0.02)
        return layers.Dense(4)

    def build(seed):
        made[seed] = weights(dqn(torso=torso, seed=seed))

    made, state = {}, random.getstate()
    threads = [threading.Thread(target=build, args=(seed,)) for seed in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert random.getstate() == state
    assert all(identical(made[seed], weights(dqn(torso=torso, seed=seed))) for seed in made)


@pytest.mark.parametrize("phase", [TRAIN.probe(), EVAL], ids=repr)
def test_a_pass_keeps_what_another_thread_writes_meanwhile(phase):
    norm, dense, latch, writers = layers.BatchNormalization(), layers.Dense(2), Latch(), []

    def let_others_write(inputs):
        for writer in writers:
            writer.start()
            writer.join()
        return inputs

    network = as_network([norm, dense, latch, Through(let_others_write)])
    network(X, phase=EVAL)
    written = [norm.moving_mean, dense.bias] + [latch.seen] * (phase == EVAL)
    writers += [threading.Thread(target=each.assign, args=(tf.ones_like(each),)) for each in written]
    network(X, phase=phase)
    assert all(each.numpy().all() for each in written)


def test_a_probe_undoes_scatters_and_refuses_raw_writes(mode):
    class Writing(layers.Layer):
        def __init__(self, write):
            super().__init__(name="culprit")
            self.write, self.table = write, self.add_weight(name="table", shape=(2,), trainable=False)

        def call(self, inputs, training=False):
            if training:
                self.write(rlphase._keras_compat.raw(self.table))
            return inputs

    def raw_write(table):
        tf.raw_ops.AssignVariableOp(resource=table.handle, value=tf.ones(2))

    network = as_network(Writing(lambda table: table.scatter_nd_update([[0]], [7.0])))
    before = values(network.weights)
    compiled(lambda: network(X, phase=TRAIN.probe()), mode)()
    assert identical(values(network.weights), before)
    assert "'culprit' writes to" in str(rlphase.audit(lambda: Writing(raw_write), VECTOR))


def test_unwrap_gives_what_the_factory_made():
    made = []

    def keep(source):
        made.append(source)
        return source

    for make in (
        lambda: keras.Sequential([layers.Dense(2)]),
        lambda: [layers.Dense(2), layers.GRU(2)],
        lambda: rlphase.networks.MLP((2,)),
    ):
        assert unwrap(dqn(torso=lambda make=make: keep(make())).networks["online"]) is made[-2]
    model = keras.Sequential([layers.Dense(2), layers.GRU(2)], name="memory")
    assert unwrap(NestMap({"a": [model], "b": None}), name="memory") is model
    with pytest.raises(ValueError, match="0 layers named 'other'.*'memory'"):
        unwrap(as_network(model), name="other")


def test_a_trained_recurrent_model_can_be_saved_and_run_by_keras(tmp_path):
    def make():
        return keras.Sequential([keras.Input((None, 3)), layers.Dropout(0.1), layers.GRU(2)])

    network = trained(dqn(network=make)).networks["online"]
    unwrap(network).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(SEQUENCES), network.unroll(SEQUENCES, phase=EVAL)[0][:, -1], atol=1e-5)


def test_a_pretrained_model_keeps_its_frozen_layers(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.Dense(4), layers.Dense(4)])
    model.compile("adam", "mse")
    model.save(tmp_path / "pretrained.keras")

    def torso():
        loaded = keras.models.load_model(tmp_path / "pretrained.keras")
        for layer in loaded.layers[:2]:
            layer.trainable = False
        return loaded

    agent = trained(dqn(torso=torso))
    for network in agent.networks.values():
        pairs = zip(unwrap(network).layers, model.layers)
        assert [identical(new.get_weights(), old.get_weights()) for new, old in pairs] == [True, True, False]


def test_a_layer_of_the_legacy_package_is_refused_with_the_cause(monkeypatch):
    members = {"__module__": "tf_keras.src.layers", "__call__": lambda self, inputs: inputs, "name": "culprit"}
    legacy = type("Layer", (), members)
    monkeypatch.setitem(sys.modules, "tf_keras", types.SimpleNamespace(layers=types.SimpleNamespace(Layer=legacy)))
    with pytest.raises(TypeError, match="TF_USE_LEGACY_KERAS"):
        as_network(legacy())
    assert "'culprit' is from tf_keras" in str(rlphase.audit(lambda: Through(legacy()), VECTOR))


def test_keras_that_cannot_work_is_refused_at_import():
    for version, legacy, words in (("3.0.5", None, "3.7"), ("3.6.0", None, "3.7"), ("3.16.0", "1", "LEGACY_KERAS")):
        with pytest.raises(ImportError, match=words):
            rlphase._keras_compat.check_keras(version, legacy)
    for version, legacy in (("2.15.0", "1"), ("3.7.0", None), ("3.10.0.dev1", "0")):
        rlphase._keras_compat.check_keras(version, legacy)


def test_batch_renorm_renormalises_after_its_warm_up():
    layer = rlphase.networks.BatchRenorm(warmup=1, momentum=1.0, epsilon=1e-9)
    network, inputs = as_network(layer), np.array([[-1.0, 0.0], [3.0, 20.0]])
    np.testing.assert_allclose(network(inputs, phase=TRAIN)[0], [[-1, -1], [1, 1]], atol=1e-5)
    # The moving statistics stay at 0 and 1. The second column's deviation of 10 is cut to 3, and its mean to 5.
    np.testing.assert_allclose(network(inputs, phase=TRAIN)[0], [[-1, 2], [3, 8]], atol=1e-5)


@pytest.mark.keras2
def test_batch_renorm_moves_its_statistics_only_in_train_and_loads_from_a_file(tmp_path):
    agent = small("SAC", torso=lambda: rlphase.networks.BatchRenorm(momentum=0.5, epsilon=1e-9))
    network = as_network(rlphase.networks.unwrap(agent.networks["actor"]))
    inputs = np.repeat([[-1.0], [5.0]], 3, axis=1)
    for phase in (EVAL, TRAIN.probe(), TRAIN):
        network(inputs, phase=phase)
    # Half way from 0 and 1 to the batch's mean of 2 and variance of 9.
    np.testing.assert_allclose(network(inputs, phase=EVAL)[0], (inputs - 1) / np.sqrt(5), atol=1e-5)
    agent.save(tmp_path / "agent")
    assert identical(agent_values(rlphase.load(tmp_path / "agent")), agent_values(agent))
