"""What passes between a worker and the shared weights, and how it is taken in."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat, _tf_internals
from rlphase._compiled import Compiler
from rlphase._metrics import Total
from rlphase._storage import _format
from rlphase.acting._episodes import Episode
from rlphase.core._agent import Agent
from rlphase.networks._scope import keeps_statistics
from rlphase.optimizers._global import blend
from rlphase.optimizers._optimizer import count_skipped


class Shared(NamedTuple):
    """What a worker starts a turn from."""

    weights: list[np.ndarray]
    moments: list[_format.Moments]
    steps: int


class Contribution(NamedTuple):
    """What a worker did in one turn."""

    weights: list[np.ndarray]
    """Where the turn left the weights. With `Shared.weights` that gives the deltas, without rounding."""
    moments: list[_format.Moments]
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
        self._variables = [_keras_compat.raw(weight) for network in networks for weight in network.weights]
        self._trainable = {
            id(_keras_compat.raw(weight)) for network in networks for weight in network.trainable_weights
        }
        wrapped = [
            layer.layer
            for net in networks
            for layer in _keras_compat.sublayers(net)
            if keeps_statistics(layer) and hasattr(layer, "layer")
        ]
        self._rescaled = {id(_keras_compat.raw(layer.weights[0])) for layer in wrapped}
        self._target_pairs = []
        if "target" in agent.networks:
            online, target = (map(_keras_compat.raw, agent.networks[name].weights) for name in ("online", "target"))
            self._target_pairs = [
                pair for pair in zip(online, target, strict=True) if not _keras_compat.is_seed(pair[1])
            ]
        # In one call each: variable by variable, an exchange would take as long as a small network's turn.
        self._read = _tf_internals.variable_reader([(variable.handle, variable.dtype) for variable in self._variables])
        self._compiler = Compiler("graph")

    def read(self) -> list[np.ndarray]:
        return [np.array(value) for value in self._read()]

    def _write(self, values: list[np.ndarray], *, to_target: bool) -> None:
        self._compiler.run(self._assign, [np.array(value) for value in values], to_target)

    def _assign(self, values: list[tf.Tensor], to_target: bool) -> list[tf.Tensor]:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        for online, target in self._target_pairs if to_target else ():
            target.assign(tf.cast(online.read_value(), target.dtype))
        return []

    def share(self) -> Shared:
        return Shared(self.read(), self._preprocessor.normalizer.snapshot(), self._agent.steps)

    def adopt(self, shared: Shared, *, to_target: bool = False) -> None:
        self._write(shared.weights, to_target=to_target)
        self._preprocessor.normalizer.load(shared.moments)
        self._preprocessor.normalizer.publish()
        self._agent.clock.steps = shared.steps  # Schedules follow the steps of all workers.

    def take_in(self, start: Shared, contribution: Contribution) -> None:
        """Adds a turn's steps to the shared weights and blends its writes, as `Global` does."""
        values = []
        for variable, shared, before, after in zip(self._variables, self.read(), start.weights, contribution.weights):
            if id(variable) not in self._trainable:
                value = blend(*map(tf.constant, (shared, before, after)), trainable=False)
            elif id(variable) in self._rescaled and before.any():
                # Spectral normalisation only rescales its kernel, so that is the write, and the rest is the step.
                written = before * (np.vdot(after, before) / np.vdot(before, before))
                value = blend(*map(tf.constant, (shared, before, written)), trainable=True) + (after - written)
            else:
                value = shared + (after - before)
            values.append(np.asarray(value, shared.dtype))
        self._write(values, to_target=True)
        agent = self._agent
        for moments, new in zip(self._preprocessor.normalizer.moments.values(), contribution.moments):
            moments.merge(new)
        self._preprocessor.normalizer.publish()
        self._preprocessor.masked |= contribution.masked
        agent.clock.steps += contribution.steps
        agent.clock.updates += contribution.updates
        for name, count in contribution.skipped.items():
            count_skipped(agent.registry.optimizers[name], count)
