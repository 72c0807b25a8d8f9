"""The parts that agents are made of, for writing one of your own. docs/writing-an-agent.md shows how."""

from rlphase.acting._actor import Actor
from rlphase.acting._collector import Collector
from rlphase.acting._distribution_policy import DistributionPolicy
from rlphase.acting._policies import DeterministicPolicy, EpsilonGreedy, Policy, SquashedGaussianPolicy
from rlphase.buffers._buffer import Buffer
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._replay import ReplayBuffer
from rlphase.buffers._rollout import Rollout, RolloutBuffer
from rlphase.core._config import Config
from rlphase.envs._transitions import Transitions
from rlphase.networks._heads import LinearHead
from rlphase.objectives._values import best_actions, of_actions

__all__ = [
    "Actor",
    "Buffer",
    "Collector",
    "Config",
    "DeterministicPolicy",
    "DistributionPolicy",
    "EpsilonGreedy",
    "LinearHead",
    "Minibatch",
    "Policy",
    "ReplayBuffer",
    "Rollout",
    "RolloutBuffer",
    "SquashedGaussianPolicy",
    "Transitions",
    "best_actions",
    "of_actions",
]
