"""Many actors for one learner (Horgan et al., 2018)."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from rlphase._checks import check_count, check_number
from rlphase._types import Env
from rlphase.acting._actor import Actor
from rlphase.checkpoints._registry import Registry
from rlphase.core._clock import Clock
from rlphase.core._loop import RemoteEnvs
from rlphase.distributed._processes import (
    PLACEMENT_TIMEOUT,
    GroupSettings,
    Processes,
    check_cpus,
    checked_ray_options,
    serialized,
    started,
)
from rlphase.distributed._remote_collector import OffPolicyPacing, OnPolicyPacing, Pacing, RemoteCollector, Requests
from rlphase.distributed._replicas import PolicySync, explorations, serialized_constructor_call
from rlphase.distributed._runner import ActorSettings, EnvDescription, Runner
from rlphase.schedules import Rate, check_rate

_POLL_SECONDS = 1.0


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
        ray_options: what else each actor needs, as Ray's `options` takes it: `num_gpus`, `memory`, `resources`,
            `accelerator_type`, `label_selector` and `runtime_env`. Without `num_gpus`, an actor sees no GPU.
        placement_timeout: the seconds to wait for these resources, before an error says what is free.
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
        ray_options: Mapping[str, Any] | None = None,
        placement_timeout: float = PLACEMENT_TIMEOUT,
    ) -> None:
        if not callable(make_env):
            raise TypeError(f"make_env must be a function, such as lambda: gym.make(...); got {make_env!r}.")
        check_count("count", count)
        check_count("steps_per_message", steps_per_message)
        if weights_every is not None:
            check_count("weights_every", weights_every)
        check_number("placement_timeout", placement_timeout, 0.0)
        ray_options = checked_ray_options(ray_options)
        if cpus_per_actor is not None:
            check_cpus("cpus_per_actor", cpus_per_actor)
            if ray_options.setdefault("num_cpus", float(cpus_per_actor)) != cpus_per_actor:
                raise ValueError('cpus_per_actor and ray_options["num_cpus"] differ. Give only one of them.')
        rates = None if exploration is None else _checked_rates(exploration, count)
        self._make_env = make_env
        self._off_policy = _OffPolicySettings(rates, steps_per_message, weights_every)
        self._group = GroupSettings(
            count=int(count),
            ray_options=ray_options,
            most_cpus=1,
            placement_timeout=placement_timeout,
            noun="actor",
            if_dead="Only the steps that it had not sent are lost.",
            if_no_room="Or lower count or cpus_per_actor; or raise placement_timeout, if the cluster grows by itself.",
        )
        self._envs: ActorEnvs | None = None
        self._cleanup = contextlib.ExitStack()
        self._open_blocks = 0
        self._is_training = False

    def __repr__(self) -> str:
        return f"Actors({self._make_env!r}, {self._group.count})"

    def __enter__(self) -> Self:
        """Keeps the actors, which start with the first call of `train`, until the block ends."""
        self._open_blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the envs, and ends the actors and a private Ray."""
        self._open_blocks -= 1
        if not self._open_blocks:
            self._envs = None
            self._cleanup.close()

    @contextlib.contextmanager
    def __rlphase_envs__(self, registry: Registry) -> Iterator[RemoteEnvs]:
        """Gives `train` the actors' envs, and starts the actors if they are not running."""
        if self._is_training:
            raise RuntimeError("These actors are in use by another call of `train`. Give this one Actors of its own.")
        # These raise if the agent does not suit actors, before the seconds that a start takes.
        serialized_constructor_call(registry)
        on_policy = registry.buffer is not None and registry.buffer.on_policy
        explorations(self._group.count, self._off_policy.exploration, on_policy=on_policy)
        self._is_training = True
        try:
            with self:
                self._envs = self._envs or self._start()
                yield self._envs
        finally:
            self._is_training = False

    def _start(self) -> "ActorEnvs":
        factory = serialized("make_env", functools.partial(Runner, self._make_env))
        with contextlib.ExitStack() as cleanup:
            envs = ActorEnvs(cleanup.enter_context(started(self._group, lambda: factory)), self._off_policy)
            cleanup.callback(envs.break_off)
            self._cleanup = cleanup.pop_all()
        return envs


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


class _OffPolicySettings(NamedTuple):
    """The arguments of `Actors` that only an off-policy agent uses."""

    exploration: Sequence[Rate] | None
    steps_per_message: int
    weights_every: int | None


class ActorEnvs(RemoteEnvs):
    """The envs of running actors, as an agent sees them. They serve one collector at a time."""

    def __init__(self, processes: Processes, off_policy: _OffPolicySettings) -> None:
        description = _env_description(processes)
        self.single_observation_space = self.observation_space = description.observation_space
        self.single_action_space = self.action_space = description.action_space
        self.num_envs = processes.count * description.num_envs
        self.spec = EnvSpec("Actors", max_episode_steps=description.step_limit)
        self._processes = processes
        self._off_policy = off_policy
        self._envs_per_actor = description.num_envs
        self._served: RemoteCollector | None = None

    def collector(
        self,
        actor: Actor,
        registry: Registry,
        clock: Clock,
        *,
        autoreset_mode: AutoresetMode | str | None,
        finite_rewards: bool,
    ) -> RemoteCollector:
        buffer = registry.buffer
        assert buffer is not None
        count = self._processes.count
        constructor_call = serialized_constructor_call(registry)
        policy = PolicySync(actor, registry)
        settings = [
            ActorSettings(constructor_call, index * self._envs_per_actor, exploration, autoreset_mode, finite_rewards)
            for index, exploration in enumerate(
                explorations(count, self._off_policy.exploration, on_policy=buffer.on_policy)
            )
        ]

        def start_actors(collector: RemoteCollector) -> Pacing:
            self.break_off()
            self._served = collector
            seed = registry.randomness.seed
            requests = Requests(self._processes, settings, policy, clock, collector.statistics, seed)
            if buffer.on_policy:
                return OnPolicyPacing(requests, buffer, self._envs_per_actor)
            size = max(self._off_policy.steps_per_message, self._envs_per_actor)
            return OffPolicyPacing(requests, clock, size, self._off_policy.weights_every or count * size)

        return RemoteCollector(self, clock, start_actors)

    def break_off(self) -> None:
        """Ends the episodes of the collector that these envs serve."""
        if self._served is not None:
            self._served.break_off()
        self._served = None


def _env_description(processes: Processes) -> EnvDescription:
    """Waits until every actor has made its env, and describes that of the first."""
    descriptions: dict[int, EnvDescription] = {}
    calls = {index: processes.call(index, "describe_env") for index in range(processes.count)}
    while calls:
        for index in processes.answered(calls, _POLL_SECONDS, needs_all=True):
            if (description := processes.result(index, calls.pop(index))) is None:
                calls[index] = processes.call(index, "describe_env")
            else:
                descriptions[index] = description
    sizes = sorted({description.num_envs for description in descriptions.values()})
    if len(sizes) > 1:
        raise ValueError(
            f"make_env gave {sizes[0]} env(s) in one actor and {sizes[-1]} in another. Give each the same number."
        )
    return descriptions[0]
