"""The state that follows a termination, in adversarial imitation (Kostrikov et al., 2019)."""

import math
from collections.abc import Callable

from rlphase._storage import _format

_NEWEST_SHARE = 0.1
"""Of the learner's termination rate. One round holds too few terminations to measure it."""


class AbsorbingState:
    """No real step resembles it, so its best logit is known without learning: the log ratio of termination rates.

    Args:
        rarest: added to both rates, so that their ratio stays finite.
    """

    def __init__(self, rarest: float) -> None:
        self._rarest, self.logit = rarest, 0.0
        self._learner_rate: float | None = None

    def judge(self, expert_rates: tuple[float, float], newest_rate: float, usual_logit: Callable[[], float]) -> None:
        """Sets the logit.

        Args:
            expert_rates: the least and the most that the share of the expert's steps which terminate can be.
            newest_rate: that share of the learner's latest steps.
            usual_logit: gives the mean logit of those steps. An ending that is worth as much is neither sought nor
                avoided, so it stands in as far as the expert's endings are unknown.
        """
        earlier = newest_rate if self._learner_rate is None else self._learner_rate
        own = self._learner_rate = earlier + _NEWEST_SHARE * (newest_rate - earlier)
        least, most = expert_rates
        nearest = min(max(own, least), most)
        self.logit = math.log((nearest + self._rarest) / (own + self._rarest))
        if least < most:
            self.logit += (1 - least / most) * usual_logit()

    def snapshot(self) -> _format.AbsorbingState:
        return {"termination_rate": self._learner_rate, "logit": self.logit}

    def load(self, snapshot: _format.AbsorbingState) -> None:
        self._learner_rate, self.logit = snapshot["termination_rate"], snapshot["logit"]
