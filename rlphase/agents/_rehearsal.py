"""Keeps a cloned policy from being wiped out by a critic that has yet to learn."""

import dataclasses

import numpy as np

from rlphase import _stored
from rlphase.acting._actor import Actor
from rlphase.agents._cloner import Cloner, spec_of
from rlphase.data._demonstrated import DemonstratedSteps
from rlphase.data._schema import check_rows
from rlphase.optimizers import Adam
from rlphase.optimizers._ownership import state_variables
from rlphase.phase import PhaseContext
from rlphase.runs._means import Total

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
    """Follows each of an agent's updates with one of cloning, at a rate that fades to 0. It is idle until `begin`."""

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

    def follow(self, updates: int, generator: np.random.Generator) -> list[Total]:
        """Takes in that the agent has made so many updates, and returns its own metrics."""
        if (course := self._course) is None or not updates:
            return []
        count = min(updates, course.updates - course.done)
        course.adam.learning_rate = _FIRST_RATE * (1 - course.done / course.updates) ** 2
        loss = course.cloner.learn(course.steps, generator, count)
        course.done += count
        if course.done == course.updates:
            self._course = None
        return [("rehearsal_loss", count, count * loss)]

    def snapshot(self) -> _stored.Rehearsal | None:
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

    def load(self, snapshot: _stored.Rehearsal | None) -> None:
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
