"""What makes an actor act as the learner does, and the check that it does."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rlphase.acting._actor import Actor
from rlphase.checkpoints._registry import Registry
from rlphase.phase import EVAL

_TOLERANCE = 0.05
"""Of the largest value. The learner may compute on a GPU, or in 16 bits."""
_STEPS_TO_COMPARE = (0, 1000, 10**7)


class ActingWeights(NamedTuple):
    """Those of the acting networks and the normaliser, and the agent's own variables, which a policy may read."""

    actor: list[np.ndarray]
    variables: list[np.ndarray]


class Behavior(NamedTuple):
    """What a policy gives for a few observations, and how it explores."""

    policy: str
    values: list[np.ndarray]

    def check_same(self, other: "Behavior") -> None:
        is_same_kind = self.policy == other.policy and len(self.values) == len(other.values)
        if not is_same_kind or not all(map(_is_close, self.values, other.values)):
            raise ValueError(
                "An actor has built the agent again from the arguments of its constructor, and with the learner's "
                "weights it does not act as the learner does. Set the policy in the constructor only, and keep in a "
                "network's weights whatever its factory draws at random or is changed later."
            )


def _is_close(own: np.ndarray, other: np.ndarray) -> bool:
    scale = np.abs(other[np.isfinite(other)]).max(initial=0.0)
    return own.shape == other.shape and np.allclose(own, other, 0.0, _TOLERANCE * scale + 1e-6, equal_nan=True)


class Acting:
    """The part of an agent that acts, in the learner or in an actor."""

    def __init__(self, actor: Actor, registry: Registry) -> None:
        self._actor = actor
        self._variables = tf.nest.flatten((registry.learner or registry).variables)

    def read(self) -> ActingWeights:
        return ActingWeights(self._actor.get_weights(), [np.array(variable.numpy()) for variable in self._variables])

    def write(self, weights: ActingWeights) -> None:
        for variable, value in zip(self._variables, weights.variables, strict=True):
            variable.assign(np.array(value), read_value=False)
        self._actor.set_weights(weights.actor)

    def behavior(self) -> Behavior:
        policy, preprocessor = self._actor.policy, self._actor.preprocessor
        leaves = preprocessor.example()
        outputs, _ = policy.run(
            lambda network, actions=None: preprocessor.inputs(network, leaves, actions),
            policy.initial_state(len(leaves[0])),
            EVAL,
            everything=False,
        )
        shares = [policy.random_share(steps) for steps in _STEPS_TO_COMPARE]
        noises = [policy.noise(np.random.default_rng(0), 1, steps) for steps in _STEPS_TO_COMPARE]
        values = [value for value in tf.nest.flatten([outputs, shares, noises]) if value is not None]
        return Behavior(f"{type(policy).__name__} in {policy.phase}", [np.array(x, np.float64) for x in values])
