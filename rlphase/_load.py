"""`rlphase.load`, and the agents that a checkpoint may name."""

from typing import Any

from rlphase._storage._archive import PathLike
from rlphase.agents._categorical_dqn import CategoricalDQN
from rlphase.agents._dqn import DQN
from rlphase.agents._iql import IQL
from rlphase.agents._ppo import PPO
from rlphase.agents._sac import SAC
from rlphase.agents._td3 import TD3
from rlphase.agents._trpo import TRPO
from rlphase.agents._xqc import XQC
from rlphase.checkpoints import _loading
from rlphase.core._agent import Agent
from rlphase.imitation._airl import AIRL
from rlphase.imitation._gail import GAIL

STOCK_AGENTS = {kind.__name__: kind for kind in (DQN, CategoricalDQN, PPO, TRPO, SAC, TD3, XQC, IQL, GAIL, AIRL)}


def load(
    path: PathLike, *, agent_class: type[Agent[Any]] | None = None, weights_only: bool = False, **overrides: Any
) -> Any:
    """The agent that a checkpoint holds, ready to act and to go on training. No code in a file is ever run.

    Args:
        path: a checkpoint, or a `run_dir` for its latest.
        agent_class: your own class or subclass, if the agent was one.
        weights_only: as in `Agent.restore`: a new agent, with the saved networks and normalisers.
        overrides: arguments of the agent's constructor, or settings of its config, in place of the file's. They
            are needed for what a file cannot describe, such as a `torso=` with a layer of your own. For the
            learner of GAIL or AIRL, give a dict of them as `learner=`.
    """
    return _loading.load(path, STOCK_AGENTS, overrides | {"agent_class": agent_class}, weights_only=weights_only)
