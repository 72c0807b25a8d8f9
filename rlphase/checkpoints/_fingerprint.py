"""The settings that decide which function a network computes from its weights."""

import contextlib
import json
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._storage import _format
from rlphase.checkpoints._describe import calls_in, is_functional, is_symbolic, layer_arguments
from rlphase.networks._blocks import NoisyDense
from rlphase.networks._convolutional import CentredPixels, NatureCNN, PixelScale
from rlphase.networks._network import Network

_ONLY_FOR_TRAINING_OR_SPEED = (
    *("name", "trainable", "dtype", "batch_input_shape", "input_length"),
    *("dropout", "recurrent_dropout", "momentum", "sigma", "power_iterations", "unit_forget_bias", "synchronized"),
    *("unroll", "implementation", "use_cudnn"),
)
_NOTHING_IN_EVAL = ("InputLayer", "GaussianNoise", "ActivityRegularization")


def layer_settings(network: Network) -> list[_format.Layer]:
    """Of each layer that has any. Of a user's own layer, only an `activation` can be seen."""
    found: list[_format.Layer] = []
    for layer in (network, *_keras_compat.sublayers(network)):
        with contextlib.suppress(Exception):  # A layer that cannot tell its settings must not stop a save.
            if (settings := _settings(layer)) is not None:
                kind = type(layer).__name__ if _is_known(layer) else "Layer"
                found.append({"kind": kind, "settings": json.loads(json.dumps(settings, default=_plain))})
    return found


def _is_known(layer: Any) -> bool:
    return _keras_compat.is_stock(type(layer)) or type(layer).__module__.startswith("rlphase.")


def _settings(layer: Any) -> dict[str, Any] | None:
    kind = type(layer).__name__
    if isinstance(layer, PixelScale):
        return {"pixel_range": [layer._low, layer._high]}
    if isinstance(layer, CentredPixels):
        return {"pixel_range": [layer._image.low, layer._image.high]}
    if isinstance(layer, NatureCNN):
        return None  # Its layers have all its settings.
    if is_functional(layer):
        return {"wiring": wiring} if (wiring := _wiring(layer)) else None
    if not (_keras_compat.is_stock(type(layer)) or type(layer) is NoisyDense):
        activation = getattr(layer, "activation", None)
        return {"activation": activation} if callable(activation) else None
    if isinstance(layer, keras.Model) or kind in _NOTHING_IN_EVAL or "Dropout" in kind or kind.startswith("Random"):
        return None
    if kind == "Lambda":
        return {}
    return {
        key: _unwrapped(value)
        for key, value in layer_arguments(layer).items()
        if key not in _ONLY_FOR_TRAINING_OR_SPEED and not key.endswith(("regularizer", "constraint"))
    }


def _wiring(model: Any) -> list[Any]:
    """The calls that are more than a layer on the output of the call before. A plain chain has none."""
    numbers = {id(tensor): index for index, tensor in enumerate(model.inputs)}
    wiring, count = [], len(numbers)
    for call in calls_in(model):
        given = tf.nest.flatten([call.args, {key: x for key, x in call.kwargs.items() if key != "training"}])
        sources = [f"#{numbers[id(x)]}" if is_symbolic(x) else x for x in given if x is not None]
        is_layer = isinstance(call.operation, keras.layers.Layer)
        if is_layer and len(sources) == 1 and _settings(call.operation) is None and not call.operation.weights:
            numbers[id(call.outputs[0])] = numbers[id(next(filter(is_symbolic, given)))]  # Such as a Dropout.
            continue
        if not is_layer:
            sources += [value for key, value in sorted(call.operation.get_config().items()) if key != "name"]
        if not is_layer or len(sources) != 1 or sources[0] != f"#{count - 1}":
            wiring.append([type(call.operation).__name__ if _is_known(call.operation) else "Layer", *sources])
        numbers |= {id(tensor): count + index for index, tensor in enumerate(call.outputs)}
        count += len(call.outputs)
    return wiring


def _unwrapped(value: Any) -> Any:
    """Versions of Keras differ in whether they keep one axis as a list."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _plain(value: Any) -> Any:
    """What JSON has no form for. A function or an object goes by its name."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | tf.TensorShape):
        return list(value)
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, keras.layers.Layer):
        return "a layer"  # It has its own place in the list.
    return str(getattr(value, "__name__", type(value).__name__))
