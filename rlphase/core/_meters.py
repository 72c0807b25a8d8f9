"""Collects the metrics of a compiled update."""

import traceback
import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import tensorflow as tf

from rlphase._metrics import Total

_MOST_METRICS = 24
_LIBRARIES = ("rlphase", "tensorflow", "keras", "contextlib")


class Meters:
    """Sums metrics in a variable, so that they can be reported from inside a loss, a branch or a loop."""

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._totals = tf.Variable(tf.zeros(2 * _MOST_METRICS), trainable=False)
        """The sum in each slot, and then the count in each."""
        self._reporters: dict[str, list[Hashable]] = {}
        """For each name, the places in the code that have reported it in this call of `train_step`."""

    def begin_train_step(self) -> None:
        self._reporters.clear()

    def add(self, metrics: Mapping[str, tf.Tensor | float]) -> None:
        """Adds the mean of each tensor to its metric, with one write to the variable."""
        zero, one = range(2)
        values = [0.0, 1.0]
        added = np.full(2 * _MOST_METRICS, zero, np.int32)  # For each entry of the totals, which of `values` it gains.
        place = _place_in_users_code()
        for name, value in metrics.items():
            slot = self._slot(self._distinct(name, place))
            added[slot] = len(values)
            added[_MOST_METRICS + slot] = one
            values.append(tf.stop_gradient(tf.reduce_mean(tf.cast(value, tf.float32))))
        self._totals.assign_add(tf.gather(tf.stack(values), added), read_value=False)

    def _distinct(self, name: str, place: Hashable) -> str:
        """The name, with a number after it if another place in the code has reported it too."""
        places = self._reporters.setdefault(name, [])
        if place not in places:
            places.append(place)
        if place == places[0]:
            return name
        numbered = f"{name}_{places.index(place) + 1}"
        if numbered not in self._slots:
            warnings.warn(
                f"Two places in train_step give a metric named {name!r}, so the later one is logged as {numbered!r}. "
                'Give each a name of its own, as in self.report({"actor_loss": update.metrics["loss"]}).',
                stacklevel=4,
            )
        return numbered

    def _slot(self, name: str) -> int:
        if name not in self._slots and len(self._slots) == _MOST_METRICS:
            raise ValueError(f"An agent can report at most {_MOST_METRICS} metrics. Leave out {name!r}, or another.")
        return self._slots.setdefault(name, len(self._slots))

    def clear(self) -> None:
        self._totals.assign(tf.zeros(2 * _MOST_METRICS), read_value=False)

    def read(self) -> tf.Tensor:
        return self._totals.read_value()

    def by_name(self, sums: list[float]) -> list[Total]:
        """The metrics in what `read` gave, less those that were not reported."""
        counts = sums[_MOST_METRICS:]
        return [(name, count, total) for name, count, total in zip(self._slots, counts, sums) if count]


def _place_in_users_code() -> Hashable:
    """The lines on the call stack, less those of libraries. A loop, or an optimizer's trial, repeats the same ones."""
    return tuple(
        (frame.f_code, line)
        for frame, line in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    )
