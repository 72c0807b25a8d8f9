"""The pieces that PPO and TRPO have in common."""

import dataclasses
import warnings
from collections.abc import Callable

import tensorflow as tf

from rlphase._compiled import Metrics
from rlphase._types import Nest
from rlphase.acting._distribution_policy import DistributionPolicy
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._rollout import Rollout
from rlphase.building._audit import is_noisy
from rlphase.networks import MLP, Network
from rlphase.objectives import Objective, value_loss
from rlphase.objectives._distributions import Distribution
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases, PhaseTable

PHASES = Phases(act=EVAL, target=EVAL, loss=TRAIN)


def dense_torso() -> Network:
    return MLP((64, 64), activation="tanh")


def adam(learning_rate: float) -> Adam:
    return Adam(learning_rate, epsilon=1e-5, clip_norm=0.5)


def check_actor(actor: Network, example: Nest, phases: PhaseTable, agent: str) -> None:
    """The actor's loss must find the very probabilities that it acted with."""
    if phases.act.probe() != EVAL.probe() or phases.act.update_state:
        raise ValueError(
            f"{agent} cannot act in {phases.act}: its loss must find the probabilities that it acted "
            "with, and noise or batch statistics would not repeat. Leave Phases.act as None."
        )
    if is_noisy(actor, example):
        warnings.warn(
            f"Dropout and noise in the actor are inactive: {agent} computes the actor's loss in the phase "
            "that it acted in. To silence this, give them to the critic alone, with critic_torso=.",
            stacklevel=3,
        )


def values_in(outputs: Nest) -> tf.Tensor:
    """`[B]`, from a critic's outputs, or from those of an actor that shares its torso."""
    return tf.nest.flatten(outputs)[-1][:, 0]


def distribution(policy: DistributionPolicy, batch: Minibatch, phase: PhaseContext) -> Distribution:
    return policy.distribution(batch.forward(policy.networks[0], phase=phase), batch.masks)


def with_advantages(rollout: Rollout, critic: Network, gae_lambda: float, phase: PhaseContext) -> Rollout:
    """Attaches the critic's "values", the "returns" to fit it to, and standardised "advantages"."""
    values = values_in(rollout.forward(critic, phase=phase))
    advantages = rollout.advantages(values, values_in(rollout.forward_next(critic, phase=phase)), gae_lambda)
    standardised = (advantages - tf.reduce_mean(advantages)) / (tf.math.reduce_std(advantages) + 1e-8)
    return rollout.with_values(values=values, returns=values + advantages, advantages=standardised)


def critic_loss(critic: Network) -> Callable[[Minibatch, PhaseContext], tf.Tensor]:
    return lambda batch, phase: value_loss(values_in(batch.forward(critic, phase=phase)), batch["returns"])


def ratios(policy: Distribution, batch: Minibatch) -> tf.Tensor:
    """The probability `[B]` of each action under `policy`, over that under the policy which took it."""
    return tf.exp(policy.log_prob(batch.actions) - batch["old_policy"].log_prob(batch.actions))


class PolicyLoss(Objective):
    """A loss with the policy's KL divergence, which natural gradients and line searches need.

    The loss finds the old policy in its batch, so pass `reference=()` to spare the optimizer a pass.
    """

    def __init__(self, policy: DistributionPolicy, loss: Callable[[Nest, Minibatch], tf.Tensor]) -> None:
        """`loss` takes the actor's outputs."""
        self._policy, self._loss = policy, loss

    def loss(self, batch: Minibatch, phase: PhaseContext, reference: Nest) -> tf.Tensor:
        return batch.weighted(self._loss(batch.forward(self._policy.networks[0], phase=phase), batch))

    def reference(self, batch: Minibatch, phase: PhaseContext) -> Distribution:
        return distribution(self._policy, batch, phase)

    def kl(self, batch: Minibatch, phase: PhaseContext, reference: Distribution) -> tf.Tensor:
        return reference.kl(distribution(self._policy, batch, phase))


def round_metrics(new: Distribution, rollout: Rollout) -> Metrics:
    unexplained = tf.math.reduce_variance(rollout["returns"] - rollout["values"])
    total = tf.math.reduce_variance(rollout["returns"])
    explained = tf.math.divide_no_nan(total - unexplained, total)
    return {"kl": rollout["old_policy"].kl(new), "entropy": new.entropy(), "explained_variance": explained}


def _statistics_phase(phases: PhaseTable) -> PhaseContext:
    return dataclasses.replace(phases.loss, stochastic=False)


def refresh_statistics(actor: Network, rollout: Rollout, phases: PhaseTable) -> None:
    """The actor learns in the phase that it acts in, so its statistics move here, once a round."""
    if actor.non_trainable_weights:
        rollout.forward(actor, phase=_statistics_phase(phases))


def passes(actor: Network, phases: PhaseTable, *, shared: bool = False) -> list[tuple[str, str, PhaseContext]]:
    actor_name, critic_name = ("actor_critic", "actor_critic") if shared else ("actor", "critic")
    return [
        ("act", actor_name, phases.act),
        ("target", critic_name, phases.target),
        *[("loss", critic_name, phases.loss)] * (not shared),
        ("loss, as in act", actor_name, phases.act),
        *[("statistics, once a round", actor_name, _statistics_phase(phases))] * bool(actor.non_trainable_weights),
    ]
