"""Finds variables that have stopped moving, by comparing checksums now and then. That costs a compiled step nothing."""

import warnings
import zlib

import numpy as np

from rlphase import _keras_compat, _tf_internals
from rlphase.optimizers._variables import Served

IDLE_UPDATES = 100


class DeadVariableWatch:
    """Warns once of each variable that `IDLE_UPDATES` steps were meant to move, and did not."""

    def __init__(self, served: Served) -> None:
        self._read = _tf_internals.variable_reader([(each.handle, each.dtype) for each in served.trainable])
        names = map(_keras_compat.variable_name, served.only_trainable(served.given))
        self._watched = [_Watched(name, value) for name, value in zip(names, self._read(), strict=True)]
        self._looked_at = 0

    def look(self, moves: int) -> None:
        """`moves` counts the steps so far that were meant to move the variables."""
        if moves // IDLE_UPDATES == self._looked_at // IDLE_UPDATES:
            return
        self._looked_at = moves
        if dead := [repr(each.name) for each, value in zip(self._watched, self._read()) if each.has_died(value, moves)]:
            warnings.warn(
                f"{', '.join(dead)} has not moved in {IDLE_UPDATES} updates in a row. Look for dead or saturated "
                "units, a stopped gradient or a rate too small; or build it with trainable=False.",
                stacklevel=3,
            )


class _Watched:
    def __init__(self, name: str, value: np.ndarray) -> None:
        self.name = name
        self._checksum = zlib.crc32(value.tobytes())
        self._moved_at = 0
        self._needs_second_look = False
        self._is_dead = False

    def has_died(self, value: np.ndarray, moves: int) -> bool:
        """True only the first time that the variable is found dead."""
        if self._is_dead:
            return False
        if (checksum := zlib.crc32(value.tobytes())) != self._checksum:
            self._checksum = checksum
            self._moved_at = moves
            # In a long run, a single number such as a critic's last bias comes back to the same value by chance.
            self._needs_second_look = value.size == 1
        elif self._needs_second_look:
            self._needs_second_look = False
        else:
            self._is_dead = moves - self._moved_at >= IDLE_UPDATES
        return self._is_dead
