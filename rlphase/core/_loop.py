"""The transitions that `train` gives an agent's loop, with the run's bookkeeping in between."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, Self, cast, runtime_checkable

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase._storage._schema import Damage, check_schema
from rlphase._types import Env
from rlphase.acting._actor import Actor
from rlphase.acting._collector import Snapshot
from rlphase.acting._episodes import EpisodeLog
from rlphase.buffers._buffer import Buffer
from rlphase.checkpoints._registry import Registry
from rlphase.core._clock import Clock
from rlphase.envs._transitions import Transitions, same_leaves
from rlphase.inputs._spec import Spec
from rlphase.runs._run import Run

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class Feeder(Protocol):
    """What `train` needs of a collector, be its envs here or in other processes. `Collector` documents each member."""

    steps: int

    @property
    def env(self) -> Env: ...
    @property
    def statistics(self) -> EpisodeLog: ...
    def collect(self, count: int, stop: Callable[[], bool]) -> Transitions | None:
        """Unlike a local collector, one that waits for other processes gives None if `stop()` comes first."""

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
        """A collector that steps these envs with copies of an agent. `registry` and `clock` are that agent's."""
        raise NotImplementedError


@runtime_checkable
class Pool(Protocol):
    """What `train` takes in place of an env, and starts envs in other processes: `rlphase.distributed.Actors`."""

    def __rlphase_envs__(self, registry: Registry) -> contextlib.AbstractContextManager[RemoteEnvs]:
        """Runs the envs for the length of a block. It raises if they cannot serve the agent of `registry`."""


def running(env: Env | Pool, registry: Registry) -> contextlib.AbstractContextManager[Env]:
    """A block that gives the env to train on: `env` itself, or the envs that a pool runs meanwhile."""
    return env.__rlphase_envs__(registry) if isinstance(env, Pool) else contextlib.nullcontext(env)


class Feed:
    """What `train_loop` iterates over. Between two batches of transitions, the run logs, evaluates and saves.

    A batch reaches up to where an update or a log point is due, since it costs little more than a single step.
    Use it as a context manager around the loop.

    Args:
        registry: the agent's, for its buffer.
        clock: the agent's.
        get_collector: gives the collector, which is another one after a callback has restored the agent.
    """

    def __init__(self, registry: Registry, clock: Clock, run: Run, get_collector: Callable[[], Feeder]) -> None:
        self._registry = registry
        self._clock = clock
        self._run = run
        self._get_collector = get_collector
        self._collector: Feeder | None = None
        self._awaits_recording = False
        """Whether the envs may have taken steps that the agent has yet to record."""
        self._error: BaseException | None = None
        """What ended the last batch early. It is raised once the steps before it have been handed out."""

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Transitions]:
        while self._run.goes_on():
            collector = self._collector = self._collector or self._get_collector()
            if (transitions := self._collect(collector)) is not None:
                yield transitions
            self._raise_held_error()
            if self._clock.steps != collector.steps:
                raise RuntimeError("train_loop must give each batch of transitions to `self.record`, once.")
            self._awaits_recording = False
            episodes, totals = collector.statistics.drain()
            self._run.note(episodes, totals, self._lending_the_env)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (collector := self._collector) is not None:
            if self._awaits_recording and self._clock.steps != collector.steps:
                collector.break_off()  # The env is ahead of the buffer.
            collector.leave()
        if error is None:
            self._raise_held_error()

    def _collect(self, collector: Feeder) -> Transitions | None:
        collector.steps = self._clock.steps
        self._awaits_recording = True
        try:
            return collector.collect(self._steps_to_collect(collector), self._run.is_impatient)
        except BaseException as error:
            self._error = error
            return collector.leftovers()

    def _steps_to_collect(self, collector: Feeder) -> int:
        buffer = cast(Buffer, self._registry.buffer)
        if buffer.updates_due:
            return 1
        steps = buffer.steps_until_due
        if isinstance(collector.env, RemoteEnvs) and not buffer.on_policy:
            steps = max(steps, collector.env.num_envs)  # As many at once as a vector env of their size would give.
        return min(steps, self._run.steps_until_due)

    def _raise_held_error(self) -> None:
        error = self._error
        self._error = None
        if error is not None:
            raise error

    @contextlib.contextmanager
    def _lending_the_env(self) -> Iterator[None]:
        """A block for the user's code, which may step the env or restore the agent."""
        collector = self._collector
        assert collector is not None
        collector.leave()
        yield
        if collector.take_back():
            warnings.warn(
                "A callback or an evaluation has stepped or reset the training env, so its episodes are broken off "
                "and start afresh. Give those an env of their own.",
                stacklevel=2,
            )
        if self._run.goes_on():
            self._collector = None


class Position:
    """Where training stands in its env: the collector that was last used, or the episode of a checkpoint."""

    def __init__(self) -> None:
        self._collector: Feeder | None = None
        self._autoreset_mode: object = None
        self._saved: Snapshot | None = None
        self._for_another_env: Snapshot | None = None
        self._has_same_weights: Callable[[], bool] = bool

    def collector(self, env: Env, autoreset_mode: object, make: Callable[[], Feeder]) -> Feeder:
        """A collector that goes on where the last call or a checkpoint left off, if it can."""
        if self._collector is None or self._collector.env is not env or autoreset_mode != self._autoreset_mode:
            collector = make()
            saved = self._for_another_env or self._saved_episode()
            self.load(None)
            if saved is not None:
                collector.resume(saved)
            self._collector = collector
            self._autoreset_mode = autoreset_mode
        self._for_another_env = None
        return self._collector

    def keep_for_another_env(self, snapshot: Snapshot | None) -> None:
        """Takes a snapshot of where the collector stands now, so that its episode can go on in a new env too."""
        if self._collector is not None:
            self._for_another_env = _copied(snapshot)

    def note_restored_weights(self, actor: Actor) -> None:
        """A checkpoint of format 1 or 2 may hold the next action, which stands only while these weights do."""
        if self._saved is not None and self._saved.get("chosen") is not None:
            policy = actor.policy
            weights = actor.get_weights()
            self._has_same_weights = lambda: actor.policy is policy and same_leaves(weights, actor.get_weights())

    def _saved_episode(self) -> Snapshot | None:
        if self._saved is not None and self._saved.get("chosen") is not None and not self._has_same_weights():
            self._saved["chosen"] = None
        return self._saved

    def snapshot(self) -> Snapshot | None:
        return self._saved_episode() if self._collector is None else self._collector.snapshot()

    def check_snapshot(self, snapshot: Snapshot | None, spec: Spec) -> None:
        check_schema(snapshot, _format.Position | None, "the position")
        if snapshot is None or "lost" in snapshot:
            return
        if missing := {"episode", "observation", "state", "chosen", "return_so_far"} - snapshot.keys():
            raise Damage(f"its position lacks {sorted(missing)}")
        observation = [leaf[None] for leaf in snapshot["observation"]]
        spec.check_saved("the latest step", 1, observations=observation, states=snapshot["state"])
        if (chosen := snapshot["chosen"]) is not None:
            spec.check_saved("the next step", 1, actions=chosen[:1], states=chosen[1:])
        episode = snapshot["episode"]
        if played := len(episode["actions"]):
            spec.check_saved("the episode", played, actions=np.squeeze(episode["actions"], axis=1))
        state = episode["generator"]
        if state is not None and state["bit_generator"] in _BIT_GENERATORS:
            getattr(np.random, state["bit_generator"])(0).state = state  # NumPy checks it.

    def load(self, snapshot: Snapshot | None) -> None:
        if self._collector is not None:
            self._collector.take_back()
            self._collector.break_off()
        self._collector = None
        self._for_another_env = None
        self._saved = _copied(snapshot)


def _copied(snapshot: Snapshot | None) -> Snapshot | None:
    """The arrays of a checkpoint are views of its file."""
    return map_tensors(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, snapshot)
