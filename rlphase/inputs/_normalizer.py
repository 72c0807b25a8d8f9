"""The running statistics of observations, and the variables through which networks see them."""

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._storage import _format
from rlphase._storage._schema import mismatch
from rlphase.inputs._moments import RobustMoments
from rlphase.networks._standardize import Standardize, as_statistics, identity, standardized
from rlphase.spaces import Leaves, Observations

_GROWTH = 1 / 32
_LONGEST_WAIT = 1000
"""Statistics are due to be published once their count has grown by that share, or by this many observations."""
_MOST_UNAPPLIED = 8192
"""Statistics that no network sees serve only for warnings, and stop at this count."""
_COARSEST_STEP = 0.01
"""In standard deviations: float32 serves for a feature while its steps are no larger."""


class Normalizer:
    """Keeps the mean and the deviation of each feature of an observation's Boxes, except images.

    They are applied in one of two places. With `normalize_observations`, `scale` applies them before any network.
    Without it, each default torso applies them in its first layer. Either sees new statistics only after `publish`,
    so an agent can keep them fixed through a rollout.

    Attributes:
        enabled: whether `scale` standardises.
        moments: by the index of the leaf.
        variables: those that `scale` reads.
        frozen: whether published statistics stay. A feature whose unit was not known still gets one.
        published: the count of observations at the last `publish`.
    """

    def __init__(self, observations: Observations, enabled: bool, defaults: Defaults) -> None:
        def is_image(index: int) -> bool:
            space = observations.spaces[index]
            image = observations.images[index] is not None
            in_version_1 = space.dtype == np.uint8 and len(space.shape) >= 2
            return image if not enabled or image == in_version_1 or defaults.at_least(2) else in_version_1

        self.enabled = enabled
        self._boxes = {
            index: space
            for index, space in enumerate(observations.spaces)
            if isinstance(space, spaces.Box) and not is_image(index)
        }
        self.moments = {index: RobustMoments(box.shape) for index, box in self._boxes.items()}
        self._variables = {
            index: tf.Variable(identity(box.shape), trainable=False) for index, box in self._boxes.items() if enabled
        }
        self.variables = list(self._variables.values())
        self._readers = [(variable, self.feature_numbers(index)) for index, variable in self._variables.items()]
        """Each variable that is published to, with the number of the feature in each of its entries."""
        self.frozen = False
        self._pools: dict[int, tuple[int, ...]] = {}
        self.published = 0

    @property
    def count(self) -> int:
        return next(iter(self.moments.values())).count if self.moments else 0

    @property
    def is_applied(self) -> bool:
        """Whether any network sees standardised observations."""
        return bool(self._readers)

    @property
    def gives_zeros(self) -> bool:
        """Whether the layers still wait for their first statistics, so that nothing could be learned through them."""
        return not self.enabled and not self.published

    def feature_numbers(self, index: int) -> np.ndarray:
        """Numbers the features of all leaves from 1 on, and gives those of one; or 0 if it has no statistics."""
        if index not in self._boxes:
            return np.array(0)
        start = 1 + sum(math.prod(box.shape) for earlier, box in self._boxes.items() if earlier < index)
        shape = self._boxes[index].shape
        return start + np.arange(math.prod(shape)).reshape(shape)

    def serve(self, layer: Standardize) -> None:
        """Publishes to a layer from now on."""
        self._readers += layer.variables_and_sources()
        if self.published:
            table = self._table()
            for variable, numbers in layer.variables_and_sources():
                variable.assign(table[:, numbers])

    # Keeping the statistics.

    def pool(self, *indices: int) -> None:
        """Gives some leaves of one shape the same statistics, which are those of all their values."""
        self._pools |= dict.fromkeys(indices, indices)

    def values_for(self, index: int, leaves: Leaves) -> np.ndarray:
        """What a batch of observations adds to the statistics of one leaf."""
        if index not in self._pools:
            return leaves[index]
        by_step = np.stack([leaves[each] for each in self._pools[index]], axis=1)
        return by_step.reshape(-1, *by_step.shape[2:])

    def begin(self) -> None:
        """Until the first statistics, has the layers give zeros, so that not even the first steps depend on units.

        A layer that was given statistics by `set_weights` keeps them, since its network has learned under them.
        """
        if self.count or self.enabled:
            return
        for variable, numbers in self._readers:
            statistics = variable.numpy()
            if np.array_equal(statistics, identity(numbers.shape)):
                variable.assign(as_statistics(np.zeros(numbers.shape), numbers == 0))
            elif statistics[1, numbers > 0].any():
                self.frozen = True

    def add(self, leaves: Leaves) -> None:
        if not self.published:
            self.begin()
        for index, moments in self.moments.items():
            if self.is_applied:
                moments.add(self.values_for(index, leaves))
            elif (room := _MOST_UNAPPLIED - moments.count) > 0:
                moments.add(self.values_for(index, leaves)[:room])

    def fit(self, batches: Iterable[Leaves]) -> None:
        """Adds these, and then freezes: a policy that is fitted under the statistics would not follow them."""
        for leaves in batches:
            self.add(leaves)
        self.publish()
        self.frozen = True

    def publish_if_due(self) -> None:
        """A few more observations hardly move the statistics, and to publish takes as long as a small update."""
        if self.count - self.published >= min(_GROWTH * self.published, _LONGEST_WAIT):
            self.publish()

    def publish(self) -> None:
        if self.count and self._readers:
            self._write(self._table())
        self.published = self.count

    def _table(self) -> np.ndarray:
        """The statistics of all features by number. Number 0 stands for what is left as it is."""
        current = [moments.current() for moments in self.moments.values()]
        return np.hstack([identity((1,)), *(as_statistics(m.mean.ravel(), m.deviation.ravel()) for m in current)])

    def _write(self, table: np.ndarray) -> None:
        for variable, numbers in self._readers:
            statistics = table[:, numbers]
            if self.frozen:
                earlier = variable.numpy()
                statistics = np.where(earlier[1] > 0, earlier, statistics)
            variable.assign(statistics, read_value=False)

    # Applying them.

    def widened(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """The values of a Box as floats: float64 if they are yet to lose their offset, and float32 would round them."""
        is_wide = index in self._boxes and not np.can_cast(values.dtype.as_numpy_dtype, np.float32)
        return tf.cast(values, tf.float64 if is_wide else tf.float32)

    def scale(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """The values of a Box in float32, standardised if that is `enabled`."""
        if index not in self._variables:
            return tf.cast(values, tf.float32)
        return standardized(values, self._variables[index])

    def typical(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """In place of `scale(index, values)`, made-up rows with the mean and the deviation of the real ones."""
        if index not in self.moments:
            return self.scale(index, values)
        noise = np.random.default_rng(index).normal(size=values.shape)
        standard = (noise - noise.mean(axis=0)) / noise.std(axis=0)
        moments = self.moments[index].current()
        return tf.constant(standard if self.enabled else moments.mean + moments.deviation * standard, tf.float32)

    def needs_float64(self, index: int) -> bool:
        """Whether a leaf has a feature so far from 0 that float32 would blur what the networks now see of it."""
        if not self.is_applied or index not in self._boxes or np.can_cast(self._boxes[index].dtype, np.float32):
            return False
        moments = self.moments[index].current()
        steps = np.spacing(np.abs(moments.mean).astype(np.float32))
        return bool((moments.varies & (steps > _COARSEST_STEP * moments.deviation)).any())

    # Saving them.

    def snapshot(self) -> list[_format.RobustMoments]:
        return [moments.snapshot() for moments in self.moments.values()]

    def load(self, snapshot: list[_format.RobustMoments]) -> None:
        """Before format 3, a checkpoint has statistics only with `normalize_observations`. Without, they start anew."""
        if not snapshot and not self.enabled:
            snapshot = [RobustMoments(box.shape).snapshot() for box in self._boxes.values()]
        if len(snapshot) != len(self.moments):
            fix = "Build the agent as it was built then."
            raise mismatch("the number of Boxes with statistics", len(snapshot), len(self.moments), fix)
        for moments, saved in zip(self.moments.values(), snapshot):
            moments.check_snapshot(saved)
        for moments, saved in zip(self.moments.values(), snapshot):
            moments.load(saved)
