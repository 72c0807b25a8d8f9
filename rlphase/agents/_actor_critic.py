"""What SAC, TD3 and XQC share: an actor for bounded actions, and two critics that learn from a replay."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from rlphase import Agent, Network, PhaseContext, parts
from rlphase.networks import MLP
from rlphase.objectives import value_loss
from rlphase.optimizers import Adam
from rlphase.parts import AnyOptimizer, Factory, Minibatch, setting
from rlphase.schedules import Rate

_OFFLINE_CLONING_WEIGHT = 0.4
"""One over the alpha of TD3+BC."""
_STRONGEST_PULL = 0.9 * 2 * _OFFLINE_CLONING_WEIGHT
"""The critics' pull on an action, for each unit of its distance from the stored one. Cloning pulls a little harder."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(parts.ReplayConfig):
    """The settings that SAC, TD3 and XQC share."""

    policy_delay: int = setting(1, at_least=1)
    """Updates of the critics for each update of the actor."""
    cloning_weight: Rate | None = setting(None, at_least=0)
    """The weight of the actor's distance from the stored actions. By default 0.4 in `train_offline`, and else 0."""


ConfigT = TypeVar("ConfigT", bound=ActorCriticConfig)


class ActorCritic(Agent[ConfigT]):
    """The base of SAC, TD3 and XQC."""

    def _add_networks(
        self, actor_outputs: int, torso: Factory | None, actor_torso: Factory | None, critic_torso: Factory | None
    ) -> None:
        self._actor_network = self.add_network(
            "actor",
            parts.choose_factory(torso=torso, actor_torso=actor_torso),
            head=lambda: parts.LinearHead(actor_outputs, gain=0.1),
            dense=_dense_torso,
        )
        critic_torso = parts.choose_factory(torso=torso, critic_torso=critic_torso)
        self._critics = self.add_critics("critic", critic_torso, dense=_after_memory if critic_torso else _dense_torso)

    def _add_optimizers(
        self, actor_optimizer: AnyOptimizer, critic_optimizer: AnyOptimizer, rate: Rate | None = None
    ) -> None:
        if rate is None:
            rate = 3e-4 if self.has_images() else 1e-3
        self._actor_optimizer = self.add_optimizer(
            "actor_optimizer", actor_optimizer or Adam(rate), self._actor_network
        )
        self._critic_optimizer = self.add_optimizer("critic_optimizer", critic_optimizer or Adam(rate), *self._critics)

    def critic_loss(self, values: tf.Tensor, targets: tf.Tensor, batch: Minibatch) -> tf.Tensor:
        """The critics' loss `[B]` for each transition.

        Args:
            values: `[B, 2]`, each critic's value of the action taken.
            targets: `[B]`, what they should be. No gradient flows into them.
            batch: the transitions.
        """
        return tf.reduce_mean(value_loss(values, tf.repeat(targets[:, None], values.shape[1], axis=1)), axis=1)

    def _update_critics(
        self, batch: Minibatch, values_and_targets: Callable[[Minibatch, PhaseContext], tuple[tf.Tensor, tf.Tensor]]
    ) -> dict[str, tf.Tensor]:
        """Takes one step on `critic_loss`, and gives the replay the errors."""

        def loss(batch: Minibatch, phase: PhaseContext) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            values, targets = values_and_targets(batch, phase)
            losses = self.critic_loss(values, tf.stop_gradient(targets), batch)
            return batch.weighted(losses), {"values": values, "targets": targets}

        update = self._critic_optimizer.update(loss, batch, phase=self.phases.loss)
        values = update.outputs["values"]
        batch.prioritize(tf.reduce_mean(tf.abs(values - update.outputs["targets"][:, None]), axis=1))
        return {"mean_q": batch.mean(tf.reduce_mean(values, axis=1))} | update.metrics

    def _critics_phase(self, actor_phase: PhaseContext) -> PhaseContext:
        """The critics' phase in the actor's loss, which leaves no trace if that loss is only an optimizer's trial."""
        phase = self.phases.critic_in_actor_loss
        return phase if actor_phase.fresh_noise else phase.probe()

    def _with_cloning_term(
        self, losses_of: Callable[[tf.Tensor], tf.Tensor], actions: tf.Tensor, batch: Minibatch
    ) -> tf.Tensor:
        """The actor's losses for its actions, plus their distance from the stored ones (Fujimoto and Gu, 2021)."""
        weight = self.config.cloning_weight
        if weight is None:
            weight = _OFFLINE_CLONING_WEIGHT if batch.offline else 0.0
        if not weight:
            return losses_of(actions)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(actions)
            losses = losses_of(actions)
        slopes = tape.gradient(losses, actions, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        distances = actions - batch.actions
        # The paper divides by the size of the values alone. Near 0, that blows up the slopes' errors without bound.
        slope, distance = (tf.sqrt(batch.mean(tf.reduce_sum(tf.square(each), axis=-1))) for each in (slopes, distances))
        least_scale = slope * actions.shape[-1] / (_STRONGEST_PULL * distance + 1e-12)
        scale = tf.stop_gradient(tf.maximum(batch.mean(tf.abs(losses)) + 1e-6, least_scale))
        return losses / scale + self.clock.value(weight) * tf.reduce_mean(tf.square(distances), axis=-1)


def _after_memory() -> Network:
    """The layers in which a critic combines the action with the outputs of a torso that has state."""
    return MLP((128, 128))


def _dense_torso() -> Network:
    return MLP((256, 256))
