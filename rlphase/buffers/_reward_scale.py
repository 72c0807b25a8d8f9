"""A scale for rewards, so that their unit does not matter, nor does a stray one."""

import bisect
import math

import numpy as np

from rlphase._storage import _format
from rlphase.envs._transitions import Transitions
from rlphase.inputs._moments import Moments

_LARGEST_KEPT = 32
"""The median size of so many of the largest rewards is that of a large reward. So what has come 17 times is usual."""
_MOST_IN_SCALE = 100.0
"""In large rewards: the most that one reward adds to the returns which set the scale."""
_MOST_LEARNED = 1000.0
"""In large rewards: the most that an agent learns from."""


class ReturnMoments(Moments):
    """The moments of the returns, with what it takes to tell an outlier among the rewards.

    Attributes:
        largest: the sizes of the largest rewards so far, in ascending order. Zeros are left out.
        peak: the size of the largest reward that the moments hold.
    """

    def __init__(self) -> None:
        super().__init__(())
        self.largest: list[float] = []
        self.peak = 0.0

    @property
    def large_reward(self) -> float:
        return self.largest[(len(self.largest) - 1) // 2] if self.largest else math.inf

    @property
    def usual_size(self) -> float:
        """A reward of at most this size is not among the largest."""
        return self.largest[0] if len(self.largest) == _LARGEST_KEPT else 0.0

    def forget_returns(self) -> None:
        super().load(Moments(()).snapshot())
        self.peak = 0.0

    def snapshot(self) -> _format.ReturnMoments:
        return {**super().snapshot(), "largest": list(self.largest), "peak": self.peak}

    def load(self, snapshot: _format.ReturnMoments) -> None:  # type: ignore[override]
        super().load(snapshot)
        self.largest = sorted(snapshot["largest"])[-_LARGEST_KEPT:]
        self.peak = snapshot["peak"]


class RewardScale:
    """The running standard deviation of the discounted return, which is summed backwards from each step.

    A reward that dwarfs all but a few others is cut down, until its like has come often enough to be part of the task.

    Attributes:
        moments: those of the returns so far.
        returns: for each env, the discounted sum of the rewards of its present episode.
    """

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self.moments = ReturnMoments()
        self.returns: dict[int, float] = {}

    def add(self, steps: Transitions) -> None:
        returns: list[float] = []
        # This loop runs for every step of every env, so it keeps to local names.
        latest = self.returns
        discount = self._discount
        usual_size = self.moments.usual_size
        for env_id, first, reward in zip(steps.env_ids.tolist(), steps.first.tolist(), steps.rewards.tolist()):
            if abs(reward) > usual_size:
                reward = self._take_large(reward, returns)
                usual_size = self.moments.usual_size
            latest[env_id] = total = reward if first else reward + discount * latest.get(env_id, 0.0)
            returns.append(total)
        self.moments.add(np.array(returns))

    def _take_large(self, reward: float, returns: list[float]) -> float:
        """Notes one of the largest rewards so far, and gives what it adds to a return. It may clear `returns`."""
        moments = self.moments
        bisect.insort(moments.largest, abs(reward))
        del moments.largest[:-_LARGEST_KEPT]
        if moments.peak > _MOST_LEARNED * moments.large_reward:
            # An outlier came before there was anything to compare it with.
            moments.forget_returns()
            self.returns.clear()
            returns.clear()
        size = min(abs(reward), _MOST_IN_SCALE * moments.large_reward)
        moments.peak = max(moments.peak, size)
        return math.copysign(size, reward)

    def skip(self, steps: Transitions) -> None:
        """Takes note of steps that are not learned from: an episode may start in them."""
        for env_id in steps.env_ids[steps.first].tolist():
            self.returns.pop(env_id, None)

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        limit = np.float64(_MOST_LEARNED * self.moments.large_reward)
        limited = np.clip(rewards, -limit, limit).astype(rewards.dtype)
        # Returns that do not vary give no scale, and dividing by their deviation would blow the rewards up.
        deviation = max(float(self.moments.deviation), 0.01 * abs(float(self.moments.mean)))
        return (limited / (deviation or 1.0)).astype(np.float32)
