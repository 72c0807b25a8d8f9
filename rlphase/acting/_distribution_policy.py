"""The policy of an actor that gives a distribution over actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._types import Nest, Space
from rlphase.acting._policies import Inputs, Policy
from rlphase.buffers._minibatch import Minibatch
from rlphase.networks import Network
from rlphase.networks._heads import GaussianHead, LinearHead
from rlphase.objectives._distributions import ILLEGAL, Distribution, Gaussian, Mixed, Softmax, Softmaxes
from rlphase.objectives._objective import Objective, split_outputs
from rlphase.objectives._policies import discrete_cloning_loss, gaussian_cloning_loss
from rlphase.phase import EVAL, PhaseContext
from rlphase.spaces import Actions

_GAIN = 0.01
_LOG_STD = -0.5


class _MixedHead(Network):
    """Joins the outputs of a head for the continuous actions and of one for the discrete ones."""

    def __init__(self, *heads: Network) -> None:
        super().__init__()
        self.heads = list(heads)

    def call(self, inputs: Nest, state: Nest, *, phase: PhaseContext) -> tuple[Nest, Nest]:
        return tf.concat([head(inputs, phase=phase)[0] for head in self.heads], axis=-1), state


class DistributionPolicy(Policy):
    """Draws discrete actions from a softmax and continuous ones from a Gaussian, in any action space.

    The env gets continuous actions clipped to their bounds. Greedy actions are the likeliest.

    Args:
        actor: ends in `DistributionPolicy.head(action_space)`. It may give a pair of those outputs and values.
        action_space: the env's.
        critic: gives values `[B, 1]` for `predict`, and has its state carried.
        phase: the phase of an exploring pass.
    """

    def __init__(
        self, actor: Network, action_space: Space, *, critic: Network | None = None, phase: PhaseContext = EVAL
    ) -> None:
        super().__init__([actor] if critic is None else [actor, critic], phase=phase)
        actions = Actions(action_space)
        self._continuous_size = actions.continuous_size
        self._sizes = actions.sizes
        self._single = actions.discrete
        self._grid = (len(self._sizes), int(self._sizes.max(initial=0)))
        """The shape of the logits of several discrete actions, each padded to the largest."""

    @staticmethod
    def head(action_space: Space) -> Network:
        """The last layer of an actor, which starts near a uniform choice."""
        actions = Actions(action_space)
        heads = []
        if actions.continuous_size:
            heads.append(GaussianHead(actions.continuous_size, gain=_GAIN, log_std=_LOG_STD))
        if not actions.continuous:
            heads.append(LinearHead(int(actions.sizes.sum()), gain=_GAIN))
        return heads[0] if len(heads) == 1 else _MixedHead(*heads)

    @staticmethod
    def is_discrete(action_space: Space) -> bool:
        """Whether no part of an action is continuous."""
        return not Actions(action_space).continuous_size

    def distribution(self, outputs: Nest, masks: tf.Tensor | None) -> Distribution:
        """What the actor's outputs stand for. It has `log_prob(actions)`, `entropy()` and `kl(other)`."""
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        if not self._continuous_size:
            return self._softmax(outputs, masks)
        if not len(self._sizes):
            return Gaussian(*tf.split(outputs, 2, axis=-1))
        mean, log_std, logits = tf.split(
            outputs, [self._continuous_size, self._continuous_size, int(self._sizes.sum())], axis=-1
        )
        return Mixed(mean, log_std, self._softmax(logits, masks).logits)

    def forward(self, batch: Minibatch, *, phase: PhaseContext) -> Distribution:
        """The actor's distribution for the observations and masks of a batch."""
        return self.distribution(batch.forward(self.networks[0], phase=phase), batch.masks)

    def objective(self, loss: Callable[[Nest, Minibatch], Any]) -> Objective:
        """A loss of the actor's outputs and a batch, with the KL divergence that natural gradients need.

        Its optimizer needs `has_kl=True`. If the loss finds the old policy in its batch, pass `reference=()` to
        `update`, which spares a pass.
        """
        return _PolicyLoss(self, loss)

    def _softmax(self, outputs: tf.Tensor, masks: tf.Tensor | None) -> Softmax | Softmaxes:
        logits = outputs if masks is None else tf.where(masks, outputs, ILLEGAL)
        if self._single:
            return Softmax(logits)
        exists = np.arange(self._grid[1]) < self._sizes[:, None]
        if exists.all():
            return Softmaxes(tf.reshape(logits, [-1, *self._grid]))
        columns = np.where(exists, exists.cumsum().reshape(self._grid) - 1, 0).astype(np.int32)
        return Softmaxes(tf.where(exists, tf.gather(logits, columns, axis=1), ILLEGAL))

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray:
        if not len(self._sizes):
            return generator.standard_normal((rows, self._continuous_size), np.float32)
        gumbel = generator.gumbel(size=(rows, self._grid[0] * self._grid[1])).astype(np.float32)
        if not self._continuous_size:
            return gumbel
        return np.concatenate([generator.standard_normal((rows, self._continuous_size), np.float32), gumbel], axis=1)

    def choose(self, outputs: Nest, masks: tf.Tensor | None, noise: tf.Tensor | None) -> tf.Tensor:
        distribution: Any = self.distribution(outputs, masks)
        parts = []
        if self._continuous_size:
            spread = 0.0 if noise is None else tf.exp(distribution.log_std) * noise[:, : self._continuous_size]
            parts.append(distribution.mean + spread)
        if len(self._sizes):
            logits = distribution.logits
            if noise is not None:
                logits += tf.reshape(noise[:, self._continuous_size :], [-1, *logits.shape[1:]])
            parts.append(tf.argmax(logits, axis=-1, output_type=tf.int32))
        return parts[0] if len(parts) == 1 else tf.concat([tf.cast(part, tf.float32) for part in parts], axis=1)

    def log_prob(self, outputs: Nest, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        return self.distribution(outputs, masks).log_prob(actions)

    def cloning_loss(self, outputs: Nest, masks: tf.Tensor | None, actions: tf.Tensor) -> tf.Tensor:
        distribution: Any = self.distribution(outputs, masks)
        if self._single:
            return discrete_cloning_loss(distribution.logits, actions)
        continuous = actions[:, : self._continuous_size]
        discrete = tf.cast(actions[:, self._continuous_size :], tf.int32)
        losses = []
        if self._continuous_size:
            losses.append(gaussian_cloning_loss(Gaussian(distribution.mean, distribution.log_std), continuous))
        if len(self._sizes):
            losses.append(tf.reduce_sum(discrete_cloning_loss(distribution.logits, discrete), axis=1))
        return tf.add_n(losses)

    def describe(self, outputs: list[Nest], masks: tf.Tensor | None, inputs: Inputs, phase: PhaseContext) -> Nest:
        distribution = self.distribution(outputs[0], masks)
        _, *values = tf.nest.flatten(outputs)
        fields = ("mean", "log_std", "logits")
        named = {name: getattr(distribution, name) for name in fields if hasattr(distribution, name)}
        return named | ({"values": values[0][:, 0]} if values else {})


class _PolicyLoss(Objective):
    def __init__(self, policy: DistributionPolicy, loss: Callable[[Nest, Minibatch], Any]) -> None:
        self._policy = policy
        self._loss = loss

    def loss(self, batch: Minibatch, phase: PhaseContext, reference: Nest) -> Any:
        losses, outputs = split_outputs(self._loss(batch.forward(self._policy.networks[0], phase=phase), batch))
        return batch.weighted(losses), outputs

    def reference(self, batch: Minibatch, phase: PhaseContext) -> Distribution:
        return self._policy.forward(batch, phase=phase)

    def kl(self, batch: Minibatch, phase: PhaseContext, reference: Distribution) -> tf.Tensor:
        return reference.kl(self._policy.forward(batch, phase=phase))
