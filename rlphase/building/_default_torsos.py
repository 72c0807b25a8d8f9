"""The torso that an agent builds when it is given none."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rlphase import _keras_compat
from rlphase._defaults import Defaults
from rlphase._types import Factory, Nest
from rlphase.inputs._input_forms import Examples, Form
from rlphase.networks import _scope
from rlphase.networks._blocks import NestMap
from rlphase.networks._convolutional import SMALLEST_IMAGE, CentredPixels, NatureCNN, small_cnn
from rlphase.networks._network import Network
from rlphase.phase import EVAL
from rlphase.spaces import Observations
from rlphase.spaces._images import Image

_SMALLEST_FOR_NATURE_CNN = 64
"""Below this, its strides leave a few positions, and crop a good part of the image."""
_PLAUSIBLE_PEAK = (0.05, 20.0)
"""The range in which the brightest pixel should lie once it is divided by 255."""


def torso_name(image: Image) -> str:
    """What `summary` calls the default encoder of an image."""
    return "NatureCNN" if min(image.axes.size) >= _SMALLEST_FOR_NATURE_CNN else "small CNN"


def _encoder(inputs: tf.Tensor, image: Image | None) -> Any:
    if image is None:
        return None
    if min(image.axes.size) < _SMALLEST_FOR_NATURE_CNN:
        return [CentredPixels(image), *small_cnn(*image.axes.size)]
    return [CentredPixels(image), NatureCNN(pixel_range=(0, 1), channels_first=False)]


def _was_image_in_version_1(inputs: tf.Tensor) -> bool:
    return inputs.shape.rank in (3, 4) and min(inputs.shape[1:3]) >= SMALLEST_IMAGE


def _encoder_of_version_1(inputs: tf.Tensor, image: Image | None) -> Any:
    return NatureCNN(pixel_range=(0, 255)) if _was_image_in_version_1(inputs) else None


def _branches(encoder: Callable[[tf.Tensor, Image | None], Any], inputs: Nest, images: Nest) -> Any:
    """An encoder for each image among the inputs, or None if there is none."""
    if tf.is_tensor(inputs):
        return encoder(inputs, images if isinstance(images, Image) else None)
    entries = inputs.items() if isinstance(inputs, dict) else enumerate(inputs)
    branches: dict[Any, Any] = {key: _branches(encoder, entry, images and images[key]) for key, entry in entries}
    if all(branch is None for branch in branches.values()):
        return None
    return NestMap(branches if isinstance(inputs, dict) else list(branches.values()))


def default_torso(examples: Examples, dense: Factory, defaults: Defaults) -> Factory:
    """Convolutions for an image; otherwise `dense`, after convolutions on each image among the inputs."""
    inputs = examples.inputs(Form())
    images = examples.observations.nest(examples.observations.images)  # Like `inputs`, with an Image or None each.
    if examples.second_input:
        images = (images, images if examples.second_input == "next_observation" else None)
    versions_differ = any(tf.nest.flatten(images)) or any(map(_was_image_in_version_1, tf.nest.flatten(inputs)))
    encoder = _encoder_of_version_1 if versions_differ and not defaults.at_least(2) else _encoder

    def torso() -> Any:
        convolutions = _branches(encoder, inputs, images)
        if convolutions is None:
            return dense()
        return convolutions if tf.is_tensor(inputs) else [convolutions, dense()]

    return torso


def check_pixel_ranges(network: Network, inputs: Nest, observations: Observations) -> None:
    """Refuses a NatureCNN that assumes pixels from 0 to 255, if inputs that span their bounds show another scale."""
    layers = (network, *_keras_compat.sublayers(network))
    scales = [layer.scale for layer in layers if isinstance(layer, NatureCNN) and layer.assumes_range]
    if not scales:
        return
    fix = "Say what they run between, as in NatureCNN(pixel_range=(0, 1))."
    boxes = [space for space in observations.spaces if isinstance(space, spaces.Box) and len(space.shape) > 1]
    if not all(box.is_bounded() for box in boxes):
        warnings.warn(
            f"The observations have no bounds, so NatureCNN takes them to run from 0 to 255. {fix}", stacklevel=2
        )
        return

    peaks: list[float] = []

    def note_peak(layer: Any, outputs: Any) -> None:
        if any(layer is scale for scale in scales):
            peaks.append(float(np.abs(outputs).max()))

    with _scope.observed(note_peak):
        network(inputs, phase=EVAL)
    for peak in peaks:
        if not _PLAUSIBLE_PEAK[0] <= peak <= _PLAUSIBLE_PEAK[1]:
            raise ValueError(f"NatureCNN divides pixels by 255, but those it gets reach about {255 * peak:.3g}. {fix}")
