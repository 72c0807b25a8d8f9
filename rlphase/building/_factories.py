"""Builds an agent's networks from the user's factories."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._defaults import Defaults
from rlphase._types import Factory
from rlphase.building._audit import check_factory, inspect_network
from rlphase.building._form_search import Fitted, fit, torso_of
from rlphase.inputs._input_forms import Examples, Form
from rlphase.networks._hidden import adopt_constants, constant_weights, has_hidden_layers
from rlphase.networks._network import Network
from rlphase.phase import EVAL, TRAIN


class Builder:
    """Calls factories under the agent's seed, and refuses networks that would not train correctly."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator
        self._owners: dict[int, str] = {}
        self.networks: dict[str, Network] = {}

    def seed(self) -> int:
        return int(self._generator.integers(2**31))

    def build(
        self,
        name: str,
        factory: Factory,
        head: Factory | None,
        examples: Examples,
        defaults: Defaults,
        form: Form | None,
    ) -> Fitted:
        """Finds the form of a network's inputs and audits it, unless an earlier call of the factory gave `form`."""
        seed = self.seed()

        def from_the_seed() -> Any:
            _keras_compat.restart_from(seed)  # The weights do not depend on how many forms were tried.
            return factory()

        with _keras_compat.seeded(seed):
            fitted = fit(from_the_seed, head, examples, defaults, form)
            network, inputs = fitted.network, fitted.inputs
            faults, doubts = inspect_network(network, inputs) if form is None else ([], [])
            if form is not None and any(map(has_hidden_layers, self.networks.values())):
                inspect_network(network, inputs)  # A hidden layer may run in one phase alone, and is found only there.
        if constant_weights(network) and _constants_vary(fitted, factory, seed + 1):
            adopt_constants(network)
        self._claim(name, network)
        if faults:
            raise ValueError(f"The {name} network would not train correctly:\n- " + "\n- ".join(faults))
        for doubt in (*fitted.doubts, *doubts):
            warnings.warn(f"In the {name} network, {doubt}", stacklevel=4)
        self.networks[name] = network
        return fitted

    def _claim(self, name: str, network: Network) -> None:
        for weight in network.weights:
            owner = self._owners.setdefault(id(weight), name)
            if owner != name:
                raise ValueError(
                    f"The {owner} and {name} networks share the variable {_keras_compat.variable_name(weight)!r}. "
                    "Create every layer inside the factory, so that each call makes new ones. Load a pretrained "
                    "model there too."
                )


def copy_weights(source: Network, target: Network) -> None:
    shapes, expected = ([tuple(weight.shape) for weight in net.weights] for net in (target, source))
    if shapes != expected:
        raise ValueError(
            f"The factory made weights of shapes {expected} and then {shapes}. It must make the same "
            "architecture each time it is called."
        )
    target.set_weights(source.get_weights())


def _constants_vary(fitted: Fitted, factory: Factory, seed: int) -> bool:
    """Whether the frozen layers hidden in a network are drawn at random, so that they must be copied and saved."""
    with _keras_compat.seeded(seed):
        other = torso_of(factory(), fitted.form)
        other(fitted.inputs, phase=TRAIN.probe())
    pairs = zip(constant_weights(fitted.network), constant_weights(other))
    return not all(np.array_equal(one.numpy(), another.numpy()) for one, another in pairs)


def choose_factory(**given: Factory | None) -> Factory | None:
    """The one factory that the user gave among several alternatives, if any."""
    named = {name: factory for name, factory in given.items() if factory is not None}
    if len(named) > 1:
        raise ValueError(f"Got both {'= and '.join(named)}=. They are alternatives: pass one of them.")
    for name, factory in named.items():
        check_factory(name, factory)
        return factory
    return None


def check_outputs(network: Network, inputs: Any, shapes: list[tuple[int, ...]], *, logits: bool) -> None:
    """Holds a user's whole network to one of the shapes that the agent can use, after the batch axis."""
    outputs, _ = network(inputs, phase=EVAL)
    if not tf.is_tensor(outputs) or tuple(outputs.shape[1:]) not in shapes:
        found = tf.nest.map_structure(lambda x: f"[B{''.join(f', {n}' for n in x.shape[1:])}]", outputs)
        raise ValueError(
            f"network= must give outputs of shape [B{''.join(f', {n}' for n in shapes[0])}], but gives {found}. "
            "Change its last layer, or pass it as torso=, and the agent appends the right head."
        )
    if logits and (squash := _last_operation(network, inputs)) in ("Sigmoid", "Softmax"):
        raise ValueError(f"network= must give logits, but ends in a {squash.lower()}. Remove that activation.")


def _last_operation(network: Network, inputs: Any) -> str:
    try:
        trace = tf.function(lambda: network(inputs, phase=EVAL)[0], autograph=False).get_concrete_function()
    except (TypeError, AttributeError, NotImplementedError):  # It runs only eagerly.
        return ""
    operation = trace.outputs[0].op
    while operation.type in ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose", "StridedSlice"):
        operation = operation.inputs[0].op
    return str(operation.type)
