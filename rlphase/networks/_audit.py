"""Finds the faults that would otherwise spoil training in silence."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _stack
from rlphase.networks import _scope
from rlphase.networks._adapters import as_network
from rlphase.networks._network import Network, has_state, penalties
from rlphase.phase import EVAL, EXPLORE, TRAIN, PhaseContext
from rlphase.spaces import Actions, Observations

ROWS = 6


@dataclasses.dataclass(frozen=True)
class Report:
    """What `audit` found. Each problem names a layer and the fix."""

    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        return "\n".join(f"- {problem}" for problem in self.problems) or "No problems found."


def audit(factory: Callable[[], Any], observation_space: Any, action_space: Any = None) -> Report:
    """Tries the network that `factory` makes in each phase, and reports what would train wrongly.

    With `action_space`, the network is given observation and action, as a critic or discriminator is.
    """
    observations, generator = Observations(observation_space), np.random.default_rng(0)
    inputs = observations.nest(observations.features(observations.sample(generator, ROWS)))
    if action_space is not None:
        actions = Actions(action_space)
        inputs = pair(inputs, actions.features(actions.sample(generator, ROWS)))
    check_factory("factory", factory)
    with _stack.seeded(0):
        source = factory()
        try:
            faults, doubts = inspect_network(as_network(source), inputs)
        except ValueError as refusal:
            return Report((str(refusal),))
    return Report((*faults, *doubts))


def pair(first: Any, second: Any) -> Any:
    """Two inputs for one network: joined if both are flat, else as a pair."""
    flat = all(tf.is_tensor(part) and part.shape.rank == 2 for part in (first, second))
    return tf.concat([first, second], axis=1) if flat else (first, second)


def check_factory(name: str, factory: Any) -> None:
    if isinstance(factory, keras.layers.Layer) or not callable(factory):
        raise TypeError(
            f"{name} must be a function that makes a new network each time it is called, got a "
            f"{type(factory).__name__}. Write {name}=lambda: <the code that builds it>."
        )


def is_noisy(network: Network, inputs: Any) -> bool:
    return not np.array_equal(network(inputs, phase=EVAL)[0], network(inputs, phase=EXPLORE.probe())[0])


def inspect_network(network: Network, inputs: Any) -> tuple[list[str], list[str]]:
    """Builds a network and returns its faults, and its doubts: what is suspect, but trains correctly."""
    network(inputs, phase=EVAL)
    with _variables_kept(network):
        faults = [*_writes(network, inputs), *_noise_and_mixing(network, inputs)]
        untracked, unreached = _gradients(network, inputs)
        return faults + untracked, unreached + _unrepeatable_noise(network, inputs)


@contextlib.contextmanager
def _variables_kept(network: Network) -> Iterator[None]:
    variables = [*map(_stack.raw, network.weights), *_stack.seeds(network)]
    values = [variable.read_value() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values):
            variable.assign(value)


def _holder(network: Network, weight: Any) -> str:
    """The innermost layer that holds a weight."""
    holders = [layer for layer in (network, *_stack.sublayers(network)) if any(w is weight for w in layer.weights)]
    return _scope.describe_layer(holders[-1])


def _writes(network: Network, inputs: Any) -> list[str]:
    before = [weight.numpy() for weight in network.weights]
    network(inputs, phase=PhaseContext(False, update_state=True))
    return [
        f"{_holder(network, weight)} writes to {weight.name!r} in EVAL. Write only `if training:`, and "
        "keep what passes from step to step in the network's state."
        for weight, value in zip(network.weights, before)
        if not np.array_equal(weight.numpy(), value, equal_nan=True)
    ]


def _trace(network: Network, inputs: Any, phase: PhaseContext) -> list[tuple[Any, np.ndarray]]:
    """Each layer's outputs in the order they were made, ending with the network's own."""
    seen: list[tuple[Any, np.ndarray]] = []

    def record(layer: Any, outputs: Any) -> None:
        leaves = [leaf for leaf in tf.nest.flatten(outputs) if hasattr(leaf, "numpy")]
        seen.extend((layer, leaf.numpy()) for leaf in leaves if leaf.shape[:1] == [ROWS])

    token = _scope.observer.set(record)
    try:
        record(network, network(inputs, phase=phase)[0])
    finally:
        _scope.observer.reset(token)
    return seen


def _first_difference(first: list, second: list, rows: slice) -> str | None:
    differing = [
        layer
        for (layer, one), (_, other) in zip(first, second)
        if not np.allclose(one[rows], other[rows], rtol=1e-4, atol=1e-6, equal_nan=True)
    ]
    return _scope.describe_layer(differing[0]) if differing else None


def _noise_and_mixing(network: Network, inputs: Any) -> list[str]:
    first = _trace(network, inputs, EVAL)
    if layer := _first_difference(first, _trace(network, inputs, EVAL), slice(None)):
        return [f"{layer} is random in EVAL. Give its `call` a `training` argument, and draw only if that is true."]
    copies_of_first_row = tf.nest.map_structure(lambda x: tf.repeat(x[:1], ROWS, axis=0), inputs)
    if layer := _first_difference(first, _trace(network, copies_of_first_row, EVAL), slice(1)):
        return [
            f"{layer} makes the rows of a batch depend on each other in EVAL. Use statistics of the batch "
            "only if `training` is true, and check the axes that it reduces over."
        ]
    return []


def _unrepeatable_noise(network: Network, inputs: Any) -> list[str]:
    for phase in (TRAIN.probe(), EXPLORE.probe()):
        if layer := _first_difference(_trace(network, inputs, phase), _trace(network, inputs, phase), slice(None)):
            return [
                f"{layer} draws noise that cannot be repeated or saved, so seeds, resuming and line "
                "searches do not hold for it. Draw from a keras.random.SeedGenerator kept on the layer."
            ]
    return []


def _gradients(network: Network, inputs: Any) -> tuple[list[str], list[str]]:
    """The variables that Keras does not know of, and the known ones that no gradient reaches."""
    with tf.GradientTape() as tape:
        outputs, state = network(inputs, phase=TRAIN.probe())
        if has_state(network):  # Some weights reach the outputs only through the state.
            outputs = outputs, network(inputs, state, phase=TRAIN.probe())[0]
        floats = [tf.cast(leaf, tf.float32) for leaf in tf.nest.flatten(outputs)]
        total = tf.add_n([tf.reduce_sum(leaf) for leaf in floats]) + penalties(network)
    holders = {id(variable): (variable, network) for variable in tape.watched_variables()}
    for layer in (network, *_stack.sublayers(network)):
        holders |= {id(variable): (variable, layer) for variable in _stack.raw_attributes(layer)}
    known = {id(variable) for variable in (*map(_stack.raw, network.weights), *_stack.seeds(network))}
    untracked = [
        f"{_scope.describe_layer(layer)} uses the variable {variable.name!r}, which is not among its weights, "
        "so it would be neither trained, synchronised nor saved. Create it with `self.add_weight`, and keep "
        "sublayers as attributes."
        for key, (variable, layer) in holders.items()
        if key not in known
    ]
    weights = network.trainable_weights
    unreached = [
        f"{_holder(network, weight)} gets no gradient for {weight.name!r}. Use it in `call`, or freeze it "
        "with trainable=False."
        for weight, gradient in zip(weights, tape.gradient(total, [*map(_stack.raw, weights)]))
        if gradient is None
    ]
    return untracked, unreached
