"""Puts demonstrations into an agent's replay, and learns from them alone."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlphase._metrics import Means
from rlphase._signals import uninterrupted
from rlphase._types import Nest, Row
from rlphase.acting._actor import Actor
from rlphase.buffers._buffer import ErrorSink, Sample
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._replay import ReplayBuffer
from rlphase.checkpoints._registry import Registry
from rlphase.core._updater import Source
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.demonstrations._encoding import EncodedEpisode, encode_episodes
from rlphase.demonstrations._episode import endings
from rlphase.demonstrations._steps import as_transitions, states_along
from rlphase.envs._checks import check_env_of
from rlphase.runs._evaluation import evaluate, metrics_of
from rlphase.runs._progress import Progress
from rlphase.runs._run import Options, StopTraining, call_back

_UPDATES_AT_ONCE = 100


class Learner(Protocol):
    """What learning from demonstrations needs of an agent."""

    registry: Registry

    @property
    def actor(self) -> Actor: ...
    @property
    def updates(self) -> int: ...
    def learn_from(self, source: Source, generator: np.random.Generator) -> Row: ...


def fill_replay(agent: Learner, demonstrations: Demonstrations) -> None:
    replay = _replay_of(agent)
    _add(_with_rewards(demonstrations, agent.actor, replay), agent.actor, replay)


def train_offline(agent: Learner, demonstrations: Demonstrations, options: Options) -> list[Row]:
    """`options.steps` counts updates."""
    replay, registry = _replay_of(agent), agent.registry
    if options.eval_env is not None:
        check_env_of(agent, options.eval_env, "eval_env")
    shown = _with_rewards(demonstrations, agent.actor, replay)
    history: list[Row] = []
    end = agent.updates + options.steps
    bar = Progress(type(agent).__name__, agent.updates, end, shown=options.progress is not False, unit="updates")
    registry.metrics.drain()  # They are from before this call.
    with contextlib.closing(bar), _emptied(replay), contextlib.suppress(StopTraining):
        _add(shown, agent.actor, replay)
        while agent.updates < end:
            due_at = min(end, (agent.updates // options.log_every + 1) * options.log_every)
            while agent.updates < due_at:
                _learn(agent, replay, min(_UPDATES_AT_ONCE, due_at - agent.updates))
                bar.move(agent.updates)
            _log(agent, options, history, bar)
    return history


def _replay_of(agent: Learner) -> ReplayBuffer:
    name, buffer = type(agent).__name__, agent.registry.buffer
    if agent.registry.learner is not None:
        raise TypeError(
            f"{name} takes the steps in the replay for the learner's own, and ignores rewards. To give it a start, use "
            "rlphase.clone_behavior, or call train_offline on its `learner`."
        )
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(
            f"{name} has no replay, and learns only from its own steps. Use DQN, CategoricalDQN, SAC or TD3; or "
            "rlphase.clone_behavior, which takes any agent."
        )
    return buffer


def _with_rewards(demonstrations: Demonstrations, actor: Actor, replay: ReplayBuffer) -> list[EncodedEpisode]:
    shown = encode_episodes(demonstrations, actor.preprocessor)
    for episode in demonstrations:
        if episode.rewards is None:
            raise ValueError(
                f"Cannot use {episode.name}: it has no rewards, which a replay needs. Give them, or use "
                "rlphase.clone_behavior or GAIL."
            )
    needed, capacity = sum(len(episode) + 1 for episode in demonstrations), replay.layout()["replay_capacity"]
    if needed > capacity:
        raise ValueError(
            f"The demonstrations take {needed:,} places in the replay, but replay_capacity is {capacity:,}. Raise it, "
            "or choose fewer episodes."
        )
    return shown


def _add(shown: list[EncodedEpisode], actor: Actor, replay: ReplayBuffer) -> None:
    """They count towards the warm-up, but make no update due."""
    ended = endings([each.episode for each in shown], None, "taken as cut off")
    preprocessor, counters = actor.preprocessor, replay.snapshot()
    with uninterrupted:
        for each in shown:
            preprocessor.normalizer.add(each.leaves)
        preprocessor.normalizer.publish()
        for each, states, terminated in zip(shown, states_along(actor, shown), ended):
            replay.add(as_transitions(each, states, bool(terminated)))
        replay.load(counters)


@contextlib.contextmanager
def _emptied(replay: ReplayBuffer) -> Iterator[None]:
    """The agent's own replay is used, since its update is compiled for that. It gets its contents back."""
    counters, contents = replay.snapshot(), copy.deepcopy(replay.contents())
    try:
        replay.load_contents(None)
        yield
    finally:
        with uninterrupted:
            replay.load(counters)
            replay.load_contents(contents)


def _learn(agent: Learner, replay: ReplayBuffer, updates: int) -> None:
    replay.load({"updates_due": updates})
    if not replay.updates_due:
        raise ValueError(
            "The demonstrations are too short to learn from: they hold no step with the observation after it or, for "
            "a network with state, no whole sequence. Give more of them."
        )
    agent.learn_from(_Offline(replay), agent.registry.randomness.training)


def _log(agent: Any, options: Options, history: list[Row], bar: Progress) -> None:
    registry = agent.registry
    row = {"updates": agent.updates} | Means(registry.metrics.drain()).result()
    row |= registry.learning_rates(agent.steps) | {"skipped_updates": registry.check_optimizers()}
    if options.eval_env is not None:
        row |= metrics_of(evaluate(agent, options.eval_env, options.eval_episodes, seed=agent.seed + 1))
    added: Row = {}
    try:
        for callback in options.callbacks:
            call_back(callback, agent, row, added)
    finally:
        history.append(row | added)
        bar.log(history[-1], added)


class _Offline(NamedTuple):
    """A view of a replay, whose batches say that no new steps will come."""

    replay: ReplayBuffer

    @property
    def on_policy(self) -> bool:
        return False

    @property
    def updates_due(self) -> int:
        return self.replay.updates_due

    def sample(self, generator: np.random.Generator, steps: int) -> Sample:
        sample = self.replay.sample(generator, steps)
        return sample._replace(unpack=_UnpackOffline(sample.unpack))


@dataclasses.dataclass(frozen=True)
class _UnpackOffline:
    """Equal ones share a trace, which closures would not."""

    unpack: Callable[[Nest, ErrorSink | None], Minibatch]

    def __call__(self, arrays: Nest, on_errors: ErrorSink | None) -> Minibatch:
        return dataclasses.replace(self.unpack(arrays, on_errors), offline=True)
