"""How another process gets an `Actor` that acts as the learner's does."""

import inspect
import pickle
import warnings
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase import _defaults, _stack
from rlphase.acting._actor import Actor
from rlphase.agents._agent import Agent
from rlphase.data._replay import never_filled
from rlphase.distributed._processes import serialized
from rlphase.networks._dtype_policy import under_policy
from rlphase.optimizers import Adam, Optimizer
from rlphase.phase import EVAL
from rlphase.runs._registry import Construction, Registry

_TOLERANCE = 0.05
"""Of the largest value. The learner may compute on a GPU, or in 16 bits."""
_STEPS_TO_COMPARE = (0, 1000, 10**7)


def blueprint(registry: Registry) -> bytes:
    """The call that built the agent that acts. Networks cannot be sent, but their factories can."""
    registry = registry.learner or registry
    call = registry.construction
    what = f"An argument of this {call.agent_class.__name__}, such as a torso=,"
    return serialized(what, _call_of(registry), _substitute)


def build(blueprint: bytes) -> Agent[Any]:
    return _built(pickle.loads(blueprint))


def _call_of(registry: Registry) -> tuple[Construction, int]:
    """With the seed that was drawn for it, since a factory may make constants from that."""
    call = registry.construction
    constructor: Any = call.agent_class
    signature = inspect.signature(constructor.__init__)
    if "seed" in signature.parameters:
        bound = signature.bind(None, *call.args, **call.kwargs)
        bound.apply_defaults()
        if bound.arguments["seed"] is None:
            bound.arguments["seed"] = registry.settings["seed"]
            call = call._replace(args=bound.args[1:], kwargs=bound.kwargs)
    return call, registry.defaults.version


def _substitute(part: Any) -> Any:
    if isinstance(part, (Optimizer, *_stack.OPTIMIZER_TYPES)):  # It is tied to variables, and will never run.
        return Adam, (0.001,)
    if isinstance(part, Agent):
        return _built, (_call_of(part.registry), part.actor.get_weights())
    return None


def _built(recipe: tuple[Construction, int], weights: list[np.ndarray] | None = None) -> Agent[Any]:
    call, version = recipe
    with _defaults.as_of(version), under_policy(call.dtype_policy), never_filled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The learner has given them.
        agent = call.agent_class(*call.args, **call.kwargs)
    if weights is not None:
        agent.actor.set_weights(weights)
    return agent


class Weights(NamedTuple):
    """Those of the acting networks and the normaliser, and the agent's own variables, which a policy may read."""

    actor: list[np.ndarray]
    variables: list[np.ndarray]

    def equals(self, other: "Weights") -> bool:
        return all(map(np.array_equal, tf.nest.flatten(self), tf.nest.flatten(other)))


class Behavior(NamedTuple):
    """What a policy gives for a few observations, and how it explores."""

    policy: str
    values: list[np.ndarray]

    def check_same(self, learners: "Behavior") -> None:
        pairs = zip(self.values, learners.values)
        if self.policy != learners.policy or len(self.values) != len(learners.values) or not all(map(_close, pairs)):
            raise ValueError(
                "An actor has built the agent again from the arguments of its constructor, and with the learner's "
                "weights it does not act as the learner does. Set the policy in the constructor only, pass a seed, "
                "and keep in a network's weights whatever its factory draws at random or is changed later."
            )


def _close(pair: tuple[np.ndarray, np.ndarray]) -> bool:
    own, other = (np.asarray(values, np.float64) for values in pair)
    scale = np.abs(other[np.isfinite(other)]).max(initial=0.0)
    return own.shape == other.shape and np.allclose(own, other, 0.0, _TOLERANCE * scale + 1e-6, equal_nan=True)


class Acting:
    """The part of an agent that acts, in the learner or in an actor."""

    def __init__(self, actor: Actor, registry: Registry) -> None:
        self.actor = actor
        self._variables = tf.nest.flatten((registry.learner or registry).variables)

    def read(self) -> Weights:
        return Weights(self.actor.get_weights(), [np.array(variable.numpy()) for variable in self._variables])

    def write(self, weights: Weights) -> None:
        for variable, value in zip(self._variables, weights.variables, strict=True):
            variable.assign(np.array(value), read_value=False)
        self.actor.set_weights(weights.actor)

    def behavior(self) -> Behavior:
        policy, preprocessor = self.actor.policy, self.actor.preprocessor
        leaves = preprocessor.example()
        outputs, _ = policy.run(
            lambda network, actions=None: preprocessor.inputs(network, leaves, actions),
            policy.initial_state(len(leaves[0])),
            EVAL,
            everything=False,
        )
        shares = [policy.random_share(steps) for steps in _STEPS_TO_COMPARE]
        noises = [policy.noise(np.random.default_rng(0), 1, steps) for steps in _STEPS_TO_COMPARE]
        values = [np.array(value) for value in tf.nest.flatten([outputs, shares, noises]) if value is not None]
        return Behavior(f"{type(policy).__name__} in {policy.phase}", values)
