"""How far an agent has come."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from rlphase._storage import _format
from rlphase.schedules import Rate, value_at


class Clock:
    """An agent's counts. Its methods work inside `train_step`, where they follow the counts without a new trace.

    Attributes:
        steps: the transitions recorded.
        updates: the batches learned from.
    """

    def __init__(self) -> None:
        self.steps = self.updates = 0
        self._now: tuple[tf.Tensor, tf.Tensor] | None = None

    def value(self, rate: Rate) -> tf.Tensor | float:
        """The present value of a number or a schedule."""
        return value_at(rate, self.now())

    def every(self, period: int, action: Callable[[], object]) -> None:
        """Calls `action` in every `period`-th update. It gives its metrics to `Agent.report`."""
        if period == 1:
            action()
            return

        def act() -> None:
            action()

        updates = self.updates if self._now is None else self._now[1]
        tf.cond(tf.equal((updates + 1) % period, 0), act, lambda: None)

    def now(self) -> tf.Tensor:
        """The steps, as a tensor."""
        return tf.constant(self.steps, tf.int64) if self._now is None else self._now[0]

    @contextlib.contextmanager
    def showing(self, steps: tf.Tensor, updates: tf.Tensor) -> Iterator[None]:
        """For the length of a block, the counts are the inputs of a compiled call."""
        self._now = steps, updates
        try:
            yield
        finally:
            self._now = None

    def snapshot(self) -> _format.Clock:
        return {"steps": self.steps, "updates": self.updates}

    def load(self, snapshot: _format.Clock) -> None:
        self.steps, self.updates = snapshot["steps"], snapshot["updates"]
