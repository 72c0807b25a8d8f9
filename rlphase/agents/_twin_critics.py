"""What SAC and TD3 share: a bounded actor, two critics, and delayed steps of the actor."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._compiled import Metrics
from rlphase.agents._config import config_or_default
from rlphase.agents._off_policy import Clock, OffPolicyAgent, OffPolicyConfig
from rlphase.agents._policy import Policy
from rlphase.experience._replay import Replay
from rlphase.experience._stepper import Stepper
from rlphase.experience._transitions import Relabel
from rlphase.networks import MLP, Network
from rlphase.networks._audit import ROWS, pair
from rlphase.networks._factories import Factory, choose_factory, default_torso
from rlphase.networks._heads import LinearHead
from rlphase.networks._network import has_state, penalties
from rlphase.objectives import Objective, Value
from rlphase.optimizers import Adam
from rlphase.phase import PhaseContext
from rlphase.runs._run import Report


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwinCriticsConfig(OffPolicyConfig):
    policy_delay: int = 1
    """Updates of the critics for each update of the actor."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("policy_delay")


class Examples(NamedTuple):
    observations: Any
    actions: Any
    rewards: Any
    discounts: Any
    next_observations: Any
    noise: Any
    """`[B, 2, D]` standard normal draws: for the next action, and for the actor's loss."""


class TwinCriticsAgent(OffPolicyAgent):
    _config_type: type
    _outputs_per_action: int
    _actor_metrics: tuple[str, ...]

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        torso: Factory | None = None,
        actor_torso: Factory | None = None,
        critic_torso: Factory | None = None,
        actor_optimizer: Any = None,
        critic_optimizer: Any = None,
        config: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(config_or_default(config, self._config_type, self), seed)
        settings, name = self.config, type(self).__name__
        self._policy = Policy(self, observation_space, action_space)
        actions = self._policy.actions
        if not actions.continuous:
            raise ValueError(f"{name} needs continuous actions, got {action_space}. Use DQN or PPO for discrete ones.")
        if not actions.bounded.all():
            raise ValueError(
                f"{name} needs bounded actions, got {action_space}. Give the Box finite bounds, or use PPO."
            )
        self._phases = self._choose_phases()
        self._size, self._draws_per_update = actions.shape[0], settings.batch_size
        self._memory = Replay(
            settings.replay_capacity,
            self._policy.observations,
            actions,
            discount=settings.discount,
            n_step=settings.n_step,
        )
        seen = self._policy.example()
        judged = pair(seen, tf.constant(actions.sample(np.random.default_rng(0), ROWS)))
        self._recipes = {
            "actor": (
                choose_factory(_default(seen), torso=torso, actor_torso=actor_torso),
                seen,
                lambda: LinearHead(self._outputs_per_action * self._size, gain=0.1),
            ),
            "critic": (
                choose_factory(_default(judged), torso=torso, critic_torso=critic_torso),
                judged,
                lambda: LinearHead(1),
            ),
        }
        self._actor = self._builder.build("actor", *self._recipes["actor"])
        self._critics = [self._builder.build(f"critic_{n}", *self._recipes["critic"], audit=n == 1) for n in (1, 2)]
        if any(map(has_state, self.networks.values())):
            raise ValueError(f"{name} does not train networks with state. Use PPO, or remove the recurrent layer.")
        self._actor_optimizer = self._serve("actor_optimizer", actor_optimizer or Adam(1e-3), self._actor.weights)
        weights = [weight for critic in self._critics for weight in critic.weights]
        self._critic_optimizer = self._serve("critic_optimizer", critic_optimizer or Adam(1e-3), weights)
        self._finish_building()

    def _choose_phases(self) -> dict[str, PhaseContext]:
        raise NotImplementedError

    def _finish_building(self) -> None:
        raise NotImplementedError

    def _predict(self, features: Any, state: Any, phase: PhaseContext) -> tuple[dict[str, tf.Tensor], Any]:
        raise NotImplementedError

    def _choose(self, features: Any, state: Any, mask: Any, noise: Any, phase: PhaseContext) -> tuple[tf.Tensor, Any]:
        raise NotImplementedError

    def _target_of(self, name: str) -> Network:
        return self._builder.build_target(f"target_{name}", self.networks[name], *self._recipes[name.partition("_")[0]])

    def _draw(self, generator: np.random.Generator, count: int, relabel: Relabel | None) -> tuple[Examples, np.ndarray]:
        rows, _ = self._memory.draw(generator, count)
        noise = generator.standard_normal((count, 2, self._size), np.float32)
        return Examples(*self._memory.batch(rows, relabel)[:-1], noise), rows

    def _with_features(self, examples: Examples) -> Examples:
        features = self._policy.features
        return examples._replace(
            observations=features(examples.observations), next_observations=features(examples.next_observations)
        )

    def _regression(self, targets: Callable[[Examples], tf.Tensor]) -> Objective:
        """The loss of both critics against the same targets."""
        return Value(
            lambda batch, phase: values(self._critics, batch.observations, batch.actions, phase),
            lambda batch: tf.repeat(targets(batch)[:, None], 2, axis=1),
        ) + (lambda batch, phase: penalties(*self._critics))

    def _critic_phase(self, actor_phase: PhaseContext) -> PhaseContext:
        """The critics' phase in the actor's loss, which leaves no trace if that loss is only a trial."""
        phase = self._phases["critic_in_actor_loss"]
        return phase if actor_phase.fresh_noise else phase.probe()

    def _when_actor_is_due(self, clock: Clock, update: Callable[[], Metrics]) -> Metrics:
        delay = self.config.policy_delay
        if delay == 1:
            return update()
        due = (clock.updates + 1) % delay == 0
        return tf.cond(due, update, lambda: dict.fromkeys(self._actor_metrics, tf.constant(0.0)))

    def _learn(self, stepper: Stepper | None, generator: np.random.Generator, relabel: Relabel | None) -> list[Report]:
        """Reports the actor's metrics apart, as means over its own updates."""
        done, delay, reports = self._updates, self.config.policy_delay, []
        for count, metrics in super()._learn(stepper, generator, relabel):
            sums = {name: count * metrics.pop(name) for name in self._actor_metrics}
            reports.append((count, metrics))
            if own := (done + count) // delay - done // delay:
                reports.append((own, {name: total / own for name, total in sums.items()}))
            done += count
        return reports

    def _initial_state(self, batch_size: Any) -> Any:
        return ()

    def _noise(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        return generator.standard_normal((rows, self._size), np.float32)

    def _random_share(self) -> float:
        return float(self._steps < self.config.warmup_steps)

    def _acting_networks(self) -> list[str]:
        return ["actor"]


def _default(inputs: Any) -> Factory:
    return default_torso(inputs, lambda: MLP((256, 256)))


def values(critics: list[Network], observations: Any, actions: tf.Tensor, phase: PhaseContext) -> tf.Tensor:
    """The value `[B, critics]` that each critic gives."""
    return tf.concat([critic(pair(observations, actions), phase=phase)[0] for critic in critics], axis=1)
