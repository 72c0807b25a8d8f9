"""All that differs between Keras 2 and Keras 3, and every use of their private names."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

from rlphase._checks import import_extra

KERAS_3 = not keras.__version__.startswith("2.")

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"rlphase needs Keras' TensorFlow backend, but Keras runs on {keras.backend.backend()}. "
        "Set the environment variable KERAS_BACKEND=tensorflow before Python starts."
    )

VARIABLE_TYPES = (tf.Variable, keras.Variable) if KERAS_3 else (tf.Variable,)
OPTIMIZER_TYPES: Any = (keras.optimizers.Optimizer,)
if not KERAS_3:
    OPTIMIZER_TYPES += (keras.optimizers.legacy.Optimizer,)


def raw(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def variable_name(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name))


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False))


def layer_kinds(layer: Any) -> list[str]:
    """The kinds of the stock layers that hold the weights, which tell two architectures of equal shapes apart."""
    holders = [each for each in sublayers(layer) if each.weights and not sublayers(each)]
    return [type(each).__name__ for each in holders if type(each).__module__.startswith("keras.")]


def own_state(layer: Any) -> list[Any]:
    """The non-trainable weights of a layer, less those of its sublayers."""
    return list(layer._non_trainable_variables if KERAS_3 else layer._non_trainable_weights)


def raw_attributes(layer: Any) -> list[tf.Variable]:
    """The plain TensorFlow variables that a layer holds, less the counters of a Keras 2 model's `fit`."""
    counters = ("_train_counter", "_test_counter", "_predict_counter", "_steps_per_execution")
    values = [value for name, value in vars(layer).items() if name not in counters]
    entries = [entry for value in values for entry in (value if isinstance(value, list | tuple) else [value])]
    return [entry for entry in entries if isinstance(entry, tf.Variable)]


def seeds(layer: Any) -> list[tf.Variable]:
    """The variables from which a layer and its sublayers draw their noise."""
    if KERAS_3:
        return [raw(variable) for variable in layer.variables if is_seed(variable)]
    sources = [getattr(each, "_random_generator", None) for each in sublayers(layer)]
    generators = [getattr(source, "_generator", None) for source in sources]
    return [generator.state for generator in generators if generator is not None]


def is_seed(variable: Any) -> bool:
    return "seed_generator_state" in variable.name


def keep_seed_in_variable(layer: Any) -> None:
    """Lets a layer's noise be repeated and saved. Keras 2 hides it inside an op unless told otherwise."""
    source = None if KERAS_3 else getattr(layer, "_random_generator", None)
    if source is not None and getattr(source, "_generator", None) is None:
        with tf.init_scope():
            source._generator = tf.random.Generator.from_seed(source._create_seed(source._seed), "philox")
        source._rng_type, source._built = source.RNG_STATEFUL, True


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the layers made inside, which draw on Python's global generator, and then puts it back."""
    keras_2_source = None if KERAS_3 else keras.src.backend._SEED_GENERATOR
    state, generator = random.getstate(), getattr(keras_2_source, "generator", None)
    random.seed(seed)
    if keras_2_source is not None:
        keras_2_source.generator = None
    try:
        yield
    finally:
        random.setstate(state)
        if keras_2_source is not None:
            keras_2_source.generator = generator


def portable_uniform(shape: Any, seed: tf.Tensor) -> tf.Tensor:
    """Eager mode's `stateless_uniform`, in every mode. XLA draws the same bits, but makes other floats of them."""
    bits = tf.random.stateless_uniform(shape, seed, None, None, tf.uint32, alg="philox")
    return tf.cast(bits & (2**23 - 1), tf.float32) / 2**23


def portable_call(layer: Any) -> Callable[..., Any]:
    """A layer's `call`. For Keras 3's Dropout, one that gives under XLA the masks that Keras gives eagerly."""
    dropouts = (keras.layers.Dropout.call, keras.layers.SpatialDropout1D.call)
    if not KERAS_3 or type(layer).call not in dropouts or not 0 < layer.rate < 1:
        return layer.call

    def call(inputs: Any, training: bool = False) -> Any:
        if not training:
            return inputs
        seed = tf.cast(layer.seed_generator.next() % (tf.int32.max - 1), tf.int32)
        shape = layer._get_noise_shape(inputs) if hasattr(layer, "_get_noise_shape") else layer.noise_shape
        shape = shape and [tf.shape(inputs)[axis] if size is None else size for axis, size in enumerate(shape)]
        return tf.nn.experimental.general_dropout(
            inputs, layer.rate, lambda shape, dtype: tf.cast(portable_uniform(shape, seed), dtype), shape
        )

    return call


def with_optional_phase(layer: Any) -> dict[str, Any]:
    """Attributes that let a layer be called without its `phase`, which Keras 3 would insist on."""
    if not KERAS_3:
        return {}
    signature = layer._call_signature
    parameters = [
        each.replace(default=None) if each.name == "phase" else each for each in signature.parameters.values()
    ]
    return {"_call_signature": type(signature)(parameters, __validate_parameters__=False)}


def regularizer_losses(layer: Any) -> list[tf.Tensor]:
    if KERAS_3:
        return list(layer._get_regularization_losses())
    penalties = [penalty() for each in (layer, *sublayers(layer)) for penalty in each._callable_losses]
    return [penalty for penalty in penalties if penalty is not None]


def clear_dropout_masks(cell: Any) -> None:
    """Makes a recurrent cell forget the masks it caches. Other layers are left alone."""
    if hasattr(cell, "reset_dropout_mask"):
        cell.reset_dropout_mask()
        cell.reset_recurrent_dropout_mask()


def spectral_normalization(layer: Any) -> Any:
    if KERAS_3:
        return keras.layers.SpectralNormalization(layer)
    # Keras 2's own fails in a training graph.
    return import_extra("tensorflow_addons", "addons").layers.SpectralNormalization(layer)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    if hasattr(optimizer, "_create_all_weights"):  # Keras 2's legacy optimizers, which Addons extends
        optimizer._create_all_weights(list(variables))
    else:
        optimizer.build(list(variables))


def optimizer_variables(optimizer: Any) -> list[tf.Variable]:
    """Its slots and counters. Keras 3 also lists the rate, which is a setting: a checkpoint must not undo it."""
    variables, rate = optimizer.variables, getattr(optimizer, "_learning_rate", None)
    return [raw(each) for each in (variables if isinstance(variables, list) else variables()) if each is not rate]


def inside_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def stored(tensor: tf.Tensor) -> tf.Tensor:
    """The same tensor, which XLA must put in memory and not fuse into the code that reads it."""
    return xla.optimization_barrier(tensor)[0] if inside_xla() else tensor


def direct_call(function: Any, *, inline: bool) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """Calls a concrete function from arrays to arrays, without `tf.function`'s checks on each call.

    For a small network those checks cost more than the maths. `inline` also spares the hand-off to the
    executor's threads, which suits a function that is a single XLA program.
    """
    runtime = context.context()
    runtime.ensure_initialized()
    name, outputs, captures = function.name, len(function.outputs), list(function.captured_inputs)
    attributes = (
        *("executor_type", "SINGLE_THREADED_EXECUTOR" if inline else ""),
        *("config_proto", runtime.function_call_options.config_proto_serialized),
    )
    function.add_to_graph()

    def call(arrays: list[np.ndarray], _keep_alive: Any = function) -> list[np.ndarray]:
        inputs = [EagerTensor(array, None) for array in arrays]  # Naming a device would run an op for each.
        results = execute.quick_execute(name, outputs, inputs + captures, attributes, runtime)
        return [result._numpy().copy() for result in results or ()]

    return call
