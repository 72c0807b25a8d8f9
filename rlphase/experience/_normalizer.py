"""Running statistics of observations."""

from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase.spaces import Leaves, Observations

_CLIP = 10.0


class Moments:
    """A running mean and standard deviation."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.mean, self._squares = 0, np.zeros(shape), np.zeros(shape)

    def add(self, value: np.ndarray) -> None:
        self.count += 1
        shift = value - self.mean
        self.mean = self.mean + shift / self.count
        self._squares = self._squares + shift * (value - self.mean)

    def add_many(self, values: np.ndarray) -> None:
        new = Moments(())
        new.count, new.mean, new._squares = len(values), values.mean(axis=0), len(values) * values.var(axis=0)
        self.merge(new)

    def merge(self, other: "Moments") -> None:
        shift, share = other.mean - self.mean, other.count / max(self.count + other.count, 1)
        self._squares = self._squares + other._squares + shift**2 * self.count * share
        self.count, self.mean = self.count + other.count, self.mean + shift * share

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self._squares / max(self.count, 1))

    def snapshot(self) -> dict[str, Any]:
        return {"count": self.count, "mean": np.asarray(self.mean), "squares": np.asarray(self._squares)}

    def load(self, snapshot: dict[str, Any]) -> None:
        self.count = snapshot["count"]
        self.mean, self._squares = np.array(snapshot["mean"]), np.array(snapshot["squares"])


class Normalizer:
    """Standardises each Box of an observation, except images: uint8 ones with two axes or more.

    Networks see new statistics only after `publish`, so an agent can keep them fixed through a round.
    """

    def __init__(self, observations: Observations, enabled: bool) -> None:
        self.moments = {
            index: Moments(space.shape)
            for index, space in enumerate(observations.leaves)
            if enabled and isinstance(space, spaces.Box) and (space.dtype != np.uint8 or len(space.shape) < 2)
        }
        self._published = {
            index: tf.Variable(np.stack([moments.mean, moments.mean + 1]), dtype=tf.float32, trainable=False)
            for index, moments in self.moments.items()
        }
        self.variables = list(self._published.values())

    def add(self, leaves: Leaves) -> None:
        for index, moments in self.moments.items():
            moments.add(leaves[index])

    def publish(self) -> None:
        for index, moments in self.moments.items():
            deviation = np.where(moments.deviation > 1e-8, moments.deviation, 1.0)
            self._published[index].assign(np.stack([moments.mean, deviation]).astype(np.float32), read_value=False)

    def scale(self, index: int, values: tf.Tensor) -> tf.Tensor:
        if index not in self._published:
            return values
        mean, deviation = tf.unstack(self._published[index])
        return tf.clip_by_value((values - mean) / deviation, -_CLIP, _CLIP)

    def snapshot(self) -> list[dict[str, Any]]:
        return [moments.snapshot() for moments in self.moments.values()]

    def load(self, snapshot: list[dict[str, Any]]) -> None:
        for moments, saved in zip(self.moments.values(), snapshot):
            moments.load(saved)
