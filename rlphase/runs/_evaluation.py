"""Scores a policy on whole episodes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._habits import answering_habits
from rlphase._types import Env, Row
from rlphase.acting._playing import Played, play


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
        success = "" if self.success_rate is None else f"success rate {self.success_rate:.1%}, "
        return f"{len(self.returns)} episodes, {spread}, {success}mean return {self.mean_return:.1f}"


def metrics_of(result: Evaluation) -> Row:
    """What a run logs of an evaluation."""
    row = {"eval/return": result.mean_return, "eval/length": float(result.lengths.mean())}
    return row if result.success_rate is None else row | {"eval/success": result.success_rate}


@answering_habits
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
        agent: anything with `act(observation, state)`, which returns `(action, state)`; or a function from an
            observation to an action. Either is given the env's mask if it has a parameter `action_mask`.
        env: a Gymnasium env, or a vector env, among whose envs the episodes are shared out beforehand.
        episodes: how many to play.
        seed: seeds the first reset.
        explore: act as in training, in place of greedily in EVAL.
        max_episode_steps: cuts longer episodes short.
        autoreset_mode: that of a vector env which does not state it.
    """
    return scored(
        play(agent, env, episodes, seed, explore=explore, max_steps=max_episode_steps, autoreset_mode=autoreset_mode)
    )


def scored(episodes: Iterable[Played]) -> Evaluation:
    """The evaluation of the episodes that `play` yields."""
    returns = []
    lengths = []
    successes = []
    for played in episodes:
        returns.append(played.total)
        lengths.append(len(played.rewards))
        successes.append(played.success)
    is_stated = any(success is not None for success in successes)
    success_rate = successes.count(True) / len(successes) if is_stated else None
    return Evaluation(np.array(returns), np.array(lengths), success_rate)
