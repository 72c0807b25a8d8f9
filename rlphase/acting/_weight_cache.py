"""Spares a policy in NumPy most readings of its weights. One reading costs more than a small network's forward pass."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from rlphase._numpy import NumPyProgram, Values
from rlphase._tf_internals import has_fast_calls, op_watch
from rlphase.optimizers._variables import to_vector

_MOST_ENTRIES_FROM_AN_UPDATE = 2**17
"""Enough for SAC's default actor. A copy out of an update takes longer the more there are, and a reading does not."""


class WeightCache:
    """Gives NumPy programs their weights, which are always the present ones.

    Inside `holding()`, it reads them again only if TensorFlow has run something since it last saw them. An update is
    such a run, so the update of a small network gives the new weights among its results.

    Args:
        variables: those that an update should give, if they are few enough.
    """

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        floats = [variable for variable in variables if variable.dtype == tf.float32]
        ends = list(itertools.accumulate(variable.shape.num_elements() for variable in floats))
        self._from_updates = floats if max(ends, default=0) <= _MOST_ENTRIES_FROM_AN_UPDATE else []
        self._vector = np.empty(ends[-1] if self._from_updates else 0, np.float32)
        """What the last update gave."""
        self._views = {
            id(variable.handle): self._vector[start:end].reshape(variable.shape)
            for variable, start, end in zip(self._from_updates, [0, *ends], ends)
        }
        """By handle, a variable's part of the vector."""
        self._views_of: dict[NumPyProgram, list[np.ndarray] | None] = {}
        """Those of each program's variables, or None if one of them has none."""
        self._is_holding = False
        self.forget()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """A block in which weights are kept from one call to the next. That saves time, and changes no result."""
        if self._is_holding or not has_fast_calls():
            yield
            return
        op_watch.start(self)
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
            self.forget()
            op_watch.stop(self)

    def of(self, program: NumPyProgram) -> Values:
        """The weights to call a program with."""
        if not self._is_holding:
            return program.read_weights()
        epoch = op_watch.epoch  # Taken first, so that a write by another thread during the reading counts as later.
        kept_in, weights = self._kept.get(program, (None, []))
        if kept_in is not epoch:
            weights = program.read_weights(self._as_updated(program, epoch))
            self._kept[program] = epoch, weights
        return weights

    def _as_updated(self, program: NumPyProgram, epoch: object) -> list[np.ndarray] | None:
        """A program's variables as the last update gave them; None if it left one out, or anything has run since."""
        if program not in self._views_of:
            views = [self._views[id(handle)] for handle in program.handles if id(handle) in self._views]
            self._views_of[program] = views if len(views) == len(program.handles) else None
        return self._views_of[program] if self._updated_in is epoch else None

    def forget(self) -> None:
        """Call it before an update. Kept weights share memory with their variables, which would have to move."""
        self._kept: dict[NumPyProgram, tuple[object, Values]] = {}
        """Each program's weights, after the epoch of `op_watch` in which they are true."""
        self._updated_in: object = None
        """The epoch in which the vector is true."""

    def as_vector(self) -> tf.Tensor:
        """Inside an update, once it is done: the result that is to be passed to `take_vector`."""
        return to_vector([each.read_value() for each in self._from_updates]) if self._from_updates else tf.zeros(0)

    def take_vector(self, vector: np.ndarray) -> None:
        """Takes the value of `as_vector` from the update that has just run."""
        if self._is_holding:
            self._vector[:] = vector
            self._updated_in = op_watch.epoch
