"""Notices an env that stacks its frames itself, so that a replay keeps each of them several times."""

import warnings

import numpy as np

from rlphase.envs._transitions import Transitions
from rlphase.inputs._preprocessor import Preprocessor

_STEPS_TO_WATCH = 1000
_EVIDENCE = 3


class StackWatch:
    """Looks for images that move along one axis by one frame at each step, and warns once."""

    def __init__(self, preprocessor: Preprocessor, capacity: int) -> None:
        self._capacity = capacity
        self._watched = 0
        self._suspects: dict[tuple[int, int], int] = {}
        """For each leaf and axis that may be a stack, how many steps have shown it."""
        for index, image in enumerate(preprocessor.observations.images):
            if image is not None and len(shape := image.axes.shape) > 2:
                axis = 0 if image.axes.channels_first or len(shape) == 4 else 2
                if shape[axis] > 1:
                    self._suspects[index, axis] = 0

    def look_at(self, transitions: Transitions) -> None:
        if not self._suspects or self._watched >= _STEPS_TO_WATCH:
            return
        rows = slice(_STEPS_TO_WATCH - self._watched)
        self._watched += transitions.size
        for index, axis in list(self._suspects):
            before, after = (
                np.moveaxis(leaves[index][rows], axis + 1, 1)
                for leaves in (transitions.observations, transitions.next_observations)
            )
            if not np.array_equal(before[:, 1:], after[:, :-1]):
                del self._suspects[index, axis]
                continue
            self._suspects[index, axis] += int(np.count_nonzero((before != after).reshape(len(before), -1).any(axis=1)))
            if self._suspects[index, axis] >= _EVIDENCE:
                self._suspects.clear()
                self._warn(frames=before.shape[1], frame_bytes=before[0, 0].nbytes)
                return

    def _warn(self, frames: int, frame_bytes: int) -> None:
        each = self._capacity * frame_bytes / 1e6
        warnings.warn(
            f"The env stacks {frames} frames, so a full replay keeps each frame {frames} times, in "
            f"{frames * each:,.1f} MB. Remove the env's stacking wrapper and set frame_stack={frames} in the config, "
            f"which saves {(frames - 1) * each:,.1f} MB.",
            stacklevel=2,
        )
