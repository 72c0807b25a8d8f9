"""Lists the settings that decide which function a network computes from its weights, and compares two such lists.

Versions of Keras spell the same setting in different ways. So settings are compared by what they mean: an axis may
count from either end, one number may stand for a list of it, and a setting that only one side has is passed over.
"""

import contextlib
import itertools
import json
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._storage import _format
from rlphase.building._maker import output_ranks
from rlphase.checkpoints._describe import calls_in, is_functional, is_symbolic, layer_arguments
from rlphase.networks._batch_renorm import BatchRenorm
from rlphase.networks._blocks import NoisyDense
from rlphase.networks._convolutional import CentredPixels, NatureCNN, PixelScale
from rlphase.networks._network import Network

KERAS_MAJOR = 3 if _keras_compat.KERAS_3 else 2
_ONLY_FOR_TRAINING_OR_SPEED = (
    *("name", "trainable", "dtype", "input_length"),
    *("dropout", "recurrent_dropout", "momentum", "sigma", "power_iterations", "unit_forget_bias", "synchronized"),
    *("unroll", "implementation", "use_cudnn"),
)
_NOTHING_IN_EVAL = ("InputLayer", "GaussianNoise", "ActivityRegularization")
_SYNONYMS = {
    **{"swish": "silu", "hard_swish": "hard_silu", "exp": "exponential", "identity": "linear"},
    **{"Abs": "Absolute", "TrueDivide": "Divide", "alpha": "negative_slope"},
}
"""Other names of the same activation, operation or setting."""


# Listing.


def layer_settings(network: Network, keras_major: int = KERAS_MAJOR) -> list[_format.Layer]:
    """An entry for each layer that has such settings. Of a user's own layer, only an `activation` can be seen."""
    found: list[_format.Layer] = []
    for layer in _layers_in(network, keras_major):
        with contextlib.suppress(Exception):  # A layer that cannot tell its settings must not stop a save.
            if is_functional(layer):
                found += _wiring(layer)
            elif (settings := _settings(layer)) is not None:
                found.append({"kind": _kind(layer), "settings": _as_json(settings), "rank": _input_rank(layer)})
    return found


def _layers_in(network: Network, keras_major: int) -> list[Any]:
    """Depth first, in the order of the files of one major version of Keras: below the top, 3 has siblings backwards."""
    found: dict[int, Any] = {}

    def visit(layer: Any) -> None:
        if id(layer) not in found:
            found[id(layer)] = layer
            children = list(layer._flatten_layers(include_self=False, recursive=False))
            for child in children if layer is network or keras_major == 2 else reversed(children):
                visit(child)

    visit(network)
    return list(found.values())


def _kind(layer: Any) -> str:
    is_known = _keras_compat.is_stock(type(layer)) or type(layer).__module__.startswith("rlphase.")
    return type(layer).__name__ if is_known else "Layer"


def _settings(layer: Any) -> dict[str, Any] | None:
    """None for a layer that changes nothing in EVAL, or whose settings are those of the layers inside it."""
    kind = type(layer).__name__
    if isinstance(layer, PixelScale):
        return {"pixel_range": [layer._low, layer._high]}
    if isinstance(layer, CentredPixels):
        return {"pixel_range": [layer._image.low, layer._image.high]}
    if type(layer) is BatchRenorm:
        return {"epsilon": layer.epsilon}
    if isinstance(layer, NatureCNN):
        return None
    if not (_keras_compat.is_stock(type(layer)) or type(layer) is NoisyDense):
        activation = getattr(layer, "activation", None)
        return {"activation": activation} if callable(activation) else None
    if isinstance(layer, keras.Model) or kind in _NOTHING_IN_EVAL or "Dropout" in kind or kind.startswith("Random"):
        return None
    if kind == "Lambda":
        return {}
    return {
        key: value
        for key, value in layer_arguments(layer).items()
        if key not in _ONLY_FOR_TRAINING_OR_SPEED and not key.endswith(("regularizer", "constraint"))
    }


def _input_rank(layer: Any) -> int | None:
    """The rank that a layer's axes count in. Keras keeps the input shape only of layers that have a `build`."""
    shape = layer.get_build_config()
    while shape and isinstance(shape, dict | list | tuple):
        first = next(iter(shape.values() if isinstance(shape, dict) else shape))
        if not isinstance(first, dict | list | tuple):
            return output_ranks.get(layer) if isinstance(shape, dict) else len(shape)
        shape = first
    return output_ranks.get(layer)


def _wiring(model: Any) -> list[_format.Layer]:
    """The calls in a Functional model that are more than a layer on the output of the call before.

    A plain chain has none. Tensors go by their numbers: the model's inputs first, then the outputs of each call.
    """
    numbers = {id(tensor): index for index, tensor in enumerate(model.inputs)}
    count = len(numbers)
    wiring: list[_format.Layer] = []
    for call in calls_in(model):
        given = tf.nest.flatten([call.args, {key: x for key, x in call.kwargs.items() if key != "training"}])
        tensors = list(filter(is_symbolic, given))
        inputs = [f"#{numbers[id(x)]}" if is_symbolic(x) else x for x in given if x is not None]
        is_layer = isinstance(call.operation, keras.layers.Layer)
        if is_layer and len(inputs) == 1 and _passes_through(call.operation):
            numbers[id(call.outputs[0])] = numbers[id(tensors[0])]
            continue
        if not is_layer or len(inputs) != 1 or inputs[0] != f"#{count - 1}":
            config = {} if is_layer else {key: x for key, x in call.operation.get_config().items() if key != "name"}
            rank = max(len(tensor.shape) for tensor in (*tensors[:1], *call.outputs))
            settings = _as_json({"inputs": inputs} | config)
            wiring.append({"kind": f"wiring of {_kind(call.operation)}", "settings": settings, "rank": rank})
        numbers |= {id(tensor): count + index for index, tensor in enumerate(call.outputs)}
        count += len(call.outputs)
    return wiring


def _passes_through(layer: Any) -> bool:
    """Whether a layer, such as a Dropout, may come and go without a change in the wiring."""
    has_settings = bool(_wiring(layer)) if is_functional(layer) else _settings(layer) is not None
    return not has_settings and not layer.weights


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they come back from a file. A function or an object goes by its name."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, list | tuple | tf.TensorShape):
            return list(value)
        if isinstance(value, slice):
            return [value.start, value.stop, value.step]
        if isinstance(value, keras.layers.Layer):
            return "a layer"  # It has its own place in the list.
        return str(getattr(value, "__name__", type(value).__name__))

    return json.loads(json.dumps(settings, default=plain))


# Comparing.


def first_difference(saved: list[_format.Layer], keras_major: int, network: Network) -> tuple[Any, Any] | None:
    """The first layer that differs between a file and a network, as each has it; or None if they agree."""
    own = layer_settings(network, keras_major)
    if keras_major != KERAS_MAJOR:  # The stock layers of Keras 2 and 3 have other parts, so only activations line up.
        saved = _activations(saved)
        own = _activations(own)
    elif any(map(_makes_masks, own)) and any("NotEqual" in x["kind"] and "unnamed" in x["settings"] for x in saved):
        # Format 2 may have the operations that make masks among its calls, and nothing tells them from the others.
        saved, own = ([layer for layer in side if not layer["kind"].startswith("wiring")] for side in (saved, own))
    for theirs, ours in itertools.zip_longest(saved, own):
        if theirs is None or ours is None or _usual_kind(theirs) != _usual_kind(ours):
            in_file, in_agent = (each and _as_call(each["kind"], each["settings"]) for each in (theirs, ours))
            return in_file, in_agent
        both = [_meanings(_named(each["settings"], ours["settings"]), ours["rank"]) for each in (theirs, ours)]
        if keys := [key for key in both[1] if key in both[0] and not _same(both[0][key], both[1][key])]:
            in_file, in_agent = (_as_call(ours["kind"], {key: each[key] for key in keys}) for each in both)
            return in_file, in_agent
    return None


def _makes_masks(layer: _format.Layer) -> bool:
    return layer["kind"] == "Masking" or bool(layer["settings"].get("mask_zero"))


def _activations(layers: list[_format.Layer]) -> list[_format.Layer]:
    names = [_usual_name(layer["settings"].get("activation", "linear")) for layer in layers]
    return [{"kind": "Layer", "settings": {"activation": x}, "rank": None} for x in names if x not in (None, "linear")]


def _usual_name(name: Any) -> Any:
    return _SYNONYMS.get(name, name) if isinstance(name, str) else name


def _usual_kind(layer: _format.Layer) -> list[str]:
    return [_usual_name(word) for word in layer["kind"].split()]


def _named(settings: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Format 2 lists a call's inputs and then its settings, sorted by their names, which the agent's own call gives."""
    if "unnamed" not in settings:
        return settings
    names = sorted(own.keys() - {"inputs"})
    inputs = settings["unnamed"][: len(own["inputs"])]
    rest = settings["unnamed"][len(inputs) :]
    if len(rest) == len(names):
        return {"inputs": inputs, **dict(zip(names, rest))}
    # The call has further inputs, or this Keras has other settings than the file's.
    return {"inputs": inputs + [each for each in rest if not names or str(each).startswith("#")]}


def _meanings(settings: dict[str, Any], rank: int | None) -> dict[str, Any]:
    """The settings in one spelling."""
    meanings = {}
    for key, value in settings.items():
        if key.endswith("activation"):
            value = _usual_name(value or "linear")
        elif key == "dtype":
            value = value or "float32"
        elif key.endswith(("axis", "axes")) and rank and all(isinstance(x, int) for x in tf.nest.flatten(value)):
            value = [axis + rank if axis < 0 else axis for axis in tf.nest.flatten(value)]
            if key != "axes":  # Those of a Dot or a transposition are in an order that matters.
                value.sort()
        meanings[_usual_name(key)] = value
    return meanings


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, list) or isinstance(other, list):
        entries, single = (one, other) if isinstance(one, list) else (other, one)
        return bool(entries) and all(_same(entry, single) for entry in entries)
    if isinstance(one, float) or isinstance(other, float):  # Keras may have kept it in float32.
        with contextlib.suppress(TypeError):
            return math.isclose(one, other, rel_tol=1e-7) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)


def _as_call(kind: str, settings: dict[str, Any]) -> str:
    return f"{kind}({', '.join(f'{key}={value}' for key, value in settings.items())})"
