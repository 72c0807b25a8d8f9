import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL
from tests.kit import TORQUE, TWO, VECTOR, Wander, layers, recurrent, small, tricky

pytestmark = pytest.mark.keras2


class AlwaysNoisy(layers.Layer):
    def call(self, inputs):
        return inputs + tf.random.normal(tf.shape(inputs))


class Centring(layers.Layer):
    def call(self, inputs):
        return inputs - tf.reduce_mean(inputs, axis=0)


class Tallying(layers.Layer):
    def build(self, shape):
        self.tally = self.add_weight(name="tally", shape=(), initializer="zeros", trainable=False)

    def call(self, inputs):
        self.tally.assign_add(1.0)
        return inputs


class Unused(layers.Layer):
    def build(self, shape):
        self.spare = self.add_weight(name="spare", shape=())

    def call(self, inputs):
        return inputs


class Raw(rlphase.Network):
    def __init__(self):
        super().__init__()
        self.scale = tf.Variable(2.0, name="raw_scale")

    def call(self, inputs, state, *, phase):
        return inputs * self.scale, state


@pytest.mark.parametrize("factory", [tricky, recurrent, lambda: rlphase.networks.NoisyDense(3)])
def test_sound_networks_pass(factory):
    assert rlphase.audit(factory, VECTOR).problems == ()
    assert rlphase.audit(factory, VECTOR, TORQUE).ok


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (AlwaysNoisy, "random in EVAL"),
        (Centring, "depend on each other"),
        (Tallying, "writes to"),
        (Unused, "no gradient"),
    ],
)
def test_each_problem_names_its_layer(layer, words):
    report = rlphase.audit(lambda: keras.Sequential([layers.Dense(4), layer(name="culprit"), layers.Dense(2)]), VECTOR)
    assert not report.ok
    assert "'culprit'" in report.problems[0] and words in report.problems[0]


def test_a_layer_whose_shape_depends_on_the_phase_is_named():
    class CropsInTraining(layers.Layer):
        def call(self, inputs, training=False):
            return inputs[:, :2] if training else inputs

    report = rlphase.audit(lambda: [layers.Dense(4), CropsInTraining(name="culprit"), layers.Dense(2)], VECTOR)
    assert "'culprit'" in report.problems[0] and "(2,) in TRAIN and (4,) in EVAL" in report.problems[0]


def test_agents_refuse_what_trains_wrongly_and_warn_of_the_rest():
    with pytest.raises(ValueError, match="random in EVAL"):
        small("DQN", torso=AlwaysNoisy)
    with pytest.warns(UserWarning, match="no gradient"):
        small("DQN", torso=Unused)


def test_a_raw_variable_is_trained_or_refused():
    if rlphase._keras_compat.KERAS_3:
        with pytest.raises(ValueError, match="raw_scale.*add_weight"):
            small("DQN", torso=Raw)
    else:
        agent = small("DQN", torso=Raw)
        agent.train(Wander(), 20, progress=False)
        assert agent.networks["online"].weights[0].numpy() != 2.0


def test_factories_must_make_new_networks_of_the_right_kind():
    shared = layers.Dense(2, name="shared")
    with pytest.raises(ValueError, match="share the variable.*kernel"):
        small("DQN", torso=lambda: [shared])
    with pytest.raises(TypeError, match="torso=lambda"):
        small("DQN", torso=tricky())
    with pytest.raises(ValueError, match=r"\[B, 2\].*\[B, 5\]"):
        rlphase.DQN(VECTOR, TWO, network=lambda: layers.Dense(5))
    with pytest.raises(ValueError, match="alternatives"):
        rlphase.DQN(VECTOR, TWO, network=tricky, torso=tricky)
    with pytest.raises(ValueError, match="logits.*sigmoid"):
        small("GAIL", torso=None, network=lambda: [layers.Dense(1, activation="sigmoid"), layers.Flatten()])


class NoConfig(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.norm, self.dense = layers.BatchNormalization(momentum=0.5), layers.Dense(units)

    def call(self, inputs):
        return self.dense(self.norm(inputs))


def nested_functional():
    inner, outer = keras.Input((3,)), keras.Input((3,))
    block = keras.Model(inner, layers.BatchNormalization(momentum=0.5)(inner))
    return keras.Model(outer, layers.Dense(2)(block(outer)))


@pytest.mark.parametrize("network", [lambda: NoConfig(2), nested_functional])
def test_targets_agree_with_online_after_a_sync_statistics_included(network):
    agent = small("DQN", torso=None, network=network, settings={"target_sync_every": 2})
    inputs = np.random.default_rng(0).normal(10, 1, (17, 3)).astype(np.float32)

    def agree():
        return np.array_equal(*(agent.networks[name](inputs, phase=EVAL)[0] for name in ("online", "target")))

    agreement = []
    for before, after in itertools.pairwise(inputs):
        agent.observe(before, 0, 1.0, after, terminated=False)
        if agent.update():
            agreement.append(agree())
    assert agreement == [False, True]
    assert agent.networks["target"].non_trainable_weights[0].numpy().min() > 5


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_shared_torso_is_noisy_only_if_it_has_dropout(rate, recwarn):
    small("PPO", torso=None, shared_torso=lambda: [layers.Dense(8), layers.Dropout(rate)])
    assert any("Dropout and noise in the actor" in str(each.message) for each in recwarn) == bool(rate)
