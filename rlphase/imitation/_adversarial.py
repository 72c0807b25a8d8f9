"""The loop of adversarial imitation: a discriminator learns to tell the expert from a learner, and rewards it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._checks import check_count, check_number
from rlphase._compiled import Metrics
from rlphase._metrics import Means, Total
from rlphase._signals import uninterrupted
from rlphase._storage import _format
from rlphase._types import AnyOptimizer, Env, Nest, Row
from rlphase.buffers._buffer import Relabeled, Sample
from rlphase.buffers._rollout import RolloutBuffer
from rlphase.core._agent import Agent
from rlphase.core._config import Config
from rlphase.demonstrations._demonstrations import Demonstrations, LeftOut, check_demonstrations
from rlphase.demonstrations._encoding import Expert
from rlphase.envs._checks import step_limit
from rlphase.envs._transitions import Steps, Transitions
from rlphase.imitation._past_steps import PastSteps
from rlphase.networks import MLP, Network
from rlphase.networks._network import has_state
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases

_OFF_POLICY_TRAIN_EVERY = 256
_STEEPEST_SLOPE = 3.0
"""Of the default torso. At 1 it overlooks small differences, and the learner circles around the expert."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarialConfig(Config):
    normalize_observations: bool = True
    """Standardise the discriminator's observations. If False, it sees them as the learner does."""
    batch_size: int = 128
    """Expert steps per update, which has as many of the learner's."""
    train_every: int | None = None
    """Env steps between bursts of updates. None is each round of an on-policy learner, or else 256."""
    updates_per_train: int = 16
    """Updates per burst."""
    absorbing_states: bool = True
    """Reward the time after a termination too, so that the sign of rewards favours neither living nor dying."""
    past_share: float = 0.5
    """The share of an on-policy learner's steps that are drawn from all its rounds so far, and not the latest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("batch_size", "updates_per_train")
        if self.train_every is not None:
            check_count("train_every", self.train_every)
        check_number("past_share", self.past_share, 0.0, 1.0)
        if self.frame_stack != 1:
            raise ValueError("The discriminator judges single steps. Set frame_stack in the learner's config.")


AdversarialConfigT = TypeVar("AdversarialConfigT", bound=AdversarialConfig)


class Adversarial(Agent[AdversarialConfigT]):
    """What GAIL and AIRL share. Each adds its networks, and defines `_inputs` and `_logits`."""

    _family = 1
    _learns_from_rewards = False
    _rarest_termination = 1e-4

    def __init__(
        self,
        learner: Agent[Any],
        demonstrations: Demonstrations,
        config: AdversarialConfigT | None,
        seed: int | None,
        *,
        needs_actions: bool,
        needs_next: bool,
    ) -> None:
        if not isinstance(learner, Agent) or learner.registry.learner is not None:
            raise TypeError(
                f"The learner must be an agent such as rlphase.PPO(...), and no GAIL or AIRL; got {learner!r}."
            )
        check_demonstrations(demonstrations)
        seed, phases = learner.seed if seed is None else seed, Phases(target=EVAL, loss=TRAIN)
        super().__init__(learner.observation_space, learner.action_space, config=config, seed=seed, phases=phases)
        self._train_through(learner)
        config, buffer, own, learners = self.config, self.buffer, self._preprocessor, self.actor.preprocessor
        if config.absorbing_states and buffer.discount == 1:
            raise ValueError("An absorbing state lasts for ever, so the learner needs a discount below 1.")
        own.actions = learners.actions
        if not config.normalize_observations:
            own.normalizer = learners.normalizer
        self._shown: Expert | None = None
        if not isinstance(demonstrations, LeftOut):
            self._shown = Expert(demonstrations, own, needs_actions=needs_actions, needs_next=needs_next)
        self._train_every = config.train_every or (
            buffer.size if isinstance(buffer, RolloutBuffer) else _OFF_POLICY_TRAIN_EVERY
        )
        self._absorbing, self._bursts, self._paid = AbsorbingState(self._rarest_termination), _Bursts(), Means()
        self._past = PastSteps(own, config.past_share if buffer.on_policy else 0.0)  # A replay has its own past.
        self.registry.parts |= {"absorbing state": self._absorbing, "bursts": self._bursts, "past steps": self._past}

    def _add_discriminator(self, optimizer: AnyOptimizer, *networks: Network) -> None:
        if any(map(has_state, networks)):
            raise ValueError(
                "The discriminator judges single steps, so it cannot have state. Remove the recurrent layer."
            )
        self._optimizer = self.add_optimizer("discriminator_optimizer", optimizer or Adam(1e-3), *networks)

    # What GAIL and AIRL define.

    def _inputs(self, steps: Steps) -> Nest:
        """The features of steps, made in one place for the expert, the learner and rewards."""
        raise NotImplementedError

    def _logits(self, inputs: Nest, phase: PhaseContext) -> tf.Tensor:
        """The log odds `[B]` that each step is the expert's."""
        raise NotImplementedError

    def _reward_form(self, logits: tf.Tensor) -> tf.Tensor:
        return logits

    def _penalty(self, expert: Nest, own: Nest, shares: tf.Tensor) -> tf.Tensor | float:
        """What is added to the loss of each pair of steps."""
        return 0.0

    # The loop.

    @property
    def learner(self) -> Agent[Any]:
        """The agent that learns from the discriminator's rewards."""
        assert self._learner is not None
        return self._learner

    @property
    def _expert(self) -> Expert:
        return LeftOut.refuse() if self._shown is None else self._shown

    def _prepare_for(self, env: Env) -> None:
        expert = self._expert
        super()._prepare_for(env)
        expert.step_limit = step_limit(env)

    def record(self, transitions: Transitions) -> None:
        with uninterrupted:
            self.learner.record(transitions)
            if self.config.normalize_observations:
                self._preprocessor.add(transitions)

    def update(self) -> Row:
        """Updates the discriminator if it is due, and then the learner, on the discriminator's rewards."""
        if not self.buffer.updates_due:
            return {}
        expert = self._expert
        bursts = range(self._bursts.take_due(self.steps // self._train_every))
        totals = [total for _ in bursts for total in self._train_discriminator(expert)]
        learners = self.learner.learn_from(Relabeled(self.buffer, self._rewards), self._randomness.training)
        totals += self._paid.drain()
        self.registry.metrics.add(totals)
        return Means(totals).result() | learners

    def _train_discriminator(self, expert: Expert) -> list[Total]:
        config, generator = self.config, self._randomness.training
        if config.normalize_observations:
            self._preprocessor.normalizer.publish()
        updates, count = config.updates_per_train, config.updates_per_train * config.batch_size
        shown, latest = expert.sample_steps(generator, count), self.buffer.sample_steps(generator, count)
        own = self._past.mixed_into(latest, generator)
        batches = Sample((shown, own, generator.random(count, np.float32)), _as_it_is, updates, updates, 0)
        totals = self._updater.run(batches)
        if config.absorbing_states:
            self._absorbing.judge(
                expert.termination_rates(),
                self._past.mixed_termination_rate(self.buffer.termination_rate),
                usual_logit=lambda: float(self._compiler.run(self._judge, latest)[0].mean()),
            )
        return totals

    def train_step(self, batch: tuple[Steps, Steps, tf.Tensor]) -> Metrics:
        """One update of the discriminator, on the expert's steps, the learner's, and a uniform draw for each pair."""

        def loss(batch: tuple[Nest, Nest, tf.Tensor], phase: PhaseContext) -> tf.Tensor:
            expert, own, _ = batch
            penalty = self._penalty(*batch)  # First, so that the layers' added losses are those of the real pass.
            # In one pass: apart, BatchNorm would erase the very difference that is to be found.
            joined = tf.nest.map_structure(lambda *halves: tf.concat(halves, axis=0), expert, own)
            expert_logits, own_logits = tf.split(self._logits(joined, phase), 2)
            if phase == self.phases.loss:  # Not in an optimizer's trials.
                self.report({"expert_accuracy": expert_logits > 0, "learner_accuracy": own_logits < 0})
            return (tf.nn.softplus(-expert_logits) + tf.nn.softplus(own_logits)) / 2 + penalty

        expert, own, shares = batch
        update = self._optimizer.update(loss, (self._inputs(expert), self._inputs(own), shares), phase=self.phases.loss)
        return {f"discriminator_{name}": value for name, value in update.metrics.items()}

    def _judge(self, steps: Steps) -> list[tf.Tensor]:
        return [self._logits(self._inputs(steps), self.phases.target)]

    def _rewards(self, steps: Steps) -> np.ndarray:
        rewards, ending = self._compiler.run(self._compute_rewards, steps, np.array(self._absorbing.logit, np.float32))
        self._paid.add([("learned_reward", len(rewards), float(rewards.sum()))])
        return np.where(steps.terminated, rewards + ending, rewards)

    def _compute_rewards(self, steps: Steps, absorbing_logit: tf.Tensor) -> list[tf.Tensor]:
        return [self._reward_form(*self._judge(steps)), self._value_of_ending(absorbing_logit)]

    def _value_of_ending(self, absorbing_logit: tf.Tensor) -> tf.Tensor:
        """`[1]`: the discounted rewards of the absorbing state, which a terminating step gains."""
        if not self.config.absorbing_states:
            return tf.zeros(1)
        discount = self.buffer.discount
        return discount / (1 - discount) * self._reward_form(absorbing_logit[None])


class _Bursts:
    """Counts the discriminator's bursts of updates. The first comes with the learner's first update."""

    def __init__(self) -> None:
        self._done = 0

    def take_due(self, periods: int) -> int:
        due = periods + 1 - self._done if self._done else 1
        self._done = periods + 1
        return due

    def snapshot(self) -> int:
        return self._done

    def load(self, snapshot: int) -> None:
        self._done = snapshot


def _as_it_is(batch: Nest, on_errors: object) -> Nest:
    return batch


def scores(network: Network, inputs: Nest, phase: PhaseContext) -> tf.Tensor:
    """`[B]`, from a network that gives that or `[B, 1]`."""
    return tf.cast(tf.reshape(network(inputs, phase=phase)[0], [-1]), tf.float32)


def spectral_mlp() -> Any:
    hidden = [_keras_compat.spectral_normalization(keras.layers.Dense(100, activation="tanh")) for _ in range(2)]
    return [MLP(()), keras.layers.Rescaling(_STEEPEST_SLOPE), *hidden]


_NEWEST_SHARE = 0.1
"""Of the learner's termination rate. One round holds too few terminations to measure it."""


class AbsorbingState:
    """No real step resembles it, so its best logit is known without learning: the log ratio of termination rates.

    Args:
        rarest: added to both rates, so that their ratio stays finite.
    """

    def __init__(self, rarest: float) -> None:
        self._rarest, self.logit = rarest, 0.0
        self._learner_rate: float | None = None

    def judge(self, expert_rates: tuple[float, float], newest_rate: float, usual_logit: Callable[[], float]) -> None:
        """Sets the logit.

        Args:
            expert_rates: the least and the most that the share of the expert's steps which terminate can be.
            newest_rate: that share of the learner's latest steps.
            usual_logit: gives the mean logit of those steps. An ending that is worth as much is neither sought nor
                avoided, so it stands in as far as the expert's endings are unknown.
        """
        earlier = newest_rate if self._learner_rate is None else self._learner_rate
        own = self._learner_rate = earlier + _NEWEST_SHARE * (newest_rate - earlier)
        least, most = expert_rates
        nearest = min(max(own, least), most)
        self.logit = math.log((nearest + self._rarest) / (own + self._rarest))
        if least < most:
            self.logit += (1 - least / most) * usual_logit()

    def snapshot(self) -> _format.AbsorbingState:
        return {"termination_rate": self._learner_rate, "logit": self.logit}

    def load(self, snapshot: _format.AbsorbingState) -> None:
        self._learner_rate, self.logit = snapshot["termination_rate"], snapshot["logit"]
