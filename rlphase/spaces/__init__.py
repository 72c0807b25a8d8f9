"""Translates between Gymnasium's spaces and the arrays that agents work on."""

from rlphase.spaces._actions import Actions as Actions
from rlphase.spaces._members import Leaves as Leaves
from rlphase.spaces._members import describe as describe
from rlphase.spaces._members import refuse_old_gym as refuse_old_gym
from rlphase.spaces._observations import MASK as MASK
from rlphase.spaces._observations import Observations as Observations

__all__: list[str] = []
