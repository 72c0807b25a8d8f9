"""Makes every layer under a network obey one phase.

Keras' own `training` argument cannot do that: it is one flag for three decisions, a value fixed inside a
Functional model wins over it, and some wrappers drop it. So for the length of a pass, each layer's `call`
is wrapped to receive the flag that the phase holds for its kind. Layers that Keras does not track are
wrapped as they are called, and a `tf.function` runs its Python code, since its trace would fix one mode.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase.networks import _hidden, _writes
from rlphase.networks._flags import call_with_flags, describe_layer, keeps_statistics, parameters, training_flag
from rlphase.phase import PhaseContext

Observer = Callable[[Any, Any], None]
_NOT_AT_THE_ROOT = ("_", "-", ">")
"""A graph takes a name that starts with one of these only inside another. Keras names layers after their class."""


@dataclasses.dataclass
class Scope:
    """A pass in progress."""

    phase: PhaseContext
    losses: list[tf.Tensor] = dataclasses.field(default_factory=list)
    wrapped: dict[int, tuple[Any, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    """Each layer that is wrapped, with the attributes that the wrappers hide."""
    unknown: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The layers that were called without being found first among the sublayers."""
    in_time_step: bool = False
    before_call: Observer | None = None
    """Is shown each layer and its first input, and may refuse them."""


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


def current() -> Scope | None:
    return _current.get()


def active() -> Scope:
    scope = current()
    assert scope is not None
    return scope


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Shows `observer` each layer that runs in a pass and its outputs, innermost first."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def _call_in_phase(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scope = current()
    if scope is None:  # Another thread uses the model outside a network.
        return call(*args, **kwargs)
    _wrap_sublayers(layer, scope)  # It may have made some in `build`.
    if scope.in_time_step and keeps_statistics(layer) and training_flag(layer, scope.phase):
        raise ValueError(
            f"{describe_layer(layer)} keeps statistics inside the `call` of a network with state, where they would "
            "move at every time step. Move it to `encode` or to another entry of a list, or use LayerNormalization."
        )
    outputs = call_with_flags(layer, call, scope.phase, args, kwargs)
    if (watch := _observer.get()) is not None:
        watch(layer, outputs)
    return outputs


def _wrap(layer: Any, scope: Scope, *, unknown: bool = False) -> None:
    if id(layer) in scope.wrapped:
        return
    call, add_loss = _keras_compat.portable_call(layer), layer.add_loss

    @functools.wraps(call)
    def call_in_phase(*args: Any, **kwargs: Any) -> Any:
        return _call_in_phase(layer, call, *args, **kwargs)

    def add_loss_to_pass(loss: Any, **kwargs: Any) -> None:
        scope = current()
        if scope is None or callable(loss):
            add_loss(loss, **kwargs)
        else:
            scope.losses.extend(tf.nest.flatten(loss))

    wrappers = {"call": tf.autograph.experimental.do_not_convert(call_in_phase), "add_loss": add_loss_to_pass}
    if "phase" in parameters(type(layer)):
        wrappers |= _keras_compat.with_optional_phase(layer)
    scope.wrapped[id(layer)] = layer, {name: vars(layer).get(name) for name in wrappers}
    vars(layer).update(wrappers)
    if unknown:
        scope.unknown[id(layer)] = layer  # Its seed waits until the pass is over: Keras 2's Lambda forbids variables.
    else:
        _keras_compat.keep_seed_in_variable(layer)
    _keras_compat.clear_dropout_masks(layer)


def _wrap_sublayers(layer: Any, scope: Scope) -> None:
    for sublayer in _keras_compat.sublayers(layer):
        _wrap(sublayer, scope, unknown=id(layer) in scope.unknown)


def _unwrap(scope: Scope) -> None:
    for layer, hidden in scope.wrapped.values():
        for name, value in hidden.items():
            if value is None:
                del vars(layer)[name]
            else:
                vars(layer)[name] = value
        _keras_compat.clear_dropout_masks(layer)


def _on_layer_call(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    scope = active()
    _wrap(layer, scope, unknown=True)
    if scope.before_call is not None and args:
        scope.before_call(layer, args[0])
    if layer.name.startswith(_NOT_AT_THE_ROOT) and not tf.executing_eagerly():
        with tf.name_scope("layer"):
            return method(layer, *args, **kwargs)
    return method(layer, *args, **kwargs)


def _on_function_call(method: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    code = function.python_function
    is_layer_call = getattr(code, "__name__", "") in ("call", "__call__")
    if _keras_compat.is_stock(code) and not is_layer_call and not isinstance(code, keras.layers.Layer):
        return method(function, *args, **kwargs)  # Such as the choice of a kernel in Keras 2's LSTM.
    args = tuple(map(_as_traced, args))
    kwargs = {name: _as_traced(value) for name, value in kwargs.items()}
    layer = getattr(code, "__self__", None)
    if isinstance(layer, keras.layers.Layer) and code.__name__ == "call":  # It bypasses the layer's wrapper.
        _wrap(layer, active(), unknown=True)
        return _call_in_phase(layer, _keras_compat.untraced(function), *args, **kwargs)
    return _keras_compat.untraced(function)(*args, **kwargs)


def _as_traced(argument: Any) -> Any:
    return tf.constant(argument) if isinstance(argument, np.ndarray) else argument


@contextlib.contextmanager
def _entered(scope: Scope) -> Iterator[Scope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)


@contextlib.contextmanager
def forward_pass(network: Any, phase: PhaseContext, *, building: bool = False) -> Iterator[Scope]:
    """Holds the layers of `network` to `phase`, and collects the losses that they add."""
    outer = current()
    scope = Scope(phase) if outer is None else dataclasses.replace(outer, phase=phase)
    # Wrapping changes the layers themselves, so threads take turns.
    with _keras_compat.lock:
        with _entered(scope), contextlib.ExitStack() as stack:
            if outer is None:
                stack.callback(_unwrap, scope)
                stack.enter_context(_keras_compat.intercepted(keras.layers.Layer, "__call__", _on_layer_call))
                stack.enter_context(_keras_compat.intercepted(_keras_compat.Function, "__call__", _on_function_call))
            if outer is None or outer.phase != phase:
                stack.enter_context(_writes.held_to(network, phase, building=building))
            _wrap(network, scope, unknown=outer is not None)
            _wrap_sublayers(network, scope)
            yield scope
        if outer is None:
            _hidden.adopt(network, list(scope.unknown.values()), phase)


def changed(**changes: Any) -> contextlib.AbstractContextManager[Scope]:
    """The pass in progress, with some of its fields replaced."""
    return _entered(dataclasses.replace(active(), **changes))
