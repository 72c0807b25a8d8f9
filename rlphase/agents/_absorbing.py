"""The state that follows a termination, in adversarial imitation (Kostrikov et al., 2019)."""

import math

from rlphase import _stored
from rlphase.data._expert import Expert

_RAREST_TERMINATION = 1e-4
"""Added to both termination rates, so that their ratio stays finite."""
_NEWEST_SHARE = 0.1
"""Of the learner's termination rate. One round holds too few terminations to measure it."""


class AbsorbingState:
    """No real step resembles it, so its best logit is known without learning: the log ratio of termination rates.

    Attributes:
        step_limit: the env's, which tells the expert's time-outs from its terminations.
    """

    def __init__(self, expert: Expert) -> None:
        self._expert, self.logit = expert, 0.0
        self.step_limit: int | None = None
        self._expert_rates: dict[int | None, float] = {}
        self._learner_rate: float | None = None

    def judge(self, newest_rate: float) -> None:
        """Takes in the share of the learner's latest steps that terminate."""
        if self.step_limit not in self._expert_rates:
            self._expert_rates[self.step_limit] = self._expert.termination_rate(self.step_limit)
        earlier = newest_rate if self._learner_rate is None else self._learner_rate
        self._learner_rate = earlier + _NEWEST_SHARE * (newest_rate - earlier)
        expert, own = (rate + _RAREST_TERMINATION for rate in (self._expert_rates[self.step_limit], self._learner_rate))
        self.logit = math.log(expert / own)

    def snapshot(self) -> _stored.AbsorbingState:
        return {"termination_rate": self._learner_rate, "logit": self.logit}

    def load(self, snapshot: _stored.AbsorbingState) -> None:
        self._learner_rate, self.logit = snapshot["termination_rate"], snapshot["logit"]
