"""The learner's end of its actors, which `train` uses as it does a `Collector`."""

import time
import warnings
from collections.abc import Callable, Sequence

from rlphase._metrics import Total
from rlphase._types import Env
from rlphase.acting._collector import Snapshot
from rlphase.acting._episodes import Episode
from rlphase.core._clock import Clock
from rlphase.distributed._pacing import Rounds, Streams
from rlphase.distributed._packing import unpack
from rlphase.distributed._team import Arrival
from rlphase.envs._transitions import Transitions

_SECONDS_BETWEEN_LOOKS = 0.1


class Reports:
    """What has come with the transitions since the last `drain`."""

    def __init__(self) -> None:
        self.info_keys: Sequence[str] = ()
        self.episodes: list[Episode] = []
        self.totals: list[Total] = []

    def drain(self) -> tuple[list[Episode], list[Total]]:
        drained = self.episodes, self.totals
        self.episodes, self.totals = [], []
        return drained


class _Delivery:
    """A message that is handed out piece by piece, so that updates and log points fall where they do with an env."""

    def __init__(self, arrival: Arrival) -> None:
        message, self._updates = arrival
        self._transitions, self._episodes, self._totals = unpack(message.transitions), message.episodes, message.totals
        self.left = self._transitions.size

    def take(self, most: int, updates: int, reports: Reports) -> Transitions:
        size, count = self._transitions.size, min(most, self.left)
        start, share = size - self.left, count / size
        self.left -= count
        reports.episodes += [episode for end, episode in self._episodes if start < end <= start + count]
        reports.totals += [(name, share * values, share * total) for name, values, total in self._totals]
        reports.totals.append(("actors/weights_age", count, count * (updates - self._updates)))
        return self._transitions.take(slice(start, start + count))


class RemoteCollector:
    """Gives the actors' transitions, never more than are asked for.

    Args:
        begin: starts the actors on new episodes for this collector.
    """

    def __init__(self, env: Env, clock: Clock, begin: Callable[["RemoteCollector"], Streams | Rounds]) -> None:
        self.env, self.steps, self.statistics = env, 0, Reports()
        self._clock, self._begin = clock, begin
        self._source: Streams | Rounds | None = None
        self._delivery: _Delivery | None = None
        self._timed_until: float | None = None

    def collect(self, count: int, stop: Callable[[], bool]) -> Transitions | None:
        """Waits for one transition, and gives what is there. None if `stop()` is true before that."""
        try:
            self._source = self._source or self._begin(self)
            self._wait(self._source, stop)
            pieces = self._take(self._source, count)
        except BaseException:
            self.break_off()  # A message may be half taken.
            raise
        if not pieces:
            return None
        transitions = Transitions.join(pieces)
        self.steps += transitions.size
        return transitions

    def _wait(self, source: Streams | Rounds, stop: Callable[[], bool]) -> None:
        has_steps = self._delivery is not None or self._receive(source, 0)
        self._note_time(waited=False)
        if has_steps:
            return
        while not self._receive(source, _SECONDS_BETWEEN_LOOKS) and not stop():
            pass
        self._note_time(waited=True)

    def _receive(self, source: Streams | Rounds, seconds: float) -> bool:
        if (arrival := source.receive(seconds)) is not None:
            self._delivery = _Delivery(arrival)
        return arrival is not None

    def _take(self, source: Streams | Rounds, count: int) -> list[Transitions]:
        pieces = []
        while count and self._delivery is not None:
            pieces.append(self._delivery.take(count, self._clock.updates, self.statistics))
            count -= pieces[-1].size
            if not self._delivery.left:
                self._delivery = None
                if count and source.is_ahead:
                    self._receive(source, 0)
        return pieces

    def _note_time(self, *, waited: bool) -> None:
        """Reports how the learner has spent the time since the last call."""
        since, self._timed_until = self._timed_until, time.monotonic()
        seconds = 1e-9 + (0.0 if since is None else self._timed_until - since)
        self.statistics.totals.append(("learner/waiting", seconds, seconds * waited))

    def leftovers(self) -> None:
        """An actor's error takes its unsent steps with it."""

    def break_off(self) -> None:
        """Drops what is on its way. The actors start new episodes when they are next asked."""
        self._source = self._delivery = None

    def leave(self) -> None:
        """The time of callbacks and evaluations counts neither as work nor as waiting."""
        self._note_time(waited=False)
        self._timed_until = None

    def take_back(self) -> bool:
        """Nothing else can step the actors' envs."""
        return False

    def snapshot(self) -> Snapshot:
        return {"lost": "the episodes of actors cannot be played again"}

    def resume(self, snapshot: Snapshot) -> None:
        lost = snapshot.get("lost", "it was saved with a single env, and these are actors")
        warnings.warn(f"The agent is restored exactly, but its episodes start afresh: {lost}.", stacklevel=2)
