"""Makes every layer under a network obey one phase, for the length of a forward pass.

Keras' own `training` argument cannot do that: it is one flag for three decisions, a value fixed inside a
Functional model wins over it, and some wrappers drop it. So a pass does three things:

- It wraps each layer's `call`, to hand it the flag that the phase holds for its kind of layer. Layers that Keras
  does not track are wrapped as they are called.
- It runs the Python code of any `tf.function` that it meets, since a trace would be fixed to one mode.
- It undoes the writes to variables that the phase forbids.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat, _tf_internals
from rlphase.networks import _hidden
from rlphase.networks._flags import call_with_flags, describe_layer, keeps_statistics, parameters, training_flag
from rlphase.phase import PhaseContext

Observer = Callable[[Any, Any], None]
"""Takes a layer, and its inputs or its outputs."""

_INVALID_AT_ROOT = ("_", "-", ">")
"""A graph accepts a name that starts like this only inside a name scope. Keras names a layer after its class."""


@dataclasses.dataclass
class Scope:
    """A forward pass in progress. A network that runs inside another gets a copy that shares the containers.

    Attributes:
        phase: the phase that the layers obey.
        losses: what the layers have passed to `add_loss`.
        wrapped: by id, each wrapped layer and the attributes of its own that the wrappers have replaced.
        untracked: by id, the layers that were called without having been found among the sublayers.
        in_time_step: whether the `call` of a network with state is running.
        before_call: sees each layer and its first input, and may raise to refuse them.
    """

    phase: PhaseContext
    losses: list[tf.Tensor] = dataclasses.field(default_factory=list)
    wrapped: dict[int, tuple[Any, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    untracked: dict[int, Any] = dataclasses.field(default_factory=dict)
    in_time_step: bool = False
    before_call: Observer | None = None


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def forward_pass(network: Any, phase: PhaseContext, *, building: bool = False) -> Iterator[Scope]:
    """Holds the layers of `network` to `phase`, and collects the losses that they add.

    With `building`, a layer may set its weights from its inputs, whatever the phase.
    """
    outer = current()
    scope = Scope(phase) if outer is None else dataclasses.replace(outer, phase=phase)
    # Wrapping changes the layers themselves, so threads take turns.
    with _keras_compat.lock:
        with _entered(scope), contextlib.ExitStack() as stack:
            if outer is None:
                stack.callback(_unwrap, scope)
                stack.enter_context(_keras_compat.intercepted(keras.layers.Layer, "__call__", _on_layer_call))
                stack.enter_context(_keras_compat.intercepted(_tf_internals.Function, "__call__", _on_function_call))
            if outer is None or outer.phase != phase:
                stack.enter_context(_variables_protected(network, phase, building=building))
            _wrap(network, scope, untracked=outer is not None)
            _wrap_sublayers(network, scope)
            yield scope
        if outer is None:
            _hidden.adopt(network, list(scope.untracked.values()), phase)


def current() -> Scope | None:
    """This thread's pass in progress, if there is one."""
    return _current.get()


def active() -> Scope:
    """The pass in progress, for code that only runs inside one."""
    scope = current()
    assert scope is not None
    return scope


def changed(**changes: Any) -> contextlib.AbstractContextManager[Scope]:
    """Replaces some fields of the pass in progress, for the length of a block."""
    return _entered(dataclasses.replace(active(), **changes))


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Calls `observer` with each layer that runs in a pass and its outputs, innermost layer first."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextlib.contextmanager
def _entered(scope: Scope) -> Iterator[Scope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)


# Handing each layer its flag.


def _wrap(layer: Any, scope: Scope, *, untracked: bool = False) -> None:
    """Replaces the layer's `call` and `add_loss`, on the instance, until `_unwrap`."""
    if id(layer) in scope.wrapped:
        return
    call = _keras_compat.portable_call(layer)
    add_loss = layer.add_loss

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
    if untracked:
        # Its seed becomes a variable only after the pass, since Keras 2's Lambda forbids new variables.
        scope.untracked[id(layer)] = layer
    else:
        _keras_compat.keep_seed_in_variable(layer)
    _keras_compat.clear_dropout_masks(layer)


def _wrap_sublayers(layer: Any, scope: Scope) -> None:
    for sublayer in _keras_compat.sublayers(layer):
        _wrap(sublayer, scope, untracked=id(layer) in scope.untracked)


def _unwrap(scope: Scope) -> None:
    for layer, replaced in scope.wrapped.values():
        for name, value in replaced.items():
            if value is None:
                del vars(layer)[name]
            else:
                vars(layer)[name] = value
        _keras_compat.clear_dropout_masks(layer)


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
    if (observer := _observer.get()) is not None:
        observer(layer, outputs)
    return outputs


def _on_layer_call(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Layer.__call__`, to find the layers that Keras does not track."""
    scope = active()
    _wrap(layer, scope, untracked=True)
    if scope.before_call is not None and args:
        scope.before_call(layer, args[0])
    if layer.name.startswith(_INVALID_AT_ROOT) and not tf.executing_eagerly():
        with tf.name_scope("layer"):
            return method(layer, *args, **kwargs)
    return method(layer, *args, **kwargs)


def _on_function_call(method: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the call of a `tf.function`, to run its Python code in place of its trace."""
    code = function.python_function
    is_layer_call = getattr(code, "__name__", "") in ("call", "__call__")
    if _keras_compat.is_stock(code) and not is_layer_call and not isinstance(code, keras.layers.Layer):
        return method(function, *args, **kwargs)  # Such as the choice of a kernel in Keras 2's LSTM.
    args = tuple(map(_array_to_tensor, args))
    kwargs = {name: _array_to_tensor(value) for name, value in kwargs.items()}
    layer = getattr(code, "__self__", None)
    if isinstance(layer, keras.layers.Layer) and code.__name__ == "call":  # It bypasses the layer's wrapper.
        _wrap(layer, active(), untracked=True)
        return _call_in_phase(layer, _tf_internals.untraced(function), *args, **kwargs)
    return _tf_internals.untraced(function)(*args, **kwargs)


def _array_to_tensor(argument: Any) -> Any:
    """Converts an argument as `tf.function` would."""
    return tf.constant(argument) if isinstance(argument, np.ndarray) else argument


# Undoing the writes that the phase forbids.


def _variables_protected(
    network: Any, phase: PhaseContext, *, building: bool
) -> contextlib.AbstractContextManager[None]:
    """Keeps a pass from changing the weights and seeds that its phase does not let it change."""
    layers = _keras_compat.sublayers(network)
    weights: list[Any] = []
    seeds: list[tf.Variable] = []
    write_only: list[Any] = []  # The pass writes these, but its outputs do not depend on the new values.

    if phase.training and not phase.update_state:
        weights = network.weights  # Spectral normalisation writes even to a trainable kernel.
        norms = [layer for layer in layers if type(layer) is keras.layers.BatchNormalization]
        write_only = [statistic for norm in norms for statistic in _keras_compat.own_state(norm)]
    elif not phase.update_state and not building:
        # Outside training, Keras' own layers write nothing.
        custom = [layer for layer in (network, *layers) if not _keras_compat.is_stock(type(layer))]
        weights = [weight for layer in custom for weight in _keras_compat.own_state(layer)]

    if not phase.fresh_noise and (phase.stochastic or phase.training):
        seeds = _keras_compat.seeds(network)
    elif not phase.stochastic:
        write_only += [seed for layer in layers if _draws_unused_noise(layer) for seed in _keras_compat.seeds(layer)]

    if not (weights or seeds or write_only):
        return contextlib.nullcontext()
    return _writes_undone(
        always=seeds,
        if_written=[*map(_keras_compat.raw, weights)],
        skipped=[*map(_keras_compat.raw, write_only)],
    )


def _draws_unused_noise(layer: Any) -> bool:
    """Keras' RNN and augmentation layers draw noise even when they will not use it."""
    return (
        _keras_compat.is_stock(type(layer))
        and not isinstance(layer, keras.layers.Dropout)
        and not _keras_compat.sublayers(layer)
    )


@contextlib.contextmanager
def _writes_undone(
    *, always: Sequence[tf.Variable], if_written: Sequence[tf.Variable], skipped: Sequence[tf.Variable]
) -> Iterator[None]:
    """Puts variables back to their values from before the block.

    Another thread may be training the same variables, so it puts back as few as it can.

    Args:
        always: are put back in any case.
        if_written: are put back only if this thread wrote them.
        skipped: this thread's writes to these are not made at all.
    """
    methods = _tf_internals.write_methods()
    if not methods:  # Writes cannot be seen, so any of the variables may have had one.
        always = [*always, *if_written, *skipped]
    # A handle identifies a variable through the wrappers that Keras puts around it.
    variables = {id(variable.handle): variable for variable in (*if_written, *always)}
    before = {key: variable.read_value() for key, variable in variables.items()}
    written = {id(variable.handle) for variable in always}
    skipped_ids = {id(variable.handle) for variable in skipped}

    def on_write(method: Callable[..., Any], target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(target, _tf_internals.ConcreteFunction):  # A graph may write any variable.
            written.update(variables)
        elif id(target.handle) in skipped_ids:
            return target
        else:
            written.add(id(target.handle))
        return method(target, *args, **kwargs)

    try:
        with contextlib.ExitStack() as stack:
            for kind, name in methods:
                stack.enter_context(_keras_compat.intercepted(kind, name, on_write))
            yield
    finally:
        for key, variable in variables.items():
            if key in written:
                variable.assign(before[key])
