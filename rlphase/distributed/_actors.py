"""Many actors for one learner (Horgan et al., 2018)."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from rlphase._checks import check_count, check_number
from rlphase._types import Env
from rlphase.checkpoints._registry import Registry
from rlphase.distributed._actor_envs import ActorEnvs, Settings
from rlphase.distributed._blueprint import blueprint
from rlphase.distributed._exploration import explorations
from rlphase.distributed._processes import PLACEMENT_TIMEOUT, Demand, serialized, started
from rlphase.distributed._runner import Runner
from rlphase.schedules import Rate, check_rate

_FIX = " Or lower count or cpus_per_actor; or raise placement_timeout, if the cluster grows by itself."


class Actors:
    """Processes on Ray that step envs for one learner. Pass it to any agent's `train`, in place of the env.

        agent.train(rlphase.distributed.Actors(lambda: gym.make("CartPole-v1"), 8), 100_000)

    The actors start with `train` and end with it. Inside `with Actors(...) as actors:` they live until the block
    ends, and their episodes go on from one call to the next. They use the Ray cluster that you have joined with
    `ray.init`, or else a private one on this machine.

    Args:
        make_env: builds an actor's env, single or vector. It is called in the actors only.
        count: how many actors.
        exploration: for an off-policy agent, a number or a schedule for each actor: its share of random actions,
            or for TD3 the standard deviation of its noise. By default they are spread around the agent's own.
        steps_per_message: the transitions that an off-policy actor sends at once; fewer if they take over a
            second. It works at most two messages ahead of the learner.
        weights_every: the env steps, over all actors, between new weights for an off-policy agent. By default
            that is one message from each.
        cpus_per_actor: the CPUs that Ray reserves for each. By default one, or a part of one if too few are free.
        placement_timeout: the seconds to wait for those CPUs, before an error says what is free.
    """

    def __init__(
        self,
        make_env: Callable[[], Env],
        count: int,
        *,
        exploration: Sequence[Rate] | None = None,
        steps_per_message: int = 64,
        weights_every: int | None = None,
        cpus_per_actor: float | None = None,
        placement_timeout: float = PLACEMENT_TIMEOUT,
    ) -> None:
        if not callable(make_env):
            raise TypeError(f"make_env must be a function, such as lambda: gym.make(...); got {make_env!r}.")
        check_count("count", count)
        check_count("steps_per_message", steps_per_message)
        if weights_every is not None:
            check_count("weights_every", weights_every)
        if cpus_per_actor is not None:
            _check_cpus(cpus_per_actor)
        check_number("placement_timeout", placement_timeout, 0.0)
        rates = None if exploration is None else _checked_rates(exploration, count)
        cpus = None if cpus_per_actor is None else float(cpus_per_actor)
        self._make_env, self._settings = make_env, Settings(rates, steps_per_message, weights_every)
        self._demand = Demand("actor", int(count), cpus, most_cpus=1, timeout=placement_timeout, fix=_FIX)
        self._envs: ActorEnvs | None = None
        self._cleanup, self._blocks, self._is_training = contextlib.ExitStack(), 0, False

    def __repr__(self) -> str:
        return f"Actors({self._make_env!r}, {self._demand.count})"

    def __enter__(self) -> Self:
        """Keeps the actors, which start with the first call of `train`, until the block ends."""
        self._blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the envs, and ends the actors and a private Ray."""
        self._blocks -= 1
        if not self._blocks:
            self._envs = None
            self._cleanup.close()

    @contextlib.contextmanager
    def __rlphase_envs__(self, registry: Registry) -> Iterator[ActorEnvs]:
        """How `train` gets at the actors."""
        if self._is_training:
            raise RuntimeError("These actors are at work in another call of `train`. Give this one Actors of its own.")
        # What is wrong with the agent shows before the seconds that a start takes.
        blueprint(registry)
        on_policy = registry.buffer is not None and registry.buffer.on_policy
        explorations(self._demand.count, self._settings.exploration, on_policy=on_policy)
        self._is_training = True
        try:
            with self:
                self._envs = self._envs or self._start()
                yield self._envs
        finally:
            self._is_training = False

    def _start(self) -> ActorEnvs:
        factory = serialized("make_env", functools.partial(Runner, self._make_env))
        with contextlib.ExitStack() as cleanup:
            envs = ActorEnvs(cleanup.enter_context(started(self._demand, lambda: factory)), self._settings)
            cleanup.callback(envs.break_off)
            self._cleanup = cleanup.pop_all()
        return envs


def _check_cpus(cpus: float) -> None:
    check_number("cpus_per_actor", cpus, 0.001)
    if cpus > 1 and cpus != int(cpus):
        raise ValueError(f"cpus_per_actor must be a whole number or below 1, got {cpus}.")


def _checked_rates(exploration: Sequence[Rate], count: int) -> list[Rate]:
    if not isinstance(exploration, list | tuple | np.ndarray) or not np.ndim(exploration):
        raise TypeError(
            f"exploration must be a list with a rate for each actor, such as [0.1] * {count}; got {exploration!r}."
        )
    if len(exploration) != count:
        raise ValueError(f"exploration has {len(exploration)} rate(s), but there are {count} actors. Give each one.")
    for index, rate in enumerate(exploration):
        check_rate(f"exploration[{index}]", rate, 0.0, 1.0)
    return list(exploration)
