"""Makes an agent's networks for its observations."""

import warnings
from typing import NamedTuple

from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._types import Factory, Nest
from rlphase.building._audit import check_factory
from rlphase.building._default_torsos import check_pixel_ranges, default_torso
from rlphase.building._factories import Builder, copy_weights
from rlphase.inputs._input_forms import Examples, Form
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.networks import Network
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

    def __init__(self, preprocessor: Preprocessor, builder: Builder, defaults: Defaults) -> None:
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
