"""What runs in an actor's process, and the messages that it exchanges with the learner."""

import time
import typing
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._compiled import map_tensors
from rlphase._metrics import Means, Total
from rlphase._types import Env, Space
from rlphase.acting._collector import Collector
from rlphase.acting._episodes import Episode
from rlphase.acting._policies import Policy
from rlphase.distributed._replicas import (
    Exploration,
    ExploringPolicy,
    PolicyFingerprint,
    PolicySync,
    PolicyWeights,
    build_replica,
    reseed,
)
from rlphase.envs._checks import check_env, env_count, space_of, step_limit
from rlphase.envs._transitions import Transitions
from rlphase.spaces import Leaves


class EnvDescription(NamedTuple):
    """What the learner has to know of an actor's env."""

    observation_space: Space
    action_space: Space
    num_envs: int
    step_limit: int | None


class ActorSettings(NamedTuple):
    """How one actor is to collect for one agent. The last two are arguments of its `Collector`.

    Attributes:
        constructor_call: the agent's, for `build_replica`.
        first_env_id: the learner's number for the first of this actor's envs.
    """

    constructor_call: bytes
    first_env_id: int
    exploration: Exploration
    autoreset_mode: AutoresetMode | str | None
    finite_rewards: bool


class Start(NamedTuple):
    """Has an actor build its replica of the agent, and start new episodes.

    Attributes:
        fingerprint: of the learner's policy, under the weights that are sent along with this.
    """

    settings: ActorSettings
    seed: int
    fingerprint: PolicyFingerprint


class Request(NamedTuple):
    """Asks an actor for one `Message`.

    Attributes:
        weights_version: changes whenever the weights do.
        steps: the count at which the schedules of exploration are read.
        size: the transitions to collect at least, unless `seconds` pass first.
        info_keys: the entries of `info` to report.
    """

    weights_version: int
    steps: int
    size: int
    seconds: float
    info_keys: Sequence[str]


class Message(NamedTuple):
    """What an actor has collected.

    Attributes:
        episodes: for each that has ended, how many of the transitions had been collected by then, and the episode.
        metrics: those of `log_info`, and the share of its time that the actor waited.
    """

    transitions: "PackedTransitions"
    episodes: list[tuple[int, Episode]]
    metrics: list[Total]


class Runner:
    """Steps an actor's env with a replica of the agent."""

    def __init__(self, make_env: Callable[[], Env]) -> None:
        self._env = make_env()
        check_env(self._env, name="The result of make_env")

    def describe_env(self) -> EnvDescription:
        env = self._env
        return EnvDescription(space_of(env, "observation"), space_of(env, "action"), env_count(env), step_limit(env))

    def _start(self, start: Start, weights: PolicyWeights) -> None:
        settings = start.settings
        agent = build_replica(settings.constructor_call)
        reseed(agent, start.seed)
        self._policy = PolicySync(agent.actor, agent.registry)
        self._policy.write(weights)
        self._policy.fingerprint().check_same(start.fingerprint)
        agent.actor.policy = typing.cast(Policy, ExploringPolicy(agent.policy, settings.exploration))
        self._collector = Collector(
            self._env,
            agent.actor,
            agent.registry.randomness.training,
            autoreset_mode=settings.autoreset_mode,
            finite_rewards=settings.finite_rewards,
        )
        self._first_env_id = settings.first_env_id
        self._frame_stack = agent.actor.preprocessor.frame_stack
        self._last_answered_at = time.monotonic()

    def collect(self, request: Request, weights: PolicyWeights, start: Start | None) -> Message:
        """Answers a request. The episodes go on from where the last call ended, unless there is a `start`."""
        if start is not None:
            self._start(start, weights)
            self._weights_version = request.weights_version
        asked_at = time.monotonic()
        if request.weights_version != self._weights_version:
            self._policy.write(weights)
            self._weights_version = request.weights_version
        collector = self._collector
        collector.steps = request.steps
        collector.statistics.info_keys = request.info_keys
        episode_ends: list[int] = []

        def after_step() -> bool:
            """Notes where episodes have ended, and tells whether the time is up."""
            newly_ended = len(collector.statistics.episodes) - len(episode_ends)
            episode_ends.extend([collector.steps - request.steps] * newly_ended)
            return time.monotonic() - asked_at > request.seconds

        transitions = collector.collect(request.size, after_step)
        after_step()  # The collector does not call it after its last step.
        episodes, infos = collector.statistics.drain()
        packed = pack(transitions._replace(env_ids=transitions.env_ids + self._first_env_id), self._frame_stack)

        now = time.monotonic()
        waiting = "actors/waiting", max(now - self._last_answered_at, 1e-9), asked_at - self._last_answered_at
        self._last_answered_at = now
        return Message(packed, list(zip(episode_ends, episodes)), [*Means(infos).totals(), waiting])

    def close(self) -> None:
        self._env.close()


class PackedTransitions(NamedTuple):
    """Transitions as they are sent, with each observation once.

    Unpacked, a transition holds its observation and the next one, and with four stacked frames six more in its states.

    Attributes:
        rest: the transitions, less all their observations.
        frames: for each leaf, the distinct observations.
        frame_rows: `[N, frame_stack + 1]`, each transition's rows of `frames`: the earlier ones of its stack, its
            observation, and the next one.
    """

    rest: Transitions
    frames: Leaves
    frame_rows: np.ndarray


def pack(transitions: Transitions, frame_stack: int) -> PackedTransitions:
    """Keeps every next observation, and after those the whole stack of each step that continues none of the others."""
    frame_rows, first_steps = _frame_rows(transitions, frame_stack)
    # If frames are stacked, the actor's state is that of its networks, and then the earlier frames of each leaf.
    network_leaves = len(transitions.states) - (len(transitions.observations) if frame_stack > 1 else 0)
    stacks = [leaf[first_steps, None] for leaf in transitions.observations]
    for index, earlier in enumerate(transitions.states[network_leaves:]):
        stacks[index] = np.concatenate([earlier[first_steps], stacks[index]], axis=1)
    frames = [
        np.concatenate([following, stack.reshape(len(first_steps) * frame_stack, *following.shape[1:])])
        for following, stack in zip(transitions.next_observations, stacks)
    ]
    rest = transitions._replace(
        observations=[],
        next_observations=[],
        states=transitions.states[:network_leaves],
        next_states=transitions.next_states[:network_leaves],
    )
    return PackedTransitions(rest, frames, frame_rows)


def _frame_rows(transitions: Transitions, frame_stack: int) -> tuple[np.ndarray, list[int]]:
    """`PackedTransitions.frame_rows`, and the steps that are the first of their episode in these transitions."""
    frame_rows: list[list[int]] = []
    first_steps: list[int] = []
    stack_of_env: dict[int, list[int]] = {}
    for step, (env_id, first) in enumerate(zip(transitions.env_ids.tolist(), transitions.first.tolist())):
        if first or env_id not in stack_of_env:
            start = transitions.size + len(first_steps) * frame_stack
            stack_of_env[env_id] = list(range(start, start + frame_stack))
            first_steps.append(step)
        frame_rows.append([*stack_of_env[env_id], step])
        stack_of_env[env_id] = frame_rows[-1][1:]
    return np.array(frame_rows, np.int32), first_steps


def unpack(packed: PackedTransitions) -> Transitions:
    """The transitions in new arrays. Those that arrive lie in Ray's memory, which a buffer would outlive."""
    rest = map_tensors(np.array, packed.rest)

    def frames(columns: int | slice) -> Leaves:
        rows = packed.frame_rows[:, columns]
        return [leaf.take(rows, axis=0) for leaf in packed.frames] if rows.size else []

    return rest._replace(
        observations=frames(-2),
        next_observations=frames(-1),
        states=[*rest.states, *frames(slice(None, -2))],
        next_states=[*rest.next_states, *frames(slice(1, -1))],
    )
