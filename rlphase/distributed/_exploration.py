"""Gives each off-policy actor its own rate of exploration (Horgan et al., 2018)."""

from typing import NamedTuple

import numpy as np

from rlphase.acting._bounded_policies import DeterministicPolicy
from rlphase.acting._policy import EpsilonGreedy, Policy
from rlphase.schedules import Rate, value_at

_WIDEST = 2.0


class Exploration(NamedTuple):
    """How one actor explores.

    Attributes:
        boldness: above 1, it explores more than the agent is set to, and below 1 less.
        rate: the user's own choice, in place of that.
    """

    boldness: float = 1.0
    rate: Rate | None = None

    def impose_on(self, policy: Policy) -> None:
        """Wraps a method of this one object, since the policy may be of any class."""
        own_share, own_noise = policy.random_share, policy.noise

        def noise(generator: np.random.Generator, rows: int, steps: int) -> np.ndarray | None:
            drawn = own_noise(generator, rows, steps)
            assert drawn is not None
            if self.rate is None:
                return drawn * np.float32(self.boldness)
            return generator.standard_normal(drawn.shape, np.float32) * np.float32(value_at(self.rate, steps))

        def random_share(steps: int) -> float:
            if self.rate is None:
                return own_share(steps) ** (1 / self.boldness)
            is_warming_up = not isinstance(policy, EpsilonGreedy) and own_share(steps) == 1
            return 1.0 if is_warming_up else float(value_at(self.rate, steps))

        if isinstance(policy, DeterministicPolicy):
            vars(policy)["noise"] = noise
        else:
            vars(policy)["random_share"] = random_share


def spread(count: int) -> list[Exploration]:
    """Around the agent's own setting, so that its schedule still holds. The first actor is the boldest."""
    if count == 1:
        return [Exploration()]
    return [Exploration(boldness) for boldness in np.geomspace(_WIDEST, 1 / _WIDEST, count).tolist()]
