"""Categorical DQN, or C51 (Bellemare et al., 2017)."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import Batch
from rlphase.agents._dqn import DQN, DQNConfig
from rlphase.objectives import categorical_loss, project
from rlphase.parts import AnyOptimizer, Buffer, Factory, Minibatch, setting

_TOLERATED_SHARE = 0.05
_TOLERATED_UPDATES = 100
"""It warns once more than that share of the targets has been outside the support for so many updates."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CategoricalDQNConfig(DQNConfig):
    """The settings of `CategoricalDQN`: those of `DQN`, and the support of the returns."""

    atoms: int = setting(51, at_least=2)
    """Evenly spaced returns that can be predicted."""
    v_min: float = setting(-100.0)
    """The lowest of the atoms. The default range holds all returns of rewards from -1 to 1 at the default discount."""
    v_max: float = setting(100.0)
    """The highest of the atoms."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.v_max <= self.v_min:
            raise ValueError(f"v_max must be above v_min, {self.v_min:g}; got {self.v_max:g}.")


class CategoricalDQN(DQN):
    """DQN that learns the distribution of returns. A `network=` gives logits `[B, A, atoms]`."""

    config: CategoricalDQNConfig
    config_class = CategoricalDQNConfig
    _gives_logits = True

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        torso: Factory | None = None,
        network: Factory | None = None,
        optimizer: AnyOptimizer = None,
        config: CategoricalDQNConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(
            observation_space, action_space, torso=torso, network=network, optimizer=optimizer, config=config, seed=seed
        )
        self.add_constant("v_min and v_max", [float(self.config.v_min), float(self.config.v_max)])
        self._updates_outside = 0
        self._warned = False

    @property
    def support(self) -> np.ndarray:
        """The return `[atoms]` that each atom stands for."""
        return np.linspace(self.config.v_min, self.config.v_max, self.config.atoms, dtype=np.float32)

    def head_shape(self) -> tuple[int, ...]:
        return (self.config.atoms,)

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.nn.softmax(outputs) * self.support, axis=-1)

    def loss(self, outputs: tf.Tensor, next_outputs: tf.Tensor, batch: Batch) -> tf.Tensor:
        returns = batch.rewards[:, None] + batch.discounts[:, None] * self.support
        return categorical_loss(outputs, project(returns, tf.nn.softmax(next_outputs), self.support))

    def _named_outputs(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"q_values": self.q_values(outputs), "logits": outputs, "probabilities": tf.nn.softmax(outputs)}

    def _further_metrics(self, batch: Minibatch) -> dict[str, tf.Tensor]:
        targets = batch.rewards + batch.discounts * self.q_values(batch["next_outputs"])
        slack = 1e-4 * (self.config.v_max - self.config.v_min)
        outside = (targets < self.config.v_min - slack) | (targets > self.config.v_max + slack)
        return {"outside_support": batch.mean(tf.cast(outside, tf.float32))}

    def learn_from(self, source: Buffer, generator: np.random.Generator) -> dict[str, float]:
        before = self.updates
        metrics = super().learn_from(source, generator)
        count = self.updates - before
        outside = metrics.get("outside_support", 0.0) > _TOLERATED_SHARE
        self._updates_outside = max(0, self._updates_outside + (count if outside else -count))
        if self._updates_outside >= _TOLERATED_UPDATES and not self._warned:
            self._warned = True
            warnings.warn(
                f"Targets keep falling outside v_min..v_max, {self.config.v_min:g}..{self.config.v_max:g}, and are "
                "cut off there. Widen that range to hold the discounted returns, or scale the rewards down.",
                stacklevel=2,
            )
        return metrics
