"""Soft actor-critic (Haarnoja et al., 2018). DroQ and CrossQ are settings of it."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics
from rlphase.agents._off_policy import Clock
from rlphase.agents._twin_critics import Examples, TwinCriticsAgent, TwinCriticsConfig, values
from rlphase.networks._network import penalties
from rlphase.objectives import Gaussian, value_loss
from rlphase.objectives._distributions import squashed_sample
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, resolve_phases
from rlphase.runs import _checkpoints
from rlphase.schedules import Rate, check_rate

_LOG_STD_RANGE = (-20.0, 2.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACConfig(TwinCriticsConfig):
    """The settings of `SAC`. docs/agents.md lists them all."""

    temperature: float = 1.0
    """The weight of entropy at the start."""
    temperature_learning_rate: Rate = 1e-3
    """Adam's rate for the logarithm of that weight; 0 keeps it fixed."""
    target_entropy: float | None = None
    """The entropy that the temperature steers to. None is minus the number of action entries."""
    joined_pass: bool = False
    """CrossQ: no targets; the critics see each step and its next step in one pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("temperature", self.temperature, 0.0, above=True)
        check_rate("temperature_learning_rate", self.temperature_learning_rate)
        if self.target_entropy is not None:
            check_number("target_entropy", self.target_entropy)


class SAC(TwinCriticsAgent):
    """Soft actor-critic for bounded Box actions, with twin critics and a learned temperature.

    Its networks are "actor", "critic_1" and "critic_2", and "target_critic_1" and "target_critic_2".

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes the torso of the actor and of each critic.
        actor_torso: in place of `torso`, makes the actor's.
        critic_torso: in place of `torso`, makes a critic's. It gets the observation and the action, scaled
            to -1..1, as one vector if the observation is flat, and else as a pair.
        actor_optimizer: one of rlphase's or of Keras'.
        critic_optimizer: the same, for both critics.
        config: a `SACConfig`.
        seed: fixes the weights, the exploration, the replay's draws and the env's first reset.
    """

    _config_type = SACConfig
    _outputs_per_action = 2
    _actor_metrics = ("actor_loss", "entropy")

    def _choose_phases(self) -> dict[str, PhaseContext]:
        target = {} if self.config.joined_pass else {"target": EVAL}
        return resolve_phases(
            self.config.phases, "SAC", act=EVAL, next_action=EVAL, **target, loss=TRAIN, critic_in_actor_loss=EVAL
        )

    def _finish_building(self) -> None:
        config = self.config
        self._target_entropy = -self._size if config.target_entropy is None else config.target_entropy
        self._log_temperature = tf.Variable(math.log(config.temperature), name="log_temperature")
        self._temperature_optimizer = self._serve(
            "temperature_optimizer", Adam(config.temperature_learning_rate), [self._log_temperature]
        )
        if not config.joined_pass:
            self._targets = [self._target_of("critic_1"), self._target_of("critic_2")]
            self._synchronization = self._follow(self._critics, self._targets)

    def _update(self, examples: Examples, clock: Clock) -> tuple[Metrics, None]:
        batch, phase = self._with_features(examples), self._phases["loss"]
        temperature = tf.exp(self._log_temperature.read_value())
        metrics = self._update_critics(batch, temperature, clock)

        def actor_loss(batch: Examples, phase: PhaseContext) -> tf.Tensor:
            actions, log_probs = self._sample(batch.observations, batch.noise[:, 1], phase)
            judged = values(self._critics, batch.observations, actions, self._critic_phase(phase))
            return temperature * log_probs - tf.reduce_min(judged, axis=1) + penalties(self._actor)

        def update_actor() -> Metrics:
            entropy = -tf.reduce_mean(self._sample(batch.observations, batch.noise[:, 1], phase.probe())[1])
            loss = self._actor_optimizer._update(actor_loss, batch, phase, clock=clock.steps).metrics["loss"]
            excess = entropy - self._target_entropy
            self._temperature_optimizer._update(lambda *_: self._log_temperature * excess, (), phase, clock=clock.steps)
            return {"actor_loss": loss, "entropy": entropy}

        metrics |= self._when_actor_is_due(clock, update_actor)
        return metrics | {"temperature": temperature}, None

    def _update_critics(self, batch: Examples, temperature: tf.Tensor, clock: Clock) -> Metrics:
        phase = self._phases["loss"]
        next_actions, log_probs = self._sample(batch.next_observations, batch.noise[:, 0], self._phases["next_action"])

        def targets(batch: Examples, next_values: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
            return batch.rewards + batch.discounts * (tf.reduce_min(next_values, axis=1) - temperature * log_probs)

        def joined_loss(examples: tuple[Examples, tf.Tensor, tf.Tensor], phase: PhaseContext) -> tf.Tensor:
            batch, next_actions, log_probs = examples
            now, then = (batch.observations, batch.actions), (batch.next_observations, next_actions)
            observations, actions = tf.nest.map_structure(lambda *halves: tf.concat(halves, axis=0), now, then)
            judged, next_values = tf.split(values(self._critics, observations, actions, phase), 2)
            wanted = tf.repeat(targets(batch, next_values, log_probs)[:, None], 2, axis=1)
            return tf.reduce_mean(value_loss(judged, wanted), axis=1) + penalties(*self._critics)

        if self.config.joined_pass:
            examples = batch, next_actions, log_probs
            return self._critic_optimizer._update(joined_loss, examples, phase, clock=clock.steps).metrics
        next_values = values(self._targets, batch.next_observations, next_actions, self._phases["target"])
        objective = self._regression(lambda batch: targets(batch, next_values, log_probs))
        metrics = self._critic_optimizer._update(objective, batch, phase, clock=clock.steps).metrics
        self._synchronization._update(None, (), phase, clock=clock.steps)
        return metrics

    def _gaussian(self, features: Any, phase: PhaseContext) -> Gaussian:
        mean, log_std = tf.split(self._actor(features, phase=phase)[0], 2, axis=1)
        return Gaussian(mean, tf.clip_by_value(log_std, *_LOG_STD_RANGE))

    def _sample(self, features: Any, noise: tf.Tensor, phase: PhaseContext) -> tuple[tf.Tensor, tf.Tensor]:
        return squashed_sample(self._gaussian(features, phase), noise)

    def _predict(self, features: Any, state: Any, phase: PhaseContext) -> tuple[dict[str, tf.Tensor], Any]:
        gaussian = self._gaussian(features, phase)
        actions = tf.tanh(gaussian.mean)
        judged = tf.reduce_min(values(self._critics, features, actions, phase), axis=1)
        outputs = {"actions": self._policy.actions.to_env_in_graph(actions), "q_values": judged}
        return gaussian._asdict() | outputs, state

    def _choose(self, features: Any, state: Any, mask: Any, noise: Any, phase: PhaseContext) -> tuple[tf.Tensor, Any]:
        return self._sample(features, 0.0 if noise is None else noise, phase)[0], state

    def _passes(self) -> list[tuple[str, str, PhaseContext]]:
        networks = {
            "target": "target critics",
            "loss": "actor; critics on (s, a) and (s', a') joined" if self.config.joined_pass else "actor; critics",
            "critic_in_actor_loss": "critics",
        }
        return [(name, networks.get(name, "actor"), phase) for name, phase in self._phases.items()]

    def _contents(self) -> _checkpoints.Contents:
        contents = super()._contents()
        contents.variables["temperature"] = [self._log_temperature]
        return contents
