"""Describes values as plain data, from which `rebuild` makes them again.

A description holds live objects' arguments, and never Keras' serialised forms, which name modules to import.
"""

import dataclasses
import functools
import inspect
import re
import warnings
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _keras_compat
from rlphase._defaults import UnlessImages, UnlessManyEnvs
from rlphase._keras_compat import POLICIES
from rlphase._storage import _format
from rlphase.buffers._hindsight import Hindsight, without_code
from rlphase.checkpoints._allowed import OPERATIONS, name_of_class, name_of_function
from rlphase.networks import Network, unwrap
from rlphase.networks._blocks import MLP, NestMap
from rlphase.networks._convolutional import NatureCNN
from rlphase.optimizers import Optimizer
from rlphase.optimizers._gradient import Gradient, wrapped_by

_AUTOMATIC_NAMES = ("model", "input", "inputlayer", "kerastensor")
_BY_OTHER_MEANS = ("batch_input_shape", "query_shape", "key_shape", "value_shape")
"""Keras 2 puts these input shapes in a config. The first call gives them again."""


def describe(value: Any, *, sequential_inputs: bool = True, initializers: bool = False) -> _format.Description:
    """Plain data for a number, a nest, a space, phases, a schedule, an optimizer, a layer, a model or a list of layers.

    It holds only JSON's types and arrays. docs/formats.md specifies it. Describe a config setting by setting.

    Args:
        value: what to describe.
        sequential_inputs: whether to keep the input shape of a Sequential model, which may come from its first call.
        initializers: whether to keep those of layers, which matter only where no saved weights follow.

    Raises:
        Undescribable: if the value holds a class or function that `_allowed` does not list.
    """
    return _Describer(sequential_inputs, initializers).describe(value)


class Undescribable(Exception):
    """Its text names the thing that cannot be described."""


class Call(NamedTuple):
    """One use of a layer or a Keras 3 operation in a Functional model, on symbolic tensors."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]


def entry(kind: str, /, **arguments: _format.Description) -> _format.Entry:
    return {"kind": kind, "arguments": arguments}


class _Describer:
    """Describes one value. A layer or a symbolic tensor that occurs again in it goes by its number."""

    def __init__(self, sequential_inputs: bool, initializers: bool) -> None:
        self._initializers = initializers
        self._sequential_inputs = sequential_inputs
        self._layers: dict[int, int] = {}
        self._tensors: dict[int, int] = {}

    def describe(self, value: Any) -> _format.Description:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return value if isinstance(value, np.ndarray) else value.item()
        if isinstance(value, list):
            return [self.describe(each) for each in value]
        if isinstance(value, tuple | tf.TensorShape) and not hasattr(value, "_fields"):
            return entry("tuple", entries=self.describe(list(value)))
        if isinstance(value, dict):
            return entry("dict", keys=self.describe(list(value)), values=self.describe([*value.values()]))
        if isinstance(value, slice):
            return entry("slice", entries=self.describe([value.start, value.stop, value.step]))
        if value is Ellipsis:
            return entry("ellipsis")
        if is_symbolic(value):
            return entry("tensor", number=self._tensors[id(value)])
        if isinstance(value, keras.layers.Layer):
            return self._layer(value)
        if (name := name_of_class(type(value))) is not None:
            return self._object(name, _arguments(value))
        if (name := name_of_function(value)) is not None:
            return entry("function", name=name)
        raise Undescribable(getattr(value, "__name__", type(value).__name__))

    def _object(self, kind: str, arguments: dict[str, Any]) -> _format.Entry:
        return entry(kind, **{key: self.describe(value) for key, value in arguments.items()})

    def _layer(self, layer: Any) -> _format.Description:
        if isinstance(layer, Network) and (source := unwrap(layer)) is not layer:
            return self.describe(source)
        if id(layer) in self._layers:
            return entry("shared layer", number=self._layers[id(layer)])
        if type(layer) is keras.Sequential:
            described = self._sequential(layer)
        elif is_functional(layer):
            described = self._functional(layer)
        elif (name := name_of_class(type(layer))) is not None:
            described = self._object(
                name, _whole_arguments(layer) | (_chosen_initializers(layer) if self._initializers else {})
            )
        else:
            raise Undescribable(type(layer).__name__)
        self._layers[id(layer)] = len(self._layers)
        return described

    def _sequential(self, model: Any) -> _format.Entry:
        layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
        inputs = list(getattr(model, "inputs", None) or ())
        declared = None
        if self._sequential_inputs and len(inputs) == 1:
            declared = _input(inputs[0]) | {"name": None}
            if not any(getattr(layer, "stateful", False) for layer in layers):
                declared["batch_size"] = None  # It may be that of the first call.
        return entry("Sequential", input=declared, layers=self.describe(layers), **_model_arguments(model))

    def _functional(self, model: Any) -> _format.Entry:
        outer_tensors = self._tensors
        self._tensors = {id(tensor): index for index, tensor in enumerate(model.inputs)}
        count = len(self._tensors)
        calls = []
        for call in calls_in(model):
            calls.append(self._call(call))
            self._tensors |= {id(tensor): count + index for index, tensor in enumerate(call.outputs)}
            count += len(call.outputs)
        ends = {"inputs": self.describe(model.input), "outputs": self.describe(model.output)}
        self._tensors = outer_tensors
        declared = [_input(tensor) for tensor in model.inputs]
        return entry("Functional", declared=declared, calls=calls, **ends, **_model_arguments(model))

    def _call(self, call: Call) -> dict[str, Any]:
        name = type(call.operation).__name__
        kwargs = dict(call.kwargs)
        if isinstance(call.operation, keras.layers.Layer):
            called = self.describe(call.operation)
        elif _keras_compat.is_stock(type(call.operation)) and name in OPERATIONS:
            called = name
            kwargs |= {key: value for key, value in call.operation.get_config().items() if key != "name"}
        else:
            raise Undescribable(name)
        return {"called": called, "args": self.describe(list(call.args)), "kwargs": self.describe(kwargs)}


def _input(tensor: Any) -> dict[str, Any]:
    batch_size, *shape = tuple(tensor.shape)
    dtype = getattr(tensor.dtype, "name", tensor.dtype)
    return {"shape": shape, "batch_size": batch_size, "dtype": dtype, "name": _chosen_name(tensor)}


def _model_arguments(model: Any) -> dict[str, Any]:
    return {"name": _chosen_name(model), "trainable": bool(model.trainable)}


def _chosen_name(thing: Any) -> str | None:
    """None for a name that Keras made up, which depends on what else the process has built."""
    stem = re.sub(r"^(forward_|backward_)|_\d+$|_", "", thing.name)
    return None if stem in (type(thing).__name__.lower(), *_AUTOMATIC_NAMES) else str(thing.name)


def _whole_arguments(layer: Any) -> dict[str, Any]:
    """A layer's arguments. It is refused unless they and its weights are all that it is."""
    kind = type(layer).__name__
    arguments = layer_arguments(layer)
    if kind != "NestMap" and holds_dict(list(arguments.values())):
        raise Undescribable(f"{kind} with a dict among its settings")
    if arguments["dtype"] not in POLICIES:
        raise Undescribable(f"{kind} with dtype {arguments['dtype']}")
    if kind == "Normalization" and arguments["mean"] is None:  # It computes with copies that `adapt` made.
        raise Undescribable("adapted Normalization")
    if isinstance(layer, Network) and len({each.trainable for each in (layer, *_keras_compat.sublayers(layer))}) > 1:
        if kind != "NestMap":
            raise Undescribable(f"partly frozen {kind}")
        arguments["trainable"] = True
    return _without_defaults(type(layer), arguments | {"name": _chosen_name(layer)})


def _chosen_initializers(layer: Any) -> dict[str, Any]:
    """A layer's initializers, but for those that are its constructor's defaults, such as "glorot_uniform"."""
    kind: Any = type(layer)
    chosen = {}
    for name, default in constructor_defaults(kind).items():
        if name.endswith("initializer") and (initializer := getattr(layer, name, None)) is not None:
            is_usual_kind = type(initializer).__name__.lower().endswith(str(default).replace("_", ""))
            if not is_usual_kind or _arguments(initializer):
                chosen[name] = initializer
    return chosen


def _arguments(value: Any) -> dict[str, Any]:
    """The arguments of an instance of a listed class that is no layer."""
    if isinstance(value, spaces.Space):
        return _space_arguments(value)
    if isinstance(value, UnlessImages):
        return {"usual": int(value), "for_images": value.for_images}
    if isinstance(value, UnlessManyEnvs):
        return {"usual": int(value)}
    if isinstance(value, Hindsight):
        return dict(vars(without_code(value)))
    if dataclasses.is_dataclass(value):
        return dict(vars(value))
    if isinstance(value, Optimizer):
        return _own_optimizer_arguments(value)
    is_optimizer = isinstance(value, _keras_compat.OPTIMIZER_TYPES)
    return _without_defaults(type(value), _keras_optimizer_arguments(value) if is_optimizer else value.get_config())


def _space_arguments(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"spaces": list(space.spaces.items())}  # Pairs keep their order, and a dict would be sorted.
    if isinstance(space, spaces.Tuple):
        return {"spaces": list(space.spaces)}
    if isinstance(space, spaces.MultiBinary):
        return {"n": space.n}
    if isinstance(space, spaces.Discrete):
        return {"n": space.n, "start": space.start} | ({} if space.dtype == np.int64 else {"dtype": space.dtype.name})
    if isinstance(space, spaces.MultiDiscrete):
        return {"nvec": space.nvec, "start": space.start, "dtype": space.dtype.name}
    low = np.asarray(space.low)
    high = np.asarray(space.high)
    if space.dtype.kind == "i" and not space.is_bounded():  # Whole numbers have no infinity.
        low = np.where(space.bounded_below, low, -np.inf)
        high = np.where(space.bounded_above, high, np.inf)
    return {"low": low, "high": high, "dtype": space.dtype.name}


def _without_defaults(kind: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the arguments that are at their defaults, so that a Keras which lacks one can build the object."""

    def is_default(name: str, value: Any) -> bool:
        default = constructor_defaults(kind).get(name)
        return type(value) is type(default) and isinstance(value, bool | int | float | str | None) and value == default

    return {name: value for name, value in arguments.items() if not is_default(name, value)}


@functools.cache
def constructor_defaults(kind: Any) -> dict[str, Any]:
    """The default of each parameter of a function, or of the constructors of a class and its bases."""
    functions = [kind]
    if isinstance(kind, type):
        functions = [vars(base)["__init__"] for base in reversed(kind.__mro__[:-1]) if "__init__" in vars(base)]
    return {name: each.default for one in functions for name, each in inspect.signature(one).parameters.items()}


def holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list | tuple) and any(map(holds_dict, value)))


# Reading the arguments back from layers and models.


def layer_arguments(layer: Any) -> dict[str, Any]:
    """The arguments of a stock layer or one of rlphase's blocks, less initializers and seeds, which a file replaces."""
    common = {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy.name}
    if isinstance(layer, MLP):
        return _mlp_arguments(layer) | common
    if isinstance(layer, NatureCNN):
        pixel_range = None if layer.assumes_range else (layer.scale._low, layer.scale._high)
        own = {"units": layer.stack[-1].units, "pixel_range": pixel_range, "channels_first": layer._channels_first}
        return own | common
    if isinstance(layer, NestMap):
        return {"branches": dict(zip(layer._keys, map(unwrap, layer.parts)))} | common
    with warnings.catch_warnings(action="ignore"):  # Keras warns of the lambdas that it serialises.
        config = layer.get_config()
    for name in inspect.signature(type(layer).__init__).parameters.keys() - config.keys():
        if isinstance(value := vars(layer).get(name), int | float | tuple):  # Keras 3.7 forgets ELU's alpha, for one.
            config[name] = value
    kept = [key for key in sorted(config) if key not in (*common, "seed") and not key.endswith("initializer")]
    return portable({key: _live(layer, key, config[key]) for key in kept}) | common


def portable(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments in the spelling that every version of Keras takes."""
    arguments = {name: value for name, value in arguments.items() if name not in _BY_OTHER_MEANS}
    if isinstance(axis := arguments.get("axis"), list | tuple) and len(axis) == 1:
        arguments["axis"] = axis[0]
    return arguments


def _mlp_arguments(mlp: MLP) -> dict[str, Any]:
    def of_kind(kind: type) -> list[Any]:
        return [layer for layer in mlp.stack if isinstance(layer, kind)]

    activations = of_kind(keras.layers.Activation)
    dropouts = of_kind(keras.layers.Dropout)
    return {
        "units": [layer.units for layer in of_kind(keras.layers.Dense)],
        "activation": activations[0].activation if activations else None,
        "layer_norm": bool(of_kind(keras.layers.LayerNormalization)),
        "dropout": dropouts[0].rate if dropouts else 0.0,
    }


def _live(layer: Any, key: str, value: Any) -> Any:
    """The object that an entry of a config was serialised from."""
    if value is None or not (isinstance(value, dict) or key == "cells" or key.endswith("activation")):
        return value
    if key == "layer" and isinstance(layer, keras.layers.Bidirectional):
        return layer.forward_layer
    return getattr(layer, key, getattr(layer, f"_{key}", value))


def is_functional(layer: Any) -> bool:
    return type(layer).__name__ == "Functional" and _keras_compat.is_stock(type(layer))


def is_symbolic(value: Any) -> bool:
    return type(value).__name__ == "KerasTensor"


def calls_in(model: Any) -> list[Call]:
    """The calls of a Functional model, in an order in which each comes after those that make its inputs."""
    levels = model._nodes_by_depth
    nodes = [node for depth in sorted(levels, reverse=True) for node in levels[depth] if not node.is_input]
    if not _keras_compat.KERAS_3:
        return [Call(node.layer, node.call_args, node.call_kwargs, tf.nest.flatten(node.outputs)) for node in nodes]
    # Before 3.16, Keras adds the masks that it passes on to a layer's arguments, and their operations to the model.
    needed = set(map(id, model.outputs))
    calls = []
    for node in reversed(nodes):
        if needed & set(map(id, node.outputs)):
            passed_on = {id(getattr(tensor, "_keras_mask", None)) for tensor in node.input_tensors} | {id(None)}
            kwargs = {
                key: value
                for key, value in node.arguments.kwargs.items()
                if not (key.endswith("mask") and passed_on.issuperset(map(id, tf.nest.flatten(value))))
            }
            needed |= set(map(id, tf.nest.flatten([node.arguments.args, kwargs])))
            calls.append(Call(node.operation, node.arguments.args, kwargs, node.outputs))
    return calls[::-1]


# Reading the arguments back from optimizers, with their settings as they are now.


def _own_optimizer_arguments(optimizer: Any) -> dict[str, Any]:
    """A constructor takes the optimizers that it wraps first, and keeps each other argument as `_<name>`."""
    names = list(inspect.signature(type(optimizer)).parameters)
    inner = [optimizer._keras] if isinstance(optimizer, Gradient) else optimizer._inner()
    settings = {
        name: optimizer.learning_rate if name == "learning_rate" else getattr(optimizer, f"_{name}")
        for name in names[len(inner) :]
    }
    return dict(zip(names, inner)) | settings


def _keras_optimizer_arguments(optimizer: Any) -> dict[str, Any]:
    attributes = vars(optimizer)
    excludes = any(value for name, value in attributes.items() if name.startswith("_exclude_from_weight_decay"))
    if excludes or attributes.get("gradient_transformers"):
        raise ValueError("Keras leaves exclusions from weight decay and gradient transformers out of a config.")
    arguments = {key: value for key, value in optimizer.get_config().items() if key != "name"}
    if (inner := wrapped_by(optimizer)) is not None:
        arguments["optimizer"] = inner
    elif callable(rate := _keras_compat.learning_rate_setting(optimizer)):
        arguments["learning_rate"] = rate
    return arguments
