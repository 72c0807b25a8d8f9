"""What passes between a worker and the shared weights, and how it is taken in."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase import _stack, _stored
from rlphase.acting._statistics import Episode
from rlphase.agents._agent import Agent
from rlphase.networks._scope import keeps_statistics
from rlphase.optimizers import Synchronization
from rlphase.optimizers._optimizer import count_skipped
from rlphase.optimizers._shared import blend
from rlphase.runs._means import Total


class Shared(NamedTuple):
    """What a worker starts a turn from."""

    weights: list[np.ndarray]
    moments: list[_stored.Moments]
    steps: int


class Contribution(NamedTuple):
    """What a worker did in one turn."""

    weights: list[np.ndarray]
    """Where the turn left the weights. With `Shared.weights` that gives the deltas, without rounding."""
    moments: list[_stored.Moments]
    """Of this turn's observations alone."""
    steps: int
    updates: int
    skipped: dict[str, int]
    """By each optimizer."""
    totals: list[Total]
    episodes: list[Episode]
    masked: bool

    @property
    def finite(self) -> bool:
        return all(np.isfinite(value).all() for value in self.weights)


class Weights:
    """The weights that are exchanged: those of every network but the target, which each agent keeps itself."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent, self._preprocessor = agent, agent.actor.preprocessor
        networks = [network for name, network in agent.networks.items() if name != "target"]
        self._variables = [_stack.raw(weight) for network in networks for weight in network.weights]
        self._trainable = {id(_stack.raw(weight)) for network in networks for weight in network.trainable_weights}
        wrapped = [
            layer.layer
            for net in networks
            for layer in _stack.sublayers(net)
            if keeps_statistics(layer) and hasattr(layer, "layer")
        ]
        self._rescaled = {id(_stack.raw(layer.weights[0])) for layer in wrapped}
        self._copy = None
        if "target" in agent.networks:
            copy = Synchronization(agent.networks["online"].weights)
            self._copy = tf.function(lambda: copy.step(agent.networks["target"].weights), autograph=False)

    def read(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in self._variables]

    def share(self) -> Shared:
        return Shared(self.read(), self._preprocessor.normalizer.snapshot(), self._agent.steps)

    def adopt(self, shared: Shared) -> None:
        for variable, value in zip(self._variables, shared.weights, strict=True):
            variable.assign(np.array(value), read_value=False)
        self._preprocessor.normalizer.load(shared.moments)
        self._preprocessor.normalizer.publish()
        self._agent.clock.steps = shared.steps  # Schedules follow the steps of all workers.

    def copy_to_target(self) -> None:
        if self._copy is not None:
            self._copy()

    def take_in(self, start: Shared, contribution: Contribution) -> None:
        """Adds a turn's steps to the shared weights and blends its writes, as `Global` does."""
        for variable, shared, before, after in zip(self._variables, self.read(), start.weights, contribution.weights):
            if id(variable) not in self._trainable:
                value = blend(*map(tf.constant, (shared, before, after)), trainable=False)
            elif id(variable) in self._rescaled and before.any():
                # Spectral normalisation only rescales its kernel, so that is the write, and the rest is the step.
                written = before * (np.vdot(after, before) / np.vdot(before, before))
                value = blend(*map(tf.constant, (shared, before, written)), trainable=True) + (after - written)
            else:
                value = shared + (after - before)
            variable.assign(value, read_value=False)
        agent = self._agent
        self.copy_to_target()
        for moments, new in zip(self._preprocessor.normalizer.moments.values(), contribution.moments):
            moments.merge(new)
        self._preprocessor.normalizer.publish()
        self._preprocessor.masked |= contribution.masked
        agent.clock.steps += contribution.steps
        agent.clock.updates += contribution.updates
        for name, count in contribution.skipped.items():
            count_skipped(agent.registry.optimizers[name], count)
