"""Makes every layer under a network obey one phase.

Keras' own `training` argument cannot do that: it is one flag for three decisions, a value fixed inside a
Functional model wins over it, and some wrappers drop it. So for the length of a pass, each layer's `call`
is wrapped to receive the flag that the phase holds for its kind.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from rlphase import _stack
from rlphase.phase import PhaseContext

Observer = Callable[[Any, Any], None]


@dataclasses.dataclass
class Scope:
    """A pass in progress."""

    phase: PhaseContext
    losses: list[tf.Tensor]
    wrapped: dict[int, tuple[Any, dict[str, Any]]]
    """Each layer that is wrapped, with the attributes that the wrappers hide."""
    in_time_step: bool = False


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
"""Is shown each layer and its outputs, innermost first."""

# Wrapping changes the layers themselves, so threads take turns. Compiled code does not come through here.
_lock = threading.RLock()
_signature = functools.cache(inspect.signature)


def current() -> Scope | None:
    return _current.get()


def active() -> Scope:
    scope = current()
    assert scope is not None
    return scope


def _is_stock(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("keras", "tensorflow_addons")


def _parameters(kind: Any) -> frozenset[str]:
    return frozenset(_signature(kind.call).parameters)


def keeps_statistics(layer: Any) -> bool:
    kinds = type(layer).__mro__
    return any(kind.__name__.endswith(("BatchNormalization", "SpectralNormalization")) for kind in kinds)


def _training_flag(layer: Any, phase: PhaseContext) -> bool:
    if keeps_statistics(layer):
        return phase.training and layer.trainable
    stock = next(kind for kind in type(layer).__mro__ if _is_stock(kind))
    runs_users_code = isinstance(layer, keras.Model | keras.layers.Lambda) or "training" not in _parameters(stock)
    return phase.training if runs_users_code else phase.stochastic


def _wrap(layer: Any, scope: Scope) -> None:
    """Wraps a layer. Its sublayers are looked for again when it is called, since it may make some in `build`."""
    if id(layer) in scope.wrapped:
        return
    call, add_loss = _stack.portable_call(layer), layer.add_loss
    parameters = _parameters(type(layer))

    @functools.wraps(call)
    def call_in_phase(*args: Any, **kwargs: Any) -> Any:
        scope = current()
        if scope is None:  # Another thread uses the model outside a network.
            return call(*args, **kwargs)
        wrap_sublayers(layer, scope)
        if parameters & {"phase", "training"}:
            bound = inspect.signature(call).bind_partial(*args, **kwargs)
            if "phase" in parameters:
                bound.arguments["phase"] = scope.phase
            if "training" in parameters:
                bound.arguments["training"] = _training_flag(layer, scope.phase)
            args, kwargs = bound.args, bound.kwargs
        if scope.in_time_step and keeps_statistics(layer) and _training_flag(layer, scope.phase):
            raise ValueError(
                f"{describe_layer(layer)} keeps statistics inside the `call` of a network with state, where "
                "they would move at every time step. Move it to `encode`, or use LayerNormalization."
            )
        outputs = call(*args, **kwargs)
        if (watch := observer.get()) is not None:
            watch(layer, outputs)
        return outputs

    def add_loss_to_pass(loss: Any, **kwargs: Any) -> None:
        scope = current()
        if scope is None or callable(loss):
            add_loss(loss, **kwargs)
        else:
            scope.losses.extend(tf.nest.flatten(loss))

    wrappers = {"call": tf.autograph.experimental.do_not_convert(call_in_phase), "add_loss": add_loss_to_pass}
    if "phase" in parameters:
        wrappers |= _stack.with_optional_phase(layer)
    scope.wrapped[id(layer)] = layer, {name: vars(layer).get(name) for name in wrappers}
    vars(layer).update(wrappers)
    _stack.keep_seed_in_variable(layer)
    _stack.clear_dropout_masks(layer)


def wrap_sublayers(layer: Any, scope: Scope) -> None:
    for sublayer in _stack.sublayers(layer):
        _wrap(sublayer, scope)


def _unwrap(scope: Scope) -> None:
    for layer, hidden in scope.wrapped.values():
        for name, value in hidden.items():
            if value is None:
                del vars(layer)[name]
            else:
                vars(layer)[name] = value
        _stack.clear_dropout_masks(layer)


def _to_undo(network: Any, phase: PhaseContext) -> list[tf.Variable]:
    """The variables that the pass may change, but must leave as they were."""
    weights = []
    if phase.training and not phase.update_state:
        weights = network.weights  # Spectral normalisation writes even to a trainable kernel.
    elif not phase.update_state:
        custom = [layer for layer in (network, *_stack.sublayers(network)) if not _is_stock(type(layer))]
        weights = [weight for layer in custom for weight in _stack.own_state(layer)]
    seeds = []
    if not phase.fresh_noise and (phase.stochastic or phase.training):
        seeds = _stack.seeds(network)
    elif not phase.stochastic:  # Keras' RNN and augmentation layers draw noise even when they will not use it.
        leaves = [
            layer for layer in _stack.sublayers(network) if _is_stock(type(layer)) and not _stack.sublayers(layer)
        ]
        drawing = [layer for layer in leaves if not isinstance(layer, keras.layers.Dropout)]
        seeds = [seed for layer in drawing for seed in _stack.seeds(layer)]
    return [*map(_stack.raw, weights), *seeds]


@contextlib.contextmanager
def _entered(scope: Scope) -> Iterator[Scope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)


@contextlib.contextmanager
def forward_pass(network: Any, phase: PhaseContext) -> Iterator[Scope]:
    """Holds the layers of `network` to `phase`, and collects the losses that they add."""
    outer = current()
    scope = Scope(phase, [], {}) if outer is None else dataclasses.replace(outer, phase=phase)
    variables = [] if outer is not None and outer.phase == phase else _to_undo(network, phase)
    with _lock, _entered(scope):
        saved = [variable.read_value() for variable in variables]
        try:
            _wrap(network, scope)
            wrap_sublayers(network, scope)
            yield scope
        finally:
            for variable, value in zip(variables, saved):
                variable.assign(value)
            if outer is None:
                _unwrap(scope)


def changed(**changes: Any) -> contextlib.AbstractContextManager[Scope]:
    """The pass in progress, with some of its fields replaced."""
    return _entered(dataclasses.replace(active(), **changes))


def describe_layer(layer: Any) -> str:
    return f"{type(layer).__name__} {layer.name!r}"
