"""What PPO and TRPO have in common: an actor and a critic that learn from rollouts."""

import warnings
from typing import TypeVar

import tensorflow as tf

from rlphase import EVAL, Agent, Network, PhaseContext, parts
from rlphase.networks import MLP
from rlphase.objectives import Distribution, value_loss
from rlphase.optimizers import Adam
from rlphase.parts import AnyOptimizer, Factory, Minibatch, Rollout

ConfigT = TypeVar("ConfigT", bound=parts.RolloutConfig)


class OnPolicy(Agent[ConfigT]):
    """The base of PPO and TRPO. The actor learns in the phase that it acts in, so its first probability ratio is 1."""

    def _add_networks(self, torso: Factory | None, actor_torso: Factory | None, critic_torso: Factory | None) -> None:
        self._actor_network = self.add_network(
            "actor",
            parts.choose_factory(torso=torso, actor_torso=actor_torso),
            head=lambda: parts.DistributionPolicy.head(self.action_space),
            dense=dense_torso,
        )
        self._critic = self.add_network(
            "critic",
            parts.choose_factory(torso=torso, critic_torso=critic_torso),
            head=lambda: parts.LinearHead(1),
            dense=dense_torso,
        )

    def _add_policy(self) -> None:
        """The actor's loss must find the very probabilities that it acted with."""
        name = type(self).__name__
        phase = self.phases.act
        if phase.probe() != EVAL.probe() or phase.update_state:
            raise ValueError(
                f"{name} cannot act in {phase}: its loss must find the probabilities that it acted "
                "with, and noise or batch statistics would not repeat. Leave Phases.act as None."
            )
        if self.is_noisy(self._actor_network):
            warnings.warn(
                f"Dropout and noise in the actor are inactive: {name} computes the actor's loss in the phase "
                "that it acted in. To silence this, give them to the critic alone, with critic_torso=.",
                stacklevel=3,
            )
        critic = None if self._critic is self._actor_network else self._critic
        self.policy = self._policy = parts.DistributionPolicy(
            self._actor_network, self.action_space, critic=critic, phase=phase
        )

    def _add_critic_optimizer(self, optimizer: AnyOptimizer) -> None:
        optimizer = optimizer or adam(3e-4 if self.has_images() else 1e-3)
        self._critic_optimizer = self.add_optimizer("critic_optimizer", optimizer, self._critic)

    def _before_learning(self, rollout: Rollout) -> Rollout:
        """The rollout with its "values", "returns" and "advantages", and the "old_policy" that played it."""
        rollout = rollout.with_advantages(self._critic, self.config.gae_lambda, phase=self.phases.target)
        return rollout.with_values(old_policy=self._policy.forward(rollout, phase=self.phases.act))

    def _update_critic(self, batch: Minibatch) -> None:
        def loss(batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
            return value_loss(batch.forward(self._critic, phase=phase)[:, 0], batch["returns"])

        update = self._critic_optimizer.update(loss, batch, phase=self.phases.loss)
        self.report({"critic_loss": update.metrics["loss"]})


def probability_ratios(policy: Distribution, batch: Minibatch) -> tf.Tensor:
    """The probability `[B]` of each action under `policy`, over that under the policy which took it."""
    return tf.exp(policy.log_prob(batch.actions) - batch["old_policy"].log_prob(batch.actions))


def rollout_metrics(new_policy: Distribution, rollout: Rollout) -> dict[str, tf.Tensor]:
    unexplained = tf.math.reduce_variance(rollout["returns"] - rollout["values"])
    total = tf.math.reduce_variance(rollout["returns"])
    return {
        "kl": rollout["old_policy"].kl(new_policy),
        "entropy": new_policy.entropy(),
        "explained_variance": tf.math.divide_no_nan(total - unexplained, total),
    }


def dense_torso() -> Network:
    return MLP((64, 64), activation="tanh")


def adam(learning_rate: float) -> Adam:
    return Adam(learning_rate, epsilon=1e-5, clip_norm=0.5)
