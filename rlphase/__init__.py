"""Deep reinforcement learning on TensorFlow 2, in which any Keras model trains correctly."""

from rlphase import distributed, networks, objectives, optimizers, parts, schedules
from rlphase._load import load
from rlphase.agents._categorical_dqn import CategoricalDQN, CategoricalDQNConfig
from rlphase.agents._dqn import DQN, DQNConfig
from rlphase.agents._ppo import PPO, PPOConfig
from rlphase.agents._sac import SAC, SACConfig
from rlphase.agents._td3 import TD3, TD3Config
from rlphase.agents._trpo import TRPO, TRPOConfig
from rlphase.buffers._minibatch import Batch
from rlphase.building._audit import audit
from rlphase.core._agent import Agent
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.imitation._airl import AIRL, AIRLConfig
from rlphase.imitation._cloning import clone_behavior
from rlphase.imitation._gail import GAIL, GAILConfig
from rlphase.networks import Network, as_network
from rlphase.optimizers._optimizer import NonFiniteError
from rlphase.phase import EVAL, EXPLORE, TRAIN, PhaseContext, Phases
from rlphase.runs._evaluation import evaluate
from rlphase.runs._plots import plot_learning_curves, plot_return_distribution
from rlphase.runs._run import StopTraining

__version__ = "0.2.0"

__all__ = [
    "AIRL",
    "DQN",
    "EVAL",
    "EXPLORE",
    "GAIL",
    "PPO",
    "SAC",
    "TD3",
    "TRAIN",
    "TRPO",
    "AIRLConfig",
    "Agent",
    "Batch",
    "CategoricalDQN",
    "CategoricalDQNConfig",
    "DQNConfig",
    "Demonstrations",
    "GAILConfig",
    "Network",
    "NonFiniteError",
    "PPOConfig",
    "PhaseContext",
    "Phases",
    "SACConfig",
    "StopTraining",
    "TD3Config",
    "TRPOConfig",
    "as_network",
    "audit",
    "clone_behavior",
    "distributed",
    "evaluate",
    "load",
    "networks",
    "objectives",
    "optimizers",
    "parts",
    "plot_learning_curves",
    "plot_return_distribution",
    "schedules",
]
