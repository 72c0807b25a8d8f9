"""Finds variables that have stopped moving, by comparing checksums now and then. That costs a compiled step nothing."""

import warnings
import zlib

import tensorflow as tf

from rlphase import _keras_compat
from rlphase.optimizers._variables import Served

IDLE_UPDATES = 100


class DeadVariableWatch:
    """Warns once of each variable that `IDLE_UPDATES` steps were meant to move, and did not."""

    def __init__(self, served: Served) -> None:
        names = map(_keras_compat.variable_name, served.only_trainable(served.given))
        self._watched = [_Watched(name, variable) for name, variable in zip(names, served.trainable, strict=True)]
        self._looked_at = 0

    def look(self, moves: int) -> None:
        """`moves` counts the steps so far that were meant to move the variables."""
        if moves // IDLE_UPDATES == self._looked_at // IDLE_UPDATES:
            return
        self._looked_at = moves
        if dead := [each for each in self._watched if each.is_dead(moves)]:
            self._watched = [each for each in self._watched if each not in dead]
            names = ", ".join(repr(each.name) for each in dead)
            warnings.warn(
                f"{names} has not moved in {IDLE_UPDATES} updates in a row. Look for dead or saturated "
                "units, a stopped gradient or a rate too small; or build it with trainable=False.",
                stacklevel=3,
            )


class _Watched:
    def __init__(self, name: str, variable: tf.Variable) -> None:
        self.name = name
        self._variable = variable
        self._checksum = _checksum(variable)
        self._moved_at = 0
        self._needs_second_look = False

    def is_dead(self, moves: int) -> bool:
        if (checksum := _checksum(self._variable)) != self._checksum:
            self._checksum = checksum
            self._moved_at = moves
            # In a long run, a single number such as a critic's last bias comes back to the same value by chance.
            self._needs_second_look = self._variable.shape.num_elements() == 1
            return False
        if self._needs_second_look:
            self._needs_second_look = False
            return False
        return moves - self._moved_at >= IDLE_UPDATES


def _checksum(variable: tf.Variable) -> int:
    return zlib.crc32(variable.numpy().tobytes())
