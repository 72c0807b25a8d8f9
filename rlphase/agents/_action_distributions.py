"""The distribution that an on-policy actor's outputs stand for, in each kind of action space."""

from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase.networks import Network
from rlphase.networks._heads import GaussianHead, LinearHead
from rlphase.objectives._distributions import Gaussian, Softmax, Softmaxes
from rlphase.spaces import Actions

_ILLEGAL = -1e9
"""The logit of an illegal action. It is finite, so that its share of the entropy is 0 and not NaN."""
_GAIN = 0.01


class Continuous:
    """A Gaussian over actions scaled to -1..1. The env gets them clipped."""

    def __init__(self, actions: Actions) -> None:
        self._size = actions.shape[0]

    def head(self) -> Network:
        return GaussianHead(self._size, gain=_GAIN, log_std=-0.5)

    def distribution(self, outputs: tf.Tensor, mask: None) -> Gaussian:
        return Gaussian(*tf.split(outputs, 2, axis=-1))

    def noise(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        return generator.standard_normal((rows, self._size), np.float32)

    def choose(self, distribution: Gaussian, noise: tf.Tensor | None) -> tf.Tensor:
        return distribution.mean if noise is None else distribution.mean + tf.exp(distribution.log_std) * noise


class Choices:
    """A softmax for each entry of a Discrete, MultiDiscrete or MultiBinary action."""

    def __init__(self, actions: Actions) -> None:
        self._single, self._sizes = isinstance(actions.space, spaces.Discrete), actions.sizes.ravel().tolist()
        self._shape = (*actions.shape, max(self._sizes))

    def head(self) -> Network:
        return LinearHead(sum(self._sizes), gain=_GAIN)

    def distribution(self, outputs: tf.Tensor, mask: tf.Tensor | None) -> Any:
        logits = outputs if mask is None else tf.where(mask, outputs, _ILLEGAL)
        if self._single:
            return Softmax(logits)
        leading = [[0, 0]] * (logits.shape.rank - 1)
        padded = [
            tf.pad(part, [*leading, [0, self._shape[-1] - size]], constant_values=_ILLEGAL)
            for part, size in zip(tf.split(logits, self._sizes, axis=-1), self._sizes)
        ]
        return Softmaxes(tf.stack(padded, axis=-2))

    def noise(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        return generator.gumbel(size=(rows, *self._shape)).astype(np.float32)

    def choose(self, distribution: Any, noise: tf.Tensor | None) -> tf.Tensor:
        logits = distribution.logits if noise is None else distribution.logits + noise
        return tf.argmax(logits, axis=-1, output_type=tf.int32)
