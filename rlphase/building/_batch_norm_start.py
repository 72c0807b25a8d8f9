"""Starts BatchNorm's moving statistics near the data, where Keras' 0 and 1 are far from it.

They move by a hundredth in each update. Until they have caught up, a pass in EVAL sees inputs of hundreds of standard
deviations where the loss sees unit ones, and values that bootstrap from such a pass run away.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from rlphase import _keras_compat
from rlphase._types import Nest
from rlphase.networks import Network
from rlphase.networks._flags import is_batch_norm
from rlphase.phase import PhaseContext

_LARGEST_NEAR = 5.0
"""The root mean square of the inputs up to which 0 and 1 are a harmless start."""
_MEASURING = PhaseContext(True, stochastic=False).probe()


def new_batch_norms(network: Network) -> list[Any]:
    """The BatchNorm and BatchRenorm layers that are to learn their statistics, and still have 0 and 1."""
    norms = [layer for layer in _keras_compat.sublayers(network) if is_batch_norm(layer) and layer.trainable]
    return [norm for norm in norms if not norm.moving_mean.numpy().any() and (norm.moving_variance.numpy() == 1).all()]


def start_statistics(network: Network, norms: list[Any], inputs: Nest) -> None:
    """Gives each channel of `norms` whose values are large in a pass over `inputs` their mean and variance."""
    calls: list[tuple[Any, np.ndarray]] = []

    def on_call(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and any(layer is norm for norm in norms):
            calls.append((layer, args[0].numpy().astype(np.float64)))
        return method(layer, *args, **kwargs)

    with _keras_compat.intercepted(keras.layers.Layer, "__call__", on_call):
        network(inputs, phase=_MEASURING)

    for norm, values in calls:
        channel_axes = np.ravel(getattr(norm, "axis", -1)) % values.ndim
        other_axes = tuple(axis for axis in range(values.ndim) if axis not in channel_axes)
        mean = values.mean(other_axes).reshape(norm.moving_mean.shape)
        variance = values.var(other_axes).reshape(norm.moving_mean.shape)
        is_far = np.square(mean) + variance > _LARGEST_NEAR**2
        norm.moving_mean.assign(np.where(is_far, mean, norm.moving_mean.numpy()))
        # A feature that has hardly moved so far may yet do so, and too large a variance does no harm.
        norm.moving_variance.assign(np.where(is_far, np.maximum(variance, 1), norm.moving_variance.numpy()))
