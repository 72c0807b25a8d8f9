"""The learner's side of its actors.

`train` takes transitions from a `RemoteCollector`. That takes messages from a pacing, which decides when to ask which
actor for more. The pacing asks through `Requests`, which sends the weights along, and asks again if an actor dies.
"""

import collections
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rlphase._types import Env
from rlphase.acting._collector import Snapshot
from rlphase.acting._episodes import EpisodeLog
from rlphase.buffers._buffer import Buffer
from rlphase.core._clock import Clock
from rlphase.distributed._processes import Future, Processes
from rlphase.distributed._replicas import PolicySync
from rlphase.distributed._runner import ActorSettings, Message, Request, Start, unpack
from rlphase.envs._transitions import Transitions

_POLL_SECONDS = 0.1
_MESSAGES_AHEAD = 2
"""For each off-policy actor: one for the learner to take, and one to work on meanwhile."""
_MOST_SECONDS_PER_MESSAGE = 1.0
"""An off-policy actor then sends what it has, so that the steps of a slow env arrive too."""


class _Received:
    """A message, handed out piece by piece so that updates and log points fall where they would with a local env.

    Args:
        weights_updates: the learner's count of updates when it gave the weights that took these steps.

    Attributes:
        left: how many transitions are still to be handed out.
    """

    def __init__(self, message: Message, weights_updates: int) -> None:
        self._transitions = unpack(message.transitions)
        self._episodes = message.episodes
        self._metrics = message.metrics
        self._weights_updates = weights_updates
        self.left = self._transitions.size

    def take(self, most: int, updates: int, log: EpisodeLog) -> Transitions:
        """The next transitions. The episodes that end in them, and their share of the metrics, go into `log`."""
        count = min(most, self.left)
        start = self._transitions.size - self.left
        share = count / self._transitions.size
        self.left -= count
        log.episodes += [episode for end, episode in self._episodes if start < end <= start + count]
        log.metrics += [(name, share * weight, share * total) for name, weight, total in self._metrics]
        log.metrics.append(("actors/weights_age", count, count * (updates - self._weights_updates)))
        return self._transitions.take(slice(start, start + count))


class _Pending(NamedTuple):
    """A request whose message has not been taken yet."""

    future: Future
    request: Request
    weights_updates: int


class Requests:
    """Keeps track of what each actor has been asked for. Its first request to an actor starts new episodes there.

    Args:
        settings: one for each actor.
        policy: the learner's.
        clock: the learner's.
        log: says which entries of `info` are wanted.
        seed: the agent's.
    """

    def __init__(
        self,
        processes: Processes,
        settings: Sequence[ActorSettings],
        policy: PolicySync,
        clock: Clock,
        log: EpisodeLog,
        seed: int,
    ) -> None:
        self.actor_count = processes.count
        self._processes = processes
        self._settings = settings
        self._policy = policy
        self._clock = clock
        self._log = log
        # Not one of the agent's generators, whose draws would then depend on whether actors die.
        self._seeds = np.random.default_rng([seed, clock.steps])
        self._pending: list[collections.deque[_Pending]] = [collections.deque() for _ in settings]
        self._steps_pending = 0
        self._steps_received = clock.steps
        """What the clock will read once all the messages that have been taken are recorded."""
        self._weights_version = 0
        self._starts: dict[int, Start] = {}
        """By actor, what goes with its next request."""
        self._prepare_starts(range(self.actor_count))

    def _prepare_starts(self, actors: Iterable[int]) -> None:
        self.publish_weights()
        fingerprint = self._policy.fingerprint()
        for actor in actors:
            self._starts[actor] = Start(self._settings[actor], int(self._seeds.integers(2**31)), fingerprint)

    def publish_weights(self) -> None:
        """From now on, requests go out with the learner's present weights."""
        self._weights = self._processes.share(self._policy.read())
        self._weights_updates = self._clock.updates
        self._weights_version += 1

    def send(self, actor: int, size: int, seconds: float) -> None:
        """Asks for a message. The actor explores as the schedules will stand when the learner records it."""
        steps = self._steps_received + self._steps_pending
        request = Request(self._weights_version, steps, size, seconds, self._log.info_keys)
        future = self._processes.call(actor, "collect", request, self._weights, self._starts.pop(actor, None))
        self._pending[actor].append(_Pending(future, request, self._weights_updates))
        self._steps_pending += size

    def answered(self, actors: Iterable[int], seconds: float, *, needs_all: bool = False) -> list[int]:
        """Those of the actors whose next message is there, as `Processes.answered` gives them."""
        calls = {actor: self._pending[actor][0].future for actor in actors}
        return self._processes.answered(calls, seconds, needs_all=needs_all)

    def take(self, actor: int) -> _Received | None:
        """An actor's next message, or None if the actor has died."""
        pending = self._pending[actor][0]
        if (message := self._processes.result(actor, pending.future)) is None:
            self._send_again(actor)
            return None
        received = _Received(message, pending.weights_updates)
        self._pending[actor].popleft()
        self._steps_pending -= pending.request.size
        self._steps_received = max(self._steps_received, self._clock.steps) + received.left
        return received

    def _send_again(self, actor: int) -> None:
        """Gives a replacement all the dead actor's requests. Later answers to them would continue lost steps."""
        self._prepare_starts([actor])
        requests = [pending.request for pending in self._pending[actor]]
        self._pending[actor].clear()
        for request in requests:
            self._steps_pending -= request.size
            self.send(actor, request.size, request.seconds)


class OffPolicyPacing:
    """Keeps each actor a few messages ahead of the learner, by asking for another whenever it takes one.

    Args:
        size: the transitions of a message.
        weights_every: the steps between new weights.
    """

    works_ahead = True

    def __init__(self, requests: Requests, clock: Clock, size: int, weights_every: int) -> None:
        self._requests = requests
        self._clock = clock
        self._size = size
        self._weights_every = weights_every
        self._published_at = clock.steps
        self._answered: collections.deque[int] = collections.deque()
        for actor in [*range(requests.actor_count)] * _MESSAGES_AHEAD:
            requests.send(actor, size, _MOST_SECONDS_PER_MESSAGE)

    def receive(self, seconds: float) -> _Received | None:
        """The next message, if one comes in time. One is taken from each actor that has any, before a second is."""
        requests = self._requests
        if not self._answered:
            self._answered.extend(requests.answered(range(requests.actor_count), seconds))
        if not self._answered:
            return None
        actor = self._answered.popleft()
        if (received := requests.take(actor)) is None:
            return None
        if self._clock.steps - self._published_at >= self._weights_every:
            requests.publish_weights()
            self._published_at = self._clock.steps
        requests.send(actor, self._size, _MOST_SECONDS_PER_MESSAGE)
        return received


class OnPolicyPacing:
    """Splits what a rollout still lacks among the actors. It takes their messages in order, so a seed fixes the run."""

    works_ahead = False

    def __init__(self, requests: Requests, buffer: Buffer, envs_per_actor: int) -> None:
        self._requests = requests
        self._buffer = buffer
        self._envs_per_actor = envs_per_actor
        self._awaited: collections.deque[int] = collections.deque()
        self._first_actor = 0
        """Steps that do not split evenly go to the actors from this one on. It rotates, to be fair to all envs."""

    def receive(self, seconds: float) -> _Received | None:
        """The next message, if it comes in time. All earlier ones must be in the buffer by now."""
        if not self._awaited:
            self._request(self._buffer.steps_until_due)
        actor = self._awaited[0]
        if not self._requests.answered([actor], seconds, needs_all=True):
            return None
        if (received := self._requests.take(actor)) is not None:
            self._awaited.popleft()
        return received

    def _request(self, transitions: int) -> None:
        """Splits them in whole steps of the actors' vector envs. If resets leave some lacking, it is called again."""
        actors = self._requests.actor_count
        even_share, extra = divmod(math.ceil(transitions / self._envs_per_actor), actors)
        self._requests.publish_weights()
        for position in range(actors if even_share else extra):
            actor = (self._first_actor + position) % actors
            vector_steps = even_share + (position < extra)
            # The least size that takes so many steps. Asking for more could overshoot after a reset.
            self._requests.send(actor, (vector_steps - 1) * self._envs_per_actor + 1, math.inf)
            self._awaited.append(actor)
        self._first_actor = (self._first_actor + extra) % actors


Pacing: TypeAlias = OffPolicyPacing | OnPolicyPacing


class RemoteCollector:
    """A `Collector` for the actors' envs. It never gives more transitions than are asked for.

    Args:
        clock: the learner's.
        start_actors: starts the actors on new episodes for this collector.
    """

    def __init__(self, env: Env, clock: Clock, start_actors: Callable[["RemoteCollector"], Pacing]) -> None:
        self.env = env
        self.steps = 0
        self.statistics = EpisodeLog()
        self._clock = clock
        self._start_actors = start_actors
        self._pacing: Pacing | None = None
        self._received: _Received | None = None
        self._timed_until: float | None = None

    def collect(self, count: int, stop: Callable[[], bool]) -> Transitions | None:
        """Waits for a message, and gives up to `count` of the transitions that are there. None if `stop()` is first."""
        try:
            self._pacing = self._pacing or self._start_actors(self)
            self._wait_for_message(self._pacing, stop)
            pieces = self._take(self._pacing, count)
        except BaseException:
            self.break_off()  # A message may be half taken.
            raise
        if not pieces:
            return None
        transitions = Transitions.join(pieces)
        self.steps += transitions.size
        return transitions

    def _wait_for_message(self, pacing: Pacing, stop: Callable[[], bool]) -> None:
        self._received = self._received or pacing.receive(0)
        self._log_time(waited=False)
        if self._received is None:
            self._received = pacing.receive(_POLL_SECONDS)
            while self._received is None and not stop():
                self._received = pacing.receive(_POLL_SECONDS)
            self._log_time(waited=True)

    def _take(self, pacing: Pacing, count: int) -> list[Transitions]:
        pieces = []
        while count and self._received is not None:
            pieces.append(self._received.take(count, self._clock.updates, self.statistics))
            count -= pieces[-1].size
            if not self._received.left:
                self._received = pacing.receive(0) if count and pacing.works_ahead else None
        return pieces

    def _log_time(self, *, waited: bool) -> None:
        """Counts the time since the last call as the learner's waiting, or as its work."""
        now = time.monotonic()
        seconds = 1e-9 + (0.0 if self._timed_until is None else now - self._timed_until)
        self._timed_until = now
        self.statistics.metrics.append(("learner/waiting", seconds, seconds * waited))

    def leftovers(self) -> None:
        """There are none: after an error in an actor, the steps that it had not sent are lost."""

    def break_off(self) -> None:
        """Drops the messages that are on their way. The actors start new episodes when they are next asked."""
        self._pacing = None
        self._received = None

    def leave(self) -> None:
        """Stops the timing, so that callbacks and evaluations count neither as work nor as waiting."""
        self._log_time(waited=False)
        self._timed_until = None

    def take_back(self) -> bool:
        """Always False, since no other code can have stepped the actors' envs."""
        return False

    def snapshot(self) -> Snapshot:
        return {"lost": "the episodes of actors cannot be played again"}

    def resume(self, snapshot: Snapshot) -> None:
        lost = snapshot.get("lost", "it was saved with a single env, and these are actors")
        warnings.warn(f"The agent is restored exactly, but its episodes start afresh: {lost}.", stacklevel=2)
