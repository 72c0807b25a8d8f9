"""Gives each off-policy actor its own rate of exploration (Horgan et al., 2018)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlphase.acting._policies import DeterministicPolicy, EpsilonGreedy, Policy
from rlphase.schedules import Rate, value_at

_LARGEST_SCALE = 2.0


class Exploration(NamedTuple):
    """How one actor explores.

    Attributes:
        scale: above 1, it explores more than the agent is set to, and below 1 less.
        rate: the user's own choice, in place of that.
    """

    scale: float = 1.0
    rate: Rate | None = None


def explorations(count: int, rates: Sequence[Rate] | None, *, on_policy: bool) -> list[Exploration]:
    """By default they lie around the agent's own setting, so that its schedule still holds."""
    if rates is not None and on_policy:
        raise ValueError(
            "An on-policy agent learns only from the actions of its own policy, so its actors cannot explore in "
            "other ways. Leave out exploration=."
        )
    if rates is not None:
        return [Exploration(rate=rate) for rate in rates]
    if on_policy or count == 1:
        return [Exploration()] * count
    return [Exploration(scale) for scale in np.geomspace(_LARGEST_SCALE, 1 / _LARGEST_SCALE, count).tolist()]


class ExploringPolicy:
    """Stands in for a policy of any class, and changes only how much it explores."""

    def __init__(self, policy: Policy, exploration: Exploration) -> None:
        self._policy = policy
        self._scale, self._rate = exploration
        self._explores_by_noise = isinstance(policy, DeterministicPolicy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def random_share(self, steps: int) -> float:
        share = self._policy.random_share(steps)
        is_warming_up = share == 1 and not isinstance(self._policy, EpsilonGreedy)
        if is_warming_up or self._explores_by_noise:
            return share
        return share ** (1 / self._scale) if self._rate is None else float(value_at(self._rate, steps))

    def noise(self, generator: np.random.Generator, rows: int, steps: int) -> np.ndarray | None:
        noise = self._policy.noise(generator, rows, steps)
        if noise is None or not self._explores_by_noise:
            return noise
        if self._rate is None:
            return noise * np.float32(self._scale)
        return generator.standard_normal(noise.shape, np.float32) * np.float32(value_at(self._rate, steps))
