"""Deep Q-learning (Mnih et al., 2015), with the extensions of Rainbow and R2D2."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._checks import check_number, check_type
from rlphase._compiled import Metrics
from rlphase.agents._config import config_or_default
from rlphase.agents._off_policy import Clock, OffPolicyAgent, OffPolicyConfig
from rlphase.agents._policy import Policy
from rlphase.agents._q_learning import Examples, QLearning, RecurrentQLearning, best_actions
from rlphase.experience._replay import Replay
from rlphase.experience._transitions import Batch, Relabel
from rlphase.networks import MLP
from rlphase.networks._audit import is_noisy
from rlphase.networks._factories import Factory, check_outputs, choose_factory, default_torso
from rlphase.networks._heads import ActionValueHead
from rlphase.networks._network import has_state
from rlphase.objectives import value_loss
from rlphase.objectives._objective import fixed_reference
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, EXPLORE, TRAIN, PhaseContext, resolve_phases
from rlphase.schedules import Linear, Rate, check_rate, value_at

_EPSILON = Linear(1.0, 0.05, 5000)
_LEARNING_RATE = Linear(3e-3, 1e-4, 50_000)
"""Fast at first. Later, large steps would keep flipping the choice between actions of nearly equal value."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    """The settings of `DQN`. docs/agents.md lists them all."""

    batch_size: int = 64
    replay_capacity: int = 100_000
    train_every: int = 16
    updates_per_train: int = 4
    target_sync_every: int = 10
    target_tau: Rate = 1.0
    n_step: int = 8
    epsilon: Rate | None = None
    """The share of random actions. None is 1 falling to 0.05 over 5,000 steps, or 0 if `noisy`."""
    double: bool = True
    """Choose the next action with the online network (van Hasselt et al., 2016)."""
    dueling: bool | None = None
    """Split the agent's head into a value and advantages. None is True, unless `network=` brings its own head."""
    noisy: bool = False
    """Make the head a NoisyDense, and act and bootstrap in EXPLORE."""
    prioritized: bool = False
    """Replay transitions in proportion to their errors (Schaul et al., 2016)."""
    priority_alpha: float = 0.6
    """The exponent of the errors."""
    priority_beta: Rate = Linear(0.4, 1.0, 100_000)  # noqa: RUF009
    """The exponent of the importance weights."""
    frame_stack: int = 1
    """Observations that the network sees at once, joined along their last axis."""
    sequence_length: int = 8
    """For a network with state: consecutive steps that are learned from together."""
    burn_in: int = 4
    """For a network with state: steps before those, which only bring the stored state up to date."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is not None:
            check_rate("epsilon", self.epsilon, 0.0, 1.0)
        if self.dueling is not None:
            check_type("dueling", self.dueling, bool)
        check_number("priority_alpha", self.priority_alpha, 0.0, 1.0)
        check_rate("priority_beta", self.priority_beta, 0.0, 1.0)
        self._check_counts("frame_stack", "sequence_length")
        self._check_counts("burn_in", minimum=0)


class DQN(OffPolicyAgent):
    """Deep Q-learning for Discrete actions. Its networks are "online" and "target".

    For another kind of value, override `head_shape`, `q_values` and `loss`.

    Args:
        observation_space: the env's.
        action_space: the env's.
        torso: makes a network that gives features, to which the agent appends its head.
        network: in place of `torso`, makes the whole network, which gives `[B, A, *head_shape()]`.
        optimizer: one of rlphase's or of Keras'.
        config: the settings.
        seed: fixes the weights, the exploration, the replay's draws and the env's first reset.
    """

    _config_type: type = DQNConfig
    _gives_logits = False

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        torso: Factory | None = None,
        network: Factory | None = None,
        optimizer: Any = None,
        config: DQNConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(config_or_default(config, self._config_type, self), seed)
        settings, name = self.config, type(self).__name__
        self._policy = Policy(self, observation_space, action_space, settings.frame_stack)
        if not isinstance(action_space, spaces.Discrete):
            others = "SAC, TD3 or PPO for continuous actions" if self._policy.actions.continuous else "PPO"
            raise ValueError(f"{name} needs a Discrete action space, got {action_space}. Use {others}.")
        looking = EXPLORE if settings.noisy else EVAL
        self._phases = resolve_phases(
            settings.phases, name, act=looking, next_action=looking, target=looking, loss=TRAIN
        )
        self._epsilon = (0.0 if settings.noisy else _EPSILON) if settings.epsilon is None else settings.epsilon
        self._online, target = self._build_networks(torso, network)
        self._recurrent, self._prioritized = has_state(self._online), settings.prioritized
        self._objective = (RecurrentQLearning if self._recurrent else QLearning)(self, self._online, target)
        self._draws_per_update = -(-settings.batch_size // (settings.sequence_length if self._recurrent else 1))
        self._memory = Replay(
            settings.replay_capacity,
            self._policy.observations,
            self._policy.actions,
            discount=settings.discount,
            n_step=settings.n_step,
            frame_stack=settings.frame_stack,
            state=[np.array(leaf) for leaf in tf.nest.flatten(self._online.initial_state(1))],
            window=settings.burn_in + settings.sequence_length + settings.n_step if self._recurrent else 2,
            alpha=settings.priority_alpha if settings.prioritized else None,
        )
        self._optimizer = self._serve("optimizer", optimizer or Adam(_LEARNING_RATE), self._online.weights)
        self._synchronization = self._follow([self._online], [target])

    def _build_networks(self, torso: Factory | None, network: Factory | None) -> tuple[Any, Any]:
        example, shape = self._policy.example(), (self._policy.actions.mask_size, *self.head_shape())
        factory = choose_factory(
            default_torso(example, lambda: MLP((64, 64), layer_norm=True)), torso=torso, network=network
        )
        if network is not None and self.config.dueling:
            raise ValueError("dueling=True shapes the agent's own head, but network= has its head. Pass torso=.")

        def head() -> ActionValueHead:
            return ActionValueHead(
                shape[0], shape[1:], dueling=self.config.dueling is not False, noisy=self.config.noisy
            )

        online = self._builder.build("online", factory, example, None if network else head)
        if network is not None:
            check_outputs(online, example, [shape], logits=self._gives_logits)
        if self.config.noisy and not is_noisy(online, example):
            raise ValueError(
                "noisy=True explores by the network's noise, but network= has none. Put a NoisyDense in it."
            )
        return online, self._builder.build_target("target", online, factory, example, None if network else head)

    def head_shape(self) -> tuple[int, ...]:
        """The shape of the network's outputs for one action."""
        return ()

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """The values `[B, A]` that outputs `[B, A, *head_shape()]` stand for."""
        return outputs

    def loss(self, outputs: tf.Tensor, next_outputs: tf.Tensor, batch: Batch) -> tf.Tensor:
        """The loss `[B]` of each transition.

        Args:
            outputs: `[B, *head_shape()]`, the online network's for the actions taken.
            next_outputs: the same shape, the target network's for the best next actions.
            batch: the transitions.
        """
        # Not Huber: that fits the median, and so discounts the rare steps that end an episode.
        return value_loss(outputs, batch.rewards + batch.discounts * next_outputs)

    def _draw(self, generator: np.random.Generator, count: int, relabel: Relabel | None) -> tuple[Examples, np.ndarray]:
        config = self.config
        rows, weights = self._memory.draw(generator, count, value_at(config.priority_beta, self._steps))
        if self._recurrent:
            sequences = self._memory.sequences(rows, config.burn_in, config.sequence_length, relabel)
            return Examples(sequences, weights), rows
        return Examples(self._memory.batch(rows, relabel), weights), rows

    def _update(self, examples: Examples, clock: Clock) -> tuple[Metrics, tf.Tensor | None]:
        objective, phase = self._objective, self._phases["loss"]
        reference = fixed_reference(objective, examples, phase)
        errors = objective.errors(examples, phase, reference) if self._prioritized else None
        metrics = self._optimizer._update(objective, examples, phase, clock=clock.steps, reference=reference).metrics
        self._synchronization._update(None, (), phase, clock=clock.steps)
        return metrics | self._diagnose(objective.next_outputs(reference), objective.transitions(examples)), errors

    def _diagnose(self, next_outputs: tf.Tensor, batch: Batch) -> Metrics:
        return {}

    def _initial_state(self, batch_size: Any) -> Any:
        return self._online.initial_state(batch_size)

    def _predict(self, features: Any, state: Any, phase: PhaseContext) -> tuple[dict[str, tf.Tensor], Any]:
        outputs, state = self._online(features, state, phase=phase)
        return self._named(tf.cast(outputs, tf.float32)), state

    def _named(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"q_values": self.q_values(outputs)} | ({"outputs": outputs} if self.head_shape() else {})

    def _choose(self, features: Any, state: Any, mask: Any, noise: Any, phase: PhaseContext) -> tuple[tf.Tensor, Any]:
        outputs, state = self._predict(features, state, phase)
        return best_actions(outputs["q_values"], mask), state

    def _noise(self, generator: np.random.Generator, rows: int) -> None:
        return None

    def _random_share(self) -> float:
        return value_at(self._epsilon, self._steps)

    def _acting_networks(self) -> list[str]:
        return ["online"]

    def _passes(self) -> list[tuple[str, str, PhaseContext]]:
        names = [name for name in self._phases if name != "next_action" or self.config.double]
        passes = [(name, "target" if name == "target" else "online", self._phases[name]) for name in names]
        return passes + [("burn-in", "online", EVAL)] * bool(self._recurrent and self.config.burn_in)
