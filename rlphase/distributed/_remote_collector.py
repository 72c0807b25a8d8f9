"""The learner's end of its actors, which `train` uses as it does a `Collector`."""

import time
import warnings
from collections.abc import Callable, Sequence

from rlphase._types import Env
from rlphase.acting._collector import Snapshot
from rlphase.acting._statistics import Episode
from rlphase.agents._clock import Clock
from rlphase.data._transitions import Transitions
from rlphase.distributed._packing import unpack
from rlphase.distributed._requests import Arrival, Rounds, Streams
from rlphase.runs._means import Total

_SECONDS_BETWEEN_LOOKS = 0.1


class Reports:
    """What has come with the transitions since the last `drain`."""

    def __init__(self) -> None:
        self.info_keys: Sequence[str] = ()
        self.episodes: list[Episode] = []
        self.totals: list[Total] = []

    def drain(self) -> tuple[list[Episode], list[Total]]:
        drained, self.episodes, self.totals = (self.episodes, self.totals), [], []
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
    """Gives the actors' transitions, exactly as many as are asked for or fewer.

    Args:
        begin: starts the actors on new episodes.
    """

    def __init__(
        self, env: Env, clock: Clock, begin: Callable[["RemoteCollector"], Streams | Rounds]
    ) -> None:
        self.env, self.steps, self.statistics = env, 0, Reports()
        self._clock, self._begin = clock, begin
        self._source: Streams | Rounds | None = None
        self._delivery: _Delivery | None = None
        self._counted_until: float | None = None

    def collect(self, count: int, stop: Callable[[], bool]) -> Transitions | None:
        """None if `stop()` is true before there is any."""
        try:
            pieces = self._gather(count, stop)
        except BaseException:
            self.break_off()  # A message may be half taken.
            raise
        if not pieces:
            return None
        transitions = Transitions.join(pieces)
        self.steps += transitions.size
        return transitions

    def _gather(self, count: int, stop: Callable[[], bool]) -> list[Transitions]:
        source = self._source = self._source or self._begin(self)
        began, waited, pieces = time.monotonic(), 0.0, []
        while not self._has_rows(source, 0):
            since = time.monotonic()
            has_rows = self._has_rows(source, _SECONDS_BETWEEN_LOOKS)
            waited += time.monotonic() - since
            if has_rows or stop():
                break
        while self._delivery is not None:
            pieces.append(self._delivery.take(count, self._clock.updates, self.statistics))
            count -= pieces[-1].size
            if not self._delivery.left:
                self._delivery = None
            if not count or isinstance(source, Rounds) or not self._has_rows(source, 0):
                break
        since, self._counted_until = self._counted_until or began, time.monotonic()
        self.statistics.totals.append(("learner/waiting", max(self._counted_until - since, 1e-9), waited))
        return pieces

    def _has_rows(self, source: Streams | Rounds, seconds: float) -> bool:
        if self._delivery is None and (arrival := source.receive(seconds)) is not None:
            self._delivery = _Delivery(arrival)
        return self._delivery is not None

    def leftovers(self) -> None:
        """An actor's error takes its unsent steps with it."""

    def break_off(self) -> None:
        """Drops what is on its way. The actors start new episodes when they are next asked."""
        self._source = self._delivery = None

    def leave(self) -> None:
        self._counted_until = None

    def take_back(self) -> bool:
        """Nothing else can step the actors' envs."""
        return False

    def snapshot(self) -> Snapshot:
        return {"lost": "the episodes of actors cannot be played again"}

    def resume(self, snapshot: Snapshot) -> None:
        lost = snapshot.get("lost", "it was saved with a single env, and these are actors")
        warnings.warn(f"The agent is restored exactly, but its episodes start afresh: {lost}.", stacklevel=2)
