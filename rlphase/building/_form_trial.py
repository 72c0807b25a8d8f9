"""Runs a new network on inputs of one form, and sees whether that is the form that it was written for.

What reaches an Embedding is found from values. In a batch whose rows differ in one choice alone, with rising ids,
the numbers that the Embedding gets show whether they come from that choice, and whether they are one-hots.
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
from rlphase.inputs._input_forms import ROWS, Choice, Examples, Form
from rlphase.networks import _scope
from rlphase.networks._flags import describe_layer
from rlphase.networks._network import Network
from rlphase.networks._recurrent import declared_inputs
from rlphase.phase import EVAL
from rlphase.spaces._observations import Shape

WIDE = 1024
"""One-hots wider than this are too costly to pass through an Embedding, even on trial."""
_LARGEST_EXACT = {tf.float16: 2**11, tf.bfloat16: 2**8, tf.float32: 2**24}


class _Lookup(NamedTuple):
    layer: Any
    ids: tf.Tensor

    def by_row(self) -> np.ndarray:
        return tf.cast(self.ids, tf.float64).numpy().reshape(ROWS, -1)


@dataclasses.dataclass
class _Pass:
    """What one forward pass showed."""

    error: Exception | None = None
    outputs: Nest = None
    features: Nest = None
    first_layer: Any = None
    """The first that got as many tensors as the network did."""
    lookups: list[_Lookup] = dataclasses.field(default_factory=list)
    declared: list[tuple[Any, Shape]] = dataclasses.field(default_factory=list)
    """Each tensor that a model got, with the shape of the `keras.Input` that took it."""


class Trial:
    """The first passes of `network`, which begins with `torso`. They build it, as any first pass would.

    Attributes:
        ran: whether the first pass ended without an error.
        cut_short: whether it was stopped before an Embedding looked up a wide one-hot.
        error: why the form does not suit the network, if that showed.
        fault: why an Embedding cannot take the ids that are meant for it, and the fix.
        misfed: what went wrong without an error: an Embedding got one-hots, or a model dropped an input.
        wanted: the form, with the ids that the network seems to want.
    """

    def __init__(self, network: Network, torso: Network, form: Form, examples: Examples) -> None:
        self.network, self.form = network, form
        self._torso, self._examples = torso, examples
        self.fault: str | None = None
        self.cut_short = False
        self.inputs = examples.inputs(form)
        with warnings.catch_warnings(record=True) as self._warnings:
            warnings.simplefilter("always")
            first = self._run(self.inputs)
            self.outputs, self.ran = first.outputs, first.error is None
            self.misfed = self._dropped_input(first)
            self.error = first.error or (ValueError(self.misfed) if self.misfed else self._wrong_outputs(first))
            embedded = [index for index in examples.choices if first.lookups and self._is_embedded(index)]
        # A pass that failed may not have reached every Embedding.
        ids = dict(form.ids) if self.error else {}
        ids |= {index: form.ids.get(index, examples.choices[index].shape) for index in embedded}
        for index, shape in self._declared_shapes(first).items():
            choice = examples.choices[index]
            if shape == (choice.width,) and index not in embedded:
                ids.pop(index, None)
            elif shape != (choice.width,) and math.prod(shape) == math.prod(choice.shape):
                ids[index] = shape
        self.wanted = dataclasses.replace(form, ids=ids)

    @property
    def fits(self) -> bool:
        return self.error is None and self.fault is None and self.wanted.ids.keys() == self.form.ids.keys()

    def show_warnings(self) -> None:
        """They are held back, since those of a form that is dropped would mislead."""
        for each in {str(each.message): each for each in self._warnings}.values():
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def _run(self, inputs: Nest) -> _Pass:
        seen = _Pass()

        def before(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get("inputs")
            if seen.first_layer is None and len(tf.nest.flatten(given)) == len(tf.nest.flatten(inputs)):
                seen.first_layer = layer
            seen.declared += _with_declared_shapes(layer, given)
            if isinstance(layer, keras.layers.Embedding) and _has_rows(given):
                seen.lookups.append(_Lookup(layer, given))
                self._refuse_wide(seen.lookups[-1])
            return method(layer, *args, **kwargs)

        def after(layer: Any, results: Any) -> None:
            if layer is self._torso:
                seen.features = results[0]

        try:
            with _keras_compat.intercepted(keras.layers.Layer, "__call__", before), _scope.observed(after):
                seen.outputs, _ = self.network(inputs, phase=EVAL)
        except Exception as error:  # A model may raise anything on inputs that it was not written for.
            seen.error = error
        return seen

    def _refuse_wide(self, lookup: _Lookup) -> None:
        widths = [choice.width for index, choice in self._examples.choices.items() if index not in self.form.ids]
        if math.prod(lookup.ids.shape) // ROWS in [width for width in widths if width > WIDE]:
            self.cut_short = True
            raise ValueError(f"{describe_layer(lookup.layer)} would look up each entry of a one-hot vector.")

    def _dropped_input(self, seen: _Pass) -> str | None:
        """Keras lets some models take more tensors than they declare, and leaves the others out."""
        declared = declared_inputs(seen.first_layer)
        if not (declared and self._examples.has_beside):
            return None
        if isinstance(self.inputs, dict):
            drops = self.form.keys is not None and self.form.keys[1] not in input_names(seen.first_layer)
        else:
            drops = len(declared) == 1 < len(tf.nest.flatten(self.inputs))
        return f"{describe_layer(seen.first_layer)} has no keras.Input for the second part of a step" if drops else None

    def _wrong_outputs(self, seen: _Pass) -> Exception | None:
        """Code for another form may run on this one, and take a row for an input, or a feature for an id."""
        shapes = [tuple(leaf.shape) for leaf in tf.nest.flatten(seen.outputs) if tf.is_tensor(leaf)]
        if any(shape[:1] != (ROWS,) for shape in shapes):
            return ValueError(f"For {ROWS} rows of inputs, the network gives outputs of shapes {shapes}.")
        has_head = self.network is not self._torso
        if has_head and () in self.form.ids.values() and tf.is_tensor(seen.features) and seen.features.shape.rank < 2:
            return ValueError("The torso gives no axis of features.")
        return None

    def _is_embedded(self, index: int) -> bool:
        """Whether an Embedding gets a choice's ids, or gets its one-hots in their place."""
        choice, as_ids = self._examples.choices[index], index in self.form.ids
        # All entries rise together until the last row, so that an argmax over them stays the same.
        rising = np.minimum(np.arange(ROWS)[:, None], choice.sizes - 1)
        rising[-2], rising[-1] = np.maximum(rising[-3], choice.sizes.min() - 1), choice.sizes - 1
        seen = self._run(self._examples.varying(self.form, index, rising))
        if not as_ids:
            misfed = [lookup.layer for lookup in seen.lookups if _holds_one_hots(lookup.by_row())]
            if misfed:
                self.misfed = f"{describe_layer(misfed[0])} gets the {choice.name} as one-hots, and not as ids"
            return bool(misfed)
        self.error = self.error or seen.error
        readers = [lookup for lookup in seen.lookups if np.ptp(lookup.by_row()[:-1], axis=0).any()]
        for lookup in readers:
            self.fault = self.fault or _fault(lookup, choice)
        return bool(readers) or not rising.any()

    def _declared_shapes(self, seen: _Pass) -> dict[int, Shape]:
        """For each choice that went straight into a `keras.Input` of a fixed shape, that shape."""
        parts = self._examples.parts(self.form, self.inputs)
        return {
            index: shape
            for index in self._examples.choices
            for tensor, shape in seen.declared
            if tensor is parts.get(index) and None not in shape
        }


def _has_rows(given: Any) -> bool:
    return tf.is_tensor(given) and hasattr(given, "numpy") and math.prod(given.shape) % ROWS == 0


def _holds_one_hots(rows: np.ndarray) -> bool:
    """As the id rises, an entry of its one-hot goes out. An id that the model has decoded does not fall."""
    return bool(((np.ptp(rows, axis=0) == 1) & (np.diff(rows, axis=0) < 0).any(axis=0)).any())


def _fault(lookup: _Lookup, choice: Choice) -> str | None:
    layer, count, dtype = describe_layer(lookup.layer), int(choice.sizes.max()), lookup.ids.dtype
    if count - 1 > _LARGEST_EXACT.get(dtype, math.inf):
        return (
            f"{layer} gets the ids of the {choice.name} as {dtype.name}, which rounds those above "
            f'{_LARGEST_EXACT[dtype]}. Start the model with a keras.Input that has dtype="int32".'
        )
    if lookup.layer.input_dim < count and count - 1 in lookup.by_row()[-1]:
        return (
            f"{layer} has input_dim={lookup.layer.input_dim}, but the ids of the {choice.name} run from 0 to "
            f"{count - 1}. Give it input_dim={count}."
        )
    return None


def _with_declared_shapes(layer: Any, given: Nest) -> list[tuple[Any, Shape]]:
    declared = declared_inputs(layer)
    if declared and isinstance(given, dict):
        names = input_names(layer)
        if all(name in given for name in names):
            given = [given[name] for name in names]
    tensors = tf.nest.flatten(given) if declared else []
    if len(tensors) != len(declared):
        return []
    return [(tensor, tuple(entry.shape[1:])) for tensor, entry in zip(tensors, declared)]


def input_names(model: Any) -> list[str]:
    """The keys by which a dict reaches a model's inputs, in their order."""
    return sorted(model.input) if takes_dict(model) else [entry.name for entry in declared_inputs(model)]


def takes_dict(model: Any) -> bool:
    return isinstance(getattr(model, "input", None), dict)
