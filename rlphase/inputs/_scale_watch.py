"""Tells the user of observations on a scale that an agent's networks cannot work with, or did not learn on."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._types import Env, Nest
from rlphase.envs._checks import space_of
from rlphase.envs._wrappers import wrappers_of
from rlphase.inputs._normalizer import Normalizer
from rlphase.networks import Network
from rlphase.networks._convolutional import CentredPixels
from rlphase.networks._flags import is_batch_norm
from rlphase.phase import EVAL
from rlphase.spaces import Leaves, Observations
from rlphase.spaces._observations import Scale

_FEWEST_FOR_SIZE = 200
_FEWEST_KNOWN = 500
"""So many observations show roughly how large each feature is, and then how much it varies."""
_FEWEST_COMPARED = 32
_MOST_COMPARED = 1024
"""So many show the scale of new data."""
_OTHER_SCALE = 100.0
"""The factor by which new data must differ. A better policy alone can take a feature ten deviations away."""
_SAME_WRAPPER = 0.25
"""In standard deviations: how far the statistics of two `NormalizeObservation` wrappers may lie apart."""

_LARGEST_FEATURE = 2000.0
_LARGEST_MEAN = 30.0
_LEAST_VARIATION = 1e-4
"""The limits of unit scale. Humanoid has forces of 400; MountainCar's speed varies by 0.005."""


class _Torso(NamedTuple):
    """A network with a user's own torso, and what makes example inputs for it."""

    name: str
    network: Network
    inputs: Callable[[Scale], Nest]


class ScaleWatch:
    """Compares the observations that reach an agent with those that it has learned on. Each warning is given once.

    Attributes:
        networks: all of the agent's.
    """

    def __init__(self, observations: Observations, normalizer: Normalizer) -> None:
        self._observations = observations
        self._normalizer = normalizer
        self.networks: list[Network] = []
        self._unchecked_torsos: list[_Torso] = []
        self._wrappers: list[Any] | None = None
        """The statistics of each `NormalizeObservation` around the training env, or None if that is not known."""
        self._source = ""
        self._gathered: list[Leaves] = []
        """The first batches from `_source`, until there are enough to compare."""
        self._demonstrated: list[Leaves] = []
        """A sample of demonstrations that came before the agent's scale was known."""
        self._warned: set[str] = set()

    def _warn_once(self, message: str, key: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=4)

    # A user's own torso gets observations as they are.

    def note_own_torso(self, name: str, network: Network, inputs: Callable[[Scale], Nest]) -> None:
        if self._normalizer.moments and not self._normalizer.enabled:
            self._unchecked_torsos.append(_Torso(name, network, inputs))

    def check_own_torsos(self) -> None:
        """As soon as the scale is known, warns if features far from unit scale reach a layer with weights."""
        if not self._unchecked_torsos or self._normalizer.count < _FEWEST_FOR_SIZE:
            return
        torsos, self._unchecked_torsos = self._unchecked_torsos, []
        for index, moments in self._normalizer.moments.items():
            current = moments.current()
            mean = current.mean.ravel()
            deviation = current.deviation.ravel()
            # BatchNorm copes with any size, but its epsilon and float32 drown a faint feature.
            suspects = (_too_large(mean, deviation), True), (_too_faint(mean, deviation), False)
            for (feature, copes), torso in itertools.product(suspects, torsos):
                if feature is not None and _reaches_weights(torso, index, feature, batch_norm_copes=copes):
                    self._warn_once(
                        f"The {self._observations.leaves[index].name} is far from unit scale: its entry {feature} is "
                        f"{mean[feature]:.3g} ± {deviation[feature]:.3g}. The torso of the {torso.name} network gets "
                        "it as it is, and will learn slowly or not at all. Set normalize_observations=True in the "
                        "config.",
                        "own torso",
                    )

    # What an env declares.

    def check_env(self, env: Env, name: str) -> None:
        """Refuses another range of pixels, warns of other wrappers, and compares the env's first observations."""
        self.check_pixel_ranges(env, name)
        self._source = name
        self._gathered = []
        found = _normalizing_wrappers(env)
        if self._wrappers is None or found is None:
            return
        if self._wrappers and not found:
            difference = f"behind Gymnasium's NormalizeObservation, which {name} lacks"
        elif found and not self._wrappers:
            difference = f"without the NormalizeObservation that {name} has"
        elif found and not _are_alike(found[0], self._wrappers[0]):
            difference = f"behind a NormalizeObservation with other statistics than the one of {name}"
        else:
            return
        self._source = ""
        self._warn_once(
            f"The agent was trained {difference}, so it gets observations on another scale. Give both envs the same "
            "wrapper with the same `obs_rms`. Or train without it: default torsos standardise observations, and "
            "normalize_observations=True does so for your own.",
            name,
        )

    def check_pixel_ranges(self, env: Env, name: str) -> None:
        if not any(self._observations.images) or not self._centres_pixels():
            return
        found = Observations(space_of(env, "observation"))
        for leaf, own, other in zip(self._observations.leaves, self._observations.images, found.images):
            if own is not None and other is not None and (own.low, own.high) != (other.low, other.high):
                raise ValueError(
                    f"The {leaf.name} of {name} is {other}, but the agent was built for pixels from {own.low:g} to "
                    f"{own.high:g}. Give every env the same wrappers."
                )

    def _centres_pixels(self) -> bool:
        """Whether a network depends on the range of pixels that the agent was built for."""
        layers = (layer for network in self.networks for layer in _keras_compat.sublayers(network))
        return any(isinstance(layer, CentredPixels) for layer in layers)

    def note_training_env(self, env: Env) -> None:
        self.check_env(env, "the training env")
        self._wrappers = _normalizing_wrappers(env)

    def check_export(self) -> None:
        if self._wrappers:
            warnings.warn(
                "The agent was trained behind Gymnasium's NormalizeObservation, which is no part of the export. Its "
                "caller must standardise observations by the wrapper's `obs_rms`. Or train without the wrapper: the "
                "statistics of default torsos and of normalize_observations=True are exported.",
                stacklevel=4,
            )

    # What the data show.

    def look_at(self, leaves: Leaves) -> None:
        """Takes a batch of observations from the env that was checked last."""
        if self._demonstrated and self._normalizer.count >= _FEWEST_KNOWN:
            self._compare_demonstrations()
        if not self._source:
            return
        self._gathered.append(leaves)
        if sum(len(batch[0]) for batch in self._gathered) >= _FEWEST_COMPARED:
            self._compare(self._gathered, self._source)
            self._source = ""
            self._gathered = []

    def check_demonstrations(self, episodes: Sequence[Leaves]) -> None:
        """Refuses pixels from 0 to 1 where the space has them run to 255, and warns of features on another scale."""
        for index, (leaf, image) in enumerate(zip(self._observations.leaves, self._observations.images)):
            if image is not None and image.high == 255 and leaf.space.dtype.kind == "f":
                pixels = [leaves[index] for leaves in episodes]
                if all(each.max() <= 1 for each in pixels) and any((each % 1).any() for each in pixels):
                    raise ValueError(
                        f"The {leaf.name} of the demonstrations has no pixel above 1, but the agent was built for "
                        f"{image}. Record them with the same wrappers."
                    )
        if self._normalizer.moments:
            stride = math.ceil(sum(len(leaves[0]) for leaves in episodes) / _MOST_COMPARED)
            self._demonstrated = [[leaf[::stride] for leaf in leaves] for leaves in episodes]
            if self._normalizer.count >= _FEWEST_KNOWN:
                self._compare_demonstrations()

    def _compare_demonstrations(self) -> None:
        sample, self._demonstrated = self._demonstrated, []
        self._compare(sample, "the demonstrations")

    def _compare(self, batches: Sequence[Leaves], source: str) -> None:
        if self._normalizer.count < _FEWEST_KNOWN:
            return
        for index, moments in self._normalizer.moments.items():
            known = moments.current()
            varies = known.varies & (known.deviation > 0)
            values = np.concatenate([leaves[index] for leaves in batches])[:, varies].astype(np.float64)
            if not values.size:
                continue
            mean, deviation = known.mean[varies], known.deviation[varies]
            distances = np.median(np.abs(values - mean), axis=0) / deviation
            shrinkage = np.hypot(mean, deviation) / np.maximum(np.abs(values).max(axis=0), np.finfo(np.float32).tiny)
            is_far = distances.max() > _OTHER_SCALE or np.median(distances) > _OTHER_SCALE / 5
            if is_far or (values.any() and shrinkage.min() > _OTHER_SCALE):
                worst = (distances if is_far else shrinkage).argmax()
                self._warn_once(
                    f"The {self._observations.leaves[index].name} from {source} is on another scale than the agent "
                    f"has learned on: its entry {np.flatnonzero(varies)[worst]} is {values[:, worst].mean():.3g} ± "
                    f"{values[:, worst].std():.3g}, and was {mean[worst]:.3g} ± {deviation[worst]:.3g}. Check that "
                    "it has the same units and wrappers.",
                    source,
                )

    # Saving.

    def snapshot(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        if self._wrappers is None:
            return None
        return [(np.array(each.mean), np.array(each.var)) for each in self._wrappers[:1]]

    def load(self, snapshot: Sequence[Sequence[np.ndarray]] | None) -> None:
        self._wrappers = None if snapshot is None else [_Statistics(*each) for each in snapshot]


class _Statistics(NamedTuple):
    """Stands in for a wrapper's `obs_rms`."""

    mean: np.ndarray
    var: np.ndarray


def _normalizing_wrappers(env: Env) -> list[Any] | None:
    """The statistics of each `NormalizeObservation` around an env. None if there may be some in another process."""
    kinds = gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation
    found = [wrapper.obs_rms for wrapper in wrappers_of(env) if isinstance(wrapper, kinds)]
    return found if found or isinstance(env.unwrapped, gym.Env | gym.vector.SyncVectorEnv) else None


def _are_alike(one: Any, other: Any) -> bool:
    if np.shape(one.mean) != np.shape(other.mean):
        return False
    gaps = np.abs(one.mean - other.mean), np.abs(np.sqrt(one.var) - np.sqrt(other.var))
    return bool((np.maximum(*gaps) <= _SAME_WRAPPER * np.sqrt(other.var)).all())


def _too_large(mean: np.ndarray, deviation: np.ndarray) -> int | None:
    """The index of the largest feature, if the features are far above unit scale. One huge one drowns all others."""
    sizes = np.hypot(mean, deviation)
    return int(sizes.argmax()) if sizes.max() > _LARGEST_FEATURE or sizes.mean() > _LARGEST_MEAN else None


def _too_faint(mean: np.ndarray, deviation: np.ndarray) -> int | None:
    """The index of a feature that hardly varies, if many do. A few are usual, such as the height of a body at rest."""
    sizes = np.hypot(mean, deviation)
    is_faint = (deviation > 0) & (deviation < _LEAST_VARIATION * np.maximum(sizes, 1))
    return int(is_faint.argmax()) if 4 * is_faint.sum() >= max(np.count_nonzero(deviation), 1) else None


def _reaches_weights(torso: _Torso, index: int, feature: int, *, batch_norm_copes: bool) -> bool:
    """Whether a feature comes to a layer with weights as it is. A torso that normalises or rescales it changes it."""
    marker = np.float32(1234.567)  # No layer makes this number by chance.

    def marked(leaf: int, values: tf.Tensor) -> tf.Tensor:
        example = np.zeros(values.shape, np.float32)
        if leaf == index:
            example.reshape(len(example), -1)[:, feature] = marker
        return tf.constant(example)

    calls = _inputs_of_weights(torso.network, torso.inputs(marked))
    return any((values == marker).any() for layer, values in calls if not (batch_norm_copes and is_batch_norm(layer)))


def _inputs_of_weights(network: Network, inputs: Nest) -> Iterator[tuple[Any, np.ndarray]]:
    """The innermost layers with trainable weights, each with what it gets in a pass."""
    found: list[tuple[Any, Any]] = []

    def on_call(method: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_inner_weights = any(inner.weights for inner in _keras_compat.sublayers(layer))
        if layer.trainable_weights and not has_inner_weights:
            found.extend((layer, tensor) for tensor in tf.nest.flatten(args[:1]))
        return method(layer, *args, **kwargs)

    with _keras_compat.intercepted(keras.layers.Layer, "__call__", on_call):
        network(inputs, phase=EVAL)
    return ((layer, tensor.numpy()) for layer, tensor in found if hasattr(tensor, "numpy"))
