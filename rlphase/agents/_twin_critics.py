"""The pieces that SAC and TD3 have in common."""

import dataclasses
from collections.abc import Iterable

import tensorflow as tf

from rlphase._types import Space
from rlphase.acting._policies import Forward
from rlphase.buffers._minibatch import Minibatch
from rlphase.core._clock import Clock
from rlphase.core._config import ReplayConfig, offline_weight
from rlphase.networks import MLP, Network
from rlphase.networks._heads import LinearHead
from rlphase.networks._network import has_state
from rlphase.objectives import value_loss
from rlphase.objectives._policies import squared_distance
from rlphase.phase import PhaseContext, PhaseTable
from rlphase.schedules import Rate, check_rate
from rlphase.spaces import Actions

_CLONING_WEIGHT = 0.4
"""One over the alpha of TD3+BC."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwinCriticsConfig(ReplayConfig):
    policy_delay: int = 1
    """Updates of the critics for each update of the actor."""
    cloning_weight: Rate | None = None
    """The weight of the actor's distance from the stored actions. None is 0.4 in `train_offline`, and else 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("policy_delay")
        if self.cloning_weight is not None:
            check_rate("cloning_weight", self.cloning_weight)


class TwinCritics:
    """Two critics that judge the same steps. The lower of their values counters overestimation."""

    def __init__(self, networks: Iterable[Network]) -> None:
        self.networks = list(networks)

    def values(self, forward: Forward, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        """`[B, 2]`, where `forward` is a batch's `forward` or `forward_next`."""
        return tf.concat([forward(critic, actions, phase=phase) for critic in self.networks], axis=1)

    def lowest(self, forward: Forward, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
        return tf.reduce_min(self.values(forward, actions, phase), axis=1)


def critics_loss(batch: Minibatch, values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Of both critics' `values` `[B, 2]` against the same `targets` `[B]`."""
    return batch.weighted(tf.reduce_mean(value_loss(values, tf.repeat(targets[:, None], 2, axis=1)), axis=1))


def critics_errors(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.abs(values - targets[:, None]), axis=1)


def held_to_data(
    losses: tf.Tensor, actions: tf.Tensor, batch: Minibatch, config: TwinCriticsConfig, clock: Clock
) -> tf.Tensor:
    """The actor's `losses` `[B]` for its `actions`, with the cloning term of TD3+BC (Fujimoto and Gu, 2021) if any."""
    if not (weight := offline_weight(config.cloning_weight, _CLONING_WEIGHT, batch)):
        return losses
    scale = tf.stop_gradient(tf.reduce_mean(tf.abs(losses))) + 1e-6
    return losses / scale + clock.value(weight) * squared_distance(actions, batch.actions)


def phase_in_actor_loss(phases: PhaseTable, actor_phase: PhaseContext) -> PhaseContext:
    """The critics' phase in the actor's loss, which leaves no trace if that loss is only a trial."""
    return phases.critic_in_actor_loss if actor_phase.fresh_noise else phases.critic_in_actor_loss.probe()


def dense_torso() -> Network:
    return MLP((256, 256))


def critic_head() -> Network:
    return LinearHead(1)


def action_size(space: Space, agent: str) -> int:
    actions = Actions(space)
    if not actions.continuous:
        raise ValueError(f"{agent} needs continuous actions, got {space}. Use DQN or PPO for discrete ones.")
    if not actions.bounded:
        raise ValueError(f"{agent} needs bounded actions, got {space}. Give the Box finite bounds, or use PPO.")
    return actions.size


def refuse_state(networks: Iterable[Network], agent: str) -> None:
    if any(map(has_state, networks)):
        raise ValueError(f"{agent} does not train networks with state. Use PPO, or remove the recurrent layer.")
