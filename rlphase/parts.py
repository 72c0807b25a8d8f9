"""The parts that agents are made of, for writing one of your own. docs/writing-an-agent.md shows how."""

from rlphase._settings import setting
from rlphase._types import AnyOptimizer, Factory
from rlphase.acting._actor import Actor
from rlphase.acting._collector import Collector
from rlphase.acting._critics import Critics
from rlphase.acting._distribution_policy import DistributionPolicy
from rlphase.acting._policies import DeterministicPolicy, EpsilonGreedy, Policy, SquashedGaussianPolicy
from rlphase.buffers._buffer import Buffer, Sample
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._replay import ReplayBuffer
from rlphase.buffers._rollout import Rollout, RolloutBuffer
from rlphase.building._maker import choose_factory
from rlphase.core._config import Config, ReplayConfig, RolloutConfig
from rlphase.envs._transitions import Transitions
from rlphase.networks._heads import ActionValueHead, LinearHead
from rlphase.objectives._values import best_actions, of_actions

__all__ = [
    "ActionValueHead",
    "Actor",
    "AnyOptimizer",
    "Buffer",
    "Collector",
    "Config",
    "Critics",
    "DeterministicPolicy",
    "DistributionPolicy",
    "EpsilonGreedy",
    "Factory",
    "LinearHead",
    "Minibatch",
    "Policy",
    "ReplayBuffer",
    "ReplayConfig",
    "Rollout",
    "RolloutBuffer",
    "RolloutConfig",
    "Sample",
    "SquashedGaussianPolicy",
    "Transitions",
    "best_actions",
    "choose_factory",
    "of_actions",
    "setting",
]
