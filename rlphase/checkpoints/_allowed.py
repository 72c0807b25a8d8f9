"""The fixed lists of all that a file can ask for. A name in a file is only ever looked up here."""

import re
import sys
from typing import Any

import keras
import tensorflow as tf
from gymnasium import spaces

from rlphase import _defaults, _keras_compat, networks, optimizers, phase, schedules
from rlphase._checks import import_extra
from rlphase._storage._schema import Refusal
from rlphase.buffers import _hindsight


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _in_1_to_3_dimensions(text: str) -> tuple[str, ...]:
    return tuple(name.replace("*", f"{rank}D") for name in text.split() for rank in (1, 2, 3))


_LAYERS = _names("""
    Dense EinsumDense Embedding Activation Identity Masking ActivityRegularization
    ReLU LeakyReLU PReLU ELU Softmax
    BatchNormalization LayerNormalization GroupNormalization UnitNormalization RMSNormalization SpectralNormalization
    Normalization Rescaling Resizing CenterCrop RandomCrop RandomFlip RandomTranslation
    Dropout AlphaDropout GaussianDropout GaussianNoise
    Flatten Reshape Permute RepeatVector
    Add Subtract Multiply Average Maximum Minimum Concatenate Dot
    Attention AdditiveAttention MultiHeadAttention
    SimpleRNN GRU LSTM SimpleRNNCell GRUCell LSTMCell StackedRNNCells RNN Bidirectional TimeDistributed
""") + _in_1_to_3_dimensions("""
    Conv* Conv*Transpose SeparableConv* DepthwiseConv* MaxPooling* AveragePooling* GlobalMaxPooling*
    GlobalAveragePooling* SpatialDropout* Cropping* ZeroPadding* UpSampling*
""")

_CLASSES = {
    "gymnasium.spaces": _names("Box Discrete MultiDiscrete MultiBinary Dict Tuple"),
    "rlphase.defaults": _names("UnlessImages UnlessManyEnvs"),
    "rlphase.hindsight": _names("Hindsight LeftOutFunction"),
    "rlphase.phase": _names("PhaseContext Phases"),
    "rlphase.schedules": _names("Linear"),
    "rlphase.networks": _names("BatchRenorm MLP NatureCNN NestMap NoisyDense"),
    "rlphase.optimizers": _names(
        "Adam Gradient Evolutionary NaturalGradient Clip DoubleCheck LineSearch MultiStep Plus Subsample"
    ),
    "keras.layers": _LAYERS,
    "keras.initializers": _names("""
        Zeros Ones Constant Identity IdentityInitializer Orthogonal OrthogonalInitializer RandomNormal RandomUniform
        TruncatedNormal VarianceScaling GlorotNormal GlorotUniform HeNormal HeUniform LecunNormal LecunUniform
    """),
    "keras.regularizers": _names("L1 L2 L1L2 OrthogonalRegularizer"),
    "keras.constraints": _names("MaxNorm MinMaxNorm NonNeg UnitNorm"),
    "keras.optimizers": _names("SGD RMSprop Adam AdamW Adamax Nadam Adadelta Adagrad Adafactor Ftrl Lion Lamb"),
    "keras.optimizers.legacy": _names("SGD RMSprop Adam Adamax Nadam Adadelta Adagrad Ftrl"),
    "keras.optimizers.schedules": _names(
        "CosineDecay CosineDecayRestarts ExponentialDecay InverseTimeDecay PiecewiseConstantDecay PolynomialDecay"
    ),
    "addons.layers": _names("SpectralNormalization GroupNormalization InstanceNormalization"),
    "addons.optimizers": _names("Lookahead MovingAverage SWA AdaBelief AdamW LAMB RectifiedAdam Yogi"),
}

_FUNCTIONS = {
    "keras.activations": _names("""
        linear relu relu6 leaky_relu elu selu celu gelu silu swish mish tanh sigmoid hard_sigmoid hard_silu hard_tanh
        log_sigmoid softplus softsign softmax log_softmax exponential
    """),
    "tf": _names("identity tanh sigmoid exp sin abs square"),
    "tf.math": _names("log_sigmoid softplus"),
    "tf.nn": _names("relu relu6 leaky_relu elu selu gelu silu softsign softmax"),
}

_OPERATIONS = _names("""
    Add Subtract Multiply Divide TrueDivide Negative Power Matmul Abs Absolute Square Sqrt Exp Log Sin Cos
    Tanh Sigmoid Relu LeakyRelu Elu Gelu Silu Softplus Softmax LogSoftmax
    Mean Sum Max Min Maximum Minimum Clip
    GetItem Split Concatenate Stack Reshape Transpose Squeeze ExpandDims
""")
OPERATIONS = {name: re.sub(r"\B([A-Z])", r"_\1", name).lower() for name in _OPERATIONS}
"""For each operation that a Functional model of Keras 3 may hold, the function of `keras.ops` that adds it."""

_HOMES = {
    "gymnasium.spaces": spaces,
    "rlphase.defaults": _defaults,
    "rlphase.hindsight": _hindsight,
    "rlphase.phase": phase,
    "rlphase.schedules": schedules,
    "rlphase.networks": networks,
    "rlphase.optimizers": optimizers,
    "keras.layers": keras.layers,
    "keras.activations": keras.activations,
    "keras.initializers": keras.initializers,
    "keras.regularizers": keras.regularizers,
    "keras.constraints": keras.constraints,
    "keras.optimizers": keras.optimizers,
    "keras.optimizers.legacy": None if _keras_compat.KERAS_3 else keras.optimizers.legacy,
    "keras.optimizers.schedules": keras.optimizers.schedules,
    "tf": tf,
    "tf.math": tf.math,
    "tf.nn": tf.nn,
}


def _member(home: str, name: str) -> Any:
    """A class or function, or None if the installed libraries lack it. This never imports Addons."""
    if home in _HOMES:
        return getattr(_HOMES[home], name, None)
    return getattr(getattr(sys.modules.get("tensorflow_addons"), home.removeprefix("addons."), None), name, None)


def name_of_class(kind: type) -> str | None:
    """The name that a file has for a class, or None if it is not listed."""
    homes = (home for home, names in _CLASSES.items() if kind.__name__ in names)
    return next((f"{home}.{kind.__name__}" for home in homes if _member(home, kind.__name__) is kind), None)


def name_of_function(function: Any) -> str | None:
    listed = ((home, name) for home, names in _FUNCTIONS.items() for name in names)
    return next((f"{home}.{name}" for home, name in listed if _member(home, name) is function), None)


def class_names() -> list[str]:
    """The name that a file has for each listed class."""
    return [f"{home}.{name}" for home, names in _CLASSES.items() for name in names]


def find_class(name: str) -> Any:
    return _find(name, _CLASSES)


def find_function(name: str) -> Any:
    return _find(name, _FUNCTIONS)


def _find(full_name: str, lists: dict[str, tuple[str, ...]]) -> Any:
    """The listed class or function of a name. Any other name is refused."""
    home, _, name = full_name.rpartition(".")
    if name not in lists.get(home, ()):
        raise Refusal(
            f"asks for {full_name!r:.100}, which is not among the things that rlphase builds from a file. If a newer "
            "rlphase wrote it, upgrade. Otherwise the file is damaged."
        )
    if home.startswith("addons.") and not _keras_compat.KERAS_3:
        import_extra("tensorflow_addons", "addons")
    if (found := _member(home, name)) is None:
        raise Refusal(
            f"asks for {full_name!r}, which Keras {keras.__version__} lacks. Use the Keras that saved it, or pass the "
            "factory or the optimizer to rlphase.load."
        )
    return found
