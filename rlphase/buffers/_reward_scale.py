"""A scale for rewards, so that their unit does not matter."""

import numpy as np

from rlphase.envs._transitions import Transitions
from rlphase.inputs._normalizer import Moments


class RewardScale:
    """The running standard deviation of the discounted return, which is summed backwards from each step.

    Attributes:
        moments: those of the returns so far.
        returns: for each env, the discounted sum of the rewards of its present episode.
    """

    def __init__(self, discount: float) -> None:
        self._discount = discount
        self.moments = Moments(())
        self.returns: dict[int, float] = {}

    def add(self, steps: Transitions) -> None:
        returns = []
        for env_id, first, reward in zip(steps.env_ids.tolist(), steps.first.tolist(), steps.rewards.tolist()):
            earlier = 0.0 if first else self.returns.get(env_id, 0.0)
            self.returns[env_id] = total = reward + self._discount * earlier
            returns.append(total)
        self.moments.add(np.array(returns))

    def skip(self, steps: Transitions) -> None:
        """Takes note of steps that are not learned from: an episode may start in them."""
        for env_id in steps.env_ids[steps.first].tolist():
            self.returns.pop(env_id, None)

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        # Returns that do not vary give no scale, and dividing by their deviation would blow the rewards up.
        deviation = max(float(self.moments.deviation), 0.01 * abs(float(self.moments.mean)))
        return (rewards / (deviation or 1.0)).astype(np.float32)
