"""Keeps a forward pass from changing the variables that its phase protects.

Another thread may be training the same variables. So a pass puts back only what it has itself written, and
writes that it would never read back are not made at all.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase.phase import PhaseContext


def held_to(network: Any, phase: PhaseContext, *, building: bool) -> contextlib.AbstractContextManager[None]:
    """Guards the variables of `network` for one pass. While `building`, a layer may set its weights from the data."""
    layers = _keras_compat.sublayers(network)
    weights: list[Any] = []
    unread: list[Any] = []
    seeds: list[tf.Variable] = []
    if phase.training and not phase.update_state:
        weights = network.weights  # Spectral normalisation writes even to a trainable kernel.
        norms = [layer for layer in layers if type(layer) is keras.layers.BatchNormalization]
        unread = [statistic for norm in norms for statistic in _keras_compat.own_state(norm)]
    elif not phase.update_state and not building:
        custom = [layer for layer in (network, *layers) if not _keras_compat.is_stock(type(layer))]
        weights = [weight for layer in custom for weight in _keras_compat.own_state(layer)]
    if not phase.fresh_noise and (phase.stochastic or phase.training):
        seeds = _keras_compat.seeds(network)
    elif not phase.stochastic:
        unread += [seed for layer in layers if _draws_unused_noise(layer) for seed in _keras_compat.seeds(layer)]
    if not (weights or unread or seeds):
        return contextlib.nullcontext()
    return _undone(
        always=seeds, if_written=[*map(_keras_compat.raw, weights)], dropped=[*map(_keras_compat.raw, unread)]
    )


def _draws_unused_noise(layer: Any) -> bool:
    """Keras' RNN and augmentation layers draw noise even when they will not use it."""
    return (
        _keras_compat.is_stock(type(layer))
        and not isinstance(layer, keras.layers.Dropout)
        and not _keras_compat.sublayers(layer)
    )


@contextlib.contextmanager
def _undone(
    *, always: Sequence[tf.Variable], if_written: Sequence[tf.Variable], dropped: Sequence[tf.Variable]
) -> Iterator[None]:
    # A handle identifies a variable through the wrappers that Keras puts around it.
    variables = {id(variable.handle): variable for variable in (*if_written, *always)}
    saved = {key: variable.read_value() for key, variable in variables.items()}
    written = {id(variable.handle) for variable in always}
    refused = {id(variable.handle) for variable in dropped}

    def allow(variable: tf.Variable | None) -> bool:
        if variable is None:
            written.update(variables)
            return True
        if id(variable.handle) in refused:
            return False
        written.add(id(variable.handle))
        return True

    try:
        with _keras_compat.writes_intercepted(allow):
            yield
    finally:
        for key, variable in variables.items():
            if key in written:
                variable.assign(saved[key])
