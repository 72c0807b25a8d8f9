"""Generative adversarial imitation learning (Ho and Ermon, 2016), over any learner."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._settings import setting
from rlphase._types import AnyOptimizer, Factory, Nest
from rlphase.building._maker import choose_factory
from rlphase.core._agent import Agent
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.envs._batched import observed_batch
from rlphase.imitation._adversarial import Adversarial, AdversarialConfig, scores, spectral_mlp
from rlphase.imitation._steps import Steps
from rlphase.networks._blocks import join
from rlphase.networks._heads import LinearHead
from rlphase.phase import EVAL, PhaseContext, naming_passes
from rlphase.schedules import Rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class GAILConfig(AdversarialConfig):
    """The settings of `GAIL`'s discriminator. The learner has its own."""

    gradient_penalty: Rate = setting(0.0, at_least=0)
    """The weight of the penalty on slopes other than 1 between expert and learner steps."""
    reward_form: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    """From logits to rewards: log D - log(1 - D). `tf.nn.softplus` is -log(1 - D); `tf.math.log_sigmoid` is log D."""
    observations_only: bool = False
    """Score an observation and the next one, in place of an observation and its action."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.reward_form):
            raise TypeError(
                f"reward_form must be a function of the logits, such as tf.nn.softplus; got {self.reward_form!r}."
            )


class GAIL(Adversarial[GAILConfig]):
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
        observations_only = self._checked_config(config).observations_only
        super().__init__(
            learner, demonstrations, config, seed, needs_actions=not observations_only, needs_next=observations_only
        )
        self._discriminator = self.add_network(
            "discriminator",
            choose_factory(torso=torso, network=network),
            head=None if network else lambda: LinearHead(1),
            dense=spectral_mlp,
            beside="next_observations" if observations_only else "actions",
        )
        if network is not None:
            self.check_outputs(self._discriminator, (1,), (), logits=True)
        self._add_discriminator(optimizer, self._discriminator)

    def reward(self, observations: Nest, actions: Nest = None, *, next_observations: Nest = None) -> np.ndarray:
        """The rewards `[B]` for a batch of steps. With `observations_only`, pass `next_observations`."""
        codec = self._preprocessor.observations
        action_codec = self._preprocessor.actions
        observations_only = self.config.observations_only
        if (next_observations if observations_only else actions) is None:
            raise TypeError(
                f"This discriminator also needs {'next_observations' if observations_only else 'actions'}=."
            )
        leaves = observed_batch(codec, action_codec, observations, None).leaves
        rows = (len(leaves[0]),)
        chosen = None if observations_only else action_codec.from_env(actions, rows)
        steps = Steps(leaves, chosen, codec.split(next_observations, rows) if observations_only else [], None)
        return np.array(self._reward_form(*self._reward_logits(steps)))

    def _inputs(self, steps: Steps) -> Nest:
        preprocessor = self._preprocessor
        if self.config.observations_only:
            second_input = preprocessor.inputs(self._discriminator, steps.next_observations)
        else:
            second_input = preprocessor.actions.features(steps.actions)
        return preprocessor.inputs(self._discriminator, steps.observations, second_input)

    def _logits(self, inputs: Nest, phase: PhaseContext) -> tf.Tensor:
        return scores(self._discriminator, inputs, phase)

    def _reward_form(self, logits: tf.Tensor) -> tf.Tensor:
        return self.config.reward_form(logits)

    def _penalty(self, expert: Nest, learner: Nest, shares: tf.Tensor) -> tf.Tensor | float:
        """The penalty of Gulrajani et al. (2017), in EVAL, where each row's slope is its own."""
        if not self.config.gradient_penalty:
            return 0.0
        between = tf.nest.map_structure(
            lambda a, b: a + tf.reshape(tf.cast(shares, a.dtype), [-1] + [1] * (a.shape.rank - 1)) * (b - a),
            expert,
            learner,
        )
        with tf.GradientTape() as tape, naming_passes("gradient penalty"):
            tape.watch(between)
            logits = self._logits(between, EVAL)
        slopes = join(tape.gradient(logits, between, unconnected_gradients="zero"))
        norms = tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=1) + 1e-12)
        return self.clock.value(self.config.gradient_penalty) * tf.square(norms - 1.0)
