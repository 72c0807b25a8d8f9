"""The copy of an agent that acts in another process: how it is built, kept up to date, and made to explore.

Networks cannot be sent to another process, but the call of the constructor that made them can.
"""

import inspect
import pickle
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase import _defaults, _keras_compat
from rlphase._keras_compat import under_policy
from rlphase.acting._actor import Actor
from rlphase.acting._policies import DeterministicPolicy, EpsilonGreedy, Policy
from rlphase.buffers._hindsight import Hindsight
from rlphase.buffers._replay import never_filled
from rlphase.checkpoints._registry import Construction, Registry
from rlphase.core._agent import Agent
from rlphase.distributed._processes import serialized
from rlphase.optimizers import Adam, Optimizer
from rlphase.phase import EVAL
from rlphase.schedules import Rate, value_at

_TOLERANCE = 0.05
"""How far a replica's outputs may be off, as a share of the largest. The learner may use a GPU, or 16 bits."""
_STEPS_TO_COMPARE = (0, 1000, 10**7)
"""Where the schedules of exploration are compared."""
_LARGEST_EXPLORATION_SCALE = 2.0


def serialized_constructor_call(registry: Registry) -> bytes:
    """The call that built the agent that acts, for `build_replica`. For GAIL and AIRL, that agent is the learner."""
    registry = registry.learner or registry
    what = f"An argument of this {registry.construction.agent_class.__name__}, such as a torso=,"
    return serialized(what, (_call_with_seed(registry), registry.defaults), _substitute)


def build_replica(constructor_call: bytes) -> Agent[Any]:
    """An agent that can act, but whose replay has no room."""
    return _construct(*pickle.loads(constructor_call))


def _call_with_seed(registry: Registry) -> Construction:
    """The constructor's call, with the seed that was drawn if it had none. A factory may make constants from it."""
    call = registry.construction
    signature = inspect.signature(call.agent_class.__init__)
    if "seed" not in signature.parameters:
        return call
    bound = signature.bind(None, *call.args, **call.kwargs)
    bound.apply_defaults()
    if bound.arguments["seed"] is not None:
        return call
    bound.arguments["seed"] = registry.settings["seed"]
    return call._replace(args=bound.args[1:], kwargs=bound.kwargs)


def _substitute(argument: Any) -> Any:
    """How to make, in place of an argument that cannot be pickled, one that serves a replica as well."""
    if isinstance(argument, (Optimizer, *_keras_compat.OPTIMIZER_TYPES)):  # A replica never runs it.
        return Adam, (0.001,)
    if isinstance(argument, Hindsight):  # Its functions may be tied to an env, and a replica never calls them.
        return Hindsight, ()
    if isinstance(argument, Agent):
        registry = argument.registry
        return _construct, (_call_with_seed(registry), registry.defaults, argument.actor.get_weights())
    return None


def _construct(call: Construction, defaults: _defaults.Defaults, weights: list[np.ndarray] | None = None) -> Agent[Any]:
    with (
        _defaults.as_of(defaults.version, defaults.forms),
        under_policy(call.dtype_policy),
        never_filled(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # The user has seen them when the learner was built.
        agent = call.agent_class(*call.args, **call.kwargs)
    if weights is not None:
        agent.actor.set_weights(weights)
    return agent


def reseed(agent: Agent[Any], seed: int) -> None:
    """Gives an agent another seed for what is still to come: its exploration, its batches and its layers' noise."""
    randomness = agent.registry.randomness
    randomness.restart(seed)
    for network in agent.networks.values():
        for variable in _keras_compat.seeds(network):
            values: np.ndarray = randomness.building.integers(2**31, size=tuple(variable.shape))
            variable.assign(values.astype(variable.dtype.as_numpy_dtype))


class PolicyWeights(NamedTuple):
    """All the values that acting depends on.

    Attributes:
        actor: those of the acting networks and the normaliser.
        variables: those from `Agent.add_variable`, which a policy may read.
        prefilled_steps: the policy's, which shorten its warm-up.
    """

    actor: list[np.ndarray]
    variables: list[np.ndarray]
    prefilled_steps: int


class PolicyFingerprint(NamedTuple):
    """What tells whether two policies act alike.

    Attributes:
        kind: the policy's class and phase.
        values: its outputs for a few observations, and how much it explores at a few step counts.
    """

    kind: str
    values: list[np.ndarray]

    def check_same(self, learners: "PolicyFingerprint") -> None:
        is_same_kind = self.kind == learners.kind and len(self.values) == len(learners.values)
        if not is_same_kind or not all(map(_is_close, self.values, learners.values)):
            raise ValueError(
                "An actor has built the agent again from the arguments of its constructor, and with the learner's "
                "weights it does not act as the learner does. Set the policy in the constructor only, and keep in a "
                "network's weights whatever its factory draws at random or is changed later."
            )


def _is_close(own: np.ndarray, other: np.ndarray) -> bool:
    scale = np.abs(other[np.isfinite(other)]).max(initial=0.0)
    return own.shape == other.shape and np.allclose(own, other, rtol=0, atol=_TOLERANCE * scale + 1e-6, equal_nan=True)


class PolicySync:
    """Reads the weights of the learner's policy, or writes them into a replica's."""

    def __init__(self, actor: Actor, registry: Registry) -> None:
        self._actor = actor
        self._policy = actor.policy  # In a replica, an `ExploringPolicy` will wrap it.
        self._variables = tf.nest.flatten((registry.learner or registry).variables)

    def read(self) -> PolicyWeights:
        variables = [np.array(variable.numpy()) for variable in self._variables]
        return PolicyWeights(self._actor.get_weights(), variables, self._actor.policy.prefilled_steps)

    def write(self, weights: PolicyWeights) -> None:
        for variable, value in zip(self._variables, weights.variables, strict=True):
            variable.assign(np.array(value), read_value=False)
        self._actor.set_weights(weights.actor)
        self._policy.prefilled_steps = weights.prefilled_steps

    def fingerprint(self) -> PolicyFingerprint:
        policy = self._actor.policy
        preprocessor = self._actor.preprocessor
        leaves = preprocessor.example()
        outputs, _ = policy.run(
            lambda network, actions=None: preprocessor.inputs(network, leaves, actions),
            policy.initial_state(len(leaves[0])),
            EVAL,
            everything=False,
        )
        shares = [policy.random_share(steps) for steps in _STEPS_TO_COMPARE]
        noises = [policy.noise(np.random.default_rng(0), 1, steps) for steps in _STEPS_TO_COMPARE]
        values = [np.array(x, np.float64) for x in tf.nest.flatten([outputs, shares, noises]) if x is not None]
        return PolicyFingerprint(f"{type(policy).__name__} in {policy.phase}", values)


class Exploration(NamedTuple):
    """How much one actor explores.

    Attributes:
        scale: above 1, it explores more than the agent is set to, and below 1 less.
        rate: the user's own epsilon or standard deviation for this actor, in place of that.
    """

    scale: float = 1.0
    rate: Rate | None = None


def explorations(count: int, rates: Sequence[Rate] | None, *, on_policy: bool) -> list[Exploration]:
    """One for each actor (Horgan et al., 2018). Without `rates`, they lie around the agent's own schedule."""
    if rates is not None and on_policy:
        raise ValueError(
            "An on-policy agent learns only from the actions of its own policy, so its actors cannot explore in "
            "other ways. Leave out exploration=."
        )
    if rates is not None:
        return [Exploration(rate=rate) for rate in rates]
    if on_policy or count == 1:
        return [Exploration()] * count
    scales = np.geomspace(_LARGEST_EXPLORATION_SCALE, 1 / _LARGEST_EXPLORATION_SCALE, count)
    return [Exploration(scale) for scale in scales.tolist()]


class ExploringPolicy:
    """Wraps a policy of any class, and changes only how much it explores."""

    def __init__(self, policy: Policy, exploration: Exploration) -> None:
        self._policy = policy
        self._scale = exploration.scale
        self._rate = exploration.rate
        self._explores_by_noise = isinstance(policy, DeterministicPolicy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def random_share(self, steps: int) -> float:
        share = self._policy.random_share(steps)
        is_warming_up = share == 1 and not isinstance(self._policy, EpsilonGreedy)
        if is_warming_up or self._explores_by_noise:
            return share
        return share ** (1 / self._scale) if self._rate is None else float(value_at(self._rate, steps))

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray | None:
        noise = self._policy.noise(generator, rows, steps)
        if noise is None or not self._explores_by_noise:
            return noise
        if self._rate is None:
            return noise * np.float32(self._scale)
        return generator.standard_normal(noise.shape, np.float32) * np.float32(value_at(self._rate, steps))
