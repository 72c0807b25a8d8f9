"""The transitions that `train` gives an agent's loop, with the run's bookkeeping in between."""

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Protocol

from rlphase.buffers._buffer import Buffer
from rlphase.core._sources import Feeder, RemoteEnvs
from rlphase.envs._transitions import Transitions
from rlphase.runs._run import Run


class Consumer(Protocol):
    @property
    def steps(self) -> int: ...
    @property
    def buffer(self) -> Buffer: ...


def feed(agent: Consumer, run: Run, current: Callable[[], Feeder]) -> Generator[Transitions, None, None]:
    """Collects up to where an update or a log point is due, since a batch costs little more than a single step.

    `current` gives the collector, which is another one after a callback has restored the agent.
    """
    if not run.goes_on():
        return
    collector, unrecorded = current(), False
    # Other processes can give any number of steps. They give as many at once as a vector env of their size would.
    burst = collector.env.num_envs if isinstance(collector.env, RemoteEnvs) and not agent.buffer.on_policy else 1

    @contextlib.contextmanager
    def lending() -> Iterator[None]:
        nonlocal collector, unrecorded
        unrecorded = False
        collector.leave()
        yield
        if collector.take_back():
            warnings.warn(
                "A callback or an evaluation has stepped or reset the training env, so its episodes are broken off "
                "and start afresh. Give those an env of their own.",
                stacklevel=2,
            )
        if run.goes_on():
            collector = current()

    try:
        while run.goes_on():
            buffer, collector.steps, unrecorded = agent.buffer, agent.steps, True
            count = 1 if buffer.updates_due else min(max(buffer.steps_until_due, burst), run.steps_until_due)
            try:
                transitions = collector.collect(count, run.is_impatient)
            except BaseException:
                if (leftovers := collector.leftovers()) is not None:
                    yield leftovers
                raise
            if transitions is not None:
                yield transitions
            if agent.steps != collector.steps:
                raise RuntimeError("train_loop must give each batch of transitions to `self.record`, once.")
            episodes, totals = collector.statistics.drain()
            run.note(episodes, totals, lending)
    finally:
        if unrecorded and agent.steps != collector.steps:  # The env is ahead of the buffer.
            collector.break_off()
        collector.leave()
