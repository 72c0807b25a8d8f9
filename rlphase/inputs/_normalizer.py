"""Running statistics of observations."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._storage import _format
from rlphase.spaces import Leaves, Observations

_CLIP = 10.0


class Moments:
    """A running mean and standard deviation, which do not depend on how the values are cut into batches.

    It sums the distances from the first value, one value after the other.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self._origin, self._sums, self._squares = np.zeros(shape), np.zeros(shape), np.zeros(shape)

    def add(self, values: np.ndarray) -> None:
        if not self.count:
            self._origin = np.array(values[0], np.float64)
        distances = np.subtract(values, self._origin, dtype=np.float64)
        squares = np.square(distances)
        distances[0] += self._sums
        squares[0] += self._squares
        self._sums, self._squares = distances.cumsum(axis=0)[-1], squares.cumsum(axis=0)[-1]
        self.count += len(values)

    def merge(self, other: _format.Moments) -> None:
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
        origin, sums, squares = map(np.asarray, (self._origin, self._sums, self._squares))
        return {"count": self.count, "origin": origin, "sums": sums, "squares": squares}

    def load(self, snapshot: _format.Moments) -> None:
        self.count, self._origin = snapshot["count"], np.array(snapshot["origin"])
        self._sums, self._squares = np.array(snapshot["sums"]), np.array(snapshot["squares"])


class Normalizer:
    """Standardises each Box of an observation, except images.

    Networks see new statistics only after `publish`, so an agent can keep them fixed through a round.

    Attributes:
        frozen: whether it keeps its statistics, whatever it is given.
    """

    def __init__(self, observations: Observations, enabled: bool, defaults: Defaults) -> None:
        def is_image(index: int) -> bool:
            space, image = observations.spaces[index], observations.images[index] is not None
            in_version_1 = space.dtype == np.uint8 and len(space.shape) >= 2
            return image if image == in_version_1 or defaults.at_least(2) else in_version_1

        self.moments = {
            index: Moments(space.shape)
            for index, space in enumerate(observations.spaces)
            if enabled and isinstance(space, spaces.Box) and not is_image(index)
        }
        self._published = {
            index: tf.Variable(np.stack([moments.mean, moments.mean + 1]), dtype=tf.float32, trainable=False)
            for index, moments in self.moments.items()
        }
        self.variables = list(self._published.values())
        self.frozen = False
        self._pools: dict[int, tuple[int, ...]] = {}

    def pool(self, *indices: int) -> None:
        """Gives some leaves of one shape the same statistics, which are those of all their values."""
        self._pools |= dict.fromkeys(indices, indices)

    def values_for(self, index: int, leaves: Leaves) -> np.ndarray:
        """What a batch of observations adds to the statistics of one leaf."""
        if index not in self._pools:
            return leaves[index]
        by_step = np.stack([leaves[each] for each in self._pools[index]], axis=1)
        return by_step.reshape(-1, *by_step.shape[2:])

    def add(self, leaves: Leaves) -> None:
        if self.frozen:
            return
        for index, moments in self.moments.items():
            moments.add(self.values_for(index, leaves))

    def fit(self, batches: Iterable[Leaves]) -> None:
        """Adds these, and then freezes: a policy that is fitted under the statistics would not follow them."""
        for leaves in batches:
            self.add(leaves)
        self.publish()
        self.frozen = True

    def publish(self) -> None:
        if self.frozen:
            return
        for index, moments in self.moments.items():
            deviation = moments.deviation
            values = np.stack([moments.mean, np.where(deviation > 1e-8, deviation, 1.0)])
            self._published[index].assign(values.astype(np.float32), read_value=False)

    def scale(self, index: int, values: tf.Tensor) -> tf.Tensor:
        if index not in self._published:
            return values
        mean, deviation = tf.unstack(self._published[index])
        return tf.clip_by_value((values - mean) / deviation, -_CLIP, _CLIP)

    def snapshot(self) -> list[_format.Moments]:
        return [moments.snapshot() for moments in self.moments.values()]

    def load(self, snapshot: list[_format.Moments]) -> None:
        for moments, saved in zip(self.moments.values(), snapshot):
            moments.load(saved)
