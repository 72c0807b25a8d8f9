"""When the learner asks its actors for steps: all the time if it is off-policy, and else in rounds."""

import collections
import math

from rlphase.buffers._buffer import Buffer
from rlphase.core._clock import Clock
from rlphase.distributed._team import Arrival, Team

_MESSAGES_AHEAD = 2
"""For each actor: one for the learner to take, and one to work on meanwhile."""
_LONGEST_MESSAGE = 1.0
"""Seconds, so that the steps of a slow env arrive too."""


class Streams:
    """Each actor works ahead, but only by a few messages, and is asked for another as one is taken."""

    is_ahead = True

    def __init__(self, team: Team, clock: Clock, size: int, weights_every: int) -> None:
        self._team, self._clock, self._size, self._weights_every = team, clock, size, weights_every
        self._answered: collections.deque[int] = collections.deque()
        self._published_at = clock.steps
        for index in [*range(team.count)] * _MESSAGES_AHEAD:
            team.ask(index, size, _LONGEST_MESSAGE)

    def receive(self, seconds: float) -> Arrival | None:
        """The next message, if one comes in time. All that have one get their turn before any gets a second."""
        team = self._team
        if not self._answered:
            self._answered.extend(team.answered(range(team.count), seconds))
        if not self._answered:
            return None
        index = self._answered.popleft()
        if (arrival := team.take(index)) is None:
            return None
        if self._clock.steps - self._published_at >= self._weights_every:
            team.publish()
            self._published_at = self._clock.steps
        team.ask(index, self._size, _LONGEST_MESSAGE)
        return arrival


class Rounds:
    """The actors share out what the round still lacks, and their messages are taken in a fixed order."""

    is_ahead = False

    def __init__(self, team: Team, buffer: Buffer, envs_each: int) -> None:
        self._team, self._buffer, self._envs_each = team, buffer, envs_each
        self._awaited: collections.deque[int] = collections.deque()
        self._first = 0
        """The actor whose turn it is to take one step more than an even share."""

    def receive(self, seconds: float) -> Arrival | None:
        """The next message, if it comes in time. The buffer must have got all earlier ones."""
        if not self._awaited:
            self._share_out(self._buffer.steps_until_due)
        if not self._team.answered([self._awaited[0]], seconds, needs_all=True):
            return None
        if (arrival := self._team.take(self._awaited[0])) is not None:
            self._awaited.popleft()
        return arrival

    def _share_out(self, lacking: int) -> None:
        """In whole steps of a vector env, none of which goes beyond its share. What resets leave open comes next."""
        team, envs = self._team, self._envs_each
        each, extra = divmod(math.ceil(lacking / envs), team.count)
        team.publish()
        for turn in range(team.count if each else extra):
            index = (self._first + turn) % team.count
            vector_steps = each + (turn < extra)
            team.ask(index, (vector_steps - 1) * envs + 1, math.inf)
            self._awaited.append(index)
        self._first = (self._first + extra) % team.count
