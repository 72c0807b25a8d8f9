import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, EXPLORE, TRAIN, as_network
from rlphase.networks import MLP, NatureCNN, NestMap, NoisyDense
from tests.kit import (
    Recorder,
    StepCounter,
    compiled,
    everything,
    identical,
    keras_3_only,
    layers,
    recorded,
    spectral,
    tricky,
)
from tests.networks.models import Through

pytestmark = pytest.mark.keras2

X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
SEQUENCES = np.random.default_rng(1).normal(size=(4, 5, 3)).astype(np.float32)


def built(source, inputs=X):
    network = as_network(source)
    network(inputs, phase=EVAL)
    return network


def test_the_phase_is_required():
    with pytest.raises(TypeError, match="phase"):
        MLP()(X)
    with pytest.raises(TypeError, match="PhaseContext"):
        MLP()(X, phase=True)


def test_only_train_leaves_a_trace_and_a_probe_previews_it(mode):
    network = built(tricky())
    before = everything(network)
    run = {
        phase: compiled(lambda phase=phase: network(X, phase=phase)[0], mode) for phase in (EVAL, TRAIN.probe(), TRAIN)
    }
    assert np.array_equal(run[EVAL](), run[EVAL]())
    preview = run[TRAIN.probe()]()
    assert identical(everything(network), before)
    np.testing.assert_allclose(run[TRAIN](), preview, atol=1e-5)
    assert not identical(everything(network), before)
    assert not np.allclose(run[TRAIN](), preview)


@keras_3_only
def test_dropout_draws_keras_own_masks_in_every_mode(mode):
    network, plain = built(layers.SpatialDropout1D(0.3, seed=5), SEQUENCES), layers.SpatialDropout1D(0.3, seed=5)
    run = compiled(lambda: network(SEQUENCES, phase=TRAIN)[0], mode)
    for _ in range(2):
        np.testing.assert_allclose(run(), plain(SEQUENCES, training=True), rtol=1e-6)


def test_explore_has_noise_but_moving_statistics():
    network = built([layers.BatchNormalization(epsilon=1e-9), layers.Dropout(0.5)])
    first, second = (network(X + 10, phase=EXPLORE)[0].numpy() for _ in range(2))
    np.testing.assert_allclose(first[first != 0], 2 * (X + 10)[first != 0], rtol=1e-5)
    assert (first != second).any()
    assert not network.weights[2].numpy().any()


def test_a_probe_leaves_no_trace_even_as_the_first_call():
    network = as_network(layers.BatchNormalization())
    network(X + 10, phase=TRAIN.probe())
    assert not network.weights[2].numpy().any()


def test_the_phase_overrides_fixed_flags_only_inside_a_network():
    inputs = keras.Input((3,))
    inner = keras.Model(
        inputs, layers.BatchNormalization(epsilon=1e-9)(layers.Dropout(0.5)(inputs, training=True), training=False)
    )
    model = keras.Sequential([inner])
    network = built(model)
    np.testing.assert_allclose(network(X, phase=EVAL)[0], X, rtol=1e-5)
    network(X + 10, phase=TRAIN)
    assert network.weights[2].numpy().all()
    assert not any("call" in vars(layer) for layer in inner.layers)
    assert not np.array_equal(inner(X), inner(X))


def test_custom_layers_get_the_phase_or_its_training_flag():
    class Flagged(layers.Layer):
        def call(self, inputs, training=None):
            return inputs + float(bool(training))

    network = built(keras.Sequential([Recorder(), Flagged()]))
    recorded(network)
    assert [float(network(X * 0, phase=phase)[0][0, 0]) for phase in (TRAIN, EVAL, EXPLORE)] == [1, 0, 0]
    assert [phase for phase, _ in recorded(network)] == [TRAIN, EVAL, EXPLORE]


def test_a_layer_may_require_its_phase():
    class Demanding(layers.Layer):
        def call(self, inputs, *, phase):
            return inputs + float(phase.stochastic)

    for source in (Demanding(), keras.Sequential([Demanding()])):
        assert np.array_equal(built(source)(X, phase=EXPLORE)[0], X + 1)


def test_frozen_layers_keep_their_statistics():
    model = keras.Sequential([layers.BatchNormalization(), spectral(layers.Dense(2))])
    network = built(model)
    model.trainable = False
    before = everything(network)
    network(X, phase=TRAIN)
    assert identical(everything(network), before)


@pytest.mark.parametrize(("kernel", "expected"), [(np.diag([5.0, 1.0]), [1.0, 0.2]), (np.zeros((2, 2)), [0.0, 0.0])])
def test_spectral_norm_brings_the_largest_singular_value_to_one(mode, kernel, expected):
    if not kernel.any() and not rlphase._keras_compat.KERAS_3:
        pytest.skip("Addons' layer divides by zero there")
    dense = layers.Dense(2)
    network = built(spectral(dense), X[:, :2])
    dense.kernel.assign(kernel.astype(np.float32))
    step = compiled(lambda: network(X[:, :2], phase=TRAIN)[0], mode)
    for _ in range(10):
        step()
    np.testing.assert_allclose(np.linalg.svd(dense.kernel.numpy())[1], expected, atol=1e-3)


def test_regularisers_and_added_losses_count_once():
    class Adds(layers.Layer):
        def call(self, inputs):
            self.add_loss(tf.reduce_mean(inputs * 0 + 7))
            return inputs

    dense = layers.Dense(2, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))
    network = built([keras.Sequential([dense, Adds()])])
    for _ in range(2):
        network(X, phase=TRAIN)
    assert sorted(map(float, network.losses)) == [3.0, 7.0]


def test_losses_added_inside_the_time_loop_are_averaged(mode):
    class Adding(StepCounter):
        def call(self, inputs, state, *, phase):
            self.add_loss(tf.reduce_mean(state[0]))
            return super().call(inputs, state, phase=phase)

    network = built(Adding())

    def total():
        network.unroll(SEQUENCES, phase=TRAIN)
        return tf.add_n(network.losses)

    assert float(compiled(total, mode)()) == pytest.approx((0 + 1 + 2 + 3 + 4) / 5)


def test_unroll_resets_each_row_alone(mode):
    resets = np.array([[0, 0, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
    network = built(StepCounter())
    outputs, state = compiled(lambda: network.unroll(SEQUENCES[:2], [np.full((2, 1), 3.0)], resets, phase=EVAL), mode)()
    assert outputs[..., 1].numpy().tolist() == [[3, 4, 0, 1, 2], [3, 4, 5, 6, 7]]
    assert state[0].numpy().tolist() == [[3], [8]]


@pytest.mark.parametrize("time_axis", [False, True])
def test_a_sequential_rnn_unrolls_as_keras_runs_it(time_axis):
    stack = [layers.Dense(4), layers.BatchNormalization(), layers.LSTM(3, return_sequences=True), layers.GRU(2)]
    model = keras.Sequential([keras.Input((None, 3)), *stack] if time_axis else stack)
    network = as_network(model)
    outputs, _ = network.unroll(SEQUENCES, phase=EVAL)
    state = None
    for time in range(5):
        stepped, state = network(SEQUENCES[:, time], state, phase=EVAL)
        np.testing.assert_allclose(stepped, outputs[:, time], atol=1e-5)
    if time_axis:
        np.testing.assert_allclose(model(SEQUENCES), outputs[:, -1], atol=1e-5)


def test_statistics_move_once_per_unroll_on_images_before_and_after_the_cell():
    before, after = layers.BatchNormalization(momentum=0.5), layers.BatchNormalization(momentum=0.5)
    network = as_network([before, layers.Flatten(), StepCounter(), after])
    network.unroll(np.full((2, 5, 4, 4, 1), 8.0), phase=TRAIN)
    assert before.moving_mean.numpy() == pytest.approx([4.0])
    assert after.moving_mean.numpy()[1] == pytest.approx(1.0)


def test_batch_statistics_in_a_stateful_call_point_to_encode():
    class Wrong(StepCounter):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def call(self, inputs, state, *, phase):
            return super().call(self.norm(inputs), state, phase=phase)

    with pytest.raises(ValueError, match="encode"):
        Wrong()(X, phase=TRAIN)


def test_rnn_dropout_is_drawn_afresh_for_each_pass(mode):
    network = built(layers.GRUCell(8, dropout=0.5, recurrent_dropout=0.5))
    run = compiled(lambda: network.unroll(SEQUENCES, phase=TRAIN)[0], mode)
    assert not np.array_equal(run(), run())
    assert np.array_equal(network(X, phase=EVAL)[0], network(X, phase=EVAL)[0])


def test_state_that_cannot_be_reached_is_refused():
    class Rewritten(keras.Sequential):
        def call(self, inputs):
            return 2 * super().call(inputs[:, None])

    inputs, hidden = keras.Input((None, 3)), layers.GRU(2)
    for source in (
        keras.Model(inputs, layers.LSTM(2)(inputs)),
        layers.Bidirectional(layers.GRU(2)),
        Rewritten([layers.GRU(2)]),
        Through(lambda x: hidden(x[:, None])),
        Through(lambda x: x, layers.GRUCell(2)),
    ):
        with pytest.raises(ValueError, match="(LSTM|GRU|Bidirectional).* is buried.*Return a list"):
            built(source)


def test_a_call_that_forgets_its_state_is_told():
    class Forgetful(rlphase.Network):
        def call(self, inputs, state, *, phase):
            return inputs

    with pytest.raises(TypeError, match="return outputs, state"):
        Forgetful()(X, phase=EVAL)


def test_a_network_may_define_build():
    class Scaled(rlphase.Network):
        def build(self, shape):
            self.scale = self.add_weight(name="scale", shape=shape[-1:], initializer="ones")

        def call(self, inputs, state, *, phase):
            return inputs * self.scale, state

    assert [tuple(weight.shape) for weight in built([layers.Dense(5), Scaled()]).weights] == [(3, 5), (5,), (5,)]


def test_nest_map_joins_its_branches_and_carries_their_state():
    network = NestMap({"a": StepCounter(), "b": None})
    outputs, _ = network.unroll({"a": SEQUENCES, "b": SEQUENCES[..., :1] * 2}, phase=EVAL)
    np.testing.assert_allclose(outputs[0], np.stack([SEQUENCES[0, :, 0], np.arange(5), SEQUENCES[0, :, 0] * 2], 1))
    with pytest.raises(ValueError, match="one branch for each entry"):
        network({"a": X}, phase=EVAL)


def test_nature_cnn_scales_pixels():
    network, images = NatureCNN(), np.full((1, 84, 84, 4), 255.0)
    outputs, _ = network(images, phase=EVAL)
    np.testing.assert_allclose(outputs, keras.Sequential(list(network.stack))(images / 255), atol=1e-6)
    with pytest.raises(ValueError, match="at least 36x36"):
        NatureCNN()(np.zeros((1, 4, 30, 84)), phase=EVAL)


def test_noisy_dense_has_the_variance_of_factorised_noise():
    layer = NoisyDense(2000, sigma=1.0)
    network, zeros = built(layer, X[:1, :1]), np.zeros((1, 1))
    assert np.array_equal(network(zeros, phase=EVAL)[0][0], layer.bias.numpy())
    noise = network(zeros, phase=EXPLORE)[0][0] - layer.bias.numpy()
    assert np.var(noise) == pytest.approx(np.sqrt(2 / np.pi), rel=0.1)  # E|z|
