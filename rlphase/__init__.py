"""Deep reinforcement learning on TensorFlow 2, in which any Keras model trains correctly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlphase import distributed, networks, objectives, optimizers, parts, schedules
    from rlphase._load import load
    from rlphase.agents._categorical_dqn import CategoricalDQN, CategoricalDQNConfig
    from rlphase.agents._dqn import DQN, DQNConfig
    from rlphase.agents._iql import IQL, IQLConfig
    from rlphase.agents._ppo import PPO, PPOConfig
    from rlphase.agents._sac import SAC, SACConfig
    from rlphase.agents._td3 import TD3, TD3Config
    from rlphase.agents._trpo import TRPO, TRPOConfig
    from rlphase.agents._xqc import XQC, XQCConfig
    from rlphase.buffers._hindsight import Hindsight
    from rlphase.buffers._minibatch import Batch
    from rlphase.building._audit import audit
    from rlphase.core._agent import Agent
    from rlphase.demonstrations._demonstrations import Demonstrations
    from rlphase.games._players import Players
    from rlphase.imitation._airl import AIRL, AIRLConfig
    from rlphase.imitation._cloning import clone_behavior
    from rlphase.imitation._gail import GAIL, GAILConfig
    from rlphase.networks import Network, as_network
    from rlphase.optimizers._optimizer import NonFiniteError
    from rlphase.phase import EVAL, EXPLORE, TRAIN, PhaseContext, Phases
    from rlphase.runs._comparison import compare
    from rlphase.runs._evaluation import evaluate
    from rlphase.runs._plots import plot_learning_curves, plot_return_distribution
    from rlphase.runs._run import StopTraining

__version__ = "0.3.0"

__all__ = [
    "AIRL",
    "DQN",
    "EVAL",
    "EXPLORE",
    "GAIL",
    "IQL",
    "PPO",
    "SAC",
    "TD3",
    "TRAIN",
    "TRPO",
    "XQC",
    "AIRLConfig",
    "Agent",
    "Batch",
    "CategoricalDQN",
    "CategoricalDQNConfig",
    "DQNConfig",
    "Demonstrations",
    "GAILConfig",
    "Hindsight",
    "IQLConfig",
    "Network",
    "NonFiniteError",
    "PPOConfig",
    "PhaseContext",
    "Phases",
    "Players",
    "SACConfig",
    "StopTraining",
    "TD3Config",
    "TRPOConfig",
    "XQCConfig",
    "as_network",
    "audit",
    "clone_behavior",
    "compare",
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

# A name is imported when it is first used, since `rlphase --help` must not wait seconds for TensorFlow.
_SUBPACKAGES = ("distributed", "networks", "objectives", "optimizers", "parts", "phase", "schedules", "spaces")
_NAMES_BY_MODULE = {
    "rlphase._load": ("load",),
    "rlphase.agents._categorical_dqn": ("CategoricalDQN", "CategoricalDQNConfig"),
    "rlphase.agents._dqn": ("DQN", "DQNConfig"),
    "rlphase.agents._iql": ("IQL", "IQLConfig"),
    "rlphase.agents._ppo": ("PPO", "PPOConfig"),
    "rlphase.agents._sac": ("SAC", "SACConfig"),
    "rlphase.agents._td3": ("TD3", "TD3Config"),
    "rlphase.agents._trpo": ("TRPO", "TRPOConfig"),
    "rlphase.agents._xqc": ("XQC", "XQCConfig"),
    "rlphase.buffers._hindsight": ("Hindsight",),
    "rlphase.buffers._minibatch": ("Batch",),
    "rlphase.building._audit": ("audit",),
    "rlphase.core._agent": ("Agent",),
    "rlphase.demonstrations._demonstrations": ("Demonstrations",),
    "rlphase.games._players": ("Players",),
    "rlphase.imitation._airl": ("AIRL", "AIRLConfig"),
    "rlphase.imitation._cloning": ("clone_behavior",),
    "rlphase.imitation._gail": ("GAIL", "GAILConfig"),
    "rlphase.networks": ("Network", "as_network"),
    "rlphase.optimizers._optimizer": ("NonFiniteError",),
    "rlphase.phase": ("EVAL", "EXPLORE", "TRAIN", "PhaseContext", "Phases"),
    "rlphase.runs._comparison": ("compare",),
    "rlphase.runs._evaluation": ("evaluate",),
    "rlphase.runs._plots": ("plot_learning_curves", "plot_return_distribution"),
    "rlphase.runs._run": ("StopTraining",),
}


def _import(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"rlphase.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'rlphase' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker would take any misspelt name for a member.
    __getattr__ = _import


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
