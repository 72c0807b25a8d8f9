"""Where training stands in its env, from one call of `train` to the next."""

from collections.abc import Callable

import numpy as np

from rlphase._compiled import map_tensors
from rlphase._types import Env
from rlphase.acting._collector import Snapshot
from rlphase.core._sources import Feeder


class Position:
    """Keeps the collector that was last used, or the episode that a checkpoint was saved in."""

    def __init__(self) -> None:
        self._collector: Feeder | None = None
        self._autoreset_mode: object = None
        self._saved: Snapshot | None = None

    def collector(self, env: Env, autoreset_mode: object, make: Callable[[], Feeder]) -> Feeder:
        """One that goes on where the last call or a checkpoint left off, if it can."""
        if self._collector is None or self._collector.env is not env or autoreset_mode != self._autoreset_mode:
            collector, saved = make(), self._saved
            self.load(None)
            if saved is not None:
                collector.resume(saved)
            self._collector, self._autoreset_mode = collector, autoreset_mode
        return self._collector

    def snapshot(self) -> Snapshot | None:
        return self._saved if self._collector is None else self._collector.snapshot()

    def load(self, snapshot: Snapshot | None) -> None:
        if self._collector is not None:
            self._collector.take_back()
            self._collector.break_off()
        self._collector = None
        self._saved = map_tensors(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, snapshot)
