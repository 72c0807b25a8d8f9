"""The list of all that an agent is made of, from which it is saved, checked and logged."""

import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._checks import check_count
from rlphase._defaults import Defaults
from rlphase._metrics import Means
from rlphase._storage import _format
from rlphase._storage._schema import check_schema
from rlphase._types import Factory, Row
from rlphase.buffers._buffer import Buffer
from rlphase.checkpoints._fingerprint import KERAS_MAJOR, layer_settings
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.networks import Network
from rlphase.optimizers import Optimizer
from rlphase.optimizers._ownership import (
    SkippedSteps,
    current_learning_rate,
    parts_with_rate,
    rate_settings,
    slot_kinds,
    state_variables,
    trains_networks,
)
from rlphase.schedules import Rate
from rlphase.spaces import describe

LEARNERS = "learner's "
"""Comes before the names of what belongs to an agent's learner."""


class Construction(NamedTuple):
    """The call that built an agent, and Keras' global dtype policy at the time."""

    agent_class: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype_policy: str


def is_built_in(kind: type) -> bool:
    """Whether a class comes with rlphase."""
    return kind.__module__.startswith("rlphase.")


class Randomness:
    """An agent's seed, and the generators that follow from it.

    Acting has its own generator, so that a call of `act` does not change the course of training.

    Args:
        family: keeps apart the generators of two agents that work together under one seed.

    Attributes:
        drawn_seed: the seed that was drawn at random, or None if the user gave one.
    """

    def __init__(self, seed: int | None, family: int) -> None:
        if seed is not None:
            check_count("seed", seed, minimum=0)
        self.seed = secrets.randbits(31) if seed is None else int(seed)
        self.drawn_seed = self.seed if seed is None else None
        self._family = family
        self.building, self.training, self.acting = np.random.default_rng([self.seed, family]).spawn(3)

    def restart(self, seed: int) -> None:
        """Sets the same generators on the course of another seed."""
        other = Randomness(seed, self._family)
        self.load(other.snapshot())
        self.building.bit_generator.state = other.building.bit_generator.state

    def snapshot(self) -> _format.Randomness:
        return {
            "seed": self.seed,
            "training": dict(self.training.bit_generator.state),
            "acting": dict(self.acting.bit_generator.state),
        }

    def load(self, snapshot: _format.Randomness) -> None:
        check_schema(snapshot, _format.Randomness, "the generators")
        self.seed = snapshot["seed"]
        self.training.bit_generator.state = snapshot["training"]
        self.acting.bit_generator.state = snapshot["acting"]


class ThreadGuard:
    """Keeps one thread from saving an agent that another is changing.

    Attributes:
        changing: is held while steps are recorded or learned from. A save waits for it.
    """

    def __init__(self) -> None:
        self.changing = threading.RLock()
        self._training_thread: int | None = None

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A whole run. Its envs are ahead of the agent except at log points, so a save elsewhere is refused."""
        with self.changing:
            before = self._training_thread
            self._training_thread = threading.get_ident()
        try:
            yield
        finally:
            self._training_thread = before

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with self.changing:
            if self._training_thread not in (None, threading.get_ident()):
                raise RuntimeError(
                    "Another thread is training this agent, so a checkpoint would catch it half changed. Nothing was "
                    "written. Save from a callback, or pass run_dir= and checkpoint_every= to train."
                )
            yield


class Registry:
    """Everything by the name that a checkpoint keeps it under.

    Args:
        saved_as: the name of the class whose checkpoints the agent shares.
        config: the agent's, with the defaults that suit its observations.

    Attributes:
        identity: what a checkpoint must agree on, beside the shapes of its variables.
        factories: for each network, the factory that `add_network` was given, if any.
        variables: groups of them that belong to no network and no optimizer.
        parts: state that is not in variables.
        settings: what a run's config.json says.
        metrics: those of the updates since the last log point.
        learner: the registry of the agent that this one trains, if it does.
        first_rates: each optimizer's `rate_settings` when it was added.
        stamps: those of the checkpoints that the agent has written, or been restored from.
        guard: keeps other threads from saving the agent half changed. An imitator shares its learner's.
    """

    def __init__(
        self,
        construction: Construction,
        saved_as: str,
        config: Any,
        preprocessor: Preprocessor,
        randomness: Randomness,
        defaults: Defaults,
    ) -> None:
        observation_space = describe(preprocessor.observations.space)
        action_space = describe(preprocessor.actions.space)
        self.identity: dict[str, Any] = {
            "agent": saved_as,
            "observation space": observation_space,
            "action space": action_space,
            "action bounds": preprocessor.actions.bounds(),
            "frame_stack": config.frame_stack,
        }
        self.settings: dict[str, Any] = {
            "agent": construction.agent_class.__name__,
            "seed": randomness.seed,
            "observation_space": observation_space,
            "action_space": action_space,
            "config": {field.name: getattr(config, field.name) for field in dataclasses.fields(config)},
        }
        self.construction = construction
        self.preprocessor = preprocessor
        self.randomness = randomness
        self.defaults = defaults
        self.networks: dict[str, Network] = {}
        self.factories: dict[str, Factory | None] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.skipped_steps = SkippedSteps(self.optimizers)
        self.variables: dict[str, list[tf.Variable]] = {}
        self.parts: dict[str, _format.Part] = {"preprocessor": preprocessor, "randomness": randomness}
        self.metrics = Means()
        self.default_torsos: list[str] = []
        self.learner: Registry | None = None
        self.first_rates: dict[str, list[Any]] = {}
        self.stamps: set[tuple[int, bytes]] = set()
        self.guard = ThreadGuard()

    @property
    def buffer(self) -> Buffer | None:
        """The agent's, or its learner's."""
        return cast(Buffer | None, (self.learner or self).parts.get("buffer"))

    def claim(self, name: str) -> None:
        if name in (*self.networks, *self.optimizers, *self.variables, "normalizer"):
            raise ValueError(f"The name {name!r} is taken. Each network, optimizer and variable needs its own.")

    def with_learner(self) -> Iterator[tuple[str, "Registry"]]:
        """The learner's and this one, each with the prefix of its names."""
        if self.learner is not None:
            yield LEARNERS, self.learner
        yield "", self

    def all_networks(self) -> dict[str, Network]:
        return {name: network for _, each in self.with_learner() for name, network in each.networks.items()}

    def all_optimizers(self) -> dict[str, Optimizer]:
        return {prefix + name: one for prefix, each in self.with_learner() for name, one in each.optimizers.items()}

    def architecture(self) -> _format.Architecture:
        return {
            "keras": KERAS_MAJOR,
            "layers": {name: layer_settings(network) for name, network in self.all_networks().items()},
            "optimizers": {name: slot_kinds(optimizer) for name, optimizer in self.all_optimizers().items()},
        }

    def all_identity(self) -> dict[str, Any]:
        layers = {f"{name} layers": _keras_compat.layer_kinds(network) for name, network in self.all_networks().items()}
        if self.learner is None:
            return self.identity | layers
        classes = {"agent": self.identity["agent"], "learner": self.learner.identity["agent"]}
        return self.learner.identity | classes | layers

    def all_variables(self) -> dict[str, list[tf.Variable]]:
        groups: dict[str, list[tf.Variable]] = {}
        for prefix, each in self.with_learner():
            own = {name: _weights_and_seeds(network) for name, network in each.networks.items()}
            own |= {name: state_variables(optimizer) for name, optimizer in each.optimizers.items()}
            own |= each.variables | {"normalizer": each.preprocessor.normalizer.variables}
            groups |= {prefix + name: group for name, group in own.items()}
        return groups

    def all_parts(self) -> dict[str, _format.Part]:
        return {prefix + name: part for prefix, each in self.with_learner() for name, part in each.parts.items()}

    def all_settings(self) -> dict[str, Any]:
        learner = {} if self.learner is None else {"learner": self.learner.all_settings()}
        return self.settings | {"seed": self.randomness.seed, "optimizers": dict(self.optimizers)} | learner

    def network_optimizers(self) -> list[Optimizer]:
        """Those that have a learning rate and train networks. Of an imitator, they are its learner's."""
        optimizers = (self.learner or self).optimizers.values()
        return [each for each in optimizers if trains_networks(each) and parts_with_rate(each)]

    def set_learning_rate(self, rate: Rate) -> None:
        if not self.network_optimizers():
            raise AttributeError("None of this agent's optimizers has a learning rate. See agent.optimizers.")
        for optimizer in self.network_optimizers():
            for part in parts_with_rate(optimizer):
                part.learning_rate = rate

    def retuned(self) -> dict[str, Optimizer]:
        """The optimizers whose learning rate has been assigned to since they were added."""
        return {name: each for name, each in self.optimizers.items() if rate_settings(each) != self.first_rates[name]}

    def learning_rates(self, steps: int) -> Row:
        row: Row = {}
        named = [item for _, each in self.with_learner() for item in each.optimizers.items()]
        for index, (name, optimizer) in enumerate(named):
            if (rate := current_learning_rate(optimizer, steps)) is not None:
                row[f"{name.removesuffix('_optimizer')}_learning_rate" if index else "learning_rate"] = rate
        return row

    def skipped_updates(self) -> int:
        """How many steps the optimizers have skipped, because they were not finite."""
        return sum(each.skipped_steps.count() for _, each in self.with_learner())

    def has_finite_weights(self) -> bool:
        weights = [_keras_compat.raw(weight) for net in self.all_networks().values() for weight in net.weights]
        weights += [weight for _, each in self.with_learner() for group in each.variables.values() for weight in group]
        return all(np.isfinite(weight.numpy()).all() for weight in weights if weight.dtype.is_floating)


def _weights_and_seeds(network: Network) -> list[tf.Variable]:
    return [*map(_keras_compat.raw, network.weights), *_keras_compat.seeds(network)]
