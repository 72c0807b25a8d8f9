"""Generative adversarial imitation learning (Ho and Ermon, 2016), over any learner."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rlphase import _stack
from rlphase._checks import check_count
from rlphase._compiled import Metrics, map_tensors, mean_over
from rlphase.agents._agent import Agent
from rlphase.agents._config import Config, config_or_default
from rlphase.agents._off_policy import OffPolicyAgent
from rlphase.agents._on_policy import OnPolicyAgent
from rlphase.experience._demonstrations import Demonstrations
from rlphase.experience._envs import step_limit
from rlphase.experience._expert import Expert
from rlphase.experience._normalizer import Normalizer
from rlphase.experience._stepper import Stepper
from rlphase.experience._transitions import Relabel, Steps, Transition
from rlphase.networks import MLP, Network
from rlphase.networks._audit import ROWS, pair
from rlphase.networks._blocks import join
from rlphase.networks._factories import Factory, check_outputs, choose_factory, default_torso
from rlphase.networks._heads import LinearHead
from rlphase.networks._network import has_state, penalties
from rlphase.optimizers import Adam
from rlphase.phase import EVAL, TRAIN, PhaseContext, resolve_phases
from rlphase.runs import _checkpoints
from rlphase.runs._run import Report, Row
from rlphase.schedules import Rate, check_rate, value_at

_OFF_POLICY_TRAIN_EVERY = 256
_RAREST_TERMINATION = 1e-4
"""Added to both termination rates, so that their ratio stays finite."""
_NEWEST_SHARE = 0.1
"""Of the learner's termination rate. One round holds too few terminations to measure it."""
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
        if not callable(self.reward_form):
            raise TypeError(
                f"reward_form must be a function of the logits, such as tf.nn.softplus; got {self.reward_form!r}."
            )


class GAIL(Agent):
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

    def __init__(
        self,
        learner: Agent,
        demonstrations: Demonstrations,
        *,
        torso: Factory | None = None,
        network: Factory | None = None,
        optimizer: Any = None,
        config: GAILConfig | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(learner, OnPolicyAgent | OffPolicyAgent):
            raise TypeError(f"The learner must be an agent such as rlphase.PPO(...), and no GAIL; got {learner!r}.")
        if not isinstance(demonstrations, Demonstrations):
            raise TypeError(f"Expected Demonstrations, got {demonstrations!r}. For a file, use Demonstrations.load.")
        super().__init__(config_or_default(config, GAILConfig, self), learner.seed if seed is None else seed)
        self._learner, self._policy, self._memory = learner, learner._policy, learner._memory
        settings, observations = self.config, self._policy.observations
        if settings.absorbing_states and learner.config.discount == 1:
            raise ValueError("An absorbing state lasts for ever, so the learner needs a discount below 1.")
        self._phases = resolve_phases(settings.phases, "GAIL", target=EVAL, loss=TRAIN)
        self._expert = Expert(
            demonstrations, observations, self._policy.actions, observations_only=settings.observations_only
        )
        self._normalizer = (
            Normalizer(observations, True) if settings.normalize_observations else self._policy.normalizer
        )
        on_policy = isinstance(learner, OnPolicyAgent)
        self._train_every = settings.train_every or (
            learner.config.train_every if on_policy else _OFF_POLICY_TRAIN_EVERY
        )
        self._bursts, self._absorbing_logit = 0, 0.0
        self._termination_rate: float | None = None
        self._step_limit: int | None = None
        self._expert_termination_rate: float | None = None
        example = self._inputs(self._example_steps())
        factory = choose_factory(default_torso(example, _spectral_mlp), torso=torso, network=network)
        self._discriminator = self._builder.build(
            "discriminator", factory, example, None if network else lambda: LinearHead(1)
        )
        if has_state(self._discriminator):
            raise ValueError(
                "The discriminator judges single steps, so it cannot have state. Remove the recurrent layer."
            )
        if network is not None:
            check_outputs(self._discriminator, example, [(1,), ()], logits=True)
        self._optimizer = self._serve("discriminator_optimizer", optimizer or Adam(1e-3), self._discriminator.weights)

    def _example_steps(self) -> Steps:
        generator, policy = np.random.default_rng(0), self._policy
        return Steps(
            policy.observations.sample(generator, ROWS),
            policy.actions.sample(generator, ROWS),
            policy.observations.sample(generator, ROWS),
        )

    @property
    def learner(self) -> Agent:
        return self._learner

    @property
    def steps(self) -> int:
        return self._learner.steps

    @property
    def updates(self) -> int:
        return self._learner.updates

    @property
    def networks(self) -> Mapping[str, Network]:
        return {**self._learner.networks, **super().networks}

    def reward(self, observations: Any, actions: Any = None, *, next_observations: Any = None) -> np.ndarray:
        """The rewards `[B]` for a batch of steps. With `observations_only`, pass `next_observations`."""
        codec, only = self._policy.observations, self.config.observations_only
        if (next_observations if only else actions) is None:
            raise TypeError(f"This discriminator also needs {'next_observations' if only else 'actions'}=.")
        rows = (len(np.atleast_1d(codec.pick(observations)[0])),)
        steps = Steps(
            codec.split(observations, rows),
            None if only else self._policy.actions.from_env(actions, rows),
            codec.split(next_observations, rows) if only else [],
        )
        return np.array(self.config.reward_form(self._logits(self._inputs(steps), self._phases["target"])))

    def _inputs(self, steps: Steps) -> Any:
        """The features of steps, made in one place for the expert, the learner and rewards."""
        codec = self._policy.observations

        def features(leaves: Any) -> Any:
            return codec.nest(codec.features(leaves, self._normalizer.scale))

        if self.config.observations_only:
            return pair(features(steps.observations), features(steps.next_observations))
        return pair(features(steps.observations), self._policy.actions.features(steps.actions))

    def _logits(self, inputs: Any, phase: PhaseContext) -> tf.Tensor:
        return tf.cast(tf.reshape(self._discriminator(inputs, phase=phase)[0], [-1]), tf.float32)

    def _record(self, transition: Transition) -> None:
        self._learner._record(transition)
        if self.config.normalize_observations:
            self._normalizer.add(transition.before.leaves)

    def _learn(self, stepper: Stepper | None, generator: np.random.Generator, relabel: Relabel | None) -> list[Report]:
        if not self._learner._is_due():
            return []
        reports = []
        bursts = self.steps // self._train_every + 1
        for _ in range(bursts - self._bursts if self._bursts else 1):
            reports.append(self._train_discriminator(generator))
        self._bursts = bursts
        return reports + self._learner._learn(stepper, generator, self._relabel)

    def _train_discriminator(self, generator: np.random.Generator) -> Report:
        config = self.config
        if config.normalize_observations:
            self._normalizer.publish()
        if config.absorbing_states:
            self._judge_absorbing_state()
        count = config.updates_per_train * config.batch_size
        examples = (
            self._expert.sample_steps(generator, count),
            self._memory.sample_steps(generator, count),
            generator.random(count, np.float32),
        )
        return config.updates_per_train, self._compiler.run(self._burst, examples, np.array(self.steps, np.int64))[0]

    def _judge_absorbing_state(self) -> None:
        """No real step resembles that state, so its best logit is known without learning it."""
        if self._expert_termination_rate is None:
            self._expert_termination_rate = self._expert.termination_rate(self._step_limit)
        newest = self._memory.termination_rate
        earlier = newest if self._termination_rate is None else self._termination_rate
        self._termination_rate = earlier + _NEWEST_SHARE * (newest - earlier)
        expert, own = (rate + _RAREST_TERMINATION for rate in (self._expert_termination_rate, self._termination_rate))
        self._absorbing_logit = math.log(expert / own)

    def _burst(self, examples: tuple[Steps, Steps, tf.Tensor], steps: tf.Tensor) -> tuple[Metrics, list[tf.Tensor]]:
        config = self.config
        batches = map_tensors(lambda x: tf.reshape(x, [config.updates_per_train, -1, *x.shape[1:]]), examples)

        def loss(batch: tuple[Any, Any, tf.Tensor], phase: PhaseContext) -> tf.Tensor:
            expert, own, _ = batch
            # In one pass: apart, BatchNorm would erase the very difference that is to be found.
            joined = tf.nest.map_structure(lambda *halves: tf.concat(halves, axis=0), expert, own)
            expert_logits, own_logits = tf.split(self._logits(joined, phase), 2)
            losses = (tf.nn.softplus(-expert_logits) + tf.nn.softplus(own_logits)) / 2 + penalties(self._discriminator)
            if config.gradient_penalty:
                losses += value_at(config.gradient_penalty, steps) * self._slope_penalty(*batch)
            return losses

        def update(index: tf.Tensor) -> Metrics:
            expert, own, shares = map_tensors(lambda x: tf.gather(x, index), batches)
            batch = self._inputs(expert), self._inputs(own), shares
            metrics = self._optimizer._update(loss, batch, self._phases["loss"], clock=steps).metrics
            return {f"discriminator_{name}": value for name, value in metrics.items()}

        return mean_over(config.updates_per_train, update), []

    def _slope_penalty(self, expert: Any, own: Any, shares: tf.Tensor) -> tf.Tensor:
        """The penalty of Gulrajani et al. (2017), in EVAL, where each row's slope is its own."""
        between = tf.nest.map_structure(
            lambda a, b: a + tf.reshape(shares, [-1] + [1] * (a.shape.rank - 1)) * (b - a), expert, own
        )
        with tf.GradientTape() as tape:
            tape.watch(between)
            logits = self._logits(between, EVAL)
        slopes = join(tape.gradient(logits, between, unconnected_gradients="zero"))
        return tf.square(tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=1) + 1e-12) - 1.0)

    def _relabel(self, steps: Steps, terminated: np.ndarray) -> np.ndarray:
        return self._compiler.run(self._rewards, steps, terminated, np.array(self._absorbing_logit, np.float32))[1][0]

    def _rewards(
        self, steps: Steps, terminated: tf.Tensor, absorbing_logit: tf.Tensor
    ) -> tuple[Metrics, list[tf.Tensor]]:
        form, discount = self.config.reward_form, self._learner.config.discount
        rewards = form(self._logits(self._inputs(steps), self._phases["target"]))
        if self.config.absorbing_states:  # Kostrikov et al. (2019)
            rewards += tf.where(terminated, discount / (1 - discount) * form(absorbing_logit[None]), 0.0)
        return {}, [rewards]

    def _check_env(self, env: Any) -> None:
        self._learner._check_env(env)
        if (limit := step_limit(env)) != self._step_limit:
            self._step_limit, self._expert_termination_rate = limit, None

    def _health(self) -> Row:
        own, learners = super()._health(), self._learner._health()
        return {key: own[key] + learners[key] for key in own}

    def _acting_networks(self) -> list[str]:
        return self._learner._acting_networks()

    def _passes(self) -> list[tuple[str, str, PhaseContext]]:
        own = [
            ("reward", "discriminator", self._phases["target"]),
            ("loss", "discriminator, on expert and learner joined", self._phases["loss"]),
        ]
        return (
            self._learner._passes()
            + own
            + [("gradient penalty", "discriminator", EVAL)] * bool(self.config.gradient_penalty)
        )

    def _contents(self) -> _checkpoints.Contents:
        contents, learners = super()._contents(), self._learner._contents()
        contents.identity = learners.identity | contents.identity | {"learner": learners.identity["agent"]}
        contents.variables = (
            learners.variables | contents.variables | {"discriminator_normalizer": self._normalizer.variables}
        )
        contents.parts |= {
            f"learner's {name}": part for name, part in learners.parts.items() if name not in ("policy", "normalizer")
        }
        contents.parts["discriminator"] = _checkpoints.Attributes(
            self, "_bursts", "_termination_rate", "_absorbing_logit"
        )
        contents.parts["discriminator_normalizer"] = self._normalizer
        return contents

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"learner": self._learner._settings()}


def _spectral_mlp() -> Any:
    hidden = [_stack.spectral_normalization(keras.layers.Dense(100, activation="tanh")) for _ in range(2)]
    return [MLP(()), keras.layers.Rescaling(_STEEPEST_SLOPE), *hidden]
