"""The learner's view of its actors: what each has been asked for, and with which weights."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlphase.core._clock import Clock
from rlphase.core._loop import Reporter
from rlphase.distributed._acting import Acting
from rlphase.distributed._processes import Died, Future, Processes
from rlphase.distributed._runner import Job, Message, Request, Start

LOST = "Only the steps that it had not sent are lost."


class Arrival(NamedTuple):
    """A message, and the learner's updates when it gave the weights for it."""

    message: Message
    updates: int


class _Asked(NamedTuple):
    future: Future
    request: Request
    updates: int


class Team:
    """The actors of one agent. They start on new episodes.

    Args:
        jobs: one for each process.
        acting: the learner's.
        reporter: says which entries of `info` are wanted.
        seed: the agent's.
    """

    def __init__(
        self, processes: Processes, jobs: Sequence[Job], acting: Acting, clock: Clock, reporter: Reporter, seed: int
    ) -> None:
        self._processes, self._jobs, self.count = processes, jobs, len(jobs)
        self._acting, self._clock, self._reporter = acting, clock, reporter
        # Not the agent's generators, whose course would then depend on the deaths of actors.
        self._seeds = np.random.default_rng([seed, clock.steps])
        self._asked: list[collections.deque[_Asked]] = [collections.deque() for _ in jobs]
        self._steps_taken, self._steps_under_way = clock.steps, 0
        """The first is what the clock will read once the messages taken so far are recorded."""
        self._version = 0
        self._starts: dict[int, Start] = {}
        """They go with the next requests."""
        self._start(range(self.count))

    def _start(self, indices: Sequence[int]) -> None:
        self.publish()
        behavior = self._acting.behavior()
        for index in indices:
            self._starts[index] = Start(self._jobs[index], int(self._seeds.integers(2**31)), behavior)

    def publish(self) -> None:
        """From now on, requests come with the learner's present weights."""
        self._weights = self._processes.share(self._acting.read())
        self._updates = self._clock.updates
        self._version += 1

    def ask(self, index: int, size: int, seconds: float) -> None:
        """For a message, which is explored as the schedules will stand when the learner gets to it."""
        steps = self._steps_taken + self._steps_under_way
        request = Request(self._version, steps, size, seconds, self._reporter.info_keys)
        future = self._processes.call(index, "collect", request, self._weights, self._starts.pop(index, None))
        self._asked[index].append(_Asked(future, request, self._updates))
        self._steps_under_way += size

    def answered(self, indices: Sequence[int], seconds: float, *, needs_all: bool = False) -> list[int]:
        """Those of the actors whose next message is there, after waiting at most so long for one."""
        places = {self._asked[index][0].future: index for index in indices}
        return [places[future] for future in self._processes.finished(list(places), seconds, needs_all=needs_all)]

    def take(self, index: int) -> Arrival | None:
        """An actor's next message, or None if the actor has died."""
        asked = self._asked[index][0]
        try:
            message = self._processes.result(asked.future)
        except Died as death:
            self._replace(index, death)
            return None
        self._processes.note_work(index)
        self._asked[index].popleft()
        self._steps_under_way -= asked.request.size
        self._steps_taken = max(self._steps_taken, self._clock.steps) + message.transitions.rest.size
        return Arrival(message, asked.updates)

    def _replace(self, index: int, death: Died) -> None:
        """Its later messages go too, even if they have arrived: they would continue steps that are lost."""
        self._processes.replace_dead(index, death, LOST)
        self._start([index])
        unanswered, self._asked[index] = self._asked[index], collections.deque()
        for _, request, _ in unanswered:
            self._steps_under_way -= request.size
            self.ask(index, request.size, request.seconds)
