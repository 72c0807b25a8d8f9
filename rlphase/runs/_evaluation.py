"""Scoring a policy."""

import dataclasses
import math
from typing import Any

import numpy as np

from rlphase.experience._playing import play


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The return and the length of each episode."""

    returns: np.ndarray
    lengths: np.ndarray

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def __str__(self) -> str:
        spread = f"from {self.returns.min():.1f} to {self.returns.max():.1f}"
        return f"{len(self.returns)} episodes, {spread}, mean return {self.mean_return:.1f}"


def evaluate(
    agent: Any,
    env: Any,
    episodes: int = 10,
    *,
    seed: int | None = None,
    explore: bool = False,
    max_episode_steps: int | None = None,
) -> Evaluation:
    """Plays whole episodes without learning.

    Args:
        agent: anything with `act(observation, state)`, which returns `(action, state)`.
        env: a single Gymnasium env.
        episodes: how many to play.
        seed: seeds the first reset.
        explore: act as in training, in place of greedily in EVAL.
        max_episode_steps: cuts longer episodes short.
    """
    played = play(agent, env, episodes, seed, explore=explore, max_steps=max_episode_steps)
    returns, lengths = zip(*[(math.fsum(episode.rewards), len(episode.rewards)) for episode in played])
    return Evaluation(np.array(returns), np.array(lengths))
