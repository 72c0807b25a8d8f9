"""What PPO and TRPO share: rounds of fresh transitions, advantages, and the critic."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics, map_tensors, mean_over
from rlphase.agents._action_distributions import Choices, Continuous
from rlphase.agents._agent import Agent
from rlphase.agents._config import Config, config_or_default
from rlphase.agents._policy import Policy
from rlphase.experience._rollout import Rollout
from rlphase.experience._stepper import Stepper
from rlphase.experience._transitions import Relabel, Transition
from rlphase.networks import MLP, Network
from rlphase.networks._audit import is_noisy
from rlphase.networks._factories import Factory, choose_factory, default_torso
from rlphase.networks._heads import LinearHead
from rlphase.networks._network import has_state, penalties, unroll_from
from rlphase.objectives import Entropy, Objective, PolicyGradient, Value
from rlphase.objectives._objective import fixed_reference
from rlphase.optimizers import Adam, Optimizer
from rlphase.phase import EVAL, TRAIN, PhaseContext, resolve_phases
from rlphase.runs import _checkpoints
from rlphase.runs._run import Report
from rlphase.schedules import Rate, check_rate, value_at


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(Config):
    discount: float = 0.99
    """The weight of the next step's value."""
    gae_lambda: float = 0.95
    """How far advantages look ahead, from 0 for one step to 1 for the whole episode."""
    train_every: int = 1024
    """Env steps in a round, summed over all envs."""
    batch_size: int = 128
    """Transitions per update. It divides `train_every`."""
    epochs: int = 10
    """Passes over each round."""
    entropy_weight: Rate = 0.0
    """The weight of the entropy bonus."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("discount", self.discount, 0.0, 1.0)
        check_number("gae_lambda", self.gae_lambda, 0.0, 1.0)
        check_rate("entropy_weight", self.entropy_weight)
        self._check_counts("train_every", "batch_size", "epochs")
        if self.train_every % self.batch_size:
            raise ValueError(f"train_every ({self.train_every}) must be a multiple of batch_size ({self.batch_size}).")


class Samples(NamedTuple):
    """A round or a part of one: `[B, ...]`, or `[B, T, ...]` if a network has state."""

    observations: Any
    masks: Any
    actions: Any
    advantages: Any
    returns: Any
    resets: Any
    states: Any
    """The actor's and the critic's state before each step."""


def advantages(
    rewards: Any, values: Any, next_values: Any, terminated: Any, first: Any, discount: float, gae_lambda: float
) -> tf.Tensor:
    """Generalised advantage estimates (Schulman et al., 2016) for `[N]` steps. `first` marks where a run starts."""
    sums = rewards + discount * tf.where(terminated, 0.0, next_values) - values
    carry = tf.where(tf.concat([first[1:], [True]], axis=0), 0.0, discount * gae_lambda)
    # Each pass doubles how far the sums reach, so N steps take log N vector operations and no loop.
    for reach in (2**power for power in range((sums.shape[0] - 1).bit_length())):
        sums, carry = sums + carry * tf.pad(sums[reach:], [[0, reach]]), carry * tf.pad(carry[reach:], [[0, reach]])
    return sums


class OnPolicyAgent(Agent):
    _memory: Rollout
    _config_type: type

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
        self._phases = resolve_phases(settings.phases, name, act=EVAL, target=EVAL, loss=TRAIN)
        if self._phases["act"].probe() != EVAL.probe() or self._phases["act"].update_state:
            raise ValueError(
                f"{name} cannot act in {self._phases['act']}: its loss must find the probabilities that it acted "
                "with, and noise or batch statistics would not repeat. Leave Phases.act as None."
            )
        self._kind: Any = (Continuous if self._policy.actions.continuous else Choices)(self._policy.actions)
        example = self._policy.example()
        default = default_torso(example, lambda: MLP((64, 64), activation="tanh"))
        self._actor = self._builder.build(
            "actor", choose_factory(default, torso=torso, actor_torso=actor_torso), example, self._kind.head
        )
        self._critic = self._builder.build(
            "critic", choose_factory(default, torso=torso, critic_torso=critic_torso), example, lambda: LinearHead(1)
        )
        self._recurrent = has_state(self._actor) or has_state(self._critic)
        self._length = self._sequence_length() if self._recurrent else 1
        if is_noisy(self._actor, example):
            warnings.warn(
                f"Dropout and noise in the actor are inactive: {name} computes the actor's loss in the phase "
                "that it acted in. To silence this, give them to the critic alone, with critic_torso=.",
                stacklevel=2,
            )
        self._memory = Rollout(settings.train_every, settings.discount if settings.normalize_rewards else None)
        self._actor_optimizer = self._serve(
            "actor_optimizer", actor_optimizer or self._default_optimizer(), self._actor.weights, has_kl=True
        )
        self._critic_optimizer = self._serve(
            "critic_optimizer", critic_optimizer or Adam(1e-3, epsilon=1e-5, clip_norm=0.5), self._critic.weights
        )

    def _sequence_length(self) -> int:
        raise NotImplementedError

    def _default_optimizer(self) -> Optimizer:
        raise NotImplementedError

    def _improve(self, samples: Samples, orders: tf.Tensor, steps: tf.Tensor) -> Metrics:
        """Updates the actor and the critic on a round. `orders` `[updates, B]` lists each batch's rows."""
        raise NotImplementedError

    def _is_due(self) -> bool:
        return self._memory.ready

    def _learn(self, stepper: Stepper | None, generator: np.random.Generator, relabel: Relabel | None) -> list[Report]:
        reports, config = [], self.config
        while self._is_due():
            orders = np.array([generator.permutation(config.train_every // self._length) for _ in range(config.epochs)])
            orders = orders.reshape(-1, config.batch_size // self._length).astype(np.int32)
            metrics, _ = self._compiler.run(
                self._round, self._memory.take(relabel), orders, np.array(self._steps, np.int64)
            )
            self._updates += len(orders)
            reports.append((len(orders), metrics))
        if reports:  # Only now: a round must be learned from under the statistics that it was played with.
            self._policy.normalizer.publish()
        return reports

    def _round(self, rows: Transition, orders: tf.Tensor, steps: tf.Tensor) -> tuple[Metrics, list[tf.Tensor]]:
        samples, acting = self._samples(rows), self._phases["act"]
        old = self._distribution(samples, acting)
        metrics = self._improve(samples, orders, steps)
        new = self._distribution(samples, acting)
        if self._actor.non_trainable_weights:
            self._forward(0, samples, self._refresh_phase())
        return metrics | {"kl": tf.reduce_mean(old.kl(new)), "entropy": tf.reduce_mean(new.entropy())}, []

    def _refresh_phase(self) -> PhaseContext:
        return dataclasses.replace(self._phases["loss"], stochastic=False)

    def _samples(self, rows: Transition) -> Samples:
        config, policy, phase = self.config, self._policy, self._phases["target"]
        states, next_states = policy.nested_state(rows.state), policy.nested_state(rows.next_state)

        def value(leaves: Any, states: Any) -> tf.Tensor:
            outputs, _ = self._critic(policy.features(leaves), states[1] if states else (), phase=phase)
            return outputs[:, 0]

        values, next_values = value(rows.before.leaves, states), value(rows.after.leaves, next_states)
        gains = advantages(
            rows.reward, values, next_values, rows.terminated, rows.first, config.discount, config.gae_lambda
        )
        standardised = (gains - tf.reduce_mean(gains)) / (tf.math.reduce_std(gains) + 1e-8)
        samples = Samples(
            rows.before.leaves, rows.before.mask, rows.action, standardised, values + gains, rows.first, states
        )
        if not self._recurrent:
            return samples
        return map_tensors(lambda x: tf.reshape(x, [-1, self._length, *x.shape[1:]]), samples)

    def _forward(self, index: int, batch: Samples, phase: PhaseContext) -> tf.Tensor:
        """The outputs of the actor (0) or the critic (1)."""
        network: Network = (self._actor, self._critic)[index]
        if not self._recurrent:
            return network(self._policy.features(batch.observations), phase=phase)[0]
        # A sequence may run on into another env's steps, so a reset takes the state that was stored there.
        stored, features = batch.states[index], self._policy.features_over_time(batch.observations, batch.resets)
        return unroll_from(network, features, map_tensors(lambda x: x[:, 0], stored), batch.resets, stored, phase)[0]

    def _distribution(self, batch: Samples, phase: PhaseContext) -> Any:
        return self._kind.distribution(self._forward(0, batch, phase), batch.masks)

    def _actor_objective(self, steps: tf.Tensor, clip: Any) -> Objective:
        policy = self._distribution
        gradient = PolicyGradient(
            policy, lambda batch: batch.actions, lambda batch: batch.advantages, importance=True, clip=clip
        )
        return (
            gradient
            + Entropy(policy) * value_at(self.config.entropy_weight, steps)
            + (lambda *_: penalties(self._actor))
        )

    def _epochs(
        self, samples: Samples, orders: tf.Tensor, steps: tf.Tensor, also: Callable[[Callable[[Any], Any]], Metrics]
    ) -> Metrics:
        """Updates the critic on each batch, and calls `also` with a function that picks that batch's rows."""
        objective: Objective = Value(
            lambda batch, phase: self._forward(1, batch, phase)[..., 0], lambda batch: batch.returns
        )
        objective += lambda *_: penalties(self._critic)

        def update(index: tf.Tensor) -> Metrics:
            def pick(nest: Any) -> Any:
                return map_tensors(lambda x: tf.gather(x, tf.gather(orders, index)), nest)

            critic = self._critic_optimizer._update(objective, pick(samples), self._phases["loss"], clock=steps)
            return also(pick) | {"critic_loss": critic.metrics["loss"]}

        return mean_over(orders.shape[0], update)

    def _old_policy(self, objective: Objective, samples: Samples) -> Any:
        return fixed_reference(objective, samples, self._phases["act"])

    def _initial_state(self, batch_size: Any) -> Any:
        return (
            (self._actor.initial_state(batch_size), self._critic.initial_state(batch_size)) if self._recurrent else ()
        )

    def _predict(self, features: Any, state: Any, phase: PhaseContext) -> tuple[dict[str, tf.Tensor], Any]:
        outputs, actor_state = self._actor(features, state[0] if state else (), phase=phase)
        values, critic_state = self._critic(features, state[1] if state else (), phase=phase)
        named = {**self._kind.distribution(outputs, None)._asdict(), "values": values[:, 0]}
        return named, (actor_state, critic_state) if state else ()

    def _choose(self, features: Any, state: Any, mask: Any, noise: Any, phase: PhaseContext) -> tuple[tf.Tensor, Any]:
        outputs, actor_state = self._actor(features, state[0] if state else (), phase=phase)
        if state:  # The critic runs while acting only to keep its state.
            state = (
                actor_state,
                self._critic(features, state[1], phase=phase)[1] if has_state(self._critic) else state[1],
            )
        return self._kind.choose(self._kind.distribution(outputs, mask), noise), state

    def _noise(self, generator: np.random.Generator, rows: int) -> np.ndarray:
        return self._kind.noise(generator, rows)

    def _random_share(self) -> float:
        return 0.0

    def _contents(self) -> _checkpoints.Contents:
        contents = super()._contents()
        contents.parts["reward normalizer"] = self._memory.return_moments
        return contents

    def _acting_networks(self) -> list[str]:
        return ["actor", "critic"] if has_state(self._critic) else ["actor"]

    def _passes(self) -> list[tuple[str, str, PhaseContext]]:
        act, target, loss = self._phases.values()
        passes = [
            ("act", "actor", act),
            ("target", "critic", target),
            ("loss", "critic", loss),
            ("loss, as in act", "actor", act),
        ]
        return passes + [("statistics, once a round", "actor", self._refresh_phase())] * bool(
            self._actor.non_trainable_weights
        )
