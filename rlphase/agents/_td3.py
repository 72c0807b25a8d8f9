"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import dataclasses
import functools

import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics
from rlphase._types import AnyOptimizer, Factory, Space
from rlphase.acting._policies import DeterministicPolicy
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
class TD3Config(TwinCriticsConfig):
    """The settings of `TD3`. Noise is measured on actions scaled to -1..1."""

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


class TD3(Agent[TD3Config]):
    """TD3 for bounded Box actions. Its networks are "actor", "critic_1" and "critic_2", and a "target_..." of each.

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
        config: TD3Config | None = None,
        seed: int | None = None,
    ) -> None:
        phases = Phases(act=EVAL, next_action=EVAL, target=EVAL, loss=TRAIN, critic_in_actor_loss=EVAL)
        super().__init__(observation_space, action_space, config=config, seed=seed, phases=phases)
        config, size = self.config, shared.action_size(action_space, type(self).__name__)
        add_network = functools.partial(self.add_network, dense=shared.dense_torso)
        actor_torso = choose_factory(torso=torso, actor_torso=actor_torso)
        critic_torso = choose_factory(torso=torso, critic_torso=critic_torso)
        actor = self._actor_network = add_network("actor", actor_torso, head=lambda: LinearHead(size, gain=0.1))
        critics = [add_network(f"critic_{n}", critic_torso, head=shared.critic_head, beside="actions") for n in (1, 2)]
        shared.refuse_state([actor, *critics], type(self).__name__)
        rate = 3e-4 if self._has_images() else 1e-3
        self._actor_optimizer = self.add_optimizer("actor_optimizer", actor_optimizer or Adam(rate), actor)
        self._critic_optimizer = self.add_optimizer("critic_optimizer", critic_optimizer or Adam(rate), *critics)
        self._critics, self._target_actor = TwinCritics(critics), self.add_target("target_actor", actor)
        self._targets = TwinCritics(self.add_target(f"target_critic_{n}", critics[n - 1]) for n in (1, 2))
        self._synchronization = self.add_synchronization(
            self._target_actor, *self._targets.networks, tau=config.target_tau, every=config.target_sync_every
        )
        self.policy = DeterministicPolicy(
            actor,
            action_space,
            config.exploration_noise,
            random_steps=config.warmup_steps,
            judge=self._critics.lowest,
            phase=self.phases.act,
        )
        # Only the first of the two draws is used. Their number is part of what a seed means.
        self.buffer = replay_buffer(self.spec, config, noise_shape=(2, size))

    def train_step(self, batch: Minibatch) -> Metrics:
        config, phases = self.config, self.phases
        noise = tf.clip_by_value(
            config.target_noise * batch.noise[:, 0], -config.target_noise_clip, config.target_noise_clip
        )
        next_actions = self.policy.choose(batch.forward_next(self._target_actor, phase=phases.next_action), None, noise)
        next_values = self._targets.lowest(batch.forward_next, next_actions, phases.target)
        batch = batch.with_values(targets=batch.rewards + batch.discounts * next_values)

        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            values = self._critics.values(batch.forward, batch.actions, phase)
            if phase == phases.loss:  # Not in an optimizer's trials.
                self.report({"mean_q": values})
            return shared.critics_loss(batch, values, batch["targets"])

        if batch.prioritized:
            values = self._critics.values(batch.forward, batch.actions, phases.loss.probe())
            batch.prioritize(shared.critics_errors(values, batch["targets"]))
        update = self._critic_optimizer.update(loss, batch, phase=phases.loss)
        self.clock.every(config.policy_delay, lambda: self._update_actor(batch))
        self._synchronization.update()
        return update.metrics

    def _update_actor(self, batch: Minibatch) -> None:
        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            actions = tf.tanh(batch.forward(self._actor_network, phase=phase))
            critic_phase = shared.phase_in_actor_loss(self.phases, phase)
            values = batch.forward(self._critics.networks[0], actions, phase=critic_phase)[:, 0]
            return shared.held_to_data(-values, actions, batch, self.config, self.clock)

        update = self._actor_optimizer.update(loss, batch, phase=self.phases.loss)
        self.report({"actor_loss": update.metrics["loss"]})

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        networks = ("actor", "target_actor", "target critics", "actor; critics", "critic_1")
        return [(name, network, getattr(self.phases, name)) for name, network in zip(self.phases.names, networks)]
