"""What runs in an actor's process: an env, an `Actor`, and the `Collector` between them."""

import time
import typing
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gymnasium.vector import AutoresetMode

from rlphase._metrics import Means, Total
from rlphase._types import Env, Space
from rlphase.acting._collector import Collector
from rlphase.acting._episodes import Episode
from rlphase.acting._policies import Policy
from rlphase.distributed._acting import Acting, ActingWeights, Behavior
from rlphase.distributed._blueprint import build, reseed
from rlphase.distributed._exploration import Exploration, ExploringPolicy
from rlphase.distributed._packing import Packed, pack
from rlphase.envs._checks import check_env, env_count, space_of, step_limit


class Outline(NamedTuple):
    """What the learner has to know of an actor's env."""

    observation_space: Space
    action_space: Space
    envs: int
    step_limit: int | None


class Job(NamedTuple):
    """What one actor is to do for one agent."""

    blueprint: bytes
    first_env_id: int
    exploration: Exploration
    autoreset_mode: AutoresetMode | str | None
    finite_rewards: bool


class Start(NamedTuple):
    """Starts an actor on new episodes.

    Attributes:
        behavior: the learner's, with the weights that come with this.
    """

    job: Job
    seed: int
    behavior: Behavior


class Request(NamedTuple):
    """Asks for one message.

    Attributes:
        version: changes whenever the weights do.
        steps: the count at which schedules are read.
        size: the transitions to collect at least, unless `seconds` pass first.
    """

    version: int
    steps: int
    size: int
    seconds: float
    info_keys: Sequence[str]


class Message(NamedTuple):
    """What an actor has collected.

    Attributes:
        episodes: each that has ended, after how many of the transitions it did.
        totals: those of `log_info`, and of the time that the actor waited.
    """

    transitions: Packed
    episodes: list[tuple[int, Episode]]
    totals: list[Total]


class Runner:
    def __init__(self, make_env: Callable[[], Env]) -> None:
        self._env = make_env()
        check_env(self._env, name="The result of make_env")

    def outline(self) -> Outline:
        env = self._env
        return Outline(space_of(env, "observation"), space_of(env, "action"), env_count(env), step_limit(env))

    def _begin(self, start: Start, weights: ActingWeights) -> None:
        job, agent = start.job, build(start.job.blueprint)
        reseed(agent, start.seed)
        self._acting = Acting(agent.actor, agent.registry)
        self._acting.write(weights)
        self._acting.behavior().check_same(start.behavior)
        agent.actor.policy = typing.cast(Policy, ExploringPolicy(agent.policy, job.exploration))
        self._collector = Collector(
            self._env,
            agent.actor,
            agent.registry.randomness.training,
            autoreset_mode=job.autoreset_mode,
            finite_rewards=job.finite_rewards,
        )
        self._first_env_id, self._frame_stack = job.first_env_id, agent.actor.preprocessor.frame_stack
        self._idle_since = time.monotonic()

    def collect(self, request: Request, weights: ActingWeights, start: Start | None) -> Message:
        """Goes on where the last call ended, unless there is a `start`."""
        if start is not None:
            self._begin(start, weights)
            self._version = request.version
        began, collector = time.monotonic(), self._collector
        if request.version != self._version:
            self._acting.write(weights)
            self._version = request.version
        collector.steps, collector.statistics.info_keys = request.steps, request.info_keys
        ends: list[int] = []

        def after_step() -> bool:
            """Notes where episodes have ended, and tells whether the time is up."""
            newly_ended = len(collector.statistics.episodes) - len(ends)
            ends.extend([collector.steps - request.steps] * newly_ended)
            return time.monotonic() - began > request.seconds

        transitions = collector.collect(request.size, after_step)
        after_step()
        episodes, infos = collector.statistics.drain()
        packed = pack(transitions._replace(env_ids=transitions.env_ids + self._first_env_id), self._frame_stack)
        since, self._idle_since = self._idle_since, time.monotonic()
        waiting = "actors/waiting", max(self._idle_since - since, 1e-9), began - since
        return Message(packed, list(zip(ends, episodes)), [*Means(infos).totals(), waiting])

    def close(self) -> None:
        self._env.close()
