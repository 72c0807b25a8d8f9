"""Which `training` flag each kind of layer gets in a phase, and how the flag is passed to its `call`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import keras

from rlphase import _keras_compat
from rlphase.phase import PhaseContext

_ANY_KEYWORD = "**"

_rejecting_flag: weakref.WeakSet[Any] = weakref.WeakSet()
"""Layers that pass their `**kwargs` on to code that takes no `training`."""


def parameters(kind: Any) -> frozenset[str]:
    """The names of the parameters of a layer class's `call`, with "**" for its `**kwargs`."""
    return _cached_parameters(kind)


@functools.cache
def _cached_parameters(kind: Any) -> frozenset[str]:
    # By class, since `kind.call` may be intercepted by a new function in every pass.
    found = inspect.signature(kind.call).parameters.values()
    return frozenset(_ANY_KEYWORD if each.kind is each.VAR_KEYWORD else each.name for each in found)


def takes_flag(layer: Any) -> bool:
    """Whether the layer's `call` can be told the phase or `training`."""
    return bool(parameters(type(layer)) & {"phase", "training", _ANY_KEYWORD})


def keeps_statistics(layer: Any) -> bool:
    """Whether the layer is a batch or spectral normalisation, of Keras, of Addons or of rlphase."""
    names = ("BatchNormalization", "BatchRenorm", "SpectralNormalization")
    return any(kind.__name__.endswith(names) for kind in type(layer).__mro__)


def is_batch_norm(layer: Any) -> bool:
    """Whether the layer standardises each channel by its own moving statistics, as BatchNorm and BatchRenorm do."""
    return all(getattr(layer, name, None) is not None for name in ("moving_mean", "moving_variance"))


def training_flag(layer: Any, phase: PhaseContext) -> bool:
    """The `training` argument that a layer gets in a phase.

    In Keras' own layers, other than those with statistics, the flag switches noise on, so they get `phase.stochastic`.
    A layer that runs a user's code may mean anything by it, and gets `phase.training`.
    """
    if keeps_statistics(layer):
        return phase.training and layer.trainable
    stock = next(kind for kind in type(layer).__mro__ if _keras_compat.is_stock(kind))
    runs_users_code = isinstance(layer, keras.Model | keras.layers.Lambda) or "training" not in parameters(stock)
    return phase.training if runs_users_code else phase.stochastic


def call_with_flags(layer: Any, call: Callable[..., Any], phase: PhaseContext, args: tuple, kwargs: dict) -> Any:
    """Runs a layer's `call`, with the phase's flags in place of any that it was given."""
    names = parameters(type(layer))
    if names & {"phase", "training"}:
        bound = inspect.signature(call).bind_partial(*args, **kwargs)
        if "phase" in names:
            bound.arguments["phase"] = phase
        if "training" in names:
            bound.arguments["training"] = training_flag(layer, phase)
        args = bound.args
        kwargs = bound.kwargs
    if "training" in names or _ANY_KEYWORD not in names or layer in _rejecting_flag:
        return call(*args, **kwargs)
    if _keras_compat.is_stock(type(layer).call) and "training" not in kwargs:
        return call(*args, **kwargs)
    try:
        return call(*args, **kwargs | {"training": training_flag(layer, phase)})
    except TypeError as error:
        if "argument 'training'" not in str(error):
            raise
    # The error comes in the pass that builds the layer, so the call is safe to repeat.
    _rejecting_flag.add(layer)
    return call(*args, **kwargs)


def describe_layer(layer: Any) -> str:
    """The layer's class and name, for a message."""
    return f"{type(layer).__name__} {layer.name!r}"
