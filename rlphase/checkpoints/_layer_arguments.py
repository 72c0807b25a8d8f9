"""The arguments that would make a layer again, and the calls that would make a Functional model again.

The values are live objects, never Keras' serialised forms, which name modules to import.
"""

import warnings
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase.networks._adapters import unwrap
from rlphase.networks._blocks import MLP, NestMap
from rlphase.networks._convolutional import NatureCNN


class Call(NamedTuple):
    """One use of a layer or a Keras 3 operation in a Functional model, on symbolic tensors."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]


def layer_arguments(layer: Any) -> dict[str, Any]:
    """For a stock layer or one of rlphase's blocks. Initializers and seeds are left out: saved values replace them."""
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
    kept = {key: value for key, value in config.items() if key not in common and not _is_for_first_values(key)}
    return {key: _live(layer, key, value) for key, value in kept.items()} | common


def _is_for_first_values(key: str) -> bool:
    return key == "seed" or key.endswith("initializer")


def _mlp_arguments(mlp: MLP) -> dict[str, Any]:
    def of_kind(kind: type) -> list[Any]:
        return [layer for layer in mlp.stack if isinstance(layer, kind)]

    activations, dropouts = of_kind(keras.layers.Activation), of_kind(keras.layers.Dropout)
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
    return getattr(layer, key) if hasattr(layer, key) else getattr(layer, f"_{key}")


def is_functional(layer: Any) -> bool:
    return type(layer).__name__ == "Functional" and _keras_compat.is_stock(type(layer))


def is_symbolic(value: Any) -> bool:
    return type(value).__name__ == "KerasTensor"


def calls_in(model: Any) -> list[Call]:
    """In an order in which each finds its inputs."""
    levels = model._nodes_by_depth
    nodes = [node for depth in sorted(levels, reverse=True) for node in levels[depth] if not node.is_input]
    if _keras_compat.KERAS_3:
        return [Call(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs) for node in nodes]
    return [Call(node.layer, node.call_args, node.call_kwargs, tf.nest.flatten(node.outputs)) for node in nodes]
