"""What lies below Keras' stable interface: how versions 2 and 3 differ, their private names, and their global state.

A layer's "seeds" are the variables that hold the state of its random generators.
"""

import contextlib
import functools
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from rlphase._checks import import_extra

KERAS_3 = not keras.__version__.startswith("2.")


def check_keras(version: str, legacy_setting: str | None) -> None:
    """Refuses at import the versions and settings of Keras that would otherwise fail later, with misleading errors."""
    major, minor = map(int, version.split(".")[:2])
    if major == 3 and minor < 7:
        raise ImportError(
            f'rlphase needs Keras 3.7 or later, or 2.15, but this is Keras {version}. Run: pip install "keras>=3.7"'
        )
    if major > 2 and legacy_setting in ("1", "true", "True"):
        raise ImportError(
            f"TF_USE_LEGACY_KERAS={legacy_setting} makes tf.keras the tf_keras package, whose layers rlphase cannot "
            'hold to a phase. Unset it, or for Keras 2 use TensorFlow 2.15: pip install "tensorflow==2.15.*"'
        )


check_keras(keras.__version__, os.environ.get("TF_USE_LEGACY_KERAS"))

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"rlphase needs Keras' TensorFlow backend, but Keras runs on {keras.backend.backend()}. "
        "Set the environment variable KERAS_BACKEND=tensorflow before Python starts."
    )

POLICIES = ("float16", "bfloat16", "float32", "float64", "mixed_float16", "mixed_bfloat16")
VARIABLE_TYPES = (tf.Variable, keras.Variable) if KERAS_3 else (tf.Variable,)
OPTIMIZER_TYPES: Any = (keras.optimizers.Optimizer,)
if not KERAS_3:
    OPTIMIZER_TYPES += (keras.optimizers.legacy.Optimizer,)

lock = threading.RLock()
"""Held while a thread patches what all threads share: layers, classes or Python's random generator."""


@contextlib.contextmanager
def intercepted(kind: type, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For the length of a block, this thread's calls of a method go to `handler(method, instance, ...)`."""
    with lock:
        method = getattr(kind, name)
        inherited = name not in vars(kind)
        thread = threading.get_ident()

        @functools.wraps(method)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return handler(method, *args, **kwargs) if threading.get_ident() == thread else method(*args, **kwargs)

        setattr(kind, name, tf.autograph.experimental.do_not_convert(dispatch))
        try:
            yield
        finally:
            if inherited:
                delattr(kind, name)
            else:
                setattr(kind, name, method)


def is_stock(code: Any) -> bool:
    """Whether a class or function comes with TensorFlow, Keras or Addons."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("keras", "tensorflow", "tensorflow_addons")


def raw(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def variable_name(variable: Any) -> str:
    """A variable's name with the names of its layers, such as "dense/kernel"."""
    return str(getattr(variable, "path", variable.name))


def sublayers(layer: Any) -> list[Any]:
    """The layers that Keras tracks inside a layer, at any depth."""
    return list(layer._flatten_layers(include_self=False))


def layer_kinds(layer: Any) -> list[str]:
    """The class names of the Keras layers that hold weights. They tell two architectures of equal shapes apart."""
    holders = [each for each in sublayers(layer) if each.weights and not sublayers(each)]
    return [type(each).__name__ for each in holders if type(each).__module__.startswith("keras.")]


def own_state(layer: Any) -> list[Any]:
    """The non-trainable weights of a layer, without those of its sublayers."""
    return list(layer._non_trainable_variables if KERAS_3 else layer._non_trainable_weights)


def raw_attributes(layer: Any) -> list[tf.Variable]:
    """The plain TensorFlow variables that a layer holds, without the counters of a Keras 2 model's `fit`."""
    counters = ("_train_counter", "_test_counter", "_predict_counter", "_steps_per_execution")
    values = [value for name, value in vars(layer).items() if name not in counters]
    entries = [entry for value in values for entry in (value if isinstance(value, list | tuple) else [value])]
    return [entry for entry in entries if isinstance(entry, tf.Variable)]


def seeds(layer: Any) -> list[tf.Variable]:
    """The seeds of a layer and its sublayers, followed by those that it has adopted."""
    if KERAS_3:
        tracked = [raw(variable) for variable in layer.variables if is_seed(variable)]
    else:
        tracked = [seed for each in sublayers(layer) for seed in own_seeds(each)]
    return [*tracked, *adopted_seeds(layer)]


def own_seeds(layer: Any) -> list[tf.Variable]:
    """The seeds of a layer, without those of its sublayers."""
    if KERAS_3:
        return [raw(generator.state) for generator in layer._seed_generators]
    generator = getattr(getattr(layer, "_random_generator", None), "_generator", None)
    return [] if generator is None else [generator.state]


def adopted_seeds(layer: Any) -> list[tf.Variable]:
    """The seeds that `adopt_seed` has given to a layer."""
    return list(vars(layer).get("_adopted_seeds", ()))


def adopt_seed(owner: Any, seed: tf.Variable) -> None:
    """Counts a seed among the owner's, without the weights of the layer that draws from it."""
    vars(owner)["_adopted_seeds"] = (*adopted_seeds(owner), seed)


def adopt_layer(owner: Any, layer: Any) -> None:
    """Makes a layer the owner's last sublayer, even once the owner is built."""
    (owner._layers if KERAS_3 else owner._self_tracked_trackables).append(layer)


def is_seed(variable: Any) -> bool:
    """Whether a variable is the state of a Keras 3 `SeedGenerator`."""
    return "seed_generator_state" in variable.name


def keep_seed_in_variable(layer: Any) -> None:
    """Lets a layer's noise be repeated and saved. Keras 2 hides it inside an op unless told otherwise."""
    source = None if KERAS_3 else getattr(layer, "_random_generator", None)
    if source is not None and getattr(source, "_generator", None) is None:
        with tf.init_scope():
            source._generator = tf.random.Generator.from_seed(source._create_seed(source._seed), "philox")
        source._rng_type = source.RNG_STATEFUL
        source._built = True


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the layers made in the block. Keras draws their seeds from Python's generator, which is then restored."""
    keras_2_source = None if KERAS_3 else keras.src.backend._SEED_GENERATOR
    with lock:
        state = random.getstate()
        generator = getattr(keras_2_source, "generator", None)
        random.seed(seed)
        if keras_2_source is not None:
            keras_2_source.generator = None
        try:
            yield
        finally:
            random.setstate(state)
            if keras_2_source is not None:
                keras_2_source.generator = generator


def restart_from(seed: int) -> None:
    """Inside `seeded(seed)`, makes the next layers get the same seeds as the first ones did."""
    random.seed(seed)


def global_policy() -> str:
    """The name of the dtype policy that layers take on when they are made."""
    return str(keras.mixed_precision.global_policy().name)


@contextlib.contextmanager
def under_policy(name: str) -> Iterator[None]:
    """Sets the global dtype policy for the length of a block."""
    if name == global_policy():
        yield
        return
    if name not in POLICIES:
        raise ValueError(f"{name!r:.100} is no dtype policy. It must be one of {POLICIES}.")
    before = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)


def portable_uniform(shape: Any, seed: tf.Tensor) -> tf.Tensor:
    """The numbers that `stateless_uniform` gives eagerly. Under XLA it draws the same bits, but other floats."""
    bits = tf.random.stateless_uniform(shape, seed, None, None, tf.uint32, alg="philox")
    return tf.cast(bits & (2**23 - 1), tf.float32) / 2**23


def portable_call(layer: Any) -> Callable[..., Any]:
    """A layer's `call`. For Keras 3's Dropout it is a replacement, whose masks are the same with and without XLA."""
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
    """The penalties on the weights of a layer and its sublayers."""
    if KERAS_3:
        return list(layer._get_regularization_losses())
    penalties = [penalty() for each in (layer, *sublayers(layer)) for penalty in each._callable_losses]
    return [penalty for penalty in penalties if penalty is not None]


def clear_dropout_masks(cell: Any) -> None:
    """Makes a recurrent cell forget the masks it caches. Other layers are left alone."""
    if hasattr(cell, "reset_dropout_mask"):
        cell.reset_dropout_mask()
        cell.reset_recurrent_dropout_mask()


def unrolled(model: Any) -> contextlib.AbstractContextManager[None]:
    """For the length of a block, the RNN layers of a model make no loop in the graph, and no cuDNN op."""
    return without_cudnn(model, unroll=True)


@contextlib.contextmanager
def without_cudnn(model: Any, **more_settings: bool) -> Iterator[None]:
    """For the length of a block, the RNN layers of a model use only ops that a CPU can run."""
    rnns = [layer for layer in sublayers(model) if isinstance(layer, keras.layers.RNN)]
    settings = {"use_cudnn": False, "_could_use_gpu_kernel": False, **more_settings}
    saved = [{name: vars(rnn)[name] for name in settings if name in vars(rnn)} for rnn in rnns]
    for rnn, own in zip(rnns, saved):
        vars(rnn).update({name: settings[name] for name in own})
    try:
        yield
    finally:
        for rnn, own in zip(rnns, saved):
            vars(rnn).update(own)


def first_input(layer: Any) -> Any:
    """The symbolic tensor on which a layer of a built model was first called."""
    return tf.nest.flatten(layer._inbound_nodes[0].input_tensors)[0]


def initial_state(recurrent: Any, batch_size: Any) -> Any:
    """What `get_initial_state` of an RNN layer or a cell gives."""
    if KERAS_3:
        return recurrent.get_initial_state(batch_size=batch_size)
    if isinstance(recurrent, keras.layers.RNN):
        return recurrent.get_initial_state(tf.zeros((batch_size, 1, 1), recurrent.compute_dtype))
    return recurrent.get_initial_state(inputs=None, batch_size=batch_size, dtype=recurrent.compute_dtype)


def spectral_normalization(layer: Any) -> Any:
    """Wraps a layer in the spectral normalisation that works with this Keras."""
    if KERAS_3:
        return keras.layers.SpectralNormalization(layer)
    # Keras 2's own fails in a training graph.
    return import_extra("tensorflow_addons", "addons").layers.SpectralNormalization(layer)


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Has a Keras optimizer create its slots for these variables."""
    if hasattr(optimizer, "_create_all_weights"):  # Keras 2's legacy optimizers, which Addons extends
        optimizer._create_all_weights(list(variables))
    else:
        optimizer.build(list(variables))


def optimizer_variables(optimizer: Any) -> list[tf.Variable]:
    """A Keras optimizer's slots and counters, without its learning rate, which a checkpoint must not overwrite."""
    variables = optimizer.variables if isinstance(optimizer.variables, list) else optimizer.variables()
    rate = getattr(optimizer, "_learning_rate", None)
    return [raw(variable) for variable in variables if variable is not rate]


def learning_rate_setting(optimizer: Any) -> Any:
    """The number, variable, schedule or function that sets a Keras optimizer's rate.

    The optimizer's own `learning_rate` may give only the latest value.
    """
    if not hasattr(optimizer, "_hyper"):
        return optimizer._learning_rate
    if hasattr(optimizer, "_optimizer"):  # Addons' wrappers, such as Lookahead
        return learning_rate_setting(optimizer._optimizer)
    return optimizer._hyper.get("learning_rate")


def fresh_optimizer(optimizer: Any) -> Any:
    """A new Keras optimizer with the same settings. It shares a schedule, which may have no `get_config`."""
    rate = learning_rate_setting(optimizer)
    if not callable(rate) or hasattr(optimizer, "_optimizer"):
        return type(optimizer).from_config(optimizer.get_config())
    # `get_config` would serialise the schedule, so it is called on a shallow copy whose rate is a number.
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), _learning_rate=0.0)
    if hasattr(optimizer, "_hyper"):
        vars(stand_in)["_hyper"] = {**optimizer._hyper, "learning_rate": 0.0}
    return type(optimizer).from_config(stand_in.get_config() | {"learning_rate": rate})
