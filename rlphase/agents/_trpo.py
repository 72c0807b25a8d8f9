"""Trust region policy optimisation (Schulman et al., 2015)."""

import dataclasses

import tensorflow as tf

from rlphase._compiled import Metrics
from rlphase.agents._on_policy import OnPolicyAgent, OnPolicyConfig, Samples
from rlphase.optimizers import LineSearch, NaturalGradient, Optimizer
from rlphase.schedules import Rate, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class TRPOConfig(OnPolicyConfig):
    """The settings of `TRPO`. `batch_size` and `epochs` are the critic's. docs/agents.md lists them all."""

    train_every: int = 2048
    max_kl: Rate = 0.01
    """The bound on the mean KL of each step of the default actor optimizer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("max_kl", self.max_kl, above=True)


class TRPO(OnPolicyAgent):
    """TRPO: one step of `LineSearch(NaturalGradient(...))` on each round.

    It takes the arguments of `PPO`, with a `TRPOConfig`, but no network with state.
    """

    _config_type = TRPOConfig

    def _sequence_length(self) -> int:
        raise ValueError("TRPO does not train networks with state. Use PPO, or remove the recurrent layer.")

    def _default_optimizer(self) -> Optimizer:
        return LineSearch(NaturalGradient(self.config.max_kl), max_kl=self.config.max_kl)

    def _improve(self, samples: Samples, orders: tf.Tensor, steps: tf.Tensor) -> Metrics:
        objective = self._actor_objective(steps, clip=None)
        metrics = self._actor_optimizer._update(objective, samples, self._phases["act"], clock=steps).metrics
        return metrics | self._epochs(samples, orders, steps, lambda pick: {})
