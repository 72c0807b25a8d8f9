"""Keeps a cloned policy from being wiped out by a critic that has yet to learn."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rlphase._metrics import Total
from rlphase._signals import uninterrupted
from rlphase._storage import _format
from rlphase._storage._schema import check_schema
from rlphase.acting._actor import Actor
from rlphase.core._clock import Clock
from rlphase.core._cloner import Cloner, spec_of
from rlphase.demonstrations._steps import DemonstratedSteps
from rlphase.optimizers import Adam
from rlphase.optimizers._variables import read, write
from rlphase.phase import PhaseContext

_FIRST_RATE = 1e-3
_MOST_BYTES = 2**25
"""Of demonstrations. Every checkpoint holds them until the rehearsal is over."""


@dataclasses.dataclass
class _Course:
    """A rehearsal in progress, which is `done` of its `updates` along."""

    steps: DemonstratedSteps
    cloner: Cloner
    adam: Adam
    policy_weights: list[tf.Variable]
    updates: int
    batch_size: int
    sequence_length: int
    done: int = 0


class Rehearsal:
    """Hands a policy over from cloning to the agent's own updates. It is idle until `begin`.

    Each of those updates is followed by one of cloning. Their effect on the policy grows from nothing, while the
    rate of cloning fades to 0. Critics learn at full speed all along, and so does a critic's head on a shared torso.

    Args:
        phase: that of the pass which cloning learns from.
        mode: how to compile.
    """

    def __init__(self, actor: Actor, phase: PhaseContext, mode: str) -> None:
        self._actor = actor
        self._phase = phase
        self._mode = mode
        self._course: _Course | None = None

    def begin(self, steps: DemonstratedSteps, updates: int, batch_size: int, sequence_length: int) -> None:
        """Starts a rehearsal that lasts for the agent's next `updates`."""
        steps = steps.within(_MOST_BYTES)
        self._course = self._new_course(steps, updates, batch_size, sequence_length) if updates else None

    def end(self) -> None:
        self._course = None

    def _new_course(self, steps: DemonstratedSteps, updates: int, batch_size: int, sequence_length: int) -> _Course:
        adam = Adam(_FIRST_RATE)
        cloner = Cloner(
            self._actor,
            adam,
            phase=self._phase,
            mode=self._mode,
            batch_size=batch_size,
            sequence_length=sequence_length,
        )
        return _Course(steps, cloner, adam, cloner.reached_weights(steps), updates, batch_size, sequence_length)

    def around(self, learn: Callable[[], list[Total]], clock: Clock, generator: np.random.Generator) -> list[Total]:
        """Calls `learn`, which makes the agent's updates, and returns their metrics with its own."""
        if (course := self._course) is None:
            return learn()
        weights = course.policy_weights
        weights_before = read(weights)
        updates_before = clock.updates
        totals = learn()
        count = min(clock.updates - updates_before, course.updates - course.done)
        if not count:
            return totals
        progress = course.done / course.updates
        with uninterrupted:
            write(weights, [old + progress**2 * (new - old) for old, new in zip(weights_before, read(weights))])
            course.adam.learning_rate = _FIRST_RATE * (1 - progress) ** 2
            course.done += count
            if course.done == course.updates:
                self.end()
        loss = course.cloner.learn(course.steps, generator, count)
        return [*totals, ("rehearsal_loss", count, count * loss)]

    def snapshot(self) -> _format.Rehearsal | None:
        if (course := self._course) is None:
            return None
        return {
            "updates": course.updates,
            "done": course.done,
            "batch_size": course.batch_size,
            "sequence_length": course.sequence_length,
            "steps": course.steps.columns,
            "optimizer": course.cloner.optimizer_state(),
        }

    def load(self, snapshot: _format.Rehearsal | None) -> None:
        check_schema(snapshot, _format.Rehearsal | None, "the rehearsal")
        if snapshot is None or snapshot["done"] >= snapshot["updates"]:
            self.end()
            return
        steps = DemonstratedSteps.checked(spec_of(self._actor), snapshot["steps"])
        course = self._new_course(steps, snapshot["updates"], snapshot["batch_size"], snapshot["sequence_length"])
        course.cloner.load_optimizer_state(snapshot["optimizer"])
        course.done = snapshot["done"]
        self._course = course
