"""Runs Keras' recurrent layers and models one time step at a time, with the state passed in and out."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase.networks._flags import describe_layer
from rlphase.networks._network import Network
from rlphase.phase import EVAL, PhaseContext

WAYS_TO_CARRY_STATE = (
    "Return a list such as [encoder, keras.layers.LSTM(64)]; or make the state the last inputs and outputs of a "
    "Functional model, as in keras.Model([x, h, c], [y, next_h, next_c]); or subclass rlphase.Network."
)


def is_recurrent(layer: Any) -> bool:
    """Whether a layer is an RNN layer or a cell."""
    return isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size")


def overrides(layer: Any, *methods: str) -> bool:
    """Whether any of these methods is defined by a user's class, among the classes of a layer."""
    custom = [kind for kind in type(layer).__mro__ if not _keras_compat.is_stock(kind) and kind is not object]
    return any(name in vars(kind) for kind in custom for name in methods)


def why_not_in_steps(layer: Any) -> str | None:
    """The reason why a recurrent layer can only run over a whole sequence, if there is one."""
    if getattr(layer, "go_backwards", False):
        return f"{describe_layer(layer)} runs backwards, but an agent cannot see its future. Remove go_backwards=True."
    if not isinstance(layer, keras.layers.RNN):
        return None
    if hasattr(layer.cell, "filters") or not all(isinstance(n, int) for n in tf.nest.flatten(layer.cell.state_size)):
        return (
            f"The shape of the state of {describe_layer(layer)} depends on its inputs. Subclass "
            "rlphase.Network, give that shape in `initial_state`, and call the layer's `cell` in `call`."
        )
    return None


def in_steps(layer: Any) -> Network:
    """A network whose state is that of an RNN layer or a cell."""
    if reason := why_not_in_steps(layer):
        raise ValueError(reason)
    if isinstance(layer, keras.layers.RNN) and overrides(layer, "call", "__call__", "inner_loop", "get_initial_state"):
        return CustomRNN(layer)
    return Cell(layer)


class Cell(Network):
    """A recurrent cell, or the cell of an RNN layer, as a network with state."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        is_rnn = isinstance(layer, keras.layers.RNN)
        self.cell = layer.cell if is_rnn else layer
        self.cell.trainable = self.cell.trainable and layer.trainable
        self._penalty = layer.activity_regularizer if is_rnn else None

    def initial_state(self, batch_size: Any) -> Any:
        return self._initial_state_of(self.cell, batch_size)

    def _initial_state_of(self, recurrent: Any, batch_size: Any) -> Any:
        """Zeros, unless the layer or cell `recurrent` overrides `get_initial_state`."""

        def zeros(size: Any) -> Any:
            if isinstance(size, Sequence):
                return [zeros(entry) for entry in size]
            return tf.zeros((batch_size, *tf.TensorShape(size)), self.cell.compute_dtype)

        state = zeros(self.cell.state_size)
        state = state if isinstance(state, list) else [state]
        if recurrent.built and overrides(recurrent, "get_initial_state"):
            return tf.nest.pack_sequence_as(state, tf.nest.flatten(_keras_compat.initial_state(recurrent, batch_size)))
        return state

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        self._check_one_step(inputs)
        outputs, state = self.cell(inputs, state)
        if self._penalty is not None:
            self.add_loss(self._penalty(outputs) / tf.cast(tf.shape(outputs)[0], outputs.dtype))
        return outputs, state

    def _check_one_step(self, inputs: Any) -> None:
        if not tf.is_tensor(inputs) or inputs.shape.rank != 2:
            raise ValueError(
                f"{describe_layer(self.cell)} gets one time step at a time, so it needs inputs "
                f"[B, features], not {tf.nest.map_structure(lambda x: x.shape, inputs)}. Put a Flatten layer, "
                "or for a Dict or Tuple a NestMap, before it. To run it over a window inside one observation, "
                "put it in a model that starts with a keras.Input of the observation's shape."
            )


class CustomRNN(Cell):
    """A user's subclass of an RNN layer.

    Its own `call` runs on sequences of length 1. Where that calls `super().call`, one step of the cell runs instead,
    from the network's state.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.layer = layer
        self._features = 0

    def initial_state(self, batch_size: Any) -> Any:
        holder = self.layer if overrides(self.layer, "get_initial_state") else self.cell
        return self._initial_state_of(holder, batch_size)

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        self._check_one_step(inputs)
        self._features = inputs.shape[-1]
        if not self.layer.built:  # Keras 3 cannot do this itself once `call` has renamed its arguments.
            self.layer.build(tf.TensorShape((inputs.shape[0], None, self._features)))
            self.layer.built = True
        if not overrides(self.layer, "call"):
            return super().call(inputs, state, phase=phase)
        next_states = []

        def step(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if layer is not self.layer:
                return method(layer, *args, **kwargs)
            sequences: Any = args[0] if args else kwargs.get("sequences", kwargs.get("inputs"))
            if kwargs.get("initial_state") is not None:
                raise ValueError(self._refusal("passes an `initial_state` of its own"))
            outputs, next_state = self.cell(sequences[:, 0], state)
            next_states.append(next_state)
            outputs = outputs[:, None] if layer.return_sequences else outputs
            return [outputs, *tf.nest.flatten(next_state)] if layer.return_state else outputs

        keras_class = next(filter(_keras_compat.is_stock, type(self.layer).__mro__))
        with _keras_compat.intercepted(keras_class, "call", step):
            outputs = self.layer(inputs[:, None])
        if len(next_states) != 1:
            raise ValueError(self._refusal("does not run `super().call` exactly once"))
        return _last_step(outputs), next_states[0]

    def faults(self) -> list[str]:
        """For the audit: a message if the layer gives other outputs step by step than on a whole sequence."""
        if self.layer.stateful or not self._features:
            return []
        sequences = tf.random.stateless_normal((2, 3, self._features), (0, 0))
        whole = _last_step(self.layer(sequences))
        stepped = self.unroll(sequences, phase=EVAL)[0][:, -1]
        tolerance = 1e-4 if whole.dtype.size >= 4 else 3e-2
        whole = tf.cast(whole, tf.float32)
        stepped = tf.cast(stepped, tf.float32)
        if whole.shape == stepped.shape and np.allclose(whole, stepped, atol=tolerance):
            return []
        return [self._refusal("gives other outputs step by step than on a whole sequence")]

    def _refusal(self, reason: str) -> str:
        return (
            f"{describe_layer(self.layer)} {reason}, so its state cannot be carried from step to step. "
            "Subclass rlphase.Network, and call the layer's `cell` in `call`."
        )


def _last_step(outputs: Any) -> tf.Tensor:
    """An RNN layer's outputs for the last time step, without its state."""
    first = tf.nest.flatten(outputs)[0]
    return first[:, -1] if first.shape.rank > 2 else first


def declared_inputs(layer: Any) -> list[Any]:
    """The `keras.Input`s of a Functional or built Sequential model. Other layers have none."""
    return list(getattr(layer, "inputs", None) or ()) if isinstance(layer, keras.Model) else []


def count_states(model: Any) -> int:
    """How many state tensors a Functional model has: last inputs with the shapes of its last outputs.

    The first input and the first output are never state.
    """
    inputs = declared_inputs(model)
    if len(inputs) < 2 or isinstance(model.input, dict) or isinstance(model.output, dict):
        return 0
    count = 0
    for state, next_state in zip(inputs[:0:-1], model.outputs[:0:-1]):
        if tuple(state.shape[1:]) != tuple(next_state.shape[1:]) or None in tuple(state.shape[1:]):
            break
        count += 1
    return count


class ExplicitState(Network):
    """A Functional model from `[inputs, *state]` to `[outputs, *next state]`. The state starts at zero."""

    def __init__(self, model: Any, states: int) -> None:
        super().__init__()
        self.model = model
        self._states = states

    def initial_state(self, batch_size: Any) -> Any:
        return [tf.zeros((batch_size, *entry.shape[1:]), entry.dtype) for entry in self.model.inputs[-self._states :]]

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        given = tf.nest.flatten(inputs)
        declared = self.model.inputs[: -self._states]
        if len(given) != len(declared):
            raise ValueError(
                f"{describe_layer(self.model)} takes {len(declared)} inputs before its state, but gets {len(given)}. "
                "Give it one keras.Input for each entry of the observation, and then those of the state."
            )
        lacks_time = [len(entry.shape) == x.shape.rank + 1 for x, entry in zip(given, declared)]
        given = [x[:, None] if lacks else x for x, lacks in zip(given, lacks_time)]
        with _keras_compat.unrolled(self.model):  # XLA cannot differentiate their loops inside the loop over time.
            results = tf.nest.flatten(self.model(tf.nest.pack_sequence_as(self.model.input, [*given, *state])))
        outputs = results[: -self._states]
        if any(lacks_time):
            outputs = [x[:, 0] if x.shape.rank > 2 and x.shape[1] == 1 else x for x in outputs]
        next_state = [tf.cast(new, old.dtype) for new, old in zip(results[-self._states :], state)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs), next_state
