"""From observations as they are stored to the inputs of a network."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase._defaults import Defaults
from rlphase._storage import _format
from rlphase._storage._schema import check_schema, check_shaped_like
from rlphase._types import Nest, Space
from rlphase.envs._transitions import Transitions
from rlphase.inputs._input_forms import Examples, Form
from rlphase.inputs._normalizer import Normalizer
from rlphase.networks import Network
from rlphase.spaces import Actions, Leaves, Observations


class Preprocessor:
    """Knows an agent's spaces. It makes features of observations, normalises them, and joins stacked frames.

    Attributes:
        padding: for each leaf, the frame that stands for those before the start of an episode.
        masked: whether any transition has had a mask.
        forms: how each network takes its inputs.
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
        self.forms: dict[Network | None, Form] = {}
        self.padding = [np.zeros(space.shape, space.dtype) for space in self.observations.spaces]
        for frame, space in zip(self.padding, self.observations.spaces):
            if frame_stack > 1 and isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and defaults.at_least(2):
                frame[...] = np.subtract(space.start, 1, dtype=np.int64).astype(space.dtype)  # Its one-hot is zeros.

    def features(self, leaves: Leaves) -> Nest:
        """What the agent's first network sees of `[B, ...]` leaves, or of `[B, frames, ...]` if frames are stacked."""
        return self.inputs(next(iter(self.forms), None), leaves)

    def inputs(self, network: Network | None, leaves: Leaves, beside: Nest = None) -> Nest:
        """What `network` takes for these observations and, if it judges steps, the features `beside` them."""
        form, observations = self.forms.get(network, Form()), self.observations
        features = observations.nest(observations.features(leaves, self.normalizer.scale, form.ids, self.frame_stack))
        return features if beside is None else form.arrange(features, beside, self.actions)

    def action_features(self, actions: tf.Tensor) -> tf.Tensor:
        """What a critic takes for a batch of actions: discrete ones as one-hots. Features stay as they are."""
        is_stored_form = actions.shape[1:] == self.actions.shape and actions.dtype == self.actions.dtype
        return self.actions.features(actions) if is_stored_form and not self.actions.continuous else actions

    def examples(self, beside: str | None = None) -> Examples:
        """Inputs to build and audit networks on, with "actions" or "next_observations" beside them, or nothing."""
        return Examples(
            self.observations,
            self.actions if beside == "actions" else None,
            next_observations=beside == "next_observations",
            scale=self.normalizer.scale,
            frames=self.frame_stack,
        )

    def example(self) -> list[tf.Tensor]:
        """The leaves of a few plausible observations."""
        return [tf.constant(leaf) for leaf in self.examples().leaves]

    def add(self, transitions: Transitions) -> None:
        self.normalizer.add(transitions.observations)
        self.masked |= transitions.next_masks is not None

    def snapshot(self) -> _format.Preprocessor:
        return {"masked": self.masked, "moments": self.normalizer.snapshot(), "frozen": self.normalizer.frozen}

    def load(self, snapshot: _format.Preprocessor) -> None:
        check_schema(snapshot, _format.Preprocessor, "the preprocessor")
        check_shaped_like("the statistics of the observations", snapshot["moments"], self.normalizer.snapshot())
        self.masked = snapshot["masked"]
        self.normalizer.load(snapshot["moments"])
        self.normalizer.frozen = snapshot["frozen"]
