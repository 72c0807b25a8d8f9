"""Builds an agent's networks from the user's factories."""

import contextlib
import functools
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._defaults import Defaults
from rlphase._types import Factory, Nest
from rlphase.building._audit import check_factory, inspect_network
from rlphase.building._batch_norm_start import new_batch_norms, start_statistics
from rlphase.building._default_torsos import check_pixel_ranges, default_torso
from rlphase.building._form_search import Built, batch_shape, build_on, find_form, torso_of
from rlphase.inputs._input_forms import Examples, Form
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.networks import Network, _scope
from rlphase.networks._adapters import as_network, made_from, preceded_by
from rlphase.networks._hidden import adopt_constants, constant_weights, has_hidden_layers
from rlphase.networks._network import has_state
from rlphase.networks._recurrent_critic import RecurrentCritic
from rlphase.phase import EVAL, TRAIN
from rlphase.spaces._images import other_reading

_SECOND_INPUTS = (None, "actions", "next_observations")

output_ranks: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The rank of each built layer's outputs. Checkpoints need it to tell that axis -1 and axis 1 are the same."""


class _Plan(NamedTuple):
    """All that it takes to build one network."""

    name: str
    factory: Factory
    head: Factory | None
    examples: Examples
    beside: str | None
    standardizes: bool


class Builder:
    """Calls factories under the agent's seed, and refuses networks that would not train correctly."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator
        self._owners: dict[int, str] = {}
        self._networks: list[Network] = []

    def seed(self) -> int:
        """The next seed for a network or an optimizer."""
        return int(self._generator.integers(2**31))

    def build(self, plan: _Plan, form: Form | None, *, audited: bool) -> Built:
        """Builds a network on `form`. Unless its factory is `audited` already, that form is only tried first."""
        seed = self.seed()

        def factory() -> Any:
            _keras_compat.restart_from(seed)  # So the weights do not depend on how many forms were tried.
            return plan.factory()

        errors: list[str] = []
        cautions: list[str] = []
        with _keras_compat.seeded(seed):
            if form is not None and audited:
                built = build_on(form, factory, plan.head, plan.examples)
                if any(map(has_hidden_layers, self._networks)):
                    # A hidden layer may run in one phase alone, and is found only by a pass in that phase.
                    inspect_network(built.network, built.inputs)
            else:
                built = find_form(factory, plan.head, plan.examples, form)
                errors, cautions = inspect_network(built.network, built.inputs)
            with _scope.observed(_note_rank):
                built.network(built.inputs, phase=EVAL)
        if constant_weights(built.network) and _constants_vary(built, plan.factory, seed + 1):
            adopt_constants(built.network)
        self._claim_weights(plan.name, built.network)
        if errors:
            raise ValueError(f"The {plan.name} network would not train correctly:\n- " + "\n- ".join(errors))
        for caution in (*built.warnings, *cautions):
            warnings.warn(f"In the {plan.name} network, {caution}", stacklevel=4)
        self._networks.append(built.network)
        return built

    def _claim_weights(self, name: str, network: Network) -> None:
        for weight in network.weights:
            owner = self._owners.setdefault(id(weight), name)
            if owner != name:
                raise ValueError(
                    f"The {owner} and {name} networks share the variable {_keras_compat.variable_name(weight)!r}. "
                    "Create every layer inside the factory, so that each call makes new ones. Load a pretrained "
                    "model there too."
                )


def _note_rank(layer: Any, outputs: Any) -> None:
    if tf.is_tensor(outputs):
        output_ranks[layer] = outputs.shape.rank


def _constants_vary(built: Built, factory: Factory, seed: int) -> bool:
    """Whether the frozen layers hidden in a network are drawn at random, so that they must be copied and saved."""
    with _keras_compat.seeded(seed):
        other = torso_of(factory(), built.form)
        other(built.inputs, phase=TRAIN.probe())
    pairs = zip(constant_weights(built.network), constant_weights(other))
    return not all(np.array_equal(one.numpy(), another.numpy()) for one, another in pairs)


class NetworkMaker:
    """Builds the networks for an agent's spaces, and remembers how, so that it can build their targets.

    Attributes:
        sources: the network that each target follows.
        default_torsos: the names of the networks that have today's default torso.
    """

    def __init__(self, preprocessor: Preprocessor, builder: Builder, defaults: Defaults) -> None:
        self._preprocessor = preprocessor
        self._builder = builder
        self._defaults = defaults
        self._plans: dict[Network, _Plan] = {}
        self._audited: list[tuple[tuple[Factory, str | None], Form]] = []
        self.sources: dict[Network, Network] = {}
        self.default_torsos: list[str] = []

    def make(
        self, name: str, torso: Factory | None, head: Factory | None, dense: Factory, beside: str | None
    ) -> Network:
        """A new network. The arguments are those of `Agent.add_network`."""
        if beside not in _SECOND_INPUTS:
            raise ValueError(f"beside must be one of {_SECOND_INPUTS}, got {beside!r}.")
        if torso is not None:
            check_factory("torso", torso)
        examples = self._preprocessor.examples(beside)
        factory = torso or self._default_torso(name, examples, dense)
        if torso is not None and beside == "actions":
            factory = functools.partial(_critic_torso, torso, dense, examples)
        normalizer = self._preprocessor.normalizer
        has_raw_boxes = bool(normalizer.moments) and not normalizer.enabled
        standardizes = torso is None and has_raw_boxes and self._defaults.at_least(3)
        plan = _Plan(name, factory, head, examples, beside, standardizes)

        # A factory that serves two networks in the same way, such as twin critics, is searched and audited once.
        use = (torso or dense, beside)
        form = next((form for earlier, form in self._audited if earlier == use), None)
        audited = form is not None
        if not audited and name in self._defaults.saved_forms:
            form = Form.from_data(self._defaults.saved_forms[name])
        built = self._builder.build(plan, form, audited=audited)
        check_pixel_ranges(built.network, built.inputs, self._preprocessor.observations)

        self._audited.append((use, built.form))
        network = self._connected(built, plan)
        self._plans[network] = plan
        self._preprocessor.watch.networks.append(network)
        if torso is not None:
            self._preprocessor.watch.note_own_torso(
                name, network, lambda scale: self._preprocessor.examples(beside, scale).inputs(built.form)
            )
        self._defaults.forms[name] = built.form.as_data()
        return network

    def _connected(self, built: Built, plan: _Plan) -> Network:
        """Tells the preprocessor what a network takes, after giving a default torso the layer that standardises."""
        network = built.network
        if plan.standardizes:
            network = preceded_by(self._preprocessor.standardizer(built.form, plan.beside), network)
            network(built.inputs, phase=EVAL)
            self._preprocessor.standardizing.add(network)
        self._preprocessor.forms[network] = built.form
        return network

    def _default_torso(self, name: str, examples: Examples, dense: Factory) -> Factory:
        if self._defaults.version >= 2:
            for leaf in () if self.default_torsos else examples.observations.leaves:
                if other := other_reading(leaf.space):
                    warnings.warn(f"The {leaf.name} of shape {leaf.space.shape} {other}", stacklevel=5)
            self.default_torsos.append(name)
        return default_torso(examples, dense, self._defaults)

    def make_target(self, name: str, source: Network) -> Network:
        """A copy of a network, from a second call of its factories."""
        if source not in self._plans:
            raise ValueError(f"The source of {name!r} must be a network that `add_network` gave.")
        plan = self._plans[source]
        form = self._preprocessor.forms[source]
        target = self._connected(self._builder.build(plan._replace(name=name), form, audited=True), plan)
        copy_weights(source, target)
        self.sources[target] = source
        if plan.name in self.default_torsos:
            self.default_torsos.append(name)
        return target

    def example_for(self, network: Network) -> Nest:
        """A batch of plausible inputs for a network."""
        return self._plans[network].examples.inputs(self._preprocessor.forms[network])

    def new_batch_norms(self) -> dict[Network, list[Any]]:
        """For each network with a user's torso, and its target, the BatchNorm layers that have yet to see data."""
        own = [network for network, plan in self._plans.items() if plan.name not in self.default_torsos]
        targets = [target for target, source in self.sources.items() if source in own]
        return {network: norms for network in own + targets if (norms := new_batch_norms(network))}

    def start_batch_norms(self, norms: dict[Network, list[Any]]) -> None:
        """Starts the moving statistics of such layers from the observations so far."""
        for network, layers in norms.items():
            plan = self._plans[self.sources.get(network, network)]
            examples = self._preprocessor.examples(plan.beside, self._preprocessor.normalizer.typical)
            start_statistics(network, layers, examples.inputs(self._preprocessor.forms[network]))


def _critic_torso(torso: Factory, dense: Factory, examples: Examples) -> Any:
    """What `torso` makes. If that has state, it reads observations alone, and the action joins it before `dense`."""
    source = torso()
    if not has_state(memory := as_network(source)):
        return source
    # Only a pass shows whether an RNN runs over a window inside its inputs, and so keeps no state after all.
    trial = as_network(torso())
    with contextlib.suppress(Exception):  # A memory may well refuse the action.
        trial(examples.inputs(Form()), phase=EVAL)
    return made_from(source, RecurrentCritic([memory, as_network(dense())])) if has_state(trial) else source


def copy_weights(source: Network, target: Network) -> None:
    shapes, expected = ([tuple(weight.shape) for weight in net.weights] for net in (target, source))
    if shapes != expected:
        raise ValueError(
            f"The factory made weights of shapes {expected} and then {shapes}. It must make the same "
            "architecture each time it is called."
        )
    target.set_weights(source.get_weights())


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
    """Requires a user's whole network to give one of `shapes` after the batch axis, and perhaps to give logits."""
    outputs, _ = network(inputs, phase=EVAL)
    if not tf.is_tensor(outputs) or tuple(outputs.shape[1:]) not in shapes:
        found = tf.nest.map_structure(lambda x: batch_shape(x.shape[1:]), outputs)
        raise ValueError(
            f"network= must give outputs of shape {batch_shape(shapes[0])}, but gives {found}. "
            "Change its last layer, or pass it as torso=, and the agent appends the right head."
        )
    if logits and (squash := _last_operation(network, inputs)) in ("Sigmoid", "Softmax"):
        raise ValueError(f"network= must give logits, but ends in a {squash.lower()}. Remove that activation.")


def _last_operation(network: Network, inputs: Any) -> str:
    """The type of the last TensorFlow op of a pass that changes any value."""
    try:
        trace = tf.function(lambda: network(inputs, phase=EVAL)[0], autograph=False).get_concrete_function()
    except (TypeError, AttributeError, NotImplementedError):  # It runs only eagerly.
        return ""
    operation = trace.outputs[0].op
    while operation.type in ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast", "Transpose", "StridedSlice"):
        operation = operation.inputs[0].op
    return str(operation.type)
