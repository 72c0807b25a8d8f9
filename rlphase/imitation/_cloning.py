"""Behaviour cloning (Pomerleau, 1991): supervised learning of the demonstrated actions."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlphase._checks import check_count, check_number
from rlphase._types import AnyOptimizer, Row
from rlphase.acting._actor import Actor
from rlphase.building._maker import copy_weights
from rlphase.core._agent import Agent
from rlphase.core._cloner import Cloner, spec_of
from rlphase.core._rehearsal import Rehearsal
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.demonstrations._encoding import EncodedEpisode, encode_episodes
from rlphase.demonstrations._steps import DemonstratedSteps, states_along
from rlphase.imitation._adversarial import Adversarial
from rlphase.optimizers import Adam
from rlphase.optimizers._ownership import start_from_weights
from rlphase.runs._progress import Progress

_CHECK_EVERY = 100
_PRINT_EVERY = 1000
_LEAST_GAIN = 1e-4
_REHEARSAL_ON_POLICY, _REHEARSAL_OFF_POLICY = 3000, 15_000
"""A critic that bootstraps from a slow target takes longer to learn."""


def clone_behavior(
    agent: Agent[Any],
    demonstrations: Demonstrations,
    *,
    updates: int = 10_000,
    batch_size: int = 128,
    optimizer: AnyOptimizer = None,
    held_out: float = 0.1,
    patience: int | None = 2000,
    sequence_length: int = 32,
    rehearsal_updates: int | None = None,
    progress: bool | None = None,
) -> list[Row]:
    """Trains the agent's own policy to take the demonstrated actions, and leaves it at its best weights.

    If the agent normalises its observations, the statistics are taken from the demonstrations and then kept fixed.

    Args:
        agent: any agent. For GAIL or AIRL, its learner is trained.
        demonstrations: episodes with actions.
        updates: the most that it makes.
        batch_size: steps per update.
        optimizer: one of rlphase's or of Keras', by default Adam at 1e-3. Its schedules count these updates.
        held_out: the share of the episodes, rounded, that judge the weights and are not learned from. Where that
            is none, those that are learned from judge them.
        patience: stop after so many updates without a better loss on those. None never stops early.
        sequence_length: for a network with state, consecutive steps that are learned from together.
        rehearsal_updates: over so many of the agent's next updates, their effect on the policy grows from nothing,
            and each is followed by a fading one of cloning. That gives its critic the time to learn. None is 15,000
            for an agent with a replay, and else 3,000.
        progress: False for silence. Otherwise a terminal shows a bar, and a log gets plain lines.

    Returns:
        For every 100 updates, a row with "updates", "loss" and, if episodes are held out, "held_out_loss".
    """
    if not isinstance(agent, Agent):
        raise TypeError(
            f"clone_behavior takes an agent, such as rlphase.PPO(...), and then demonstrations; got {agent!r}."
        )
    for name, count in {"updates": updates, "batch_size": batch_size, "sequence_length": sequence_length}.items():
        check_count(name, count)
    if patience is not None:
        check_count("patience", patience)
    check_number("held_out", held_out, 0.0, 1.0)
    agent = agent.learner if isinstance(agent, Adversarial) else agent
    if rehearsal_updates is None:
        rehearsal_updates = _REHEARSAL_ON_POLICY if agent.buffer.on_policy else _REHEARSAL_OFF_POLICY
    check_count("rehearsal_updates", rehearsal_updates, minimum=0)
    actor, generator = agent.actor, agent.registry.randomness.training
    shown = encode_episodes(demonstrations, actor.preprocessor)
    cloner = Cloner(
        actor,
        optimizer or Adam(1e-3),
        phase=agent.phases.loss,
        mode=agent.config.compile,
        batch_size=batch_size,
        sequence_length=sequence_length,
        seed=agent.seed % 2**31,
    )
    learned, judged = _split(shown, held_out, generator)
    actor.preprocessor.normalizer.fit([each.leaves for each in shown])
    checks = _checks(cloner, actor, learned, judged, generator, updates, batch_size)
    bar = Progress("Cloning", 0, updates, shown=progress is not False, unit="updates")
    history: list[Row] = []
    try:
        with contextlib.closing(bar):
            _until_best(checks, actor, patience, history, bar)
    finally:
        if history:  # What was learned before a Ctrl-C is fit to be used too.
            _carry_over(agent)
            _rehearsal_of(agent).begin(_steps(actor, learned), rehearsal_updates, batch_size, sequence_length)
    return history


def _split(
    shown: list[EncodedEpisode], share: float, generator: np.random.Generator
) -> tuple[list[EncodedEpisode], list[EncodedEpisode]]:
    """The episodes to learn from, of which there is at least one, and those held out."""
    count = min(math.floor(share * len(shown) + 0.5), len(shown) - 1)
    shuffled = [shown[index] for index in generator.permutation(len(shown))]
    return shuffled[count:], shuffled[:count]


def _steps(actor: Actor, shown: Sequence[EncodedEpisode]) -> DemonstratedSteps:
    return DemonstratedSteps.of(spec_of(actor), shown, states_along(actor, shown))


def _checks(
    cloner: Cloner,
    actor: Actor,
    learned: list[EncodedEpisode],
    judged: list[EncodedEpisode],
    generator: np.random.Generator,
    updates: int,
    batch_size: int,
) -> Iterator[tuple[Row, float]]:
    """Learns, and now and then yields the metrics and the loss that judges the weights."""
    steps, others = _steps(actor, learned), _steps(actor, judged) if judged else None
    drawn = 0
    for done in range(0, updates, _CHECK_EVERY):
        count = min(_CHECK_EVERY, updates - done)
        row = {"updates": done + count, "loss": cloner.learn(steps, generator, count)}
        drawn += count * batch_size
        if actor.policy.recurrent:  # Sequences start from stored states, which the new weights have made stale.
            others = _steps(actor, judged) if judged else None
            if drawn >= len(steps):
                steps, drawn = _steps(actor, learned), 0
        loss = cloner.judge(steps if others is None else others)
        yield row if others is None else row | {"held_out_loss": loss}, loss


def _until_best(
    checks: Iterator[tuple[Row, float]], actor: Actor, patience: int | None, history: list[Row], bar: Progress
) -> None:
    """Adds the metrics to `history`, and leaves the actor with its best weights."""
    best_loss, best_weights, gained_at = math.inf, actor.get_weights(), 0.0
    try:
        for row, loss in checks:
            history.append(row)
            if loss < best_loss - _LEAST_GAIN:
                best_loss, best_weights, gained_at = loss, actor.get_weights(), row["updates"]
            bar.log(row, (), printed=row["updates"] % _PRINT_EVERY == 0)
            if patience is not None and row["updates"] - gained_at >= patience:
                break
    finally:
        actor.set_weights(best_weights)
    bar.log(history[-1], (), printed=history[-1]["updates"] % _PRINT_EVERY != 0)


def _rehearsal_of(agent: Agent[Any]) -> Rehearsal:
    rehearsal = agent.registry.parts["rehearsal"]
    assert isinstance(rehearsal, Rehearsal)
    return rehearsal


def _carry_over(agent: Agent[Any]) -> None:
    """Brings what depends on the policy's weights up to date."""
    network = agent.policy.networks[0]
    for target, source in agent.spec.sources.items():
        if source is network:
            copy_weights(source, target)
    for optimizer in agent.registry.optimizers.values():
        start_from_weights(optimizer)
    if agent.buffer.on_policy:  # Its waiting steps were taken by another policy.
        agent.buffer.load_contents(None)
