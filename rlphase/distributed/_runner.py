"""What runs in an actor's process: an env, an `Actor`, and the `Collector` between them."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gymnasium.vector import AutoresetMode

from rlphase._types import Env, Space
from rlphase.acting._collector import Collector
from rlphase.acting._statistics import Episode
from rlphase.distributed._blueprint import Acting, Behavior, Weights, build
from rlphase.distributed._exploration import Exploration
from rlphase.distributed._packing import Packed, pack
from rlphase.distributed._worker import reseed
from rlphase.envs._checks import check_env, env_count, space_of, step_limit
from rlphase.runs._means import Means, Total


class Outline(NamedTuple):
    """What the learner has to know of an actor's env."""

    observation_space: Space
    action_space: Space
    envs: int
    step_limit: int | None


class Setup(NamedTuple):
    """Starts an actor on new episodes, for one agent.

    Attributes:
        place: the index of the actor.
        envs: how many each actor has.
        behavior: the learner's, with the weights that come with this, if it is to be checked.
    """

    blueprint: bytes
    seed: int
    place: int
    envs: int
    exploration: Exploration
    autoreset_mode: AutoresetMode | str | None
    finite_rewards: bool
    behavior: Behavior | None = None


class Request(NamedTuple):
    """Asks for one message.

    Attributes:
        version: changes whenever the weights do.
        steps: the learner's, at which schedules are read.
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
        check_env(self._env, name="What make_env gives")

    def outline(self) -> Outline:
        env = self._env
        return Outline(space_of(env, "observation"), space_of(env, "action"), env_count(env), step_limit(env))

    def _begin(self, setup: Setup, weights: Weights) -> None:
        if env_count(self._env) != setup.envs:
            raise ValueError(
                f"make_env gave {setup.envs} env(s) in one actor and {env_count(self._env)} in another. "
                "Give each the same number."
            )
        agent = build(setup.blueprint)
        reseed(agent, setup.seed)
        self._acting, self._first_env_id = Acting(agent.actor, agent.registry), setup.place * setup.envs
        if setup.behavior is not None:
            self._acting.write(weights)
            self._acting.behavior().check_same(setup.behavior)
        setup.exploration.impose_on(agent.policy)
        self._collector = Collector(
            self._env,
            agent.actor,
            agent.registry.randomness.training,
            autoreset_mode=setup.autoreset_mode,
            finite_rewards=setup.finite_rewards,
        )
        self._version: int | None = None
        self._idle_since = time.monotonic()

    def collect(self, request: Request, weights: Weights, setup: Setup | None) -> Message:
        """Goes on where the last call ended, unless there is a `setup`."""
        if setup is not None:
            self._begin(setup, weights)
        began, collector = time.monotonic(), self._collector
        if request.version != self._version:
            self._acting.write(weights)
            self._version = request.version
        collector.steps, collector.statistics.info_keys = request.steps, request.info_keys
        ends: list[int] = []

        def after_step() -> bool:
            ends.extend([collector.steps - request.steps] * (len(collector.statistics.episodes) - len(ends)))
            return time.monotonic() - began > request.seconds

        transitions = collector.collect(request.size, after_step)
        after_step()
        episodes, infos = collector.statistics.drain()
        transitions = transitions._replace(env_ids=transitions.env_ids + self._first_env_id)
        packed = pack(transitions, self._acting.actor.preprocessor.frame_stack)
        since, self._idle_since = self._idle_since, time.monotonic()
        waiting = "actors/waiting", max(self._idle_since - since, 1e-9), began - since
        return Message(packed, list(zip(ends, episodes)), [*Means(infos).totals(), waiting])

    def close(self) -> None:
        self._env.close()
