"""Soft actor-critic (Haarnoja et al., 2018). DroQ and CrossQ are settings of it."""

import dataclasses
import functools
import math

import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics
from rlphase._types import AnyOptimizer, Factory, Space
from rlphase.acting._policies import SquashedGaussianPolicy
from rlphase.agents import _twin_critics as shared
from rlphase.agents._twin_critics import TwinCritics, TwinCriticsConfig
from rlphase.buffers._minibatch import Minibatch
from rlphase.building._maker import choose_factory
from rlphase.core._agent import Agent
from rlphase.core._config import replay_buffer
from rlphase.networks._heads import LinearHead
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases
from rlphase.schedules import Rate, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACConfig(TwinCriticsConfig):
    """The settings of `SAC`."""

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


class SAC(Agent[SACConfig]):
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
        config: the settings.
        seed: fixes the weights, the exploration, the replay's draws and the env's first reset.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        torso: Factory | None = None,
        actor_torso: Factory | None = None,
        critic_torso: Factory | None = None,
        actor_optimizer: AnyOptimizer = None,
        critic_optimizer: AnyOptimizer = None,
        config: SACConfig | None = None,
        seed: int | None = None,
    ) -> None:
        target = None if self._checked_config(config).joined_pass else EVAL
        phases = Phases(act=EVAL, next_action=EVAL, target=target, loss=TRAIN, critic_in_actor_loss=EVAL)
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=phases)
        config, size = self.config, shared.action_size(action_space, type(self).__name__)
        add_network = functools.partial(self.add_network, dense=shared.dense_torso)
        actor_torso = choose_factory(torso=torso, actor_torso=actor_torso)
        critic_torso = choose_factory(torso=torso, critic_torso=critic_torso)
        actor = self._actor_network = add_network("actor", actor_torso, head=lambda: LinearHead(2 * size, gain=0.1))
        critics = [add_network(f"critic_{n}", critic_torso, head=shared.critic_head, beside="actions") for n in (1, 2)]
        shared.refuse_state([actor, *critics], type(self).__name__)
        rate = 3e-4 if self._has_images() else 1e-3
        self._actor_optimizer = self.add_optimizer("actor_optimizer", actor_optimizer or Adam(rate), actor)
        self._critic_optimizer = self.add_optimizer("critic_optimizer", critic_optimizer or Adam(rate), *critics)
        self._target_entropy = -size if config.target_entropy is None else config.target_entropy
        self._log_temperature = self.add_variable("temperature", math.log(config.temperature))
        self._temperature_optimizer = self.add_optimizer(
            "temperature_optimizer", Adam(config.temperature_learning_rate), self._log_temperature
        )
        self._critics = TwinCritics(critics)
        if not config.joined_pass:
            self._targets = TwinCritics(self.add_target(f"target_critic_{n}", critics[n - 1]) for n in (1, 2))
            self._synchronization = self.add_synchronization(
                *self._targets.networks, tau=config.target_tau, every=config.target_sync_every
            )
        self.policy = self._policy = SquashedGaussianPolicy(
            actor, action_space, random_steps=config.warmup_steps, judge=self._critics.lowest, phase=self.phases.act
        )
        # One draw for the next action, and one for the actor's loss.
        self.buffer = replay_buffer(self.spec, config, noise_shape=(2, size))

    def train_step(self, batch: Minibatch) -> Metrics:
        temperature = tf.exp(self._log_temperature.read_value())
        next_outputs = batch.forward_next(self._actor_network, phase=self.phases.next_action)
        next_actions, log_probs = self._policy.sample(next_outputs, batch.noise[:, 0])
        batch = batch.with_values(next_actions=next_actions, entropy_bonus=-temperature * log_probs)
        metrics = self._update_critics(batch)
        self.clock.every(self.config.policy_delay, lambda: self._update_actor(batch, temperature))
        return metrics | {"temperature": temperature}

    def _update_critics(self, batch: Minibatch) -> Metrics:
        if not self.config.joined_pass:
            next_values = self._targets.lowest(batch.forward_next, batch["next_actions"], self.phases.target)
            batch = batch.with_values(next_values=next_values)

        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            values, targets = self._values_and_targets(batch, phase)
            if phase == self.phases.loss:  # Not in an optimizer's trials.
                self.report({"mean_q": values})
            return shared.critics_loss(batch, values, targets)

        if batch.prioritized:
            batch.prioritize(shared.critics_errors(*self._values_and_targets(batch, self.phases.loss.probe())))
        update = self._critic_optimizer.update(loss, batch, phase=self.phases.loss)
        if not self.config.joined_pass:
            self._synchronization.update()
        return update.metrics

    def _values_and_targets(self, batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, tf.Tensor]:
        if self.config.joined_pass:
            actions = tf.concat([batch.actions, batch["next_actions"]], axis=0)
            values, next_values = tf.split(self._critics.values(batch.with_next().forward, actions, phase), 2)
            next_values = tf.reduce_min(next_values, axis=1)
        else:
            values, next_values = self._critics.values(batch.forward, batch.actions, phase), batch["next_values"]
        return values, batch.rewards + batch.discounts * (next_values + batch["entropy_bonus"])

    def _update_actor(self, batch: Minibatch, temperature: tf.Tensor) -> None:
        def sample(batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, tf.Tensor]:
            return self._policy.sample(batch.forward(self._actor_network, phase=phase), batch.noise[:, 1])

        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            actions, log_probs = sample(batch, phase)
            critic_phase = shared.phase_in_actor_loss(self.phases, phase)
            losses = temperature * log_probs - self._critics.lowest(batch.forward, actions, critic_phase)
            return shared.held_to_data(losses, actions, batch, self.config, self.clock)

        entropy = -tf.reduce_mean(sample(batch, self.phases.loss.probe())[1])
        update = self._actor_optimizer.update(loss, batch, phase=self.phases.loss)
        self._temperature_optimizer.update(lambda *_: self._log_temperature * (entropy - self._target_entropy))
        self.report({"actor_loss": update.metrics["loss"], "entropy": entropy})

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        networks = {
            "target": "target critics",
            "loss": "actor; critics on (s, a) and (s', a') joined" if self.config.joined_pass else "actor; critics",
            "critic_in_actor_loss": "critics",
        }
        return [(name, networks.get(name, "actor"), getattr(self.phases, name)) for name in self.phases.names]
