"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics
from rlphase.agents._off_policy import Clock
from rlphase.agents._twin_critics import Examples, TwinCriticsAgent, TwinCriticsConfig, values
from rlphase.networks import Network
from rlphase.networks._network import penalties
from rlphase.objectives import DeterministicPolicyGradient
from rlphase.phase import EVAL, TRAIN, PhaseContext, resolve_phases
from rlphase.schedules import Rate, check_rate, value_at


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Config(TwinCriticsConfig):
    """The settings of `TD3`. Noise is measured on actions scaled to -1..1. docs/agents.md lists them all."""

    policy_delay: int = 2
    target_sync_every: int = 2
    exploration_noise: Rate = 0.1
    """The standard deviation of the noise on exploring actions."""
    target_noise: float = 0.2
    """The same for the action to bootstrap from."""
    target_noise_clip: float = 0.5
    """The bound on the latter."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("exploration_noise", self.exploration_noise)
        check_number("target_noise", self.target_noise, 0.0)
        check_number("target_noise_clip", self.target_noise_clip, 0.0)


class TD3(TwinCriticsAgent):
    """TD3 for bounded Box actions. It takes the arguments of `SAC`, with a `TD3Config`.

    Its networks are "actor", "critic_1" and "critic_2", and a "target_..." of each.
    """

    _config_type = TD3Config
    _outputs_per_action = 1
    _actor_metrics = ("actor_loss",)

    def _choose_phases(self) -> dict[str, PhaseContext]:
        return resolve_phases(
            self.config.phases, "TD3", act=EVAL, next_action=EVAL, target=EVAL, loss=TRAIN, critic_in_actor_loss=EVAL
        )

    def _finish_building(self) -> None:
        self._target_actor, *self._targets = map(self._target_of, ("actor", "critic_1", "critic_2"))
        self._synchronization = self._follow([self._actor, *self._critics], [self._target_actor, *self._targets])

    def _update(self, examples: Examples, clock: Clock) -> tuple[Metrics, None]:
        batch, phase = self._with_features(examples), self._phases["loss"]
        objective = self._regression(self._bootstrap)
        metrics = self._critic_optimizer._update(objective, batch, phase, clock=clock.steps).metrics
        metrics |= self._when_actor_is_due(clock, lambda: self._update_actor(batch, clock))
        self._synchronization._update(None, (), phase, clock=clock.steps)
        return metrics, None

    def _bootstrap(self, batch: Examples) -> tf.Tensor:
        config = self.config
        noise = tf.clip_by_value(
            config.target_noise * batch.noise[:, 0], -config.target_noise_clip, config.target_noise_clip
        )
        actions = _actions(self._target_actor, batch.next_observations, self._phases["next_action"], noise)
        next_values = values(self._targets, batch.next_observations, actions, self._phases["target"])
        return batch.rewards + batch.discounts * tf.reduce_min(next_values, axis=1)

    def _update_actor(self, batch: Examples, clock: Clock) -> Metrics:
        def loss(batch: Examples, phase: PhaseContext) -> tf.Tensor:
            critic_phase = self._critic_phase(phase)
            objective = DeterministicPolicyGradient(
                lambda batch, phase: _actions(self._actor, batch.observations, phase),
                lambda batch, actions: values(self._critics[:1], batch.observations, actions, critic_phase)[:, 0],
            )
            return objective(batch, phase) + penalties(self._actor)

        update = self._actor_optimizer._update(loss, batch, self._phases["loss"], clock=clock.steps)
        return {"actor_loss": update.metrics["loss"]}

    def _noise(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        return super()._noise(generator, rows) * np.float32(value_at(self.config.exploration_noise, self._steps))

    def _predict(self, features: Any, state: Any, phase: PhaseContext) -> tuple[dict[str, tf.Tensor], Any]:
        actions = _actions(self._actor, features, phase)
        judged = tf.reduce_min(values(self._critics, features, actions, phase), axis=1)
        return {"actions": self._policy.actions.to_env_in_graph(actions), "q_values": judged}, state

    def _choose(self, features: Any, state: Any, mask: Any, noise: Any, phase: PhaseContext) -> tuple[tf.Tensor, Any]:
        return _actions(self._actor, features, phase, noise), state

    def _passes(self) -> list[tuple[str, str, PhaseContext]]:
        networks = ("actor", "target_actor", "target critics", "actor; critics", "critic_1")
        return [(name, network, phase) for network, (name, phase) in zip(networks, self._phases.items())]


def _actions(actor: Network, features: Any, phase: PhaseContext, noise: tf.Tensor | None = None) -> tf.Tensor:
    actions = tf.tanh(actor(features, phase=phase)[0])
    return actions if noise is None else tf.clip_by_value(actions + noise, -1.0, 1.0)
