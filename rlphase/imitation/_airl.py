"""Adversarial inverse reinforcement learning (Fu et al., 2018), which learns a reward that outlasts its learner."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.vector import AutoresetMode

from rlphase._types import AnyOptimizer, Env, Factory, Nest
from rlphase.building._maker import choose_factory
from rlphase.core._agent import Agent
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.envs._batched import observed_batch
from rlphase.envs._checks import check_env, is_vector
from rlphase.imitation._adversarial import Adversarial, AdversarialConfig, scores, spectral_mlp
from rlphase.imitation._reward_wrappers import LearnedReward, LearnedRewards
from rlphase.imitation._steps import Steps
from rlphase.networks._heads import LinearHead
from rlphase.phase import EVAL, PhaseContext, naming_passes
from rlphase.spaces import Actions


@dataclasses.dataclass(frozen=True, kw_only=True)
class AIRLConfig(AdversarialConfig):
    """The settings of `AIRL`'s discriminator. The learner has its own."""

    past_share: float = 0.75
    state_only: bool = False
    """Make the reward a function of the observation alone, which suits an env with other dynamics."""


class _Inputs(NamedTuple):
    of_reward: Nest
    before: Nest
    """The shaping network's, for the observation."""
    after: Nest
    log_probs: tf.Tensor


class AIRL(Adversarial[AIRLConfig]):
    """Imitates as GAIL does, and learns a reward on which other agents can be trained.

    The discriminator's logit is `reward(s, a) + discount * shaping(s') - shaping(s) - log policy(a | s)`.
    The networks are the learner's, "reward" and "shaping".

    Args:
        learner: an agent whose actions have probabilities: PPO, TRPO or SAC, without state or stacked frames.
        demonstrations: the expert's episodes, with their actions.
        torso: makes the torso of the reward and, called again, of the shaping.
        reward_torso: in place of `torso`, makes the reward's. It gets the observation and the action as one
            vector if the observation is flat, and else as a pair.
        shaping_torso: in place of `torso`, makes the shaping's, which gets the observation.
        optimizer: for both; one of rlphase's or of Keras'.
        config: an `AIRLConfig`.
        seed: fixes both networks and the course of training. By default it is the learner's.
    """

    _rarest_termination = 1e-6
    """An ending that the expert never shows must be worse than the steps of a fresh agent, or that would seek it."""

    def __init__(
        self,
        learner: Agent[Any],
        demonstrations: Demonstrations,
        *,
        torso: Factory | None = None,
        reward_torso: Factory | None = None,
        shaping_torso: Factory | None = None,
        optimizer: AnyOptimizer = None,
        config: AIRLConfig | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(learner, demonstrations, config, seed, needs_actions=True, needs_next=True)
        _check_learner(learner)
        reward_torso = choose_factory(torso=torso, reward_torso=reward_torso)
        shaping_torso = choose_factory(torso=torso, shaping_torso=shaping_torso)
        beside = None if self.config.state_only else "actions"
        self._reward = self.add_network("reward", reward_torso, head=_head, dense=spectral_mlp, beside=beside)
        self._shaping = self.add_network("shaping", shaping_torso, head=_head, dense=spectral_mlp)
        self._add_discriminator(optimizer, self._reward, self._shaping)

    def reward(self, observations: Nest, actions: Nest = None) -> np.ndarray:
        """The learned rewards `[B]` for a batch of steps that do not terminate. `state_only` needs no actions."""
        if actions is None and not self.config.state_only:
            raise TypeError("This reward also needs actions=.")
        codec = self._preprocessor.actions
        leaves = observed_batch(self._preprocessor.observations, codec, observations, None).leaves
        chosen = None if actions is None else codec.from_env(actions, (len(leaves[0]),))
        return np.array(scores(self._reward, self._reward_inputs(Steps(leaves, chosen, [], None)), self.phases.target))

    def reward_env(self, env: Env, *, autoreset_mode: AutoresetMode | str | None = None) -> Env:
        """Wraps an env or a vector env so that it pays the learned reward. Its own is in `info["env_reward"]`.

        A terminating step also gains what AIRL has learned that ending there is worth.

        Args:
            env: one with this agent's spaces. Its dynamics may differ.
            autoreset_mode: that of a vector env which does not state it.
        """
        check_env(env, self.observation_space, self.action_space)
        observations = self._preprocessor.observations
        actions = self._preprocessor.actions
        if is_vector(env):
            return LearnedRewards(env, observations, actions, self._pay, autoreset_mode)
        return LearnedReward(env, observations, actions, self._pay)

    def _pay(self, steps: Steps) -> np.ndarray:
        (rewards,) = self._compiler.run(self._compute_pay, steps._replace(next_observations=[]))
        if not steps.terminated.any():
            return rewards
        logit = np.array(self._absorbing.logit, np.float32)
        (endings,) = self._compiler.run(self._compute_endings, steps.next_observations, logit)
        return np.where(steps.terminated, rewards + endings, rewards)

    def _compute_pay(self, steps: Steps) -> list[tf.Tensor]:
        return [scores(self._reward, self._reward_inputs(steps), self.phases.target)]

    def _compute_endings(self, final: list[tf.Tensor], absorbing_logit: tf.Tensor) -> list[tf.Tensor]:
        """Over an episode the shaping cancels, all but that of its final observation."""
        shaping = scores(self._shaping, self._preprocessor.inputs(self._shaping, final), self.phases.target)
        return [self.buffer.discount * shaping + self._value_of_ending(absorbing_logit)]

    def _reward_inputs(self, steps: Steps) -> Nest:
        actions = None if self.config.state_only else self._preprocessor.actions.features(steps.actions)
        return self._preprocessor.inputs(self._reward, steps.observations, actions)

    def _inputs(self, steps: Steps) -> _Inputs:
        before = self._preprocessor.inputs(self._shaping, steps.observations)
        after = self._preprocessor.inputs(self._shaping, steps.next_observations)
        return _Inputs(self._reward_inputs(steps), before, after, self._log_probs(steps))

    def _log_probs(self, steps: Steps) -> tf.Tensor:
        """Demonstrations hold the actions that the env got, and no masks from `info`. So both sides do without."""
        preprocessor = self.actor.preprocessor
        network = self.policy.networks[0]
        with naming_passes("log probability"):
            outputs, _ = network(preprocessor.inputs(network, steps.observations), phase=EVAL)
        masks = steps.masks if preprocessor.observations.has_mask else None
        latest = self.policy.log_prob(outputs, masks, preprocessor.actions.clipped(steps.actions))
        return _with_random_actions(latest, preprocessor.actions, self.config.past_share)

    def _logits(self, inputs: _Inputs, phase: PhaseContext) -> tf.Tensor:
        both = tf.nest.map_structure(lambda *halves: tf.concat(halves, axis=0), inputs.before, inputs.after)
        before, after = tf.split(scores(self._shaping, both, phase), 2)
        shaped = scores(self._reward, inputs.of_reward, phase) + self.buffer.discount * after - before
        return shaped - inputs.log_probs


def _head() -> LinearHead:
    return LinearHead(1)


def _with_random_actions(log_probs: tf.Tensor, actions: Actions, share: float) -> tf.Tensor:
    """Those of a policy that takes a share of its actions uniformly, which stands for the learner's past.

    The latest policy alone all but rules out many old actions, and the reward would have to make up for that.
    """
    uniform = -actions.continuous_size * math.log(2.0) - float(np.log(actions.sizes).sum())
    shares = tf.math.log([1.0 - share, share])
    return tf.reduce_logsumexp(tf.stack([log_probs, tf.zeros_like(log_probs) + uniform], axis=1) + shares, axis=1)


def _check_learner(learner: Agent[Any]) -> None:
    if not learner.policy.has_probabilities:
        raise ValueError(
            f"AIRL needs the probability of each action, which {type(learner).__name__} does not give. Use PPO, TRPO "
            "or SAC as the learner. Any agent can then be trained on `reward_env`."
        )
    if learner.policy.recurrent or learner.config.frame_stack > 1:
        raise ValueError(
            "AIRL scores single steps, so its learner can have no state and no frame_stack. Use GAIL, or stack the "
            "frames in the env and in the demonstrations."
        )
