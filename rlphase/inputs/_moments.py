"""Running means and standard deviations, which do not depend on how the values are cut into batches."""

import copy
import math

import numpy as np

from rlphase._storage import _format
from rlphase._storage._schema import Damage, check_rows

_BLOCK = 256
_MOST_WAITING = 2**20
"""Values are screened for outliers in blocks of that many rows, or fewer if they would exceed this many numbers."""
_TAIL = 16
"""The bulk of a block is what remains without the lowest and the highest sixteenth."""
_FEWEST_FOR_BULK = 64
"""Fewer values are judged by the earlier ones alone."""
_FENCE = 20.0
"""An outlier lies this many widths of the bulk, and this many standard deviations, outside the bulk."""
_RARE_FENCE = 1000.0
"""Where the bulk is constant, an outlier lies this many times as far from it as the other rare values."""


class Moments:
    """A running mean and standard deviation. It sums the distances from the first value, one after the other."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self._origin = np.zeros(shape)
        self._sums = np.zeros(shape)
        self._squares = np.zeros(shape)

    def add(self, values: np.ndarray) -> None:
        if not self.count:
            self._origin = np.array(values[0], np.float64)
        distances = np.subtract(values, self._origin, dtype=np.float64)
        squares = np.square(distances)
        distances[0] += self._sums
        squares[0] += self._squares
        self._sums = distances.cumsum(axis=0)[-1]
        self._squares = squares.cumsum(axis=0)[-1]
        self.count += len(values)

    def merge(self, other: _format.Moments) -> None:
        if not other["count"]:
            return
        if not self.count:
            self._origin = np.array(other["origin"])
        shift = other["origin"] - self._origin
        self._squares = self._squares + other["squares"] + shift * (2 * other["sums"] + other["count"] * shift)
        self._sums = self._sums + other["sums"] + other["count"] * shift
        self.count += other["count"]

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sums / max(self.count, 1)

    @property
    def deviation(self) -> np.ndarray:
        count = max(self.count, 1)
        return np.sqrt(np.maximum(self._squares / count - np.square(self._sums / count), 0.0))

    def snapshot(self) -> _format.Moments:
        origin, sums, squares = map(np.array, (self._origin, self._sums, self._squares))
        return {"count": self.count, "origin": origin, "sums": sums, "squares": squares}

    def load(self, snapshot: _format.Moments) -> None:
        self.count = snapshot["count"]
        self._origin = np.array(snapshot["origin"])
        self._sums = np.array(snapshot["sums"])
        self._squares = np.array(snapshot["squares"])


class ScreenedMoments(Moments):
    """The moments of blocks of values, in each of which an outlier counts as the nearest value of the bulk.

    Attributes:
        varies: for each feature, whether the bulk of its values has ever varied. Until then its rare values are
            judged by each other.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.varies = np.zeros(shape, bool)

    def add(self, values: np.ndarray) -> None:
        if self.count and len(values) < _FEWEST_FOR_BULK:
            low = high = self.mean
        else:
            ordered = np.sort(values, axis=0)
            tail = len(values) // _TAIL
            low, high = ordered[tail], ordered[-1 - tail]
            if not self.count:
                self._origin = np.array(ordered[len(values) // 2])
            self._note_variation((low != self._origin) | (high != self._origin))

        margin = _FENCE * np.maximum(high - low, self.deviation)
        is_outlier = self.varies & ((values < low - margin) | (values > high + margin))
        distances = np.where(is_outlier, np.clip(values, low, high), values) - self._origin
        if not self.varies.all():
            distances = self._screen_rare_values(distances)
        self._sums = self._sums + distances.sum(axis=0)
        self._squares = self._squares + np.square(distances).sum(axis=0)
        self.count += len(values)

    def _screen_rare_values(self, distances: np.ndarray) -> np.ndarray:
        """For features whose bulk is constant: leaves out an outlier, and forgets one that came before all others."""
        sizes = np.abs(distances)
        largest = sizes.max(axis=0)
        was_outlier = ~self.varies & (largest > 0) & (self.deviation > _RARE_FENCE * largest)
        self._sums = np.where(was_outlier, 0.0, self._sums)
        self._squares = np.where(was_outlier, 0.0, self._squares)
        others = np.maximum(np.sqrt(self._squares), np.where(sizes < largest, sizes, 0.0).max(axis=0))
        return np.where(~self.varies & (others > 0) & (sizes > _RARE_FENCE * others), 0.0, distances)

    def _note_variation(self, varies: np.ndarray) -> None:
        """When a feature starts to vary, forgets the rare values that gave its scale: they may be outliers."""
        starts = varies & ~self.varies
        self._sums = np.where(starts, 0.0, self._sums)
        self._squares = np.where(starts, 0.0, self._squares)
        self.varies = self.varies | varies


class RobustMoments:
    """Running moments that outliers do not move, wherever they come.

    A sum that has held an outlier never gets its precision back. So values wait until they fill a block, and are
    judged by their neighbours before they are summed.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._summed = ScreenedMoments(shape)
        rows = min(_BLOCK, math.ceil(_MOST_WAITING / max(math.prod(shape), 1)))
        self._block = np.empty((rows, *shape))
        self._waiting = 0

    @property
    def count(self) -> int:
        return self._summed.count + self._waiting

    def add(self, values: np.ndarray) -> None:
        while len(values) >= (room := len(self._block) - self._waiting):
            self._block[self._waiting :] = values[:room]
            self._summed.add(self._block)
            self._waiting = 0
            values = values[room:]
        self._block[self._waiting : self._waiting + len(values)] = values
        self._waiting += len(values)

    def current(self) -> ScreenedMoments:
        """The moments of the values so far."""
        moments = copy.copy(self._summed)
        if self._waiting:
            moments.add(self._block[: self._waiting])
        return moments

    def merge(self, other: _format.RobustMoments) -> None:
        self._summed.merge(other)
        self._summed.varies = self._summed.varies | other["varies"]
        self.add(other["waiting"])

    def snapshot(self) -> _format.RobustMoments:
        waiting = self._block[: self._waiting].copy()
        return {**self._summed.snapshot(), "varies": np.array(self._summed.varies), "waiting": waiting}

    def check_snapshot(self, snapshot: _format.RobustMoments) -> None:
        what = "the statistics of the observations"
        rows = [snapshot["origin"], snapshot["sums"], snapshot["squares"], snapshot["varies"]]
        dtypes = (np.float64, np.float64, np.float64, bool)
        check_rows(what, [row[None] for row in rows], 1, [(self.shape, dtype) for dtype in dtypes])
        waiting = snapshot["waiting"]
        if not waiting.ndim or len(waiting) >= _BLOCK:
            raise Damage(f"{what} cannot have values of shape {waiting.shape} waiting")
        check_rows(what, [waiting], len(waiting), [(self.shape, np.float64)])

    def load(self, snapshot: _format.RobustMoments) -> None:
        self._summed.load(snapshot)
        self._summed.varies = np.array(snapshot["varies"])
        self._waiting = 0
        self.add(snapshot["waiting"])
