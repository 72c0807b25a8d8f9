"""Builds an agent again in another process. Networks cannot be sent, but the call that made them can."""

import inspect
import pickle
import warnings
from typing import Any

import numpy as np

from rlphase import _defaults, _keras_compat
from rlphase._dtype_policy import under_policy
from rlphase.buffers._hindsight import Hindsight
from rlphase.buffers._replay import never_filled
from rlphase.checkpoints._registry import Construction, Registry
from rlphase.core._agent import Agent
from rlphase.distributed._processes import serialized
from rlphase.optimizers import Adam, Optimizer


def blueprint(registry: Registry) -> bytes:
    """The call that built the agent that acts, which for GAIL is its learner."""
    registry = registry.learner or registry
    what = f"An argument of this {registry.construction.agent_class.__name__}, such as a torso=,"
    return serialized(what, _recipe(registry), _substitute)


def build(blueprint: bytes) -> Agent[Any]:
    """An agent that can act, but has no room to learn."""
    return _built(*pickle.loads(blueprint))


def _recipe(registry: Registry) -> tuple[Construction, _defaults.Defaults]:
    """The call, with the seed that was drawn for it, and the defaults that it was built with."""
    call = registry.construction
    agent_class: Any = call.agent_class
    signature = inspect.signature(agent_class.__init__)
    if "seed" in signature.parameters:
        bound = signature.bind(None, *call.args, **call.kwargs)
        bound.apply_defaults()
        if bound.arguments["seed"] is None:  # A factory may make constants from it.
            bound.arguments["seed"] = registry.settings["seed"]
            call = call._replace(args=bound.args[1:], kwargs=bound.kwargs)
    return call, registry.defaults


def _substitute(part: Any) -> Any:
    if isinstance(part, (Optimizer, *_keras_compat.OPTIMIZER_TYPES)):  # It is tied to variables, and will never run.
        return Adam, (0.001,)
    if isinstance(part, Hindsight):  # Its functions may be tied to an env, and will never run.
        return Hindsight, ()
    if isinstance(part, Agent):
        return _built, (*_recipe(part.registry), part.actor.get_weights())
    return None


def _built(call: Construction, defaults: _defaults.Defaults, weights: list[np.ndarray] | None = None) -> Agent[Any]:
    with (
        _defaults.as_of(defaults.version, defaults.forms),
        under_policy(call.dtype_policy),
        never_filled(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # The learner has given them.
        agent = call.agent_class(*call.args, **call.kwargs)
    if weights is not None:
        agent.actor.set_weights(weights)
    return agent


def reseed(agent: Agent[Any], seed: int) -> None:
    """Sets an agent on a course of its own from here: its exploration, its draws and its layers' noise."""
    randomness = agent.registry.randomness
    randomness.restart(seed)
    for variable in (each for network in agent.networks.values() for each in _keras_compat.seeds(network)):
        values: np.ndarray = randomness.building.integers(2**31, size=tuple(variable.shape))
        variable.assign(values.astype(variable.dtype.as_numpy_dtype))
