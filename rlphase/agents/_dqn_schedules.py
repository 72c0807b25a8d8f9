"""How long DQN explores and how its learning rate falls, unless the user says."""

import math
from typing import NamedTuple

from gymnasium import spaces

from rlphase.schedules import Linear
from rlphase.spaces import Observations
from rlphase.spaces._members import discrete_ranges

_SHORTEST_EXPLORATION, _LONGEST_EXPLORATION = 5000, 50_000
_STEPS_PER_STATE_AND_ACTION = 15


class Schedules(NamedTuple):
    epsilon: Linear
    learning_rate: Linear
    """Fast at first. Later, large steps would keep flipping the choice between actions of nearly equal value."""


FOR_IMAGES = Schedules(Linear(1.0, 0.01, 20_000), Linear(4e-4, 1e-4, 200_000))


def default_schedules(observations: Observations, actions: int) -> Schedules:
    """Nothing carries over from one discrete state to another, so each action has to be tried in each of them."""
    steps = _STEPS_PER_STATE_AND_ACTION * _count_states(observations) * actions
    steps = min(max(steps, _SHORTEST_EXPLORATION), _LONGEST_EXPLORATION)
    return Schedules(Linear(1.0, 0.05, steps), Linear(3e-3, 1e-4, max(50_000, 3 * steps)))


def _count_states(observations: Observations) -> int:
    """0 unless the observations are all choices."""
    if not all(isinstance(space, spaces.Discrete | spaces.MultiDiscrete) for space in observations.spaces):
        return 0
    return math.prod(size for space in observations.spaces for size in discrete_ranges(space)[1].ravel().tolist())
