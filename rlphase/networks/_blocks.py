"""Ready-made networks and layers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from rlphase._checks import check_count, check_number
from rlphase.networks._adapters import Composite, as_network
from rlphase.networks._network import Network
from rlphase.phase import PhaseContext


def join(nest: Any, *, batch_axes: int = 1) -> tf.Tensor:
    """Flattens each tensor of a nest after its batch axes, and joins them into one float32 vector."""
    vectors = []
    for leaf in tf.nest.flatten(nest):
        if leaf.shape.rank != batch_axes + 1:
            batch = [tf.shape(leaf)[i] if size is None else size for i, size in enumerate(leaf.shape[:batch_axes])]
            leaf = tf.reshape(leaf, [*batch, math.prod(leaf.shape[batch_axes:])])
        vectors.append(tf.cast(leaf, tf.float32))
    return vectors[0] if len(vectors) == 1 else tf.concat(vectors, axis=-1)


class MLP(Network):
    """Dense layers, each followed by the activation. Inputs of any shape or nest are flattened and joined.

    Args:
        units: the width of each layer.
        activation: a Keras activation or its name.
        layer_norm: whether to normalise each layer before its activation.
        dropout: the rate of dropout after each Dense layer, before the normalisation.
    """

    def __init__(
        self,
        units: Sequence[int] = (64, 64),
        *,
        activation: Any = "relu",
        layer_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(units, Sequence):
            raise TypeError(f"units must list the width of each layer, such as (64, 64); got {units!r}.")
        check_number("dropout", dropout, 0.0, 0.999)
        stack = []
        for width in units:
            check_count("Each of units", width)
            stack.append(keras.layers.Dense(width))
            if dropout:
                stack.append(keras.layers.Dropout(dropout))
            if layer_norm:
                stack.append(keras.layers.LayerNormalization())
            stack.append(keras.layers.Activation(activation))
        self.stack = stack

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        features = join(inputs)
        for layer in self.stack:
            features = layer(features)
        return features, state


class NestMap(Composite):
    """Runs a branch on each entry of a Dict or Tuple, and joins their flattened outputs.

    Args:
        branches: a dict or tuple shaped like the inputs. Each entry is anything that `as_network` takes,
            or None to pass that input through.
    """

    def __init__(self, branches: Mapping[str, Any] | Sequence[Any]) -> None:
        keys = _keys_of(branches)
        super().__init__([as_network([] if branches[key] is None else branches[key]) for key in keys])
        self._keys = tuple(keys)

    def _combine(self, inputs: Any, run: Any, *, time_axes: int) -> Any:
        found = [] if tf.is_tensor(inputs) else _keys_of(inputs)
        if found != list(self._keys):
            raise ValueError(
                f"NestMap has branches for {list(self._keys)}, but its inputs have the entries {found}. "
                "Give it one branch for each entry; None passes an entry through."
            )
        return join([run(index, inputs[key]) for index, key in enumerate(self._keys)], batch_axes=1 + time_axes)


def _keys_of(nest: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
    return sorted(nest) if isinstance(nest, Mapping) else list(range(len(nest)))


def branch_keys(nest_map: NestMap) -> tuple[Any, ...]:
    """The keys or indices of a NestMap's branches, in the order of its parts."""
    return nest_map._keys


class NoisyDense(keras.layers.Layer):
    """A Dense layer with learned, factorised Gaussian noise on its weights (Fortunato et al., 2018).

    The noise is on in stochastic phases, with one draw for a whole batch.

    Args:
        units: the width of the output.
        activation: a Keras activation or its name.
        sigma: the scale of the noise at first, before its division by the root of the input width.
    """

    def __init__(self, units: int, *, activation: Any = None, sigma: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("units", units)
        check_number("sigma", sigma, 0.0)
        self.units = units
        self.sigma = sigma
        self.activation = keras.activations.get(activation)
        self._noise = keras.layers.GaussianNoise(1.0, dtype=self.dtype_policy)

    def build(self, input_shape: Any) -> None:
        """Creates a mean and a noise scale for the kernel and for the bias."""
        scale = input_shape[-1] ** -0.5

        def mean_and_sigma(name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
            mean = keras.initializers.RandomUniform(-scale, scale)
            sigma = keras.initializers.Constant(self.sigma * scale)
            return (
                self.add_weight(name=name, shape=shape, initializer=mean),
                self.add_weight(name=f"{name}_sigma", shape=shape, initializer=sigma),
            )

        self.kernel, self.kernel_sigma = mean_and_sigma("kernel", (input_shape[-1], self.units))
        self.bias, self.bias_sigma = mean_and_sigma("bias", (self.units,))

    def call(self, inputs: tf.Tensor, training: bool | None = None, phase: PhaseContext | None = None) -> tf.Tensor:
        """Adds noise in a stochastic phase; outside a network, if `training`."""
        outputs = tf.matmul(inputs, self.kernel) + self.bias
        noisy = bool(training) if phase is None else phase.stochastic
        noise = self._noise(tf.zeros((1, inputs.shape[-1] + self.units), outputs.dtype), training=noisy)
        if noisy:
            # The kernel's noise is the outer product of these two vectors, so it need not be formed.
            factors = tf.sign(noise) * tf.sqrt(tf.abs(noise))
            input_noise, output_noise = tf.split(factors, [inputs.shape[-1], self.units], -1)
            outputs += (tf.matmul(inputs * input_noise, self.kernel_sigma) + self.bias_sigma) * output_noise
        return self.activation(outputs)

    def get_config(self) -> dict[str, Any]:
        activation = keras.activations.serialize(self.activation)
        return {**super().get_config(), "units": self.units, "activation": activation, "sigma": self.sigma}
