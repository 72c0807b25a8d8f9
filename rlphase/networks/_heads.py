"""The last layers, which agents append to a torso."""

import math
from typing import Any

import keras
import tensorflow as tf

from rlphase.networks._blocks import NoisyDense, join
from rlphase.networks._network import Network
from rlphase.phase import PhaseContext


class Float32(Network):
    """Ends a whole network that computes in half precision, since losses and policies need float32."""

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        return tf.cast(inputs, tf.float32), state


class LinearHead(Network):
    """A linear layer on the flattened features, in float32. It gives `[B, units]`.

    Args:
        units: the width of the output.
        gain: scales the initial weights. A small one starts a policy near uniform.
    """

    def __init__(self, units: int, *, gain: float = 1.0) -> None:
        super().__init__()
        initializer = keras.initializers.VarianceScaling(gain**2, "fan_avg", "uniform")
        self.dense = keras.layers.Dense(int(units), kernel_initializer=initializer, dtype="float32")

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        return self.dense(join(inputs)), state


class GaussianHead(LinearHead):
    """Gives `[B, 2 * units]`: the means of a Gaussian, then its log standard deviations, which ignore the inputs."""

    def __init__(self, units: int, *, gain: float, log_std: float) -> None:
        super().__init__(units, gain=gain)
        initializer = keras.initializers.Constant(log_std)
        self.log_std = self.add_weight(name="log_std", shape=(units,), initializer=initializer, dtype="float32")

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        means = self.dense(join(inputs))
        return tf.concat([means, tf.zeros_like(means) + self.log_std], axis=-1), state


class ActionValueHead(Network):
    """Gives action values `[B, A, *shape]`. If dueling, they are a state value plus centred advantages.

    Both come from one linear layer on the torso's features. That is the way that Wang et al. (2016) combine
    them, without the hidden layer that they give each of the two streams.
    """

    def __init__(self, actions: int, shape: tuple[int, ...], *, dueling: bool, noisy: bool) -> None:
        super().__init__()
        self._dueling = dueling
        self._shape = (actions + 1 if dueling else actions, *shape)
        layer_class = NoisyDense if noisy else keras.layers.Dense
        self.dense = layer_class(math.prod(self._shape), dtype="float32")

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        outputs = tf.reshape(self.dense(join(inputs)), [-1, *self._shape])
        if not self._dueling:
            return outputs, state
        value = outputs[:, :1]
        advantages = outputs[:, 1:]
        return value + advantages - tf.reduce_mean(advantages, axis=1, keepdims=True), state
