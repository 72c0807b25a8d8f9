"""Keeps a description from asking for more than the file's own arrays account for. docs/checkpoints.md lists these."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _keras_compat
from rlphase._storage import _format
from rlphase._storage._schema import Refusal
from rlphase._types import Factory, Space
from rlphase.networks._recurrent import is_recurrent

DEEPEST = 48
MOST_OBJECTS = 5000
_MOST_OPTIMIZERS = 32
_SPARE = 2**16
_LARGEST_OUTPUT = 2**23
_FRAMES_WITHOUT_WEIGHTS = 16
_LARGEST_SETTINGS = {
    "replay_capacity": 10**8,
    "frame_stack": 256,
    **dict.fromkeys(("n_step", "batch_size", "sequence_length", "burn_in", "atoms", "epochs"), 2**20),
}
_NOT_SIZES = ("scale", "offset", "mean", "variance", "max_value", "mask_value")


def beyond_limit(what: str) -> Refusal:
    return Refusal(
        f"describes {what}, which its own arrays or the limits of rlphase.load do not allow. It may be damaged, or "
        "not fit a keyword that you gave. If you trust it, build the agent yourself and call its `restore`."
    )


class Limits:
    """What is left for one call of `load`."""

    def __init__(self, checkpoint: _format.Checkpoint) -> None:
        self._room = _SPARE + sum(array.size for group in checkpoint["variables"].values() for array in group)
        self._weights = self._choices = self._optimizers = 0
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trusting = False

    def check_setting(self, name: str, value: Any) -> None:
        largest = max(value, getattr(value, "for_images", 0)) if isinstance(value, int) else 0
        if largest > _LARGEST_SETTINGS.get(name, math.inf):
            raise beyond_limit(f"a {name} above {_LARGEST_SETTINGS[name]:,}")

    def check_stack(self, space: Space, frame_stack: int) -> None:
        size = spaces.flatdim(space)
        if size * frame_stack > _FRAMES_WITHOUT_WEIGHTS * (size + self._room):
            raise beyond_limit(f"a frame_stack of {frame_stack}")

    def count_space(self, kind: type, arguments: Mapping[str, Any]) -> None:
        """A Box is as large as its bounds, which are in the file. Choices need weights to tell them apart."""
        if kind is spaces.Box:
            if not all(isinstance(arguments[side], np.ndarray) for side in ("low", "high")):
                raise beyond_limit("a Box without its bounds")
        elif kind is spaces.MultiDiscrete:
            self._choices += np.abs(arguments["nvec"], dtype=np.float64).sum()
        elif kind in (spaces.Discrete, spaces.MultiBinary):
            self._choices += np.abs(arguments["n"], dtype=np.float64).prod()
        if not self._choices <= 2 * self._room:
            raise beyond_limit(f"a space of {self._choices:,.0f} entries")

    def count_optimizer(self) -> None:
        self._optimizers += 1
        if self._optimizers > _MOST_OPTIMIZERS:
            raise beyond_limit(f"more than {_MOST_OPTIMIZERS} optimizers")

    def check_layer_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Some sizes take memory before any weight does: a recurrent state, or padding."""
        for name, value in arguments.items():
            numbers = [] if name in _NOT_SIZES else [x for x in tf.nest.flatten(value) if isinstance(x, int)]
            if len(numbers) > MOST_OBJECTS or any(abs(number) > self._room for number in numbers):
                raise beyond_limit(f"a layer whose {name!r:.50} is {value!r:.100}")

    def check_outputs(self, shape: Any) -> None:
        """Of one tensor, with its batch axis."""
        if math.prod(abs(side or 1) for side in tuple(shape)[1:]) > _LARGEST_OUTPUT:
            raise beyond_limit(f"a layer with outputs of shape {tuple(shape)!r:.100}")

    def watch(self, layer: Any) -> None:
        """Holds the outputs of a layer from the file to the limit, before they are computed."""
        tells_its_shape = type(layer).compute_output_shape is not keras.layers.Layer.compute_output_shape
        if tells_its_shape and not is_recurrent(layer):
            self._layers.add(layer)

    def trusted(self, factory: Factory) -> Factory:
        """A user's own factory may load a frozen model, whose weights are in no checkpoint."""

        def make() -> Any:
            self._trusting = True
            try:
                return factory()
            finally:
                self._trusting = False

        return make

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        layer = keras.layers.Layer
        with (
            _keras_compat.intercepted(layer, "add_weight", self._add_weight),
            _keras_compat.intercepted(layer, "__call__", self._call),
        ):
            yield

    def _add_weight(self, method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        shape = kwargs.get("shape", next((x for x in args if isinstance(x, list | tuple | tf.TensorShape)), None))
        if shape is not None and not self._trusting:
            self._weights += abs(math.prod(map(int, shape)))
            if self._weights > self._room:
                raise beyond_limit(f"networks of at least {self._weights:,} weights")
        return method(layer, *args, **kwargs)

    def _call(self, method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._layers:
            for shape in _shapes_ahead(layer, args, kwargs):
                self.check_outputs(shape)
        return method(layer, *args, **kwargs)


def _shapes_ahead(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The shapes of the largest tensors that a call would make, as far as the layer can tell them."""
    if "Attention" in type(layer).__name__:
        given = [x.shape for x in tf.nest.flatten([args, kwargs]) if hasattr(x, "shape")]
        positions = max(math.prod(side or 1 for side in tuple(shape)[1:-1]) for shape in given)
        config = layer.get_config()
        width = max(positions, config.get("key_dim") or 1, config.get("value_dim") or 1)
        return [(None, config.get("num_heads", 1), positions, width)]
    try:
        shape = layer.compute_output_shape(tf.nest.map_structure(lambda x: tuple(x.shape), args[0]))
        return [tf.TensorShape(shape).as_list()]
    except (ValueError, TypeError, AttributeError, IndexError, NotImplementedError):
        return []  # If the inputs are at fault, the call itself says how.
