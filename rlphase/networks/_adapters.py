"""Turns Keras layers, models and lists of them into networks."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from rlphase import _stack
from rlphase.networks import _scope
from rlphase.networks._network import Network, unroll_from
from rlphase.phase import PhaseContext


def as_network(source: Any) -> Network:
    """A `Network` from a Network, a Keras layer or model, or a list of those, run in order.

    Recurrent layers and cells in a list or a `keras.Sequential` become the network's state.
    """
    if isinstance(source, Network):
        return source
    if isinstance(source, list | tuple):
        return Chain([as_network(part) for part in source])
    if not isinstance(source, keras.layers.Layer):
        raise TypeError(f"Expected a Network, a Keras layer or model, or a list of those; got {source!r}.")
    if _is_recurrent(source):
        return _Cell(source)
    buried = [layer for layer in _stack.sublayers(source) if _is_recurrent(layer) or isinstance(layer, Network)]
    if buried and isinstance(source, keras.Sequential):
        return _unpack(source)
    if buried:
        raise ValueError(
            f"{_scope.describe_layer(buried[0])} is buried in {_scope.describe_layer(source)}, where its state "
            "cannot be carried from step to step. Return a list such as [encoder, keras.layers.LSTM(64)], or "
            "subclass rlphase.Network, which is also the way to run an RNN along an axis of the observation."
        )
    return _Stateless(source)


def _is_recurrent(layer: Any) -> bool:
    return isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size")


def _unpack(model: Any) -> Network:
    """A Sequential model's layers, each taking one time step although it was written for sequences."""
    parts: list[Network] = []
    time_axis = model.built and any(isinstance(layer, keras.layers.RNN) for layer in model.layers)
    for layer in model.layers:
        part = as_network(layer)
        if isinstance(part, _Stateless) and (time_axis or isinstance(layer, keras.layers.TimeDistributed)):
            part = _Stateless(layer, time_axis=True)
        time_axis = time_axis and getattr(layer, "return_sequences", True)
        parts.append(part)
    return Chain(parts)


class _Stateless(Network):
    def __init__(self, layer: Any, *, time_axis: bool = False) -> None:
        super().__init__()
        self.layer, self._time_axis = layer, time_axis

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        if self._time_axis:
            return self.layer(inputs[:, None])[:, 0], state
        # A Functional model with several inputs takes them in the kind of nest that it was given.
        return self.layer(list(inputs) if _takes_list(self.layer, inputs) else inputs), state


def _takes_list(layer: Any, inputs: Any) -> bool:
    return isinstance(inputs, tuple) and isinstance(getattr(layer, "input", None), list)


class _Cell(Network):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        if getattr(layer, "go_backwards", False):
            raise ValueError(
                f"{_scope.describe_layer(layer)} runs backwards, but an agent cannot see its future. "
                "Remove go_backwards=True."
            )
        self.cell = layer.cell if isinstance(layer, keras.layers.RNN) else layer
        self.cell.trainable = self.cell.trainable and layer.trainable
        if not isinstance(layer, keras.layers.RNN):
            return
        if not all(isinstance(size, int) for size in tf.nest.flatten(self.cell.state_size)) or hasattr(
            self.cell, "filters"
        ):
            raise ValueError(
                f"The shape of the state of {_scope.describe_layer(layer)} depends on its inputs. Subclass "
                "rlphase.Network, give that shape in `initial_state`, and call the layer's `cell` in `call`."
            )
        self._penalty = layer.activity_regularizer

    _penalty = None

    def initial_state(self, batch_size: Any) -> Any:
        def zeros(size: Any) -> Any:
            if isinstance(size, Sequence):
                return [zeros(entry) for entry in size]
            return tf.zeros((batch_size, *tf.TensorShape(size)), self.cell.compute_dtype)

        state = zeros(self.cell.state_size)
        return state if isinstance(state, list) else [state]

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        if not tf.is_tensor(inputs) or inputs.shape.rank != 2:
            raise ValueError(
                f"{_scope.describe_layer(self.cell)} gets one time step at a time, so it needs inputs "
                f"[B, features], not {tf.nest.map_structure(lambda x: x.shape, inputs)}. Put a Flatten layer, "
                "or for a Dict or Tuple a NestMap, before it."
            )
        outputs, state = self.cell(inputs, state)
        if self._penalty is not None:
            self.add_loss(self._penalty(outputs) / tf.cast(tf.shape(outputs)[0], outputs.dtype))
        return outputs, state


class Composite(Network):
    """A network made of others. Each part unrolls by itself, so stateless ones see all time steps at once."""

    def __init__(self, parts: Sequence[Network]) -> None:
        super().__init__()
        self.parts = list(parts)

    def initial_state(self, batch_size: Any) -> Any:
        states = tuple(part.initial_state(batch_size) for part in self.parts)
        return states if tf.nest.flatten(states) else ()

    def _combine(self, inputs: Any, run: Any, *, time_axes: int) -> Any:
        """Passes `inputs` through the parts by `run(index, inputs)`."""
        raise NotImplementedError

    def _through(self, inputs: Any, state: Any, run: Any, time_axes: int) -> tuple[Any, Any]:
        states = list(state) if tf.nest.flatten(state) else [None] * len(self.parts)

        def run_part(index: int, inputs: Any) -> Any:
            outputs, states[index] = run(index, inputs, states[index])
            return outputs

        outputs = self._combine(inputs, run_part, time_axes=time_axes)
        return outputs, tuple(states) if tf.nest.flatten(state) else state

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        return self._through(inputs, state, lambda i, x, s: self.parts[i](x, s, phase=phase), 0)

    def _step(self, inputs: Any, state: Any, phase: PhaseContext) -> tuple[Any, Any]:
        return self.call(inputs, state, phase=phase)

    def _unroll(self, inputs: Any, state: Any, resets: tf.Tensor, restarts: Any, phase: PhaseContext) -> tuple:
        def run(index: int, inputs: Any, state: Any) -> tuple[Any, Any]:
            own_restarts = restarts[index] if restarts else None
            return unroll_from(self.parts[index], inputs, state, resets, own_restarts, phase)

        return self._through(inputs, state, run, 1)


class Chain(Composite):
    def _combine(self, inputs: Any, run: Any, *, time_axes: int) -> Any:
        for index in range(len(self.parts)):
            inputs = run(index, inputs)
        return inputs
