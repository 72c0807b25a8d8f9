"""Runs a network in each phase, to find what would otherwise spoil training in silence."""

import contextlib
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat, _tf_internals
from rlphase.building._form_search import find_form
from rlphase.inputs._input_forms import ROWS, Examples
from rlphase.networks import _scope
from rlphase.networks._flags import describe_layer, keeps_statistics, parameters
from rlphase.networks._hidden import constant_weights
from rlphase.networks._network import Network, has_run, has_state, penalties
from rlphase.networks._recurrent import CustomRNN
from rlphase.phase import EVAL, EXPLORE, TRAIN, PhaseContext
from rlphase.spaces import Actions, Observations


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
    examples = Examples(Observations(observation_space), None if action_space is None else Actions(action_space))
    check_factory("factory", factory)
    with _keras_compat.seeded(0):
        try:
            built = find_form(factory, None, examples)
            errors, cautions = inspect_network(built.network, built.inputs)
        except ValueError as refusal:
            return Report(("\n".join([str(refusal), *getattr(refusal, "__notes__", ())]),))
    return Report((*errors, *built.warnings, *cautions))


def check_factory(name: str, factory: Any) -> None:
    if isinstance(factory, keras.layers.Layer) or not callable(factory):
        raise TypeError(
            f"{name} must be a function that makes a new network each time it is called, got a "
            f"{type(factory).__name__}. Write {name}=lambda: <the code that builds it>."
        )


def is_noisy(network: Network, inputs: Any) -> bool:
    """Whether a network has dropout or noise, so that any of its outputs differs between EVAL and EXPLORE."""
    plain, exploring = (tf.nest.flatten(network(inputs, phase=phase)[0]) for phase in (EVAL, EXPLORE.probe()))
    return not all(map(np.array_equal, plain, exploring))


def inspect_network(network: Network, inputs: Any) -> tuple[list[str], list[str]]:
    """Returns what would make a network train wrongly, and then what only deserves a warning. Its variables stay."""
    if not has_run(network):
        network(inputs, phase=EVAL)
    with _variables_kept(network):
        errors = [
            *_legacy_layers(network, inputs),
            *_writes_in_eval(network, inputs),
            *_noise_and_mixing(network, inputs),
            *_custom_rnn_errors(network),
        ]
        # One probe in TRAIN serves the remaining checks.
        before = _values(network)
        with _resizing_named(network, inputs), _graphs_noted() as graphs, _bare_calls_noted() as bare_calls:
            untracked, unreached = _gradients(network, inputs)
        errors += untracked + _lasting_writes(network, before)
        if graphs:
            errors += _layers_in_graphs(network, inputs, graphs[0])
        return errors, unreached + _unrepeatable_noise(network, inputs) + _fixed_modes(network, graphs) + bare_calls


@contextlib.contextmanager
def _variables_kept(network: Network) -> Iterator[None]:
    variables = [*map(_keras_compat.raw, network.weights), *_keras_compat.seeds(network)]
    values = [variable.read_value() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values):
            variable.assign(value)


def _holder(network: Network, weight: Any) -> str:
    """The innermost layer that holds a weight."""
    holders = [
        layer for layer in (network, *_keras_compat.sublayers(network)) if any(w is weight for w in layer.weights)
    ]
    return describe_layer(holders[-1])


def _values(network: Network) -> list[tuple[Any, np.ndarray]]:
    return [(weight, _keras_compat.raw(weight).numpy()) for weight in network.weights]


def _changed(before: list[tuple[Any, np.ndarray]]) -> list[Any]:
    return [weight for weight, value in before if _keras_compat.raw(weight).numpy().tobytes() != value.tobytes()]


def _writes_in_eval(network: Network, inputs: Any) -> list[str]:
    before = _values(network)
    network(inputs, phase=PhaseContext(False, update_state=True))
    return [
        f"{_holder(network, weight)} writes to {weight.name!r} in EVAL. Write only `if training:`, and "
        "keep what passes from step to step in the network's state."
        for weight in _changed(before)
    ]


def _lasting_writes(network: Network, before_probe: list[tuple[Any, np.ndarray]]) -> list[str]:
    return [
        f"{_holder(network, weight)} writes to {weight.name!r} in a way that a probe cannot undo. Use the "
        "variable's own `assign`, and not a raw op."
        for weight in _changed(before_probe)
    ]


def _legacy_layers(network: Network, inputs: Any) -> list[str]:
    """Layers from the tf_keras package, which are no layers to Keras 3."""
    if "tf_keras" not in sys.modules:
        return []
    called = []

    def note(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        called.append(layer)
        return method(layer, *args, **kwargs)

    with _keras_compat.intercepted(sys.modules["tf_keras"].layers.Layer, "__call__", note):
        network(inputs, phase=EVAL)
    return [
        f"{describe_layer(layer)} is from tf_keras, which no phase reaches. Take it from `import keras`."
        for layer in called[:1]
    ]


def _custom_rnn_errors(network: Network) -> list[str]:
    layers = [network, *_keras_compat.sublayers(network)]
    return [fault for layer in layers if isinstance(layer, CustomRNN) for fault in layer.faults()]


@contextlib.contextmanager
def _resizing_named(network: Network, inputs: Any) -> Iterator[None]:
    """If a pass in TRAIN fails after a layer gave another shape than in EVAL, the error names that layer."""
    try:
        yield
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        in_eval = _shapes(network, inputs, EVAL)
        in_train = _shapes(network, inputs, TRAIN.probe())
        for (layer, before), (same_layer, after) in zip(in_eval, in_train):
            if layer is same_layer and before != after:
                raise ValueError(
                    f"{describe_layer(layer)} gives outputs of shape {after} in TRAIN and {before} in EVAL, and the "
                    "layers after it cannot take both. Follow it with a layer that gives one shape in every phase, "
                    "such as a CenterCrop after a RandomCrop."
                ) from error
        raise


def _shapes(network: Network, inputs: Any, phase: PhaseContext) -> list[tuple[Any, tuple[int, ...]]]:
    """The shape of a row of each layer's outputs, as far as the pass gets."""
    with contextlib.suppress(ValueError, tf.errors.InvalidArgumentError), _outputs_noted() as seen:
        network(inputs, phase=phase)
    return [(layer, tuple(outputs.shape[1:])) for layer, outputs in seen if tf.is_tensor(outputs)]


@contextlib.contextmanager
def _outputs_noted() -> Iterator[list[tuple[Any, Any]]]:
    """Collects each layer that runs in a phase, with its outputs."""
    seen: list[tuple[Any, Any]] = []
    with _scope.observed(lambda layer, outputs: seen.append((layer, outputs))):
        yield seen


@contextlib.contextmanager
def _graphs_noted() -> Iterator[list[str]]:
    """Collects the names of the concrete functions that are called. They have no Python code left to run."""
    names: list[str] = []

    def note(method: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        names.append(function.graph.name)
        return method(function, *args, **kwargs)

    with _keras_compat.intercepted(_tf_internals.ConcreteFunction, "__call__", note):
        yield names


@contextlib.contextmanager
def _bare_calls_noted() -> Iterator[list[str]]:
    """Gives a warning for each layer whose `call` runs without the phase. No hook of Keras' sees such a call."""
    found: list[str] = []
    ran: dict[int, Any] = {}
    in_phase: set[int] = set()

    def note(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "call" and _needs_flag(layer := frame.f_locals.get("self")):
            ran[id(layer)] = layer

    if sys.getprofile() is not None:  # A profiler could not be put back.
        yield found
        return
    sys.setprofile(note)
    try:
        with _scope.observed(lambda layer, _: in_phase.add(id(layer))):
            yield found
    finally:
        sys.setprofile(None)
    found += [
        f"{describe_layer(layer)} is run through its `call` method, where no phase reaches it. Write `layer(x)` in "
        "place of `layer.call(x)`."
        for key, layer in ran.items()
        if key not in in_phase
    ]


def _needs_flag(layer: Any) -> bool:
    """Whether a layer itself acts on `training` or `phase`."""
    if not isinstance(layer, keras.layers.Layer) or isinstance(layer, Network):
        return False
    only_passes_it_on = isinstance(layer, keras.Model) and _keras_compat.is_stock(type(layer))
    return not only_passes_it_on and bool(parameters(type(layer)) & {"phase", "training"})


def _layers_in_graphs(network: Network, inputs: Any, graph: str) -> list[str]:
    """Dropout and BatchNorm layers that Python never calls, and that may therefore be frozen in a traced graph."""
    called: set[int] = set()
    with _scope.observed(lambda layer, _: called.add(id(layer))):
        network(inputs, phase=TRAIN.probe())
    leaves = [layer for layer in _keras_compat.sublayers(network) if keeps_statistics(layer) or not layer.weights]
    return [
        f"{describe_layer(layer)} is never called, so if it is part of the concrete function {graph!r}, it stays in "
        "the mode of that trace. Call the tf.function itself, without `get_concrete_function`."
        for layer in leaves
        if id(layer) not in called and (_keras_compat.own_seeds(layer) or (keeps_statistics(layer) and layer.trainable))
    ]


def _fixed_modes(network: Network, graphs: list[str]) -> list[str]:
    if any(type(layer).__name__ == "TFSMLayer" for layer in _keras_compat.sublayers(network)):
        return []  # It has one endpoint for training and one for inference, by the user's choice.
    return [
        f"the concrete function {graph!r} keeps the mode that it was traced in, so no phase reaches any dropout or "
        "BatchNorm in it. Call the layers or the tf.function itself."
        for graph in graphs[:1]
    ]


def _trace(network: Network, inputs: Any, phase: PhaseContext) -> list[tuple[Any, np.ndarray]]:
    """Each layer's outputs in the order they were made, ending with the network's own."""
    with _outputs_noted() as seen:
        seen.append((network, network(inputs, phase=phase)[0]))
    leaves = [(layer, leaf) for layer, outputs in seen for leaf in tf.nest.flatten(outputs) if hasattr(leaf, "numpy")]
    return [(layer, _comparable(leaf)) for layer, leaf in leaves if leaf.shape[:1] == [ROWS]]


def _comparable(tensor: tf.Tensor) -> np.ndarray:
    """A tensor as an array. NumPy 1 cannot compare bfloat16."""
    return np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor)


def _first_difference(first: list, second: list, rows: slice) -> str | None:
    """The name of the first layer whose outputs differ in `rows` between two traces."""
    differing = [
        layer
        for (layer, one), (_, other) in zip(first, second)
        if not np.allclose(one[rows], other[rows], rtol=1e-4, atol=1e-6, equal_nan=True)
    ]
    return describe_layer(differing[0]) if differing else None


def _noise_and_mixing(network: Network, inputs: Any) -> list[str]:
    """In EVAL, a row's outputs must depend on that row alone: not on chance, and not on the rest of the batch."""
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
    """Errors for the variables that Keras does not know of, and warnings for those that no gradient reaches."""
    with tf.GradientTape() as tape:
        outputs, state = network(inputs, phase=TRAIN.probe())
        if has_state(network):  # Some weights reach the outputs only through the state.
            outputs = outputs, network(inputs, state, phase=TRAIN.probe())[0]
        floats = [tf.cast(leaf, tf.float32) for leaf in tf.nest.flatten(outputs)]
        total = tf.add_n([tf.reduce_sum(leaf) for leaf in floats]) + penalties(network)
    holders = {id(variable): (variable, network) for variable in tape.watched_variables()}
    for layer in (network, *_keras_compat.sublayers(network)):
        holders |= {id(variable): (variable, layer) for variable in _keras_compat.raw_attributes(layer)}
    accounted_for = [
        *map(_keras_compat.raw, network.weights),
        *_keras_compat.seeds(network),
        *constant_weights(network),
    ]
    known = {id(variable.handle) for variable in accounted_for}
    untracked = [
        f"{describe_layer(layer)} uses the variable {variable.name!r}, which is not among its weights, "
        "so it would be neither trained, synchronised nor saved. Create it with `self.add_weight`, and keep "
        "sublayers as attributes."
        for variable, layer in holders.values()
        if id(variable.handle) not in known
    ]
    weights = network.trainable_weights
    unreached = [
        f"{_holder(network, weight)} gets no gradient for {weight.name!r}. Use it in `call`, or freeze it "
        "with trainable=False."
        for weight, gradient in zip(weights, tape.gradient(total, [*map(_keras_compat.raw, weights)]))
        if gradient is None
    ]
    return untracked, unreached
