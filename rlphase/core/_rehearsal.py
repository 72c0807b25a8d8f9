"""Keeps a cloned policy from being wiped out by a critic that has yet to learn."""

import dataclasses
from collections.abc import Callable

import numpy as np

from rlphase import _keras_compat
from rlphase._metrics import Total
from rlphase._signals import uninterrupted
from rlphase._storage import _format
from rlphase._storage._schema import check_rows
from rlphase.acting._actor import Actor
from rlphase.core._clock import Clock
from rlphase.core._cloner import Cloner, spec_of
from rlphase.demonstrations._steps import DemonstratedSteps
from rlphase.optimizers import Adam
from rlphase.optimizers._ownership import state_variables
from rlphase.optimizers._variables import read, write
from rlphase.phase import PhaseContext

_FIRST_RATE = 1e-3
_MOST_BYTES = 2**25
"""Of demonstrations. Every checkpoint holds them until the rehearsal is over."""


@dataclasses.dataclass
class _Course:
    steps: DemonstratedSteps
    cloner: Cloner
    adam: Adam
    updates: int
    batch_size: int
    sequence_length: int
    done: int = 0


class Rehearsal:
    """Hands a policy over from cloning to the agent's own updates. It is idle until `begin`.

    Each of those updates is followed by one of cloning. Their effect on the policy grows from nothing, while the
    rate of cloning fades to 0. Critics learn at full speed all along.
    """

    def __init__(self, actor: Actor, phase: PhaseContext, mode: str) -> None:
        self._actor, self._phase, self._mode = actor, phase, mode
        self._course: _Course | None = None

    def begin(self, steps: DemonstratedSteps, updates: int, batch_size: int, sequence_length: int) -> None:
        self._course = (
            self._new_course(steps.within(_MOST_BYTES), updates, batch_size, sequence_length) if updates else None
        )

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
        return _Course(steps, cloner, adam, updates, batch_size, sequence_length)

    def around(self, learn: Callable[[], list[Total]], clock: Clock, generator: np.random.Generator) -> list[Total]:
        """Calls `learn`, which makes the agent's updates, and returns their metrics with its own."""
        if (course := self._course) is None:
            return learn()
        weights = list(map(_keras_compat.raw, self._actor.policy.networks[0].trainable_weights))
        before, start, progress = read(weights), clock.updates, course.done / course.updates
        totals = learn()
        if not (count := min(clock.updates - start, course.updates - course.done)):
            return totals
        with uninterrupted:
            write(weights, [old + progress**2 * (new - old) for old, new in zip(before, read(weights))])
            course.adam.learning_rate = _FIRST_RATE * (1 - progress) ** 2
            course.done += count
            if course.done == course.updates:
                self._course = None
        return [*totals, ("rehearsal_loss", count, count * course.cloner.learn(course.steps, generator, count))]

    def snapshot(self) -> _format.Rehearsal | None:
        if (course := self._course) is None:
            return None
        return {
            "updates": course.updates,
            "done": course.done,
            "batch_size": course.batch_size,
            "sequence_length": course.sequence_length,
            "steps": course.steps.columns,
            "optimizer": [np.asarray(variable.numpy()) for variable in state_variables(course.adam)],
        }

    def load(self, snapshot: _format.Rehearsal | None) -> None:
        if snapshot is None or snapshot["done"] >= snapshot["updates"]:
            self._course = None
            return
        steps = DemonstratedSteps.checked(spec_of(self._actor), snapshot["steps"])
        course = self._new_course(steps, snapshot["updates"], snapshot["batch_size"], snapshot["sequence_length"])
        variables = state_variables(course.adam)
        types = [(tuple(variable.shape), variable.dtype.as_numpy_dtype) for variable in variables]
        check_rows("the rehearsal's optimizer", [value[None] for value in snapshot["optimizer"]], 1, types)
        for variable, value in zip(variables, snapshot["optimizer"]):
            variable.assign(np.array(value))
        course.done = snapshot["done"]
        self._course = course
