"""Makes values from the descriptions in a file, out of the catalogue and within the limits."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _keras_compat
from rlphase._dtype_policy import POLICIES, under_policy
from rlphase._storage import _format
from rlphase._storage._schema import Damage, check_schema
from rlphase.checkpoints._allowed import OPERATIONS, find_class, find_function
from rlphase.checkpoints._limits import DEEPEST, MOST_OBJECTS, Limits, beyond_limit
from rlphase.networks import NestMap, Network
from rlphase.optimizers import Optimizer

_LOOKED_UP_BY_KERAS = ("activation", "initializer", "regularizer", "constraint", "optimizer")


def checked_policy(name: Any) -> str:
    if not isinstance(name, str) or name not in POLICIES:
        raise Damage(f"{name!r:.100} is no dtype policy")
    return name


class ValueBuilder:
    """Builds one value. It numbers layers and tensors as `Describer` did."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._layers: list[tuple[Any, int]] = []
        """Each with the number of objects in it, which count again wherever it is shared."""
        self._tensors: list[Any] = []
        self._depth = self._objects = 0

    def build(self, description: _format.Description) -> Any:
        if isinstance(description, np.ndarray):
            return np.array(description)
        if not isinstance(description, list | dict):
            return description
        self._depth += 1
        if self._depth > DEEPEST:
            raise beyond_limit(f"a nest of more than {DEEPEST} levels")
        value = (
            [self.build(each) for each in description] if isinstance(description, list) else self._entry(description)
        )
        self._depth -= 1
        return value

    def _entry(self, entry: Any) -> Any:
        check_schema(entry, _format.Entry, "a description")
        kind, arguments = entry["kind"], entry["arguments"]
        match kind:
            case "tuple":
                return tuple(self._list(arguments["entries"]))
            case "dict":
                return dict(zip(self._list(arguments["keys"]), self._list(arguments["values"]), strict=True))
            case "slice":
                return slice(*self._list(arguments["entries"]))
            case "ellipsis":
                return Ellipsis
            case "function":
                return find_function(arguments["name"])
            case "tensor":
                return self._tensors[arguments["number"]]
            case "shared layer":
                layer, size = self._layers[arguments["number"]]
                self._count(size)
                return layer
        before = self._objects
        self._count(1)
        match kind:
            case "Sequential":
                value = self._sequential(arguments)
            case "Functional":
                value = self._functional(arguments)
            case _:
                value = self._object(find_class(kind), {key: self.build(each) for key, each in arguments.items()})
        if isinstance(value, keras.layers.Layer):
            self._layers.append((value, self._objects - before))
        return value

    def _list(self, descriptions: Any) -> list[Any]:
        check_schema(descriptions, list, "a description's list")
        return self.build(descriptions)

    def _count(self, objects: int) -> None:
        self._objects += objects
        if self._objects > MOST_OBJECTS:
            raise beyond_limit(f"more than {MOST_OBJECTS:,} objects in one argument")

    def _object(self, kind: Any, arguments: dict[str, Any]) -> Any:
        if issubclass(kind, spaces.Space):
            self._limits.count_space(kind, arguments)
            return kind(**arguments)
        _refuse_what_keras_would_look_up(kind, arguments)
        if issubclass(kind, (Optimizer, *_keras_compat.OPTIMIZER_TYPES)):
            self._limits.count_optimizer()
        if not issubclass(kind, keras.layers.Layer):
            return kind(**arguments)
        self._limits.check_layer_arguments(arguments)
        policy = checked_policy(arguments.get("dtype"))
        if not issubclass(kind, Network):
            layer = kind(**arguments)
            self._limits.watch(layer)
            return layer
        # rlphase's blocks take none of the arguments that all of Keras' layers have.
        with under_policy(policy):
            block = kind(**{key: x for key, x in arguments.items() if key not in ("dtype", "name", "trainable")})
        return _frozen_if_told(block, arguments)

    def _sequential(self, arguments: dict[str, Any]) -> Any:
        declared = [] if arguments["input"] is None else [self._input(arguments["input"])]
        check_schema(arguments["name"], str | None, "a model's name")
        model = keras.Sequential([*declared, *self._list(arguments["layers"])], name=arguments["name"])
        return _frozen_if_told(model, arguments)

    def _functional(self, arguments: dict[str, Any]) -> Any:
        check_schema(arguments["name"], str | None, "a model's name")
        self._count(len(arguments["declared"]) + len(arguments["calls"]))
        outer, self._tensors = self._tensors, [self._input(each) for each in arguments["declared"]]
        for call in arguments["calls"]:
            called = call["called"]
            function = getattr(keras.ops, OPERATIONS[called]) if isinstance(called, str) else self.build(called)
            if not isinstance(called, str) and not isinstance(function, keras.layers.Layer):
                raise Damage("a model calls something that is no layer")
            args, kwargs = self._list(call["args"]), self.build(call["kwargs"])
            if called == "Split":  # It makes as many tensors as it is told to.
                self._limits.check_layer_arguments({"number of parts": [args, kwargs]})
            outputs = tf.nest.flatten(function(*args, **kwargs))
            self._count(len(outputs) - 1)
            for tensor in outputs:
                self._limits.check_outputs(tensor.shape)
                self._tensors.append(tensor)
        model = keras.Model(self.build(arguments["inputs"]), self.build(arguments["outputs"]), name=arguments["name"])
        self._tensors = outer
        return _frozen_if_told(model, arguments)

    def _input(self, declared: _format.Input) -> Any:
        check_schema(declared, _format.Input, "a model's input")
        self._limits.check_outputs([None, *declared["shape"]])
        return keras.Input(
            tuple(declared["shape"]), declared["batch_size"], dtype=declared["dtype"], name=declared["name"]
        )


def _frozen_if_told(layer: Any, arguments: dict[str, Any]) -> Any:
    """Never thaws it, which would thaw the layers inside."""
    if arguments.get("trainable") is False:
        layer.trainable = False
    return layer


def _refuse_what_keras_would_look_up(kind: type, arguments: dict[str, Any]) -> None:
    """Keras takes a dict, or in some places a string, for the name of something to find or import."""
    for name, value in arguments.items():
        is_name = isinstance(value, str) and name.endswith(_LOOKED_UP_BY_KERAS)
        if is_name or (_holds_dict(value) and kind is not NestMap):
            raise Damage(f"the {name!r:.50} of a {kind.__name__} cannot be {value!r:.100}")


def _holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list | tuple) and any(map(_holds_dict, value)))
