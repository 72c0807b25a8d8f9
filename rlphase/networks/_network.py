"""`Network`, the base class of every model that an agent runs, and its unrolling over time."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._compiled import fold_time, unfold_time
from rlphase.networks import _scope
from rlphase.phase import EVAL, PhaseContext, check_phase

_added_losses: weakref.WeakKeyDictionary["Network", list[tf.Tensor]] = weakref.WeakKeyDictionary()
"""For each network that has run, the losses that its layers added in its latest pass."""
_pass_listeners: contextvars.ContextVar[tuple[Callable[["Network", PhaseContext], None], ...]] = contextvars.ContextVar(
    "pass_listeners", default=()
)


class Network(keras.layers.Layer):
    """A Keras layer whose state is kept apart from its inputs, and whose every pass names its phase.

    Override `call`. With state, also override `initial_state`, and put BatchNorm in `encode`. Sublayers
    need no `training` argument: the phase reaches them at any depth.
    """

    built: bool

    def initial_state(self, batch_size: Any) -> Any:
        """The state at the start of an episode: a nest of `[B, ...]` tensors, empty by default."""
        return ()

    def encode(self, inputs: Any, *, phase: PhaseContext) -> Any:
        """The stateless part before `call`. `unroll` runs it once, on all time steps together."""
        return inputs

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        """Takes one time step `[B, ...]`, and returns `(outputs, next state)`."""
        raise NotImplementedError(f"{type(self).__name__} must define call(self, inputs, state, *, phase).")

    def __call__(self, inputs: Any, state: Any = None, *, phase: PhaseContext) -> tuple[Any, Any]:
        """Runs `encode` and `call` in `phase`. A state left out is the initial one."""
        inputs = _as_tensors(inputs, keep_float64=self._takes_float64())
        return self._run(phase, lambda: inputs, lambda: self._step(inputs, self._state(state, inputs), phase))

    def unroll(self, inputs: Any, state: Any = None, resets: Any = None, *, phase: PhaseContext) -> tuple[Any, Any]:
        """Runs over `[B, T, ...]`, and returns all outputs and the last state.

        Where `resets[b, t]` is true, row b returns to the initial state before step t.
        """
        inputs = _as_tensors(inputs, keep_float64=self._takes_float64())
        first = tf.nest.flatten(inputs)[0]
        resets = tf.zeros(tf.shape(first)[:2], tf.bool) if resets is None else tf.cast(resets, tf.bool)
        if first.shape.rank < 2 or not resets.shape.is_compatible_with(first.shape[:2]):
            raise ValueError(
                f"unroll takes inputs [B, T, ...] and resets [B, T], got {first.shape} and {resets.shape}."
            )
        return unroll_from(self, inputs, state, tf.ensure_shape(resets, first.shape[:2]), None, phase)

    @property
    def losses(self) -> list[tf.Tensor]:
        """The regularisers' penalties, and the losses that layers added in the latest pass."""
        return [*_added_losses.get(self, ()), *_keras_compat.regularizer_losses(self)]

    def _takes_float64(self) -> bool:
        """Whether its first layer needs float64 inputs unrounded, to take their offset off."""
        return False

    def _run(self, phase: PhaseContext, example: Callable[[], Any], compute: Callable[[], Any]) -> Any:
        """Runs `compute()` as one forward pass. `example()` gives the inputs of one time step, to build with."""
        check_phase(phase)
        outermost = _scope.current() is None
        if not has_run(self):
            self._create_variables(example(), outermost=outermost)
        with _scope.forward_pass(self, phase) as scope:
            results = compute()
        if outermost:
            _added_losses[self] = scope.losses
            for listener in _pass_listeners.get():
                listener(self, phase)
        return results

    def _create_variables(self, inputs: Any, *, outermost: bool) -> None:
        """Builds the layers in a pass of their own, since a pass can only protect the variables that it starts with."""
        with _scope.forward_pass(self, EVAL, building=True), _scope.changed(losses=[]):
            if not self.built and type(self).build is not Network.build:
                self.build(tf.nest.map_structure(lambda x: tuple(x.shape), inputs))
            self.built = True
            if outermost:  # An inner network is about to run anyway, as part of the outer one's step.
                self._step(inputs, self._state(None, inputs), EVAL)
        _added_losses[self] = []

    def _state(self, state: Any, inputs: Any) -> Any:
        """The given state as tensors, or for None the initial state for the batch size of the inputs."""
        if state is not None:
            return _as_tensors(state)
        first = tf.nest.flatten(inputs)[0]
        return self.initial_state(tf.shape(first)[0] if first.shape[0] is None else first.shape[0])

    def _step(self, inputs: Any, state: Any, phase: PhaseContext) -> tuple[Any, Any]:
        return self._checked_call(self.encode(inputs, phase=phase), state, phase)

    def _checked_call(self, inputs: Any, state: Any, phase: PhaseContext) -> tuple[Any, Any]:
        """`call`, with an error unless it returns outputs and a state of the shapes that it was given."""
        name = type(self).__name__
        leaves = tf.nest.flatten(state)
        with _scope.changed(**({"in_time_step": True} if leaves else {})):
            result = self.call(inputs, state, phase=phase)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{name}.call must return a pair. End it with `return outputs, state`.")
        outputs, next_state = result
        next_leaves = [] if next_state is None else tf.nest.flatten(next_state)
        if len(next_leaves) != len(leaves) or not all(
            old.shape.is_compatible_with(new.shape) for old, new in zip(leaves, next_leaves)
        ):
            raise ValueError(
                f"{name}.call got state of shapes {[tuple(leaf.shape) for leaf in leaves]} and returned "
                f"{[tuple(leaf.shape) for leaf in next_leaves]}. Make `initial_state` match what `call` returns."
            )
        return outputs, tf.nest.pack_sequence_as(state, next_leaves)

    def _unroll(self, inputs: Any, state: Any, resets: tf.Tensor, restarts: Any, phase: PhaseContext) -> tuple:
        encoded = self.encode(fold_time(inputs), phase=phase)
        if not tf.nest.flatten(state):
            return unfold_time(self._checked_call(encoded, state, phase)[0], resets), state
        encoded = unfold_time(encoded, resets)
        initial = self._state(None, inputs)

        def step(time: Any, state: Any) -> tuple[Any, tf.Tensor, Any]:
            def now(nest: Any) -> Any:
                return tf.nest.map_structure(lambda x: tf.gather(x, time, axis=1), nest)

            fresh = initial if restarts is None else now(restarts)
            state = where_rows(now(resets), fresh, state)
            with _scope.changed(losses=[]) as scope:
                outputs, state = self._checked_call(now(encoded), state, phase)
            return outputs, [tf.reduce_sum(loss) for loss in scope.losses], state

        outputs, losses, state = _scan(step, state, resets)
        _scope.active().losses.extend(tf.reduce_mean(loss) for loss in losses)
        return tf.nest.map_structure(lambda x: tf.experimental.numpy.swapaxes(x, 0, 1), outputs), state


def _scan(step: Callable[[Any, Any], tuple], state: Any, resets: tf.Tensor) -> tuple[Any, Any, Any]:
    """Loops `step` over time, and returns its outputs and losses, stacked as `[T, ...]`, and the last state."""
    length = tf.shape(resets)[1] if resets.shape[1] is None else resets.shape[1]
    # The first step runs outside the loop: cells draw their dropout masks in it, and it shows the shapes.
    *first, state = step(0, state)
    stacks = [tf.TensorArray(x.dtype, length, element_shape=x.shape).write(0, x) for x in tf.nest.flatten(first)]

    def body(time: tf.Tensor, stacks: list, leaves: list) -> tuple:
        *results, new = step(time, tf.nest.pack_sequence_as(state, leaves))
        stacks = [stack.write(time, x) for stack, x in zip(stacks, tf.nest.flatten(results))]
        return time + 1, stacks, [tf.ensure_shape(x, old.shape) for x, old in zip(tf.nest.flatten(new), leaves)]

    _, stacks, leaves = tf.while_loop(
        lambda time, *_: time < length,
        body,
        (tf.constant(1), stacks, tf.nest.flatten(state)),
        maximum_iterations=length,
        parallel_iterations=1,
    )
    outputs, losses = tf.nest.pack_sequence_as(first, [stack.stack() for stack in stacks])
    return outputs, losses, tf.nest.pack_sequence_as(state, leaves)


def where_rows(rows: tf.Tensor, chosen: Any, others: Any) -> Any:
    """For nests of `[B, ...]` tensors, takes a row from `chosen` where `rows` is true, and else from `others`."""
    leaves = [
        tf.where(tf.reshape(rows, [-1] + [1] * (other.shape.rank - 1)), choice, other)
        for choice, other in zip(tf.nest.flatten(chosen), tf.nest.flatten(others))
    ]
    return tf.nest.pack_sequence_as(others, leaves)


def unroll_from(
    network: Network, inputs: Any, state: Any, resets: tf.Tensor, restarts: Any, phase: PhaseContext
) -> tuple[Any, Any]:
    """`Network.unroll`, where a reset takes its state from `restarts` (`[B, T, ...]`) unless that is None."""
    return network._run(
        phase,
        lambda: tf.nest.map_structure(lambda x: x[:, 0], inputs),
        lambda: network._unroll(inputs, network._state(state, inputs), resets, restarts, phase),
    )


def _as_tensors(nest: Any, *, keep_float64: bool = False) -> Any:
    """Converts arrays and numbers to tensors, and their float64 to float32. Tensors stay as they are."""

    def convert(leaf: Any) -> Any:
        if tf.is_tensor(leaf):
            return leaf
        array = np.asarray(leaf)
        return tf.constant(array, tf.float32 if array.dtype == np.float64 and not keep_float64 else None)

    return tf.nest.map_structure(convert, nest)


@contextlib.contextmanager
def passes_heard_by(listener: Callable[[Network, PhaseContext], None]) -> Iterator[None]:
    """Calls `listener(network, phase)` after each forward pass in the block that is not part of another pass."""
    token = _pass_listeners.set((*_pass_listeners.get(), listener))
    try:
        yield
    finally:
        _pass_listeners.reset(token)


def has_run(network: Network) -> bool:
    """Whether the network has made a pass, and so has its variables."""
    return network in _added_losses


def has_state(network: Network) -> bool:
    """Whether the network is recurrent."""
    return bool(tf.nest.flatten(network.initial_state(1)))


def networks_holding(variables: Sequence[tf.Variable]) -> list[Network]:
    """The networks that hold any of these variables. Optimizers find seeds and statistics through them."""
    wanted = set(map(id, variables))
    return [net for net in list(_added_losses) if any(id(_keras_compat.raw(w)) in wanted for w in net.weights)]


def penalties(*networks: Network) -> Any:
    """The sum of the networks' `losses`: their regularisers, and what their latest pass gave to `add_loss`."""
    return sum((tf.cast(tf.reduce_sum(loss), tf.float32) for net in networks for loss in net.losses), 0.0)
