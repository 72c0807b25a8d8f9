"""Makes values again from the plain data that `describe` gives. It builds only what `_allowed` lists."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _keras_compat
from rlphase._keras_compat import POLICIES, under_policy
from rlphase._storage import _format
from rlphase._storage._schema import Damage, Refusal, check_schema
from rlphase.checkpoints._allowed import OPERATIONS, find_class, find_function
from rlphase.checkpoints._describe import constructor_defaults, holds_dict, portable
from rlphase.networks import NestMap, Network
from rlphase.optimizers import Optimizer

_LOOKED_UP_BY_KERAS = ("activation", "initializer", "regularizer", "constraint", "optimizer")
_NOT_SIZES = ("scale", "offset", "mean", "variance", "max_value", "mask_value")
_FROM_FILE = "_rlphase_from_file"
"""Marks the layers whose outputs count against a `SizeLimit`. Those of a user's own factory are not."""
_OBJECT_SIZE = 2**8
_OPTIMIZER_SIZE = 2**14
"""What an object counts for against a `SizeLimit`. An optimizer may have slots for every weight."""


def rebuild(description: _format.Description, limit: "SizeLimit | None" = None) -> Any:
    """A new value like the one that was described. For data from a file, give the file's `limit`.

    Raises:
        Refusal: if the description asks for a class or function that is not listed, or for more than the limit.
    """
    return _Rebuilder(limit or SizeLimit(math.inf)).build(description)


class SizeLimit:
    """Keeps a small file from asking for much memory: no size that it declares may be far above its own.

    Attributes:
        suspended: while it is set, new weights do not count.
    """

    def __init__(self, file_bytes: float) -> None:
        self._largest = 2**20 + 8 * file_bytes
        self._weights = 0
        self.suspended = False

    def check(self, what: str, size: float) -> None:
        if not size <= self._largest:
            raise Refusal(
                f"describes {what} of {size / self._largest:.3g} times the size that a file this small may ask for. It "
                "may be damaged, or not fit a keyword that you gave. If you trust it, build the agent yourself and "
                "call its `restore`."
            )

    def check_outputs(self, shape: Any) -> None:
        """Checks one row of a tensor. Outputs may be larger than the weights that make them, so they count less."""
        self.check("a layer's output", math.prod(abs(side or 1) for side in tuple(shape)[1:]) / 8)

    @contextlib.contextmanager
    def on_layers(self) -> Iterator[None]:
        """For the length of a block, checks the weights and the outputs of layers before they take any memory."""
        with (
            _keras_compat.intercepted(keras.layers.Layer, "add_weight", self._add_weight),
            _keras_compat.intercepted(keras.layers.Layer, "__call__", self._call),
        ):
            yield

    def _add_weight(self, method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        shape = kwargs.get("shape", next((x for x in args if isinstance(x, list | tuple | tf.TensorShape)), None))
        if shape is not None and not self.suspended:
            self._weights += abs(math.prod(map(int, shape)))
            self.check("weights", self._weights)
        return method(layer, *args, **kwargs)

    def _call(self, method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if vars(layer).get(_FROM_FILE):
            self.check_outputs(_largest_shape(layer, args))
        return method(layer, *args, **kwargs)


def _largest_shape(layer: Any, args: tuple[Any, ...]) -> list[Any]:
    """The shape of the largest tensor that a call would make, as far as the layer can tell it."""
    with contextlib.suppress(Exception):  # If the inputs are at fault, the call itself says how.
        if "Attention" in type(layer).__name__:
            positions = max(math.prod(x.shape[1:-1]) for x in tf.nest.flatten(args))
            return [None, getattr(layer, "num_heads", 1), positions, positions]
        if type(layer).compute_output_shape is not keras.layers.Layer.compute_output_shape:
            input_shapes = tf.nest.map_structure(lambda x: tuple(x.shape), args[0])
            return tf.TensorShape(layer.compute_output_shape(input_shapes)).as_list()
    return []


class _Rebuilder:
    """Builds one value. It numbers layers and tensors in the order in which `describe` did."""

    def __init__(self, limit: SizeLimit) -> None:
        self._limit = limit
        self._size = 0
        self._layers: list[tuple[Any, int]] = []
        """Each layer with its size, which counts again wherever it is shared."""
        self._tensors: list[Any] = []

    def build(self, description: _format.Description) -> Any:
        if isinstance(description, np.ndarray):
            return np.array(description)
        if isinstance(description, list):
            return [self.build(each) for each in description]
        if not isinstance(description, dict):
            return description
        check_schema(description, _format.Entry, "a description")
        arguments = description["arguments"]
        match description["kind"]:
            case "tuple":
                return tuple(self.build(arguments["entries"]))
            case "dict":
                return dict(zip(self.build(arguments["keys"]), self.build(arguments["values"]), strict=True))
            case "slice":
                return slice(*self.build(arguments["entries"]))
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
        return self._new_object(description["kind"], arguments)

    def _count(self, size: int) -> None:
        self._size += size
        self._limit.check("an argument", self._size)

    def _new_object(self, kind: str, arguments: dict[str, Any]) -> Any:
        size_before = self._size
        self._count(_OBJECT_SIZE)
        if kind in ("Sequential", "Functional"):
            check_schema(arguments["name"], str | None, "a model's name")
            value = self._sequential(arguments) if kind == "Sequential" else self._functional(arguments)
        else:
            value = self._instance(find_class(kind), {key: self.build(each) for key, each in arguments.items()})
        if isinstance(value, keras.layers.Layer):
            if arguments.get("trainable") is False:  # Setting it to True would thaw the layers inside.
                value.trainable = False
            self._layers.append((value, self._size - size_before))
        return value

    def _instance(self, kind: Any, arguments: dict[str, Any]) -> Any:
        if issubclass(kind, spaces.Space):
            # A discrete space needs memory for each value. A Box needs it for each entry of its shape.
            entries = np.abs(arguments.get("n", arguments.get("shape", 1)), dtype=np.float64).prod()
            self._count(entries + np.abs(arguments.get("nvec", 0), dtype=np.float64).sum())
            return kind(**arguments)
        _refuse_what_keras_would_look_up(kind, arguments)
        if issubclass(kind, (Optimizer, *_keras_compat.OPTIMIZER_TYPES)):
            self._count(_OPTIMIZER_SIZE)
        if _keras_compat.is_stock(kind):
            arguments = _for_this_keras(kind, arguments)
        return self._layer(kind, arguments) if issubclass(kind, keras.layers.Layer) else kind(**arguments)

    def _layer(self, kind: Any, arguments: dict[str, Any]) -> Any:
        for name in arguments.keys() - _NOT_SIZES:  # A recurrent state, for one, takes memory before any weight does.
            self._limit.check(f"a layer's {name!r:.50}", _largest_integer(arguments[name]))
        if arguments["dtype"] not in POLICIES:
            raise Damage(f"{arguments['dtype']!r:.100} is no dtype policy")
        if issubclass(kind, Network):  # rlphase's blocks take none of the arguments that Keras' layers share.
            with under_policy(arguments["dtype"]):
                return kind(**{key: x for key, x in arguments.items() if key not in ("dtype", "name", "trainable")})
        layer = kind(**arguments)
        vars(layer)[_FROM_FILE] = True
        return layer

    def _sequential(self, arguments: dict[str, Any]) -> Any:
        declared = [] if arguments["input"] is None else [self._input(arguments["input"])]
        return keras.Sequential([*declared, *self.build(arguments["layers"])], name=arguments["name"])

    def _functional(self, arguments: dict[str, Any]) -> Any:
        outer_tensors = self._tensors
        self._tensors = [self._input(each) for each in arguments["declared"]]
        for call in arguments["calls"]:
            for tensor in tf.nest.flatten(self._call(call)):
                self._count(_OBJECT_SIZE)
                self._limit.check_outputs(tensor.shape)
                self._tensors.append(tensor)
        model = keras.Model(self.build(arguments["inputs"]), self.build(arguments["outputs"]), name=arguments["name"])
        self._tensors = outer_tensors
        return model

    def _call(self, call: dict[str, Any]) -> Any:
        """Applies a layer, or an operation of `keras.ops`, to symbolic tensors."""
        called = self.build(call["called"])
        args = self.build(call["args"])
        kwargs = self.build(call["kwargs"])
        if isinstance(called, str):
            if called == "Split":  # It makes as many tensors as it is told to.
                sections = [x for x in (*args, *kwargs.values()) if isinstance(x, int)]
                self._limit.check("a split", _largest_integer(sections) * _OBJECT_SIZE)
            function = getattr(keras.ops, OPERATIONS[called])
            return function(*args, **_for_this_keras(function, kwargs))
        if not isinstance(called, keras.layers.Layer):
            raise Damage("a model calls something that is no layer")
        return called(*args, **kwargs)

    def _input(self, declared: _format.Input) -> Any:
        check_schema(declared, _format.Input, "a model's input")
        self._limit.check_outputs([None, *declared["shape"]])
        shape = tuple(declared["shape"])
        return keras.Input(shape, declared["batch_size"], dtype=declared["dtype"], name=declared["name"])


def _largest_integer(nest: Any) -> int:
    return max((abs(x) for x in tf.nest.flatten(nest) if isinstance(x, int)), default=0)


def _for_this_keras(kind: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that another Keras wrote, less those that this one does not know and that are switched off."""
    known = constructor_defaults(kind)
    return {name: x for name, x in portable(arguments).items() if name in known or not (x is None or x is False)}


def _refuse_what_keras_would_look_up(kind: type, arguments: dict[str, Any]) -> None:
    """Keras takes a dict, or in some places a string, for the name of something to find or import."""
    for name, value in arguments.items():
        is_name = isinstance(value, str) and name.endswith(_LOOKED_UP_BY_KERAS)
        if is_name or (holds_dict(value) and kind is not NestMap):
            raise Damage(f"the {name!r:.50} of a {kind.__name__} cannot be {value!r:.100}")
