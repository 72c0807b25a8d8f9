"""An agent's counts of steps and updates."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from rlphase._storage import _format
from rlphase._storage._schema import check_schema
from rlphase.buffers._minibatch import UpdateContext
from rlphase.schedules import Rate, value_at


class Clock:
    """An agent's counts. Its methods work inside `train_step`, where they follow the counts without a new trace.

    Attributes:
        steps: the transitions recorded.
        updates: the batches learned from.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.updates = 0
        self._update: UpdateContext | None = None

    def value(self, rate: Rate) -> tf.Tensor | float:
        """The present value of a number or a schedule."""
        return value_at(rate, self.now())

    def every(self, period: int, action: Callable[[], object]) -> None:
        """Calls `action` in every `period`-th call of `train_step`; inside `for_each_minibatch`, every such minibatch.

        The action gives its metrics to `Agent.report`.
        """
        if period == 1:
            action()
            return

        def act() -> None:
            action()

        earlier_calls = self.updates if self._update is None else self._update.calls
        tf.cond(tf.equal((earlier_calls + 1) % period, 0), act, lambda: None)

    def now(self) -> tf.Tensor:
        """The steps, as a tensor."""
        return tf.constant(self.steps, tf.int64) if self._update is None else self._update.steps

    @contextlib.contextmanager
    def during(self, update: UpdateContext) -> Iterator[None]:
        """For the length of a block, the counts are those of an update, which are inputs of its compiled call."""
        self._update = update
        try:
            yield
        finally:
            self._update = None

    def snapshot(self) -> _format.Clock:
        return {"steps": self.steps, "updates": self.updates}

    def load(self, snapshot: _format.Clock) -> None:
        check_schema(snapshot, _format.Clock, "the clock")
        self.steps = snapshot["steps"]
        self.updates = snapshot["updates"]
