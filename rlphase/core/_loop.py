"""The transitions that `train` gives an agent's loop, with the run's bookkeeping in between."""

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol, runtime_checkable

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._compiled import map_tensors
from rlphase._metrics import Total
from rlphase._types import Env
from rlphase.acting._actor import Actor
from rlphase.acting._collector import Snapshot
from rlphase.acting._episodes import Episode
from rlphase.buffers._buffer import Buffer
from rlphase.checkpoints._registry import Registry
from rlphase.core._clock import Clock
from rlphase.envs._transitions import Transitions
from rlphase.runs._run import Run


class Reporter(Protocol):
    info_keys: Sequence[str]

    def drain(self) -> tuple[list[Episode], list[Total]]: ...


class Feeder(Protocol):
    """A `Collector`, which documents these, or its like for envs in other processes."""

    steps: int

    @property
    def env(self) -> Env: ...
    @property
    def statistics(self) -> Reporter: ...
    def collect(self, count: int, stop: Callable[[], bool]) -> Transitions | None:
        """None if `stop()` is true before there is any."""

    def leftovers(self) -> Transitions | None: ...
    def break_off(self) -> None: ...
    def leave(self) -> None: ...
    def take_back(self) -> bool: ...
    def snapshot(self) -> Snapshot: ...
    def resume(self, snapshot: Snapshot) -> None: ...


class RemoteEnvs(gym.vector.VectorEnv):
    """Envs in other processes. They have a vector env's spaces and size, but only their own collector steps them."""

    def collector(
        self,
        actor: Actor,
        registry: Registry,
        clock: Clock,
        *,
        autoreset_mode: AutoresetMode | str | None,
        finite_rewards: bool,
    ) -> Feeder:
        raise NotImplementedError


@runtime_checkable
class Pool(Protocol):
    """Starts envs in other processes, as `rlphase.distributed.Actors` does."""

    def __rlphase_envs__(self, registry: Registry) -> contextlib.AbstractContextManager[RemoteEnvs]:
        """Has them run for the length of a block, or refuses the agent that `registry` belongs to."""


def running(env: Env | Pool, registry: Registry) -> contextlib.AbstractContextManager[Env]:
    """An env as it is, or those of a pool."""
    return env.__rlphase_envs__(registry) if isinstance(env, Pool) else contextlib.nullcontext(env)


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
