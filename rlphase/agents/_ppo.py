"""Proximal policy optimisation (Schulman et al., 2017)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rlphase._compiled import Metrics
from rlphase.agents._on_policy import OnPolicyAgent, OnPolicyConfig, Samples
from rlphase.optimizers import Adam, Optimizer
from rlphase.schedules import Rate, check_rate, value_at


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(OnPolicyConfig):
    """The settings of `PPO`. docs/agents.md lists them all."""

    clip: Rate = 0.2
    """How far the ratio of new to old probability may move from 1 and still gain."""
    sequence_length: int = 16
    """For a network with state: consecutive steps that are learned from together. It divides `batch_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("clip", self.clip)
        self._check_counts("sequence_length")


class PPO(OnPolicyAgent):
    """PPO for Discrete, MultiDiscrete, MultiBinary and Box actions. Its networks are "actor" and "critic".

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of the actor and, called again, of the critic.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes the critic's.
        actor_optimizer: one of rlphase's or of Keras'.
        critic_optimizer: the same, for the critic.
        config: a `PPOConfig`.
        seed: fixes the weights, the exploration, the batches and the env's first reset.
    """

    _config_type = PPOConfig

    def _sequence_length(self) -> int:
        batch_size, length = self.config.batch_size, self.config.sequence_length
        if batch_size % length:
            raise ValueError(
                f"With a recurrent network, batch_size ({batch_size}) must be a multiple of sequence_length ({length})."
            )
        return int(length)

    def _default_optimizer(self) -> Optimizer:
        return Adam(3e-4, epsilon=1e-5, clip_norm=0.5)

    def _improve(self, samples: Samples, orders: tf.Tensor, steps: tf.Tensor) -> Metrics:
        objective = self._actor_objective(steps, clip=value_at(self.config.clip, steps))
        old = self._old_policy(objective, samples)

        def update_actor(pick: Callable[[Any], Any]) -> Metrics:
            return self._actor_optimizer._update(
                objective, pick(samples), self._phases["act"], clock=steps, reference=pick(old)
            ).metrics

        return self._epochs(samples, orders, steps, update_actor)
