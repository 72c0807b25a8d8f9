"""Scoring a policy."""

import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._types import Env, Row
from rlphase.acting._playing import play


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The return and the length of each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    success_rate: float | None = None
    """The share of episodes whose last `info["is_success"]` is true; None if the env never says."""

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def __str__(self) -> str:
        spread = f"from {self.returns.min():.1f} to {self.returns.max():.1f}"
        return f"{len(self.returns)} episodes, {spread}, mean return {self.mean_return:.1f}"


def metrics_of(result: Evaluation) -> Row:
    row = {"eval/return": result.mean_return, "eval/length": float(result.lengths.mean())}
    return row if result.success_rate is None else row | {"eval/success": result.success_rate}


def evaluate(
    agent: Any,
    env: Env,
    episodes: int = 10,
    *,
    seed: int | None = None,
    explore: bool = False,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str | None = None,
) -> Evaluation:
    """Plays whole episodes without learning.

    Args:
        agent: anything with `act(observation, state)`, which returns `(action, state)`.
        env: a Gymnasium env, or a vector env, among whose envs the episodes are shared out beforehand.
        episodes: how many to play.
        seed: seeds the first reset.
        explore: act as in training, in place of greedily in EVAL.
        max_episode_steps: cuts longer episodes short.
        autoreset_mode: that of a vector env which does not state it.
    """
    played = play(
        agent, env, episodes, seed, explore=explore, max_steps=max_episode_steps, autoreset_mode=autoreset_mode
    )
    returns, lengths, successes = zip(*[(math.fsum(each.rewards), len(each.rewards), each.success) for each in played])
    stated = any(success is not None for success in successes)
    return Evaluation(np.array(returns), np.array(lengths), sum(map(bool, successes)) / episodes if stated else None)
