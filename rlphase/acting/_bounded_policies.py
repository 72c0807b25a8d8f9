"""Policies for bounded amounts, which they keep within -1 and 1."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase._types import Nest, Row, Space
from rlphase.acting._policy import Inputs, Policy
from rlphase.networks import Network
from rlphase.objectives._cloning import squared_distance
from rlphase.objectives._distributions import Gaussian, squashed_sample
from rlphase.phase import EVAL, PhaseContext
from rlphase.schedules import Rate, check_rate, value_at
from rlphase.spaces import Actions

_LOG_STD_RANGE = (-20.0, 2.0)
_CLONED_LOG_STD = -1.5
_NEAREST_TO_BOUND = 0.999
"""A tanh never reaches its bounds, where demonstrations often are."""


class Forward(Protocol):
    """Runs a network on some observations, as `Minibatch.forward` and `forward_next` do."""

    def __call__(self, network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> Nest: ...


Judge: TypeAlias = Callable[[Forward, tf.Tensor, PhaseContext], tf.Tensor]
"""Gives the values `[B]` of actions."""


class _Bounded(Policy):
    def __init__(
        self, actor: Network, action_space: Space, random_steps: int, judge: Judge | None, phase: PhaseContext
    ) -> None:
        super().__init__([actor], phase=phase)
        self._size, self._random_steps, self._judge = Actions(action_space).size, random_steps, judge

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray:
        return generator.standard_normal((rows, self._size), np.float32)

    def random_share(self, steps: int) -> float:
        return float(steps < self._random_steps)

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        def forward(network: Network, actions: tf.Tensor | None = None, *, phase: PhaseContext) -> tf.Tensor:
            return network(inputs(network, actions), phase=phase)[0]

        if self._judge is None:
            return {}
        return {"q_values": self._judge(forward, self.choose(outputs[0], masks, None), phase)}


class SquashedGaussianPolicy(_Bounded):
    """The tanh of a Gaussian, as in SAC.

    Args:
        actor: gives `[B, 2 * D]`: the means, and then the log standard deviations.
        action_space: the env's.
        random_steps: for so many env steps, it explores uniformly.
        judge: `judge(forward, actions, phase)` gives the "q_values" of `predict`.
        phase: the phase of an exploring pass.
    """

    def __init__(
        self,
        actor: Network,
        action_space: Space,
        *,
        random_steps: int = 0,
        judge: Judge | None = None,
        phase: PhaseContext = EVAL,
    ) -> None:
        super().__init__(actor, action_space, random_steps, judge, phase)

    def sample(self, outputs: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Actions drawn with standard normal `noise`, and their log densities."""
        return squashed_sample(_gaussian(outputs), noise)

    def choose(self, outputs: tf.Tensor, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        return tf.tanh(_gaussian(outputs).mean) if noise is None else self.sample(outputs, noise)[0]

    def log_prob(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        inside = tf.clip_by_value(actions, -_NEAREST_TO_BOUND, _NEAREST_TO_BOUND)
        log_slopes = tf.reduce_sum(tf.math.log1p(-tf.square(inside)), axis=1)
        return _gaussian(outputs).log_prob(tf.atanh(inside)) - log_slopes

    def cloning_loss(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        """Not the likelihood, which the actions at the bounds would rule."""
        mean, log_std = tf.split(outputs, 2, axis=1)
        return squared_distance(tf.tanh(mean), actions) + squared_distance(log_std, _CLONED_LOG_STD)

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        return _gaussian(outputs[0])._asdict() | super().describe(outputs, masks, inputs, phase)


def _gaussian(outputs: tf.Tensor) -> Gaussian:
    mean, log_std = tf.split(outputs, 2, axis=1)
    return Gaussian(mean, tf.clip_by_value(log_std, *_LOG_STD_RANGE))


class DeterministicPolicy(_Bounded):
    """The tanh of the actor's outputs, with Gaussian noise when it explores, as in TD3.

    Args:
        actor: gives `[B, D]`.
        action_space: the env's.
        noise: its standard deviation, a number or a schedule.
        random_steps: for so many env steps, it explores uniformly.
        judge: `judge(forward, actions, phase)` gives the "q_values" of `predict`.
        phase: the phase of an exploring pass.
    """

    def __init__(
        self,
        actor: Network,
        action_space: Space,
        noise: Rate,
        *,
        random_steps: int = 0,
        judge: Judge | None = None,
        phase: PhaseContext = EVAL,
    ) -> None:
        super().__init__(actor, action_space, random_steps, judge, phase)
        check_rate("noise", noise)
        self._deviation = noise

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray:
        return super().noise(generator, rows, steps) * np.float32(value_at(self._deviation, steps))

    def metrics(self, steps: int) -> Row:
        return {"exploration_noise": float(value_at(self._deviation, steps))}

    def choose(self, outputs: tf.Tensor, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        return tf.tanh(outputs) if noise is None else tf.clip_by_value(tf.tanh(outputs) + noise, -1.0, 1.0)

    def cloning_loss(self, outputs: tf.Tensor, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        return squared_distance(tf.tanh(outputs), actions)
