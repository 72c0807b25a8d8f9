"""Layers that a network calls but Keras does not track: those in closures, globals and plain objects.

Such a layer is called hidden here. The network adopts whatever can change in it, so that it is trained, synchronised
and saved with the rest: the whole layer if its weights can change, and otherwise only its seeds.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase import _keras_compat
from rlphase.networks._flags import describe_layer, takes_flag
from rlphase.phase import PhaseContext


@dataclasses.dataclass
class _Record:
    """What the passes of one network have found out about its hidden layers.

    Attributes:
        modes: the `(training, stochastic)` of each phase that has run. Only a new one may reach new layers.
        constants: the hidden layers whose weights never change, which the network has not adopted.
        settled: the hidden layers that are built and have been examined.
        found_any: whether any hidden layer had weights or seeds.
    """

    modes: set[tuple[bool, bool]] = dataclasses.field(default_factory=set)
    constants: list[Any] = dataclasses.field(default_factory=list)
    settled: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)
    found_any: bool = False


def _record(network: Any) -> _Record:
    return vars(network).setdefault("_hidden_layers", _Record())


def has_hidden_layers(network: Any) -> bool:
    """Whether a pass has met a hidden layer with weights or seeds."""
    return _record(network).found_any


def constant_weights(network: Any) -> list[tf.Variable]:
    """The weights of frozen hidden layers. They are not the network's, so several networks may share them."""
    return [_keras_compat.raw(weight) for layer in _record(network).constants for weight in layer.weights]


def adopt_constants(network: Any) -> None:
    """Makes the frozen hidden layers the network's own after all, so that they are saved and copied with it."""
    record = _record(network)
    for layer in record.constants:
        _keras_compat.adopt_layer(network, layer)
    record.constants = []


def adopt(network: Any, called: Sequence[Any], phase: PhaseContext) -> None:
    """Adopts the untracked layers that a pass has `called`, outermost first. Refuses one that each pass makes anew."""
    record = _record(network)
    mode = (phase.training, phase.stochastic)
    for layer in called:
        is_new = layer not in record.settled and _adopt_one(network, layer)
        if layer.built:
            record.settled.add(layer)
        if not is_new:
            continue
        record.found_any = True
        if mode in record.modes:
            raise ValueError(
                f"{describe_layer(layer)} was not there in the pass before, so its weights or its noise would be "
                "neither trained nor saved. Create it once, in `__init__` or the factory, and not in `call`."
            )
    record.modes.add(mode)


def _adopt_one(network: Any, layer: Any) -> bool:
    """Adopts a layer or its seeds, and returns whether it had weights or seeds that were new to the network."""
    tracked = _keras_compat.sublayers(network)
    if any(layer is each for each in tracked):
        return False
    known = {*map(id, map(_keras_compat.raw, network.weights)), *map(id, constant_weights(network))}
    has_new_weights = any(id(_keras_compat.raw(weight)) not in known for weight in layer.weights)
    parts = [layer, *_keras_compat.sublayers(layer)]
    if has_new_weights and (layer.trainable_weights or any(map(_may_write, parts))):
        _keras_compat.adopt_layer(network, layer)
        for part in parts:
            _keras_compat.keep_seed_in_variable(part)
        return True
    if has_new_weights:
        _record(network).constants.append(layer)
    if _has_no_noise(layer):
        return has_new_weights
    _keras_compat.keep_seed_in_variable(layer)
    known_seeds = set(map(id, _keras_compat.seeds(network)))
    new_seeds = [seed for seed in _keras_compat.own_seeds(layer) if id(seed) not in known_seeds]
    for seed in new_seeds:
        _keras_compat.adopt_seed(network, seed)
    return has_new_weights or bool(new_seeds)


def _may_write(layer: Any) -> bool:
    """Whether a layer may change its own state. Only training allows that, so it must take the `training` flag."""
    return layer.trainable and takes_flag(layer) and bool(_keras_compat.own_state(layer))


def _has_no_noise(layer: Any) -> bool:
    """Whether this is one of Keras' own layers, whose rates of dropout are all zero."""
    rates = [getattr(layer, name) for name in ("rate", "dropout", "recurrent_dropout") if hasattr(layer, name)]
    return _keras_compat.is_stock(type(layer)) and bool(rates) and not any(rates)
