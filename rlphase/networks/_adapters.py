"""Turns Keras layers, models and lists of them into networks, and back."""

import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._checks import check_type
from rlphase.networks import _recurrent, _scope
from rlphase.networks._flags import describe_layer
from rlphase.networks._network import Network, unroll_from
from rlphase.networks._recurrent import declared_inputs, is_recurrent
from rlphase.phase import PhaseContext

_sources: weakref.WeakKeyDictionary[Network, Any] = weakref.WeakKeyDictionary()
"""The layer, model or list that each network was made from."""


def as_network(source: Any) -> Network:
    """A `Network` from a Network, a Keras layer or model, or a list of those, run in order.

    Recurrent layers and cells in a list or a `keras.Sequential` become the network's state. So do the last inputs
    of a recurrent Functional model that returns their next values as its last outputs.
    """
    if isinstance(source, Network):
        return source
    return made_from(source, _adapter(source))


def made_from(source: Any, network: Network) -> Network:
    """Notes that `unwrap(network)` is to give `source`, and returns the network."""
    _sources[network] = source
    return network


def in_order(source: Any) -> list[Any]:
    """The layers of a source in the order in which they run, with lists and plain Sequential models flattened."""
    if isinstance(source, keras.Sequential) and not _recurrent.overrides(source, "call", "__call__"):
        source = source.layers
    return [entry for part in source for entry in in_order(part)] if isinstance(source, list | tuple) else [source]


def unwrap(network: Network, *, name: str | None = None) -> Any:
    """What a network was made from: the very model, layer or list that the factory returned, without an agent's head.

    It shares its weights with the network. With `name`, gives the model or layer of that Keras name, at any depth.
    """
    check_type("network", network, Network)
    if name is None:
        return _sources.get(network, network)
    layers = [network, *_keras_compat.sublayers(network)]
    candidates = [*layers, *(_sources[layer] for layer in layers if layer in _sources)]
    found = {id(each): each for each in candidates if getattr(each, "name", None) == name}
    if len(found) != 1:
        names = sorted({each.name for each in candidates if not isinstance(each, Network | list | tuple)})
        raise ValueError(f"The network has {len(found)} layers named {name!r}, not one. Its names are {names}.")
    return found.popitem()[1]


def followed_by(network: Network, head: Network) -> Network:
    """A network that runs `network` and then `head`. `unwrap` gives the source of the first alone."""
    return made_from(unwrap(network), network.then(head) if isinstance(network, Composite) else Chain([network, head]))


def preceded_by(layer: Network, network: Network) -> Network:
    """A network that runs `layer` and then `network`. What `unwrap` gives starts with that layer too."""
    source = unwrap(network)
    return made_from(
        Chain([layer, source]) if isinstance(source, Network) else [layer, source], Chain([layer, network])
    )


def _adapter(source: Any) -> Network:
    """Picks the kind of network for a source, by whether it holds recurrent layers and where."""
    if isinstance(source, list | tuple):
        return Chain([as_network(part) for part in source])
    _check_is_layer(source)
    if is_recurrent(source):
        return _recurrent.in_steps(source)
    buried = [layer for layer in _keras_compat.sublayers(source) if is_recurrent(layer) or isinstance(layer, Network)]
    if not buried:
        return _Stateless(source)
    if _can_unpack(source):
        return _Unpacked(source)
    if states := _recurrent.count_states(source):
        return _recurrent.ExplicitState(source, states)
    # An RNN layer may run over a window inside one observation. The inputs will show whether it does.
    windows = [layer for layer in buried if isinstance(layer, keras.layers.RNN) and not layer.stateful]
    inside_windows = {id(part) for layer in windows for part in (layer, *_keras_compat.sublayers(layer))}
    for layer in buried:
        if id(layer) not in inside_windows:
            raise _buried(layer, source)
    return _Windowed(source)


def _check_is_layer(source: Any) -> None:
    if any(kind.__module__.startswith("tf_keras.") for kind in type(source).__mro__):
        raise TypeError(
            f"This {type(source).__name__} is from tf_keras, which TF_USE_LEGACY_KERAS=1 puts in place of tf.keras, "
            "but rlphase runs on the `keras` package. Build the model from `import keras`."
        )
    if not isinstance(source, keras.layers.Layer):
        raise TypeError(f"Expected a Network, a Keras layer or model, or a list of those; got {source!r}.")


def _buried(layer: Any, model: Any) -> ValueError:
    """The error for a recurrent layer whose state is out of reach inside a model."""
    return ValueError(
        f"{describe_layer(layer)} is buried in {describe_layer(model)}, where its state cannot be carried from "
        f"step to step. {_recurrent.WAYS_TO_CARRY_STATE}"
    )


def _can_unpack(model: Any) -> bool:
    """Whether a model is a plain Sequential whose layers can run one time step at a time."""
    if not isinstance(model, keras.Sequential) or _recurrent.overrides(model, "call", "__call__"):
        return False
    return not (declared_inputs(model) and any(map(_recurrent.why_not_in_steps, model.layers)))


class _Stateless(Network):
    """A Keras layer or model with no state. With `time_axis`, it expects sequences, and gets ones of length 1."""

    def __init__(self, layer: Any, *, time_axis: bool = False) -> None:
        super().__init__()
        self.layer = layer
        self._time_axis = time_axis

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        with _scope.changed(before_call=self._refuse_lost_state):
            if self._time_axis:
                return self.layer(inputs[:, None])[:, 0], state
            # A Functional model with several inputs takes them in the kind of nest that it was given.
            return self.layer(list(inputs) if _takes_list(self.layer, inputs) else inputs), state

    def _refuse_lost_state(self, layer: Any, inputs: Any) -> None:
        """Refuses an RNN that gets a single time step: it was meant to remember earlier ones, and would not."""
        if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional):
            shape = tuple(tf.nest.flatten(inputs)[0].shape)
            if layer.stateful or len(shape) < 3 or shape[1] == 1:
                raise _buried(layer, self.layer)


def _takes_list(layer: Any, inputs: Any) -> bool:
    return isinstance(inputs, tuple) and isinstance(getattr(layer, "input", None), list)


class _Windowed(_Stateless):
    """A model whose RNN layers run along an axis of one observation, and so keep no state between steps."""

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        given = tf.nest.flatten(inputs)
        declared = declared_inputs(self.layer)
        # A declared axis that the inputs lack is time, unless it is a last one of length 1, which Keras adds itself.
        lacks_time = any(len(entry.shape) > x.shape.rank and entry.shape[-1] != 1 for x, entry in zip(given, declared))
        if lacks_time or len(declared) > len(given):
            raise _buried(next(filter(is_recurrent, _keras_compat.sublayers(self.layer))), self.layer)
        return super().call(inputs, state, phase=phase)


class Composite(Network):
    """A network made of others. Each part unrolls by itself, so stateless ones see all time steps at once."""

    def __init__(self, parts: Sequence[Network]) -> None:
        super().__init__()
        self.parts = list(parts)

    def initial_state(self, batch_size: Any) -> Any:
        states = tuple(part.initial_state(batch_size) for part in self.parts)
        return states if tf.nest.flatten(states) else ()

    def then(self, head: Network) -> Network:
        """A network that runs this one and then `head`."""
        return Chain([self, head])

    def _combine(self, inputs: Any, run: Any, *, time_axes: int) -> Any:
        """Connects the parts. `run(index, inputs)` gives a part's outputs; `time_axes` is 1 in `unroll`, else 0."""
        raise NotImplementedError

    def _through(self, inputs: Any, state: Any, run: Any, time_axes: int) -> tuple[Any, Any]:
        """`_combine`, where `run(index, inputs, state)` also takes and returns the state of each part."""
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
    """Networks that run one after another."""

    def _takes_float64(self) -> bool:
        return bool(self.parts) and self.parts[0]._takes_float64()

    def _combine(self, inputs: Any, run: Any, *, time_axes: int) -> Any:
        for index in range(len(self.parts)):
            inputs = run(index, inputs)
        return inputs


class _Unpacked(Chain):
    """A Sequential model's layers, each taking one time step although it was written for sequences.

    If the inputs turn out to hold the whole sequence, the model runs on them as it is, and there is no state.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(_parts_in_steps(model))
        object.__setattr__(self, "_model", model)  # Not as a sublayer: the parts hold the weights and the seeds.
        self.whole: Network | None = None

    def build(self, input_shape: Any) -> None:
        declared = declared_inputs(self._model)
        rnns = [layer for layer in self._model.layers if isinstance(layer, keras.layers.RNN)]
        inputs_have_time = bool(declared) and len(declared[0].shape) == len(input_shape)
        if rnns and inputs_have_time and _keras_compat.first_input(rnns[0]).shape[1] != 1:
            self.whole = _Stateless(self._model)

    def initial_state(self, batch_size: Any) -> Any:
        return super().initial_state(batch_size) if self.whole is None else ()

    def _through(self, inputs: Any, state: Any, run: Any, time_axes: int) -> tuple[Any, Any]:
        if self.whole is None:
            return super()._through(inputs, state, run, time_axes)
        forward = self.whole.unroll if time_axes else self.whole
        return forward(inputs, phase=_scope.active().phase)[0], state


def _parts_in_steps(model: Any) -> list[Network]:
    """A network for each layer of a Sequential model. Layers that were built for sequences keep their time axis."""
    parts: list[Network] = []
    time_axis = model.built and any(isinstance(layer, keras.layers.RNN) for layer in model.layers)
    for layer in model.layers:
        part = as_network(layer)
        if isinstance(part, _Stateless) and (time_axis or isinstance(layer, keras.layers.TimeDistributed)):
            part = _Stateless(layer, time_axis=True)
        time_axis = time_axis and getattr(layer, "return_sequences", True)
        parts.append(part)
    return parts
