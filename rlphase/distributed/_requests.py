"""When the learner asks its actors for steps, and with which weights."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rlphase.agents._clock import Clock
from rlphase.data._buffer import Buffer
from rlphase.distributed._blueprint import Acting
from rlphase.distributed._processes import Died, Future, Processes
from rlphase.distributed._runner import Message, Request, Setup

LOST = "Only the steps that it had not sent are lost."
_MESSAGES_AHEAD = 2
"""For each actor: one for the learner to take, and one to work on meanwhile."""
_LONGEST_MESSAGE = 1.0
"""Seconds, so that the steps of a slow env arrive too."""


class Arrival(NamedTuple):
    """A message, and the learner's updates when it gave the weights for it."""

    message: Message
    updates: int


class _Asked(NamedTuple):
    future: Future
    request: Request
    updates: int


class Team:
    """The actors of one agent, with the messages that each has been asked for.

    Args:
        setup: gives the start of a new actor in a place.
        info_keys: gives the entries of `info` to report.
    """

    def __init__(
        self,
        processes: Processes,
        count: int,
        acting: Acting,
        clock: Clock,
        setup: Callable[[int], Setup],
        info_keys: Callable[[], Sequence[str]],
    ) -> None:
        self._processes, self._acting, self._clock, self._setup = processes, acting, clock, setup
        self.count, self._info_keys, self._new = count, info_keys, set(range(count))
        self._asked: list[collections.deque[_Asked]] = [collections.deque() for _ in range(count)]
        self._weights, self._version, self._updates = acting.read(), 0, clock.updates
        self._shared, self._behavior = processes.share(self._weights), acting.behavior()

    def publish(self) -> None:
        """From now on, requests come with the learner's present weights."""
        weights, self._updates = self._acting.read(), self._clock.updates
        if not weights.equals(self._weights):
            self._weights, self._shared, self._version = weights, self._processes.share(weights), self._version + 1

    def ask(self, index: int, size: int, seconds: float) -> None:
        request = Request(self._version, self._clock.steps, size, seconds, self._info_keys())
        setup = None
        if index in self._new:
            self._new.remove(index)
            # The behavior is known for the first weights alone.
            setup = self._setup(index)._replace(behavior=None if self._version else self._behavior)
        future = self._processes.call(index, "collect", request, self._shared, setup)
        self._asked[index].append(_Asked(future, request, self._updates))

    def answered(self, indices: Sequence[int], seconds: float, *, needs_all: bool = False) -> list[int]:
        """Those of the actors whose next message is there, after waiting at most so long for one."""
        places = {self._asked[index][0].future: index for index in indices}
        return [places[future] for future in self._processes.finished(list(places), seconds, needs_all=needs_all)]

    def take(self, index: int) -> Arrival | None:
        """An actor's next message. If that is lost, so are its later ones, and a replacement is asked for them."""
        try:
            message = self._processes.result(self._asked[index][0].future)
        except Died as death:
            self._processes.replace_dead(index, death, LOST)
            self._new.add(index)
            unanswered, self._asked[index] = self._asked[index], collections.deque()
            for asked in unanswered:
                self.ask(index, asked.request.size, asked.request.seconds)
            return None
        self._processes.note_work(index)
        return Arrival(message, self._asked[index].popleft().updates)


class Streams:
    """Off-policy: each actor works ahead, but only by a few messages, and is asked for another as one is taken."""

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
        if not self._answered or (arrival := team.take(index := self._answered.popleft())) is None:
            return None
        if self._clock.steps - self._published_at >= self._weights_every:
            team.publish()
            self._published_at = self._clock.steps
        team.ask(index, self._size, _LONGEST_MESSAGE)
        return arrival


class Rounds:
    """On-policy: the actors share out what the round still lacks, and their messages are taken in a fixed order."""

    def __init__(self, team: Team, buffer: Buffer, envs: int) -> None:
        self._team, self._buffer, self._envs = team, buffer, envs
        self._awaited: collections.deque[int] = collections.deque()
        self._next = 0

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
        team, envs = self._team, self._envs
        each, extra = divmod(-(-lacking // envs), team.count)
        team.publish()
        for turn in range(team.count if each else extra):
            index, steps = (self._next + turn) % team.count, each + (turn < extra)
            team.ask(index, (steps - 1) * envs + 1, math.inf)
            self._awaited.append(index)
        self._next = (self._next + extra) % team.count
