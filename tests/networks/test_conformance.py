"""Every Keras layer that takes `training` obeys the phase, and so does every kind of model around it."""

import inspect

import keras
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase import EVAL, EXPLORE, TRAIN
from rlphase.building._form_search import find_form
from rlphase.inputs._input_forms import Examples
from rlphase.spaces import Actions, Observations
from tests.kit import TORQUE, VECTOR, compiled, everything, identical, keras_3_only, layers, values
from tests.networks.models import EMBEDDING_KINDS, KINDS, PAIR_KINDS, X

pytestmark = pytest.mark.keras2

VECTORS, SEQUENCES, IMAGES = (6,), (4, 6), (8, 8, 3)
RNN = {"units": 4, "dropout": 0.5, "recurrent_dropout": 0.5}
CONV_LSTM = {"filters": 2, "kernel_size": 1, "dropout": 0.5}
FACTOR = {"factor": (0.2, 0.8)}

# name: (input shape, arguments)
NOISY = {
    "AlphaDropout": (VECTORS, {"rate": 0.5}),
    "Dropout": (VECTORS, {"rate": 0.5}),
    "GaussianDropout": (VECTORS, {"rate": 0.5}),
    "GaussianNoise": (VECTORS, {"stddev": 0.5}),
    "SpatialDropout1D": (SEQUENCES, {"rate": 0.5}),
    "SpatialDropout2D": (IMAGES, {"rate": 0.5}),
    "SpatialDropout3D": ((2, 2, 2, 3), {"rate": 0.5}),
    "Attention": (SEQUENCES, {"dropout": 0.5}),
    "AdditiveAttention": (SEQUENCES, {"dropout": 0.5}),
    "MultiHeadAttention": (SEQUENCES, {"num_heads": 2, "key_dim": 2, "dropout": 0.5}),
    **dict.fromkeys(
        ("GroupQueryAttention", "GroupedQueryAttention"),
        (SEQUENCES, {"head_dim": 2, "num_query_heads": 2, "num_key_value_heads": 1, "dropout": 0.5}),
    ),
    **dict.fromkeys(("GRU", "LSTM", "SimpleRNN"), (SEQUENCES, RNN)),
    **dict.fromkeys(("GRUCell", "LSTMCell", "SimpleRNNCell"), (VECTORS, RNN)),
    "ConvLSTM1D": ((2, 3, 3), CONV_LSTM),
    "ConvLSTM2D": ((2, 3, 3, 3), CONV_LSTM),
    "ConvLSTM3D": ((2, 2, 2, 2, 3), CONV_LSTM),
    "RNN": (SEQUENCES, lambda: {"cell": layers.GRUCell(**RNN)}),
    "StackedRNNCells": (VECTORS, lambda: {"cells": [layers.GRUCell(**RNN), layers.LSTMCell(**RNN)]}),
    "Bidirectional": (SEQUENCES, lambda: {"layer": layers.GRU(**RNN)}),
    "TimeDistributed": (SEQUENCES, lambda: {"layer": layers.Dropout(0.5)}),
    "Pipeline": (IMAGES, lambda: {"layers": [layers.RandomFlip()]}),
    **dict.fromkeys(("CutMix", "MixUp", "RandomFlip"), (IMAGES, {})),
    **dict.fromkeys(
        (
            "RandomBrightness",
            "RandomColorDegeneration",
            "RandomContrast",
            "RandomHue",
            "RandomRotation",
            "RandomSaturation",
            "RandomSharpness",
            "RandomInvert",
        ),
        (IMAGES, FACTOR),
    ),
    **dict.fromkeys(("RandomElasticTransform", "RandomErasing", "RandomPerspective"), (IMAGES, {"factor": (1.0, 1.0)})),
    "RandomGaussianBlur": (IMAGES, {"factor": (1.0, 1.0)}),
    "RandomGrayscale": (IMAGES, {"factor": 0.5}),
    "RandomColorJitter": (IMAGES, {"brightness_factor": 0.5}),
    "RandomCrop": (IMAGES, {"height": 3, "width": 3}),
    "RandomPosterization": (IMAGES, {"factor": (1, 7)}),
    "RandomShear": (IMAGES, {"x_factor": 0.5}),
    "RandomTranslation": (IMAGES, {"height_factor": 0.5, "width_factor": 0.5}),
    "RandomZoom": (IMAGES, {"height_factor": 0.5}),
    "Solarization": (IMAGES, {"addition_factor": 0.5, "threshold_factor": 0.5}),
    "Mosaic": (IMAGES, {}),
}
STATISTICS = {
    "BatchNormalization": (VECTORS, {}),
    "SpectralNormalization": (VECTORS, lambda: {"layer": layers.Dense(4)}),
}
CONSTANT = {
    "Dense": (VECTORS, {"units": 2}),
    "EinsumDense": (VECTORS, {"equation": "ab,bc->ac", "output_shape": 2}),
    "CenterCrop": (IMAGES, {"height": 3, "width": 3}),
    "Resizing": (IMAGES, {"height": 3, "width": 3}),
    "Lambda": (VECTORS, {"function": lambda x: 2 * x}),
    "MaxNumBoundingBoxes": (IMAGES, {"max_number": 2}),
}
AUGMENTING_WITHOUT_NOISE = {
    "AutoContrast": (IMAGES, {}),
    "Equalization": (IMAGES, {"bins": 4}),
    "ContrastLimitedAdaptiveHistogramEqualization": (IMAGES, {"tile_grid_size": (2, 2)}),
}
LEFT_OUT = {
    "AugMix": "picks among layers that are tested here, and Keras takes minutes to trace it",
    "RandAugment": "picks among layers that are tested here, and Keras takes minutes to trace it",
    "FlaxLayer": "wraps a model of another framework",
    "JaxLayer": "wraps a model of another framework",
    "TorchModuleWrapper": "needs Keras' PyTorch backend",
    "TFSMLayer": "runs a SavedModel, whose layers were frozen into a graph",
}
CASES = NOISY | STATISTICS | CONSTANT | AUGMENTING_WITHOUT_NOISE


@keras_3_only
def test_every_layer_with_a_training_flag_is_accounted_for():
    kinds = {
        name: kind for name, kind in vars(layers).items() if isinstance(kind, type) and issubclass(kind, layers.Layer)
    }
    flagged = {name for name, kind in kinds.items() if "training" in inspect.signature(kind.call).parameters}
    assert flagged - CASES.keys() - LEFT_OUT.keys() == set()


class Misleading(keras.Model):
    def __init__(self, layer, flag):
        super().__init__()
        self.layer, self.flag = layer, flag

    def call(self, inputs):
        name = type(self.layer).__name__
        if name.endswith("Attention"):
            arguments = [[inputs, inputs]] if name in ("Attention", "AdditiveAttention") else [inputs, inputs]
            return self.layer(*arguments, training=self.flag)
        if "Cell" in name:
            return self.layer(inputs, self.layer.get_initial_state(batch_size=inputs.shape[0]), training=self.flag)[0]
        return self.layer(inputs, training=self.flag)


class Holder(rlphase.Network):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def call(self, inputs, state, *, phase):
        return self.model(inputs), state


@keras_3_only
@pytest.mark.parametrize("name", [name for name in CASES if hasattr(layers, name)])
def test_layer_obeys_the_phase(name):
    shape, arguments = CASES[name]
    model = Misleading(getattr(layers, name)(**(arguments() if callable(arguments) else arguments)), flag=False)
    network = Holder(keras.Sequential([model]))
    inputs = np.random.default_rng(0).uniform(*((20, 200) if shape == IMAGES else (-1, 1)), (8, *shape))

    def run(phase):
        model.flag = not phase.stochastic
        return network(inputs, phase=phase)[0].numpy()

    evaluated = run(EVAL)
    start, weights = everything(network), values(network.weights)
    assert np.array_equal(run(EVAL), evaluated)
    probed = run(TRAIN.probe())
    assert identical(everything(network), start)
    assert np.array_equal(run(TRAIN), probed)
    assert identical(values(network.weights), weights) == (name not in STATISTICS)
    weights, evaluated_now, explored = values(network.weights), run(EVAL), run(EXPLORE)
    assert identical(values(network.weights), weights)
    if name in NOISY:
        assert not np.array_equal(probed, evaluated)
        assert not np.array_equal(explored, evaluated)
        assert any(not np.array_equal(run(EXPLORE), explored) for _ in range(3))
    elif name in AUGMENTING_WITHOUT_NOISE:
        assert np.array_equal(explored, probed)
    else:
        assert np.array_equal(explored, evaluated_now)
        assert np.array_equal(probed, evaluated) == (name in CONSTANT)


every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_dropout_obeys_the_phase_in_every_kind_of_model(kind):
    network = rlphase.as_network(KINDS[kind](layers.Dropout(0.5)))

    def run(phase):
        return network(X, phase=phase)[0].numpy()

    evaluated, start = run(EVAL), everything(network)
    probed = run(TRAIN.probe())
    assert np.array_equal(run(EVAL), evaluated)
    assert identical(everything(network), start)
    assert np.array_equal(run(TRAIN), probed)
    noisy = [probed, run(TRAIN), run(EXPLORE)]
    assert len({outputs.tobytes() for outputs in (evaluated, *noisy)}) == 4
    if evaluated.shape == X.shape:
        assert np.array_equal(evaluated, X)
        assert all(((outputs == 0) | (outputs == 2 * X)).all() for outputs in noisy)


@every_kind
def test_statistics_move_once_in_train_alone_in_every_kind_of_model(kind):
    norm = layers.BatchNormalization(momentum=0.5)
    network = rlphase.as_network(KINDS[kind](norm))
    network(X, phase=EVAL)
    norm.moving_mean.assign(np.zeros(3, np.float32))
    for phase in (EVAL, EXPLORE, TRAIN.probe(), TRAIN, EVAL):
        compiled(lambda phase=phase: network(X * 0 + 8, phase=phase), "graph" if phase == TRAIN else "eager")()
    assert norm.moving_mean.numpy() == pytest.approx([4, 4, 4])
    assert {id(weight) for weight in norm.weights} <= {id(weight) for weight in network.weights}


@every_kind
def test_every_kind_of_model_passes_the_audit(kind):
    def factory():
        return KINDS[kind](keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)]))

    assert rlphase.audit(factory, VECTOR).problems == ()


def check_dropout_obeys_the_phase(built, expected):
    def run(phase):
        return built.network(built.inputs, phase=phase)[0].numpy()

    assert built.warnings == ()
    assert np.array_equal(run(EVAL), expected)
    probed, trained, explored = run(TRAIN.probe()), run(TRAIN), run(EXPLORE)
    assert np.array_equal(probed, trained)
    assert not np.array_equal(trained, explored)
    assert all(((outputs == 0) | (outputs == 2 * expected)).all() for outputs in (trained, explored))


@pytest.mark.parametrize("kind", EMBEDDING_KINDS)
def test_every_kind_of_model_with_an_embedding_looks_up_ids_in_each_phase(kind):
    table = np.arange(1, 22, dtype=np.float32).reshape(7, 3)

    def factory():
        embedding = layers.Embedding(7, 3, embeddings_initializer=keras.initializers.Constant(table))
        return EMBEDDING_KINDS[kind](embedding, layers.Dropout(0.5))

    examples = Examples(Observations(spaces.Discrete(7, start=2)))
    check_dropout_obeys_the_phase(find_form(factory, None, examples), table[examples.leaves[0] - 2])


@pytest.mark.parametrize("kind", PAIR_KINDS)
def test_every_kind_of_critic_gets_observation_and_action_in_each_phase(kind):
    examples = Examples(Observations(VECTOR), Actions(TORQUE))
    built = find_form(lambda: PAIR_KINDS[kind](layers.Dropout(0.5)), None, examples)
    actions = np.random.default_rng(0).uniform(-1, 1, (6, 1)).astype(np.float32)
    check_dropout_obeys_the_phase(built, np.concatenate([examples.leaves[0], actions], axis=1))
