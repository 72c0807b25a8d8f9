"""The loop of adversarial imitation: a discriminator learns to tell the expert from a learner, and rewards it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._compiled import Metrics, graph_of
from rlphase._metrics import Means, Total
from rlphase._settings import setting
from rlphase._signals import uninterrupted
from rlphase._storage import _format
from rlphase._storage._schema import check_schema
from rlphase._types import AnyOptimizer, Env, Nest, Row
from rlphase.buffers._buffer import Relabeled, Sample, example_transitions
from rlphase.buffers._rollout import RolloutBuffer
from rlphase.core._agent import Agent
from rlphase.core._config import Config
from rlphase.demonstrations._demonstrations import Demonstrations, LeftOut, check_demonstrations
from rlphase.envs._checks import step_limit
from rlphase.envs._transitions import Transitions
from rlphase.imitation._steps import Expert, PastSteps, Steps
from rlphase.inputs._spec import Spec
from rlphase.networks import MLP, Network
from rlphase.networks._network import has_state
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases

_OFF_POLICY_TRAIN_EVERY = 256
_STEEPEST_SLOPE = 3.0
"""Of the default torso. At 1 it overlooks small differences, and the learner circles around the expert."""
_NEWEST_SHARE = 0.1
"""Of the learner's termination rate. One rollout holds too few terminations to measure it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarialConfig(Config):
    """The settings that the discriminators of GAIL and AIRL share."""

    normalize_observations: bool = True
    """Standardise the discriminator's observations. If False, it gets them as the learner's networks do."""
    act_with: str = "auto"
    """Unused, since it is the learner that acts. Set it in the learner's config."""
    batch_size: int = setting(128, at_least=1)
    """Expert steps per update, which has as many of the learner's."""
    train_every: int | None = setting(None, at_least=1)
    """Env steps after which `updates_per_train` updates fall due. By default an on-policy learner's rollout, or 256."""
    updates_per_train: int = setting(16, at_least=1)
    """Updates for every `train_every` steps."""
    absorbing_states: bool = True
    """Reward the time after a termination too, so that the sign of rewards favours neither living nor dying."""
    past_share: float = setting(0.5, at_least=0, at_most=1)
    """The share of an on-policy learner's steps that are drawn from all its rollouts so far, and not the latest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frame_stack != 1:
            raise ValueError("The discriminator sees single steps. Set frame_stack in the learner's config.")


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
        super().__init__(
            learner.observation_space,
            learner.action_space,
            config=config,
            seed=learner.seed if seed is None else seed,
            phases=Phases(target=EVAL, loss=TRAIN),
        )
        self._train_through(learner)
        config = self.config
        if config.absorbing_states and self.buffer.discount == 1:
            raise ValueError("An absorbing state lasts for ever, so the learner needs a discount below 1.")
        preprocessor = self._preprocessor
        preprocessor.actions = learner.actor.preprocessor.actions
        if not config.normalize_observations:
            preprocessor.normalizer = learner.actor.preprocessor.normalizer
        self._expert_if_kept: Expert | None = None
        if not isinstance(demonstrations, LeftOut):
            self._expert_if_kept = Expert(
                demonstrations, preprocessor, needs_actions=needs_actions, needs_next=needs_next
            )
        self._absorbing = AbsorbingState(self._rarest_termination)
        self._periods = _Periods()
        self._learned_rewards = Means()
        past_share = config.past_share if self.buffer.on_policy else 0.0  # A replay holds past steps already.
        self._past = PastSteps(preprocessor, past_share)
        self.registry.parts |= {"absorbing state": self._absorbing, "bursts": self._periods, "past steps": self._past}

    def _add_discriminator(self, optimizer: AnyOptimizer, *networks: Network) -> None:
        if any(map(has_state, networks)):
            raise ValueError(
                "The discriminator sees single steps, so it cannot have state. Remove the recurrent layer."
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

    def _penalty(self, expert: Nest, learner: Nest, shares: tf.Tensor) -> tf.Tensor | float:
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
        return LeftOut.refuse() if self._expert_if_kept is None else self._expert_if_kept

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
        usual_period = self.buffer.size if isinstance(self.buffer, RolloutBuffer) else _OFF_POLICY_TRAIN_EVERY
        totals = []
        for _ in range(self._periods.take_due(self.steps // (self.config.train_every or usual_period))):
            totals += self._train_discriminator(expert)
        learners_metrics = self.learner.learn_from(Relabeled(self.buffer, self._rewards), self._randomness.training)
        totals += self._learned_rewards.drain()
        self.registry.metrics.add(totals)
        return Means(totals).result() | learners_metrics

    def _train_discriminator(self, expert: Expert) -> list[Total]:
        """Makes `updates_per_train` updates, and then moves the absorbing state's logit."""
        config = self.config
        generator = self._randomness.training
        if config.normalize_observations:
            self._preprocessor.normalizer.publish()
        updates = config.updates_per_train
        count = updates * config.batch_size
        expert_steps = expert.sample_steps(generator, count)
        latest_steps = Steps.of(self.buffer.sample_steps(generator, count))
        learner_steps = self._past.mixed_into(latest_steps, generator)
        arrays = expert_steps, learner_steps, generator.random(count, np.float32)
        # `agent.updates` counts the learner's alone.
        totals = self._updater.run(
            Sample(arrays, _as_it_is, batches=updates, used=updates, updates_per_batch=0), self.seed
        )
        if config.absorbing_states:
            self._absorbing.update(
                expert.termination_rates(),
                self._past.mixed_termination_rate(self.buffer.termination_rate),
                usual_logit=lambda: float(self._compiler.run(self._reward_logits, latest_steps)[0].mean()),
            )
        return totals

    def train_step(self, batch: tuple[Steps, Steps, tf.Tensor]) -> Metrics:
        """One update of the discriminator, on the expert's steps, the learner's, and a uniform draw for each pair."""

        def loss(batch: tuple[Nest, Nest, tf.Tensor], phase: PhaseContext) -> tuple[tf.Tensor, Metrics]:
            expert, learner, _ = batch
            penalty = self._penalty(*batch)  # First, so that the layers' added losses are those of the real pass.
            # In one pass: apart, BatchNorm would erase the very difference that is to be found.
            joined = tf.nest.map_structure(lambda *halves: tf.concat(halves, axis=0), expert, learner)
            expert_logits, learner_logits = tf.split(self._logits(joined, phase), 2)
            losses = (tf.nn.softplus(-expert_logits) + tf.nn.softplus(learner_logits)) / 2 + penalty
            return losses, {"expert_accuracy": expert_logits > 0, "learner_accuracy": learner_logits < 0}

        expert, learner, shares = batch
        inputs = self._inputs(expert), self._inputs(learner), shares
        update = self._optimizer.update(loss, inputs, phase=self.phases.loss)
        return update.outputs | {f"discriminator_{name}": value for name, value in update.metrics.items()}

    def _trace_update(self) -> None:
        steps = Steps.of(example_transitions(Spec(self._preprocessor, (), {}), 2))
        graph_of(self._reward_logits, steps)
        self._updater.trace(Sample((steps, steps, np.zeros(2, np.float32)), _as_it_is))

    def _reward_logits(self, steps: Steps) -> list[tf.Tensor]:
        return [self._logits(self._inputs(steps), self.phases.target)]

    def _rewards(self, transitions: Transitions) -> np.ndarray:
        """What the learner gets for its steps."""
        absorbing_logit = np.array(self._absorbing.logit, np.float32)
        rewards, ending = self._compiler.run(self._compute_rewards, Steps.of(transitions), absorbing_logit)
        self._learned_rewards.add([("learned_reward", len(rewards), float(rewards.sum()))])
        return np.where(transitions.terminated, rewards + ending, rewards)

    def _compute_rewards(self, steps: Steps, absorbing_logit: tf.Tensor) -> list[tf.Tensor]:
        return [self._reward_form(*self._reward_logits(steps)), self._value_of_ending(absorbing_logit)]

    def _value_of_ending(self, absorbing_logit: tf.Tensor) -> tf.Tensor:
        """`[1]`: the discounted rewards of the absorbing state, which a terminating step gains."""
        if not self.config.absorbing_states:
            return tf.zeros(1)
        discount = self.buffer.discount
        return discount / (1 - discount) * self._reward_form(absorbing_logit[None])


class _Periods:
    """Counts the periods of `train_every` steps that the discriminator has trained for, from the first update on."""

    def __init__(self) -> None:
        self._done = 0

    def take_due(self, periods: int) -> int:
        """How many are due, now that so many whole periods have passed."""
        due = periods + 1 - self._done if self._done else 1
        self._done = periods + 1
        return due

    def snapshot(self) -> int:
        return self._done

    def load(self, snapshot: int) -> None:
        check_schema(snapshot, _format.Count, "the discriminator's count")
        self._done = snapshot


def _as_it_is(batch: Nest, context: object) -> Nest:
    return batch


def scores(network: Network, inputs: Nest, phase: PhaseContext) -> tf.Tensor:
    """`[B]`, from a network that gives that or `[B, 1]`."""
    return tf.cast(tf.reshape(network(inputs, phase=phase)[0], [-1]), tf.float32)


def spectral_mlp() -> Any:
    """The default torso of a discriminator, whose slope is bounded. `MLP(())` only flattens and joins the inputs."""
    hidden = [_keras_compat.spectral_normalization(keras.layers.Dense(100, activation="tanh")) for _ in range(2)]
    return [MLP(()), keras.layers.Rescaling(_STEEPEST_SLOPE), *hidden]


class AbsorbingState:
    """The state that follows a termination (Kostrikov et al., 2019).

    No real step resembles it, so its best logit is known without learning: the log ratio of termination rates.

    Args:
        rarest: added to both rates, so that their ratio stays finite.
    """

    def __init__(self, rarest: float) -> None:
        self._rarest = rarest
        self.logit = 0.0
        self._learner_rate: float | None = None

    def update(self, expert_rates: tuple[float, float], newest_rate: float, usual_logit: Callable[[], float]) -> None:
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
        check_schema(snapshot, _format.AbsorbingState, "the absorbing state")
        self._learner_rate = snapshot["termination_rate"]
        self.logit = snapshot["logit"]
