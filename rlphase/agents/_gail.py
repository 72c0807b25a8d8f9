"""Generative adversarial imitation learning (Ho and Ermon, 2016), over any learner."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _stack
from rlphase._checks import check_count
from rlphase._compiled import Metrics
from rlphase._signals import uninterrupted
from rlphase._types import AnyOptimizer, Env, Factory, Nest, Row
from rlphase.agents._absorbing import AbsorbingState
from rlphase.agents._agent import Agent
from rlphase.agents._config import Config
from rlphase.data._buffer import Relabeled, Sample
from rlphase.data._demonstrations import Demonstrations
from rlphase.data._expert import Expert
from rlphase.data._kept_demonstrations import AbsentExpert, LeftOut
from rlphase.data._rollout_buffer import RolloutBuffer
from rlphase.data._transitions import Steps, Transitions
from rlphase.envs._batched import observed_batch
from rlphase.envs._checks import step_limit
from rlphase.networks import MLP
from rlphase.networks._blocks import join
from rlphase.networks._factories import check_outputs, choose_factory
from rlphase.networks._heads import LinearHead
from rlphase.networks._network import has_state
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases
from rlphase.runs._means import Means, Total
from rlphase.schedules import Rate, check_rate

_OFF_POLICY_TRAIN_EVERY = 256
_STEEPEST_SLOPE = 3.0
"""Of the default torso. At 1 it overlooks small differences, and the learner circles around the expert."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAILConfig(Config):
    """The settings of `GAIL`'s discriminator. The learner has its own. docs/imitation.md lists them all."""

    normalize_observations: bool = True
    """Standardise the discriminator's observations. If False, it sees them as the learner does."""
    batch_size: int = 128
    """Expert steps per update, which has as many of the learner's."""
    train_every: int | None = None
    """Env steps between bursts of updates. None is each round of an on-policy learner, or else 256."""
    updates_per_train: int = 16
    """Updates per burst."""
    gradient_penalty: Rate = 0.0
    """The weight of the penalty on slopes other than 1 between expert and learner steps."""
    reward_form: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    """From logits to rewards: log D - log(1 - D). `tf.nn.softplus` is -log(1 - D); `tf.math.log_sigmoid` is log D."""
    absorbing_states: bool = True
    """Reward the time after a termination too, so that the sign of rewards favours neither living nor dying."""
    observations_only: bool = False
    """Judge an observation and the next one, in place of an observation and its action."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("batch_size", "updates_per_train")
        if self.train_every is not None:
            check_count("train_every", self.train_every)
        check_rate("gradient_penalty", self.gradient_penalty)
        if self.frame_stack != 1:
            raise ValueError("The discriminator judges single steps. Set frame_stack in the learner's config.")
        if not callable(self.reward_form):
            raise TypeError(
                f"reward_form must be a function of the logits, such as tf.nn.softplus; got {self.reward_form!r}."
            )


class GAIL(Agent[GAILConfig]):
    """Trains a learner on rewards from a discriminator, which tells the expert's steps from the learner's.

    The env's reward is reported, but never learned from. The networks are the learner's and "discriminator".

    Args:
        learner: any other agent. GAIL acts with it, and its `steps` and `updates` are GAIL's.
        demonstrations: the expert's episodes.
        torso: makes the discriminator's torso. It gets the observation and the action as one vector if the
            observation is flat, and else as a pair.
        network: in place of `torso`, makes the whole discriminator, which gives a logit `[B]` or `[B, 1]`.
        optimizer: the discriminator's; one of rlphase's or of Keras'.
        config: a `GAILConfig`.
        seed: fixes the discriminator and the course of training. By default it is the learner's.
    """

    _family = 1
    _learns_from_rewards = False

    def __init__(
        self,
        learner: Agent[Any],
        demonstrations: Demonstrations,
        *,
        torso: Factory | None = None,
        network: Factory | None = None,
        optimizer: AnyOptimizer = None,
        config: GAILConfig | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(learner, Agent) or learner.registry.learner is not None:
            raise TypeError(f"The learner must be an agent such as rlphase.PPO(...), and no GAIL; got {learner!r}.")
        if not isinstance(demonstrations, Demonstrations):
            raise TypeError(f"Expected Demonstrations, got {demonstrations!r}. For a file, use Demonstrations.load.")
        seed, phases = learner.seed if seed is None else seed, Phases(target=EVAL, loss=TRAIN)
        super().__init__(learner.observation_space, learner.action_space, config=config, seed=seed, phases=phases)
        self._train_through(learner)
        config, buffer, own, learners = self.config, self.buffer, self._preprocessor, self.actor.preprocessor
        if config.absorbing_states and buffer.discount == 1:
            raise ValueError("An absorbing state lasts for ever, so the learner needs a discount below 1.")
        own.actions = learners.actions
        if not config.normalize_observations:
            own.normalizer = learners.normalizer
        self._expert = (
            AbsentExpert()
            if isinstance(demonstrations, LeftOut)
            else Expert(demonstrations, own.observations, own.actions, observations_only=config.observations_only)
        )
        self._train_every = config.train_every or (
            buffer.size if isinstance(buffer, RolloutBuffer) else _OFF_POLICY_TRAIN_EVERY
        )
        self._absorbing, self._bursts = AbsorbingState(self._expert), _Bursts()
        self.registry.parts |= {"absorbing state": self._absorbing, "bursts": self._bursts}
        self._discriminator = self.add_network(
            "discriminator",
            choose_factory(torso=torso, network=network),
            head=None if network else lambda: LinearHead(1),
            dense=_spectral_mlp,
            beside="next_observations" if config.observations_only else "actions",
        )
        if has_state(self._discriminator):
            raise ValueError(
                "The discriminator judges single steps, so it cannot have state. Remove the recurrent layer."
            )
        if network is not None:
            check_outputs(self._discriminator, self._maker.example_for(self._discriminator), [(1,), ()], logits=True)
        self._optimizer = self.add_optimizer("discriminator_optimizer", optimizer or Adam(1e-3), self._discriminator)

    @property
    def learner(self) -> Agent[Any]:
        assert self._learner is not None
        return self._learner

    def record(self, transitions: Transitions) -> None:
        with uninterrupted:
            self.learner.record(transitions)
            if self.config.normalize_observations:
                self._preprocessor.add(transitions)

    def update(self) -> Row:
        """Updates the discriminator if it is due, and then the learner, on the discriminator's rewards."""
        if not self.buffer.updates_due:
            return {}
        self._check_can_train()
        bursts = range(self._bursts.take_due(self.steps // self._train_every))
        totals = [total for _ in bursts for total in self._train_discriminator()]
        self.registry.metrics.add(totals)
        rewarded = Relabeled(self.buffer, self._rewards)
        return Means(totals).result() | self.learner.learn_from(rewarded, self._randomness.training)

    def _train_discriminator(self) -> list[Total]:
        config, generator = self.config, self._randomness.training
        if config.normalize_observations:
            self._preprocessor.normalizer.publish()
        if config.absorbing_states:
            self._absorbing.judge(self.buffer.termination_rate)
        updates, count = config.updates_per_train, config.updates_per_train * config.batch_size
        expert, own = self._expert.sample_steps(generator, count), self.buffer.sample_steps(generator, count)
        return self._updater.run(
            Sample((expert, own, generator.random(count, np.float32)), _as_it_is, updates, updates, 0)
        )

    def train_step(self, batch: tuple[Steps, Steps, tf.Tensor]) -> Metrics:
        """One update of the discriminator, on the expert's steps, the learner's, and a uniform draw for each pair."""

        def loss(batch: tuple[Nest, Nest, tf.Tensor], phase: PhaseContext) -> tf.Tensor:
            expert, own, _ = batch
            slopes = 0.0
            if self.config.gradient_penalty:  # First, so that the layers' added losses are those of the real pass.
                slopes = self.clock.value(self.config.gradient_penalty) * self._slope_penalty(*batch)
            # In one pass: apart, BatchNorm would erase the very difference that is to be found.
            joined = tf.nest.map_structure(lambda *halves: tf.concat(halves, axis=0), expert, own)
            expert_logits, own_logits = tf.split(self._logits(joined, phase), 2)
            return (tf.nn.softplus(-expert_logits) + tf.nn.softplus(own_logits)) / 2 + slopes

        expert, own, shares = batch
        update = self._optimizer.update(loss, (self._inputs(expert), self._inputs(own), shares), phase=self.phases.loss)
        return {f"discriminator_{name}": value for name, value in update.metrics.items()}

    def _slope_penalty(self, expert: Nest, own: Nest, shares: tf.Tensor) -> tf.Tensor:
        """The penalty of Gulrajani et al. (2017), in EVAL, where each row's slope is its own."""
        between = tf.nest.map_structure(
            lambda a, b: a + tf.reshape(shares, [-1] + [1] * (a.shape.rank - 1)) * (b - a), expert, own
        )
        with tf.GradientTape() as tape:
            tape.watch(between)
            logits = self._logits(between, EVAL)
        slopes = join(tape.gradient(logits, between, unconnected_gradients="zero"))
        return tf.square(tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=1) + 1e-12) - 1.0)

    def reward(self, observations: Nest, actions: Nest = None, *, next_observations: Nest = None) -> np.ndarray:
        """The rewards `[B]` for a batch of steps. With `observations_only`, pass `next_observations`."""
        codec, action_codec, only = (
            self._preprocessor.observations,
            self._preprocessor.actions,
            self.config.observations_only,
        )
        if (next_observations if only else actions) is None:
            raise TypeError(f"This discriminator also needs {'next_observations' if only else 'actions'}=.")
        leaves = observed_batch(codec, action_codec, observations, None).leaves
        rows = (len(leaves[0]),)
        chosen = None if only else action_codec.from_env(actions, rows)
        steps = Steps(leaves, chosen, codec.split(next_observations, rows) if only else [], None)
        return np.array(self.config.reward_form(self._logits(self._inputs(steps), self.phases.target)))

    def _rewards(self, steps: Steps) -> np.ndarray:
        return self._compiler.run(self._compute_rewards, steps, np.array(self._absorbing.logit, np.float32))[0]

    def _compute_rewards(self, steps: Steps, absorbing_logit: tf.Tensor) -> list[tf.Tensor]:
        form, discount = self.config.reward_form, self.buffer.discount
        rewards = form(self._logits(self._inputs(steps), self.phases.target))
        if self.config.absorbing_states:
            rewards += tf.where(steps.terminated, discount / (1 - discount) * form(absorbing_logit[None]), 0.0)
        return [rewards]

    def _inputs(self, steps: Steps) -> Nest:
        """The features of steps, made in one place for the expert, the learner and rewards."""
        preprocessor = self._preprocessor
        if self.config.observations_only:
            beside = preprocessor.inputs(self._discriminator, steps.next_observations)
        else:
            beside = preprocessor.actions.features(steps.actions)
        return preprocessor.inputs(self._discriminator, steps.observations, beside)

    def _logits(self, inputs: Nest, phase: PhaseContext) -> tf.Tensor:
        return tf.cast(tf.reshape(self._discriminator(inputs, phase=phase)[0], [-1]), tf.float32)

    def _prepare_for(self, env: Env) -> None:
        self._check_can_train()
        super()._prepare_for(env)
        self._absorbing.step_limit = step_limit(env)

    def _check_can_train(self) -> None:
        if isinstance(self._expert, AbsentExpert):
            LeftOut.refuse()

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        return [
            *self.learner.passes(),
            ("reward", "discriminator", self.phases.target),
            ("loss", "discriminator, on expert and learner joined", self.phases.loss),
            *[("gradient penalty", "discriminator", EVAL)] * bool(self.config.gradient_penalty),
        ]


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


def _spectral_mlp() -> Any:
    hidden = [_stack.spectral_normalization(keras.layers.Dense(100, activation="tanh")) for _ in range(2)]
    return [MLP(()), keras.layers.Rescaling(_STEEPEST_SLOPE), *hidden]
