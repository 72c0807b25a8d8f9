"""Makes an agent's networks for its observations."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _keras_compat
from rlphase._defaults import Defaults
from rlphase._types import Factory, Nest
from rlphase.building._audit import check_factory, inspect_network
from rlphase.building._default_torsos import check_pixel_ranges, default_torso
from rlphase.building._form_search import Fitted, fit, torso_of
from rlphase.inputs._input_forms import Examples, Form
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.networks import Network
from rlphase.networks._hidden import adopt_constants, constant_weights, has_hidden_layers
from rlphase.phase import EVAL, TRAIN
from rlphase.spaces._images import other_reading

BESIDE = (None, "actions", "next_observations")


class _Recipe(NamedTuple):
    name: str
    factory: Factory
    head: Factory | None
    examples: Examples


class NetworkMaker:
    """Builds and audits networks, and keeps how, so that it can build their targets.

    Attributes:
        sources: the network that each target follows.
        default_torsos: the names of the networks that have today's default torso.
    """

    def __init__(self, preprocessor: Preprocessor, builder: "Builder", defaults: Defaults) -> None:
        self._preprocessor, self._builder, self._defaults = preprocessor, builder, defaults
        self._recipes: dict[Network, _Recipe] = {}
        self._audited: list[tuple[tuple[Factory, str | None], Form]] = []
        self.sources: dict[Network, Network] = {}
        self.default_torsos: list[str] = []

    def make(
        self, name: str, torso: Factory | None, head: Factory | None, dense: Factory, beside: str | None
    ) -> Network:
        if beside not in BESIDE:
            raise ValueError(f"beside must be one of {BESIDE}, got {beside!r}.")
        examples = self._preprocessor.examples(beside)
        if torso is None:
            factory = self._default_torso(name, examples, dense)
        else:
            check_factory("torso", factory := torso)
        use = torso or dense, beside
        known = next((form for earlier, form in self._audited if earlier == use), None)
        network, form, inputs, _ = self._builder.build(name, factory, head, examples, self._defaults, known)
        self._audited.append((use, form))
        tables = [space for space in self._preprocessor.observations.spaces if len(space.shape) > 1]
        bounded = all(space.is_bounded() for space in tables if isinstance(space, spaces.Box))
        check_pixel_ranges(network, inputs, bounded=bounded)
        self._recipes[network] = _Recipe(name, factory, head, examples)
        self._preprocessor.forms[network] = form
        return network

    def _default_torso(self, name: str, examples: Examples, dense: Factory) -> Factory:
        observations = self._preprocessor.observations
        images = observations.nest(observations.images)
        if examples.has_beside:
            images = images, images if examples.following else None
        factory = default_torso(examples.inputs(Form()), images, dense, self._defaults)
        if self._defaults.version >= 2:
            for leaf in self._preprocessor.observations.leaves if not self.default_torsos else ():
                if other := other_reading(leaf.space):
                    warnings.warn(f"The {leaf.name} of shape {leaf.space.shape} {other}", stacklevel=5)
            self.default_torsos.append(name)
        return factory

    def make_target(self, name: str, source: Network) -> Network:
        if source not in self._recipes:
            raise ValueError(f"The source of {name!r} must be a network that `add_network` gave.")
        recipe, form = self._recipes[source], self._preprocessor.forms[source]
        target = self._builder.build(name, recipe.factory, recipe.head, recipe.examples, self._defaults, form).network
        copy_weights(source, target)
        self.sources[target], self._preprocessor.forms[target] = source, form
        if recipe.name in self.default_torsos:
            self.default_torsos.append(name)
        return target

    def example_for(self, network: Network) -> Nest:
        return self._recipes[network].examples.inputs(self._preprocessor.forms[network])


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
