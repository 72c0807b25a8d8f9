"""From observations as they are stored to the inputs of a network."""

import collections
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._storage import _format
from rlphase._storage._schema import check_schema
from rlphase._types import Nest, Space
from rlphase.envs._transitions import Transitions
from rlphase.inputs._input_forms import Examples, Form
from rlphase.inputs._normalizer import Normalizer
from rlphase.inputs._scale_watch import ScaleWatch
from rlphase.networks import Network
from rlphase.networks._standardize import Standardize
from rlphase.spaces import Actions, Leaves, Observations
from rlphase.spaces._observations import Scale


class Preprocessor:
    """Knows an agent's spaces. It makes features of observations, normalises them, and joins stacked frames.

    Attributes:
        padding: for each leaf, the frame that stands for those before the start of an episode.
        masked: whether any transition has had a mask.
        watch: warns of observations on the wrong scale.
        forms: how each network takes its inputs.
        standardizing: the networks whose first layer standardises their inputs.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        normalize: bool = False,
        frame_stack: int = 1,
        defaults: Defaults | None = None,
    ) -> None:
        defaults = defaults or Defaults()
        self.observations, self.actions = Observations(observation_space), Actions(action_space, defaults)
        self.frame_stack, self.masked = frame_stack, self.observations.has_mask
        self.normalizer = Normalizer(self.observations, normalize, defaults)
        self._normalizes_stacks = frame_stack > 1 and bool(self.normalizer.variables) and defaults.at_least(3)
        self.watch = ScaleWatch(self.observations, self.normalizer)
        self.forms: dict[Network | None, Form] = {}
        self.standardizing: set[Network] = set()
        self.padding = [np.zeros(space.shape, space.dtype) for space in self.observations.spaces]
        for frame, space in zip(self.padding, self.observations.spaces):
            if frame_stack > 1 and isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and defaults.at_least(2):
                frame[...] = np.subtract(space.start, 1, dtype=np.int64).astype(space.dtype)  # Its one-hot is zeros.

    def features(self, leaves: Leaves) -> Nest:
        """What the agent's first network sees of `[B, ...]` leaves, or of `[B, frames, ...]` if frames are stacked."""
        return self._features(leaves, next(iter(self.forms.values()), Form()), self.normalizer.scale)

    def inputs(self, network: Network | None, leaves: Leaves, beside: Nest = None) -> Nest:
        """What `network` takes for these observations and, if it takes them, the features `beside` them."""
        form = self.forms.get(network, Form())
        scale = self.normalizer.widened if network in self.standardizing else self.normalizer.scale
        features = self._features(leaves, form, scale)
        return features if beside is None else form.arrange(features, beside, self.actions)

    def _features(self, leaves: Leaves, form: Form, scale: Scale) -> Nest:
        if self._normalizes_stacks:
            scale = self._sparing_padding(leaves, scale)
        return self.observations.nest(self.observations.features(leaves, scale, form.ids, self.frame_stack))

    def _sparing_padding(self, stacks: Leaves, scale: Scale) -> Scale:
        """`scale`, under which an earlier frame of zeros stays zeros, as it does in `Standardize`."""
        boxes = self.normalizer.moments
        entries = [tf.reshape(stacks[i], [-1, self.frame_stack, math.prod(boxes[i].shape)]) for i in boxes]
        nonzero = tf.concat([tf.cast(each, tf.float32) != 0 for each in entries], axis=2)
        is_earlier = np.arange(self.frame_stack) < self.frame_stack - 1
        is_padding = ~tf.reduce_any(nonzero, axis=2) & is_earlier  # [B, frames]

        def sparing(index: int, values: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(is_padding, [-1] + [1] * (values.shape.rank - 1))
            return tf.where(rows, 0.0, scale(index, values)) if index in boxes else scale(index, values)

        return sparing

    def standardizer(self, form: Form, beside: str | None) -> Standardize:
        """A layer that standardises the Boxes among such inputs, by the normaliser's statistics."""
        earlier = self.frame_stack - 1
        stacks_seen: collections.Counter[int] = collections.Counter()

        def frame_numbers(index: int) -> np.ndarray:
            """From 1 on, and 0 for the newest. A second stack, that of the next observation, counts on."""
            numbers = np.append(1 + earlier * stacks_seen[index] + np.arange(earlier), 0)
            stacks_seen[index] += 1
            return np.multiply.outer(numbers, self.normalizer.feature_numbers(index) > 0)

        sources = self._places_of(self.normalizer.feature_numbers, form, beside)
        layer = Standardize(sources, self._places_of(frame_numbers, form, beside))
        self.normalizer.serve(layer)
        return layer

    def _places_of(self, numbers: Callable[[int], np.ndarray], form: Form, beside: str | None) -> list[np.ndarray]:
        """Where the entries of each Box end up in the flat inputs. `numbers(index)` marks one frame's, or a stack's."""

        def numbered(index: int, values: tf.Tensor) -> tf.Tensor:
            return tf.constant(np.resize(numbers(index), values.shape), tf.float32)

        def zeroed(index: int, values: tf.Tensor) -> tf.Tensor:
            return tf.zeros(values.shape)

        # The numbers go the way of the values, through stacking and joining. All else cancels out.
        marked, blank = (tf.nest.flatten(self.examples(beside, scale).inputs(form)) for scale in (numbered, zeroed))
        return [(one.numpy() - other.numpy())[0].astype(int) for one, other in zip(marked, blank)]

    def action_features(self, actions: tf.Tensor) -> tf.Tensor:
        """What a critic takes for a batch of actions: discrete ones as one-hots. Features stay as they are."""
        is_stored_form = actions.shape[1:] == self.actions.shape and actions.dtype == self.actions.dtype
        return self.actions.features(actions) if is_stored_form and not self.actions.continuous else actions

    def examples(self, beside: str | None = None, scale: Scale | None = None) -> Examples:
        """Inputs to build and audit networks on, with "actions" or "next_observations" beside them, or nothing."""
        return Examples(
            self.observations,
            self.actions if beside == "actions" else None,
            next_observations=beside == "next_observations",
            scale=scale or self.normalizer.scale,
            frames=self.frame_stack,
        )

    def example(self) -> list[tf.Tensor]:
        """The leaves of a few plausible observations."""
        return [tf.constant(leaf) for leaf in self.examples().leaves]

    def add(self, transitions: Transitions) -> None:
        self.watch.look_at(transitions.observations)
        self.normalizer.add(transitions.observations)
        self.masked |= transitions.next_masks is not None

    def snapshot(self) -> _format.Preprocessor:
        normalizer = self.normalizer
        return {
            "masked": self.masked,
            "moments": normalizer.snapshot(),
            "published": normalizer.published,
            "wrappers": self.watch.snapshot(),
            "frozen": normalizer.frozen,
        }

    def load(self, snapshot: _format.Preprocessor) -> None:
        check_schema(snapshot, _format.Preprocessor, "the preprocessor")
        self.normalizer.load(snapshot["moments"])
        self.watch.load(snapshot["wrappers"])
        self.masked = snapshot["masked"]
        self.normalizer.published = snapshot["published"]
        self.normalizer.frozen = snapshot["frozen"]
