"""What `train` needs of a source of transitions, whether its envs are in this process or in others."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from rlphase._metrics import Total
from rlphase._types import Env
from rlphase.acting._actor import Actor
from rlphase.acting._collector import Snapshot
from rlphase.acting._episodes import Episode
from rlphase.checkpoints._registry import Registry
from rlphase.core._clock import Clock
from rlphase.envs._transitions import Transitions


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
