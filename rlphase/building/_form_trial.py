"""Runs a new network on inputs of one form, to see whether that is the form that it was written for.

Most wrong forms show as an error in the first pass. But an Embedding runs on one-hots as well as on ids, so what
reaches it has to be read from the values: each discrete input gets one more pass, on a batch whose rows differ in
that input alone. The numbers that the Embedding gets then show whether they come from it, and whether they are ids.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._types import Nest
from rlphase.inputs._input_forms import ROWS, DiscreteInput, Examples, Form
from rlphase.networks import _scope
from rlphase.networks._flags import describe_layer
from rlphase.networks._network import Network
from rlphase.networks._recurrent import declared_inputs
from rlphase.phase import EVAL
from rlphase.spaces._observations import Shape

WIDE = 1024
"""One-hots wider than this are too costly to pass through an Embedding, even on trial."""
_LARGEST_EXACT_INTEGER = {tf.float16: 2**11, tf.bfloat16: 2**8, tf.float32: 2**24}


class BadEmbedding(ValueError):
    """An Embedding gets the ids that are meant for it, and cannot take them. No other form would help."""


class SilentlyWrong(ValueError):
    """The network runs without an error, but an Embedding gets one-hots, or a model drops an input."""


class Trial(NamedTuple):
    """What came of running a network on one form.

    Attributes:
        outputs: those of the first pass, or None if it raised an error.
        problem: why the form does not suit the network, or None if it does.
        suggestion: the same form, with the ids that the network seems to want.
        held_warnings: those of the passes. They would mislead if the form is dropped, so they are not yet shown.
    """

    network: Network
    form: Form
    inputs: Nest
    outputs: Nest
    problem: Exception | None
    suggestion: Form
    held_warnings: list[warnings.WarningMessage]


def run_trial(network: Network, torso: Network, form: Form, examples: Examples) -> Trial:
    """Makes the first passes of `network`, which begins with `torso`. They build it, as any first pass would."""
    inputs = examples.inputs(form)
    wide = [each.width for index, each in examples.discrete.items() if each.width > WIDE and index not in form.ids]
    probes = {}
    with warnings.catch_warnings(record=True) as held_warnings:
        warnings.simplefilter("always")
        first = _watched_pass(network, torso, inputs, wide)
        for index, discrete in examples.discrete.items() if first.lookups else ():
            probes[index] = _watched_pass(network, torso, examples.varying(form, index, _rising_ids(discrete)), wide)

    # A pass that fails may not reach every Embedding, so it is no evidence against the ids that the form has.
    error = first.error or _dropped_input(first, form, examples, inputs) or _wrong_outputs(first, form, network, torso)
    error = error or _first([probe.error for index, probe in probes.items() if index in form.ids])
    embedded = [index for index, probe in probes.items() if _is_embedded(index, probe, form, examples)]
    ids = _wanted_ids(form, examples, embedded, _declared_shapes(first, form, examples, inputs), keep=bool(error))

    problem = _bad_embedding(probes, form, examples) or error or _embedded_one_hots(probes, form, examples)
    if problem is None and ids.keys() != form.ids.keys():
        problem = ValueError("The network takes other inputs as ids than those that it got as ids.")
    return Trial(network, form, inputs, first.outputs, problem, dataclasses.replace(form, ids=ids), held_warnings)


def _first(errors: list[Exception | None]) -> Exception | None:
    return next((error for error in errors if error is not None), None)


# Watching a pass.


class _Lookup(NamedTuple):
    """One call of an Embedding."""

    layer: Any
    ids: tf.Tensor

    def by_row(self) -> np.ndarray:
        return tf.cast(self.ids, tf.float64).numpy().reshape(ROWS, -1)


@dataclasses.dataclass
class _Pass:
    """What one forward pass showed."""

    error: Exception | None = None
    outputs: Nest = None
    torso_outputs: Nest = None
    first_layer: Any = None
    """The first layer or model that got as many tensors as the network did."""
    lookups: list[_Lookup] = dataclasses.field(default_factory=list)
    declared: list[tuple[Any, Shape]] = dataclasses.field(default_factory=list)
    """Each tensor that a model got, with the shape of the `keras.Input` that took it."""


def _watched_pass(network: Network, torso: Network, inputs: Nest, wide: list[int]) -> _Pass:
    """One pass in EVAL. It is stopped before an Embedding looks up a one-hot that has one of the `wide` widths."""
    seen = _Pass()

    def before_layer(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("inputs")
        if seen.first_layer is None and len(tf.nest.flatten(given)) == len(tf.nest.flatten(inputs)):
            seen.first_layer = layer
        seen.declared += _with_declared_shapes(layer, given)
        if isinstance(layer, keras.layers.Embedding) and _has_rows(given):
            seen.lookups.append(_Lookup(layer, given))
            if math.prod(given.shape) // ROWS in wide:
                raise ValueError(f"{describe_layer(layer)} would look up each entry of a one-hot vector.")
        return method(layer, *args, **kwargs)

    def after_layer(layer: Any, results: Any) -> None:
        if layer is torso:
            seen.torso_outputs = results[0]

    try:
        with _keras_compat.intercepted(keras.layers.Layer, "__call__", before_layer), _scope.observed(after_layer):
            seen.outputs, _ = network(inputs, phase=EVAL)
    except Exception as error:  # A model may raise anything on inputs that it was not written for.
        seen.error = error
    return seen


def _has_rows(given: Any) -> bool:
    return tf.is_tensor(given) and hasattr(given, "numpy") and math.prod(given.shape) % ROWS == 0


def _with_declared_shapes(layer: Any, given: Nest) -> list[tuple[Any, Shape]]:
    if not (declared := declared_inputs(layer)):
        return []
    if isinstance(given, dict) and all(name in given for name in input_names(layer)):
        given = [given[name] for name in input_names(layer)]
    tensors = tf.nest.flatten(given)
    if len(tensors) != len(declared):
        return []
    return [(tensor, tuple(entry.shape[1:])) for tensor, entry in zip(tensors, declared)]


def input_names(model: Any) -> list[str]:
    """The keys by which a dict reaches a model's inputs, in their order."""
    return sorted(model.input) if takes_dict(model) else [entry.name for entry in declared_inputs(model)]


def takes_dict(model: Any) -> bool:
    return isinstance(getattr(model, "input", None), dict)


# What the first pass shows.


def _dropped_input(seen: _Pass, form: Form, examples: Examples, inputs: Nest) -> Exception | None:
    """Keras lets some models take more tensors than they declare, and leaves the others out."""
    model = seen.first_layer
    if not (declared_inputs(model) and examples.second_input):
        return None
    if isinstance(inputs, dict):
        drops = form.keys is not None and form.keys[1] not in input_names(model)
    else:
        drops = len(declared_inputs(model)) == 1 < len(tf.nest.flatten(inputs))
    message = f"{describe_layer(model)} has no keras.Input for the {examples.second_input}"
    return SilentlyWrong(message) if drops else None


def _wrong_outputs(seen: _Pass, form: Form, network: Network, torso: Network) -> Exception | None:
    """Code for another form may run on this one, and take a row for an input, or an id for a vector of features."""
    if not keeps_rows(seen.outputs):
        shapes = [tuple(leaf.shape) for leaf in tf.nest.flatten(seen.outputs) if tf.is_tensor(leaf)]
        return ValueError(f"For {ROWS} rows of inputs, the network gives outputs of shapes {shapes}.")
    has_head = network is not torso
    if has_head and () in form.ids.values() and tf.is_tensor(seen.torso_outputs) and seen.torso_outputs.shape.rank < 2:
        return ValueError("The torso gives no axis of features.")
    return None


def keeps_rows(outputs: Nest) -> bool:
    """Whether a network's outputs have one row for each row of the example inputs."""
    return all(leaf.shape[:1] == [ROWS] for leaf in tf.nest.flatten(outputs) if tf.is_tensor(leaf))


def _declared_shapes(seen: _Pass, form: Form, examples: Examples, inputs: Nest) -> dict[int, Shape]:
    """For each discrete input that went straight into a `keras.Input` of a fixed shape, that shape."""
    tensors = examples.by_index(form, inputs)
    return {
        index: shape
        for index in examples.discrete
        for tensor, shape in seen.declared
        if tensor is tensors.get(index) and None not in shape
    }


def _wanted_ids(
    form: Form, examples: Examples, embedded: list[int], declared: dict[int, Shape], *, keep: bool
) -> dict[int, Shape]:
    """The inputs that reach an Embedding, or a `keras.Input` in the shape of ids. With `keep`, the form's own too."""
    ids = dict(form.ids) if keep else {}
    ids |= {index: form.ids.get(index, examples.discrete[index].shape) for index in embedded}
    for index, shape in declared.items():
        discrete = examples.discrete[index]
        if shape != (discrete.width,) and math.prod(shape) == math.prod(discrete.shape):
            ids[index] = shape
        elif shape == (discrete.width,) and index not in embedded:
            ids.pop(index, None)
    return ids


# What a probe shows: a pass in which the ids of one discrete input rise from row to row.


def _rising_ids(discrete: DiscreteInput) -> np.ndarray:
    """Ids `[ROWS, entries]`. The last row has each entry's largest id, which shows whether a table is too small.

    Before that row all entries rise together, so that an argmax over them, which is no id, stays the same.
    """
    ids = np.minimum(np.arange(ROWS)[:, None], discrete.sizes - 1)
    ids[-2] = np.maximum(ids[-3], discrete.sizes.min() - 1)
    ids[-1] = discrete.sizes - 1
    return ids


def _lookups_that_vary(probe: _Pass) -> list[_Lookup]:
    return [lookup for lookup in probe.lookups if np.ptp(lookup.by_row()[:-1], axis=0).any()]


def _lookups_of_one_hots(probe: _Pass) -> list[_Lookup]:
    """As an id rises, an entry of its one-hot falls from 1 to 0. An id that the model has decoded never falls."""

    def has_falling_bit(rows: np.ndarray) -> bool:
        return bool(((np.ptp(rows, axis=0) == 1) & (np.diff(rows, axis=0) < 0).any(axis=0)).any())

    return [lookup for lookup in probe.lookups if has_falling_bit(lookup.by_row())]


def _is_embedded(index: int, probe: _Pass, form: Form, examples: Examples) -> bool:
    """Whether an Embedding gets the ids of a discrete input, or its one-hots in their place."""
    if index not in form.ids:
        return bool(_lookups_of_one_hots(probe))
    cannot_vary = examples.discrete[index].sizes.max() == 1
    return cannot_vary or bool(_lookups_that_vary(probe))


def _embedded_one_hots(probes: dict[int, _Pass], form: Form, examples: Examples) -> Exception | None:
    for index, probe in probes.items():
        if index not in form.ids and (lookups := _lookups_of_one_hots(probe)):
            layer = describe_layer(lookups[0].layer)
            return SilentlyWrong(f"{layer} gets the {examples.discrete[index].name} as one-hots, and not as ids")
    return None


def _bad_embedding(probes: dict[int, _Pass], form: Form, examples: Examples) -> Exception | None:
    for index, probe in probes.items():
        name = examples.discrete[index].name
        largest = int(examples.discrete[index].sizes.max()) - 1
        for lookup in _lookups_that_vary(probe) if index in form.ids else ():
            layer = describe_layer(lookup.layer)
            if largest > (exact := _LARGEST_EXACT_INTEGER.get(lookup.ids.dtype, math.inf)):
                return BadEmbedding(
                    f"{layer} gets the ids of the {name} as {lookup.ids.dtype.name}, which rounds those above "
                    f'{exact}. Start the model with a keras.Input that has dtype="int32".'
                )
            if lookup.layer.input_dim <= largest and largest in lookup.by_row()[-1]:
                return BadEmbedding(
                    f"{layer} has input_dim={lookup.layer.input_dim}, but the ids of the {name} run from 0 to "
                    f"{largest}. Give it input_dim={largest + 1}."
                )
    return None
