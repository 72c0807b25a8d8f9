"""Makes an agent's networks for its observations."""

import warnings
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._types import Factory, Nest
from rlphase.data._preprocessor import Preprocessor
from rlphase.networks import Network
from rlphase.networks._audit import ROWS, check_factory
from rlphase.networks._factories import Builder
from rlphase.networks._torsos import check_pixel_ranges, default_torso
from rlphase.spaces._images import other_reading

BESIDE = (None, "actions", "next_observations")


class _Recipe(NamedTuple):
    name: str
    factory: Factory
    inputs: Nest
    head: Factory | None


class NetworkMaker:
    """Builds and audits networks, and keeps how, so that it can build their targets.

    Attributes:
        sources: the network that each target follows.
        default_torsos: the names of the networks that have today's default torso.
    """

    def __init__(self, preprocessor: Preprocessor, builder: Builder, defaults: Defaults) -> None:
        self._preprocessor, self._builder, self._defaults = preprocessor, builder, defaults
        self._recipes: dict[Network, _Recipe] = {}
        self._audited: list[tuple[Factory, str | None]] = []
        self.sources: dict[Network, Network] = {}
        self.default_torsos: list[str] = []

    def make(
        self, name: str, torso: Factory | None, head: Factory | None, dense: Factory, beside: str | None
    ) -> Network:
        if beside not in BESIDE:
            raise ValueError(f"beside must be one of {BESIDE}, got {beside!r}.")
        inputs, images = self._example(beside)
        if torso is None:
            factory = self._default_torso(name, inputs, images, dense)
        else:
            check_factory("torso", factory := torso)
        audit = (torso or dense, beside) not in self._audited
        network = self._builder.build(name, factory, inputs, head, audit=audit)
        self._audited.append((torso or dense, beside))
        tables = [space for space in self._preprocessor.observations.spaces if len(space.shape) > 1]
        bounded = all(space.is_bounded() for space in tables if isinstance(space, spaces.Box))
        check_pixel_ranges(network, inputs, bounded=bounded)
        self._recipes[network] = _Recipe(name, factory, inputs, head)
        return network

    def _example(self, beside: str | None) -> tuple[Nest, Nest]:
        """Inputs to build on, and the images among them."""
        preprocessor = self._preprocessor
        leaves, images = preprocessor.example(), preprocessor.observations.nest(preprocessor.observations.images)
        if beside is None:
            return preprocessor.inputs(None, leaves), images
        if beside == "actions":
            actions = preprocessor.actions.sample(np.random.default_rng(0), ROWS)
            return preprocessor.inputs(None, leaves, preprocessor.actions.features(tf.constant(actions))), (
                images,
                None,
            )
        following = preprocessor.features([tf.reverse(leaf, [0]) for leaf in leaves])
        return preprocessor.inputs(None, leaves, following), (images, images)

    def _default_torso(self, name: str, inputs: Nest, images: Nest, dense: Factory) -> Factory:
        factory = default_torso(inputs, images, dense, self._defaults)
        if self._defaults.version >= 2:
            for leaf in self._preprocessor.observations.leaves if not self.default_torsos else ():
                if other := other_reading(leaf.space):
                    warnings.warn(f"The {leaf.name} of shape {leaf.space.shape} {other}", stacklevel=5)
            self.default_torsos.append(name)
        return factory

    def make_target(self, name: str, source: Network) -> Network:
        if source not in self._recipes:
            raise ValueError(f"The source of {name!r} must be a network that `add_network` gave.")
        recipe = self._recipes[source]
        target = self._builder.build_target(name, source, recipe.factory, recipe.inputs, recipe.head)
        self.sources[target] = source
        if recipe.name in self.default_torsos:
            self.default_torsos.append(name)
        return target

    def example_for(self, network: Network) -> Nest:
        return self._recipes[network].inputs
