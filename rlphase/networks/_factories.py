"""Builds an agent's networks from the user's factories."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _stack
from rlphase._types import Factory
from rlphase.networks._adapters import as_network, followed_by
from rlphase.networks._audit import check_factory, inspect_network
from rlphase.networks._heads import Float32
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
        self, name: str, factory: Factory, inputs: Any, head: Factory | None = None, *, audit: bool = True
    ) -> Network:
        seed = self.seed()
        with _stack.seeded(seed):
            network = _assemble(factory, head, inputs)
            faults, doubts = inspect_network(network, inputs) if audit else ([], [])
            if not audit and any(map(has_hidden_layers, self.networks.values())):
                inspect_network(network, inputs)  # A hidden layer may run in one phase alone, and is found only there.
        if constant_weights(network) and _constants_vary(network, factory, inputs, seed + 1):
            adopt_constants(network)
        self._claim(name, network)
        if faults:
            raise ValueError(f"The {name} network would not train correctly:\n- " + "\n- ".join(faults))
        for doubt in doubts:
            warnings.warn(f"In the {name} network, {doubt}", stacklevel=4)
        self.networks[name] = network
        return network

    def build_target(self, name: str, source: Network, factory: Factory, inputs: Any, head: Factory | None) -> Network:
        target = self.build(name, factory, inputs, head, audit=False)
        shapes, expected = ([tuple(weight.shape) for weight in net.weights] for net in (target, source))
        if shapes != expected:
            raise ValueError(
                f"The factory made weights of shapes {expected} and then {shapes}. It must make the same "
                "architecture each time it is called."
            )
        target.set_weights(source.get_weights())
        return target

    def _claim(self, name: str, network: Network) -> None:
        for weight in network.weights:
            owner = self._owners.setdefault(id(weight), name)
            if owner != name:
                raise ValueError(
                    f"The {owner} and {name} networks share the variable {_stack.variable_name(weight)!r}. "
                    "Create every layer inside the factory, so that each call makes new ones. Load a pretrained "
                    "model there too."
                )


def _assemble(factory: Factory, head: Factory | None, inputs: Any) -> Network:
    network = as_network(factory())
    if head is not None:
        network = followed_by(network, as_network(head()))
    outputs, _ = network(inputs, phase=EVAL)
    if tf.is_tensor(outputs) and outputs.dtype in (tf.float16, tf.bfloat16):
        network = followed_by(network, Float32())
        network(inputs, phase=EVAL)
    return network


def _constants_vary(network: Network, factory: Factory, inputs: Any, seed: int) -> bool:
    """Whether the frozen layers hidden in a network are drawn at random, so that they must be copied and saved."""
    with _stack.seeded(seed):
        other = as_network(factory())
        other(inputs, phase=TRAIN.probe())
    pairs = zip(constant_weights(network), constant_weights(other))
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
