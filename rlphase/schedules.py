"""Settings that change over a run."""

import dataclasses
import math
import weakref
from typing import Any, TypeAlias

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _tf_internals
from rlphase._checks import check_count, check_number

__all__ = ["Linear", "Rate"]

_STEPS_PER_TABLE = 4096


@dataclasses.dataclass(frozen=True)
class Linear:
    """Goes from `start` to `end` over `steps` steps, and then stays there.

    In an agent the steps are `agent.steps`; in an optimizer used alone they are its own calls.
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        check_number("start", self.start)
        check_number("end", self.end)
        check_count("steps", self.steps)

    def __call__(self, step: Any) -> Any:
        """The value at `step`, which is a number or a scalar tensor."""
        if isinstance(step, tf.Tensor):
            share = tf.minimum(tf.cast(step, tf.float32) / self.steps, 1.0)
        else:
            share = min(step / self.steps, 1.0)
        return (1.0 - share) * self.start + share * self.end


Rate: TypeAlias = float | Linear | LearningRateSchedule
"""The type of a setting that takes a number or a schedule."""


def value_at(rate: Rate, step: Any) -> Any:
    """The value of a number or a schedule: a float for a number `step`, and a tensor or a float for a tensor."""
    if isinstance(rate, Linear):
        return rate(step)
    if not isinstance(rate, LearningRateSchedule):
        return float(rate)
    if isinstance(step, (tf.Tensor, tf.Variable)):
        return _keras_value(rate, step)
    if id(rate) not in _tables:
        _tables[id(rate)] = _Table(rate)
        weakref.finalize(rate, _tables.pop, id(rate), None)
    return _tables[id(rate)].value(rate, int(step))


def check_rate(name: str, rate: Any, low: float = 0.0, high: float = math.inf, *, above: bool = False) -> None:
    """Requires a number or a schedule within limits. Of a Keras schedule, only the first value is known."""
    if isinstance(rate, Linear):
        values = [rate.start, rate.end]
    elif isinstance(rate, LearningRateSchedule):
        with tf.init_scope():
            values = [float(_keras_value(rate, 0))]
    elif callable(rate):
        raise TypeError(
            f"{name} must be a number, an rlphase.schedules.Linear or a Keras LearningRateSchedule, got {rate!r}. "
            "For a function of your own, subclass keras.optimizers.schedules.LearningRateSchedule."
        )
    else:
        values = [rate]
    for value in values:
        check_number(name, value, low, high, above=above)


def _keras_value(schedule: LearningRateSchedule, step: Any) -> tf.Tensor:
    """Calls a schedule on an int64 step, as Keras does."""
    return tf.cast(_tf_internals.with_autograph(schedule.__call__)(tf.cast(step, tf.int64)), tf.float32)


class _Table:
    """A Keras schedule's values for the host, many steps at a time: an eager call takes longer than an env step."""

    def __init__(self, schedule: LearningRateSchedule) -> None:
        self._filled: tuple[int, list[float]] = (-1, [])

        def fill(start: tf.Tensor) -> tf.Tensor:
            steps = start + tf.range(_STEPS_PER_TABLE, dtype=tf.int64)
            return tf.map_fn(lambda step: _keras_value(schedule, step), steps, fn_output_signature=tf.float32)

        try:
            with tf.init_scope():
                compiled = tf.function(fill, autograph=False, jit_compile=True)
                trace = compiled.get_concrete_function(tf.TensorSpec((), tf.int64))
                trace(tf.constant(0, tf.int64))
        except (TypeError, ValueError, AttributeError, NotImplementedError, tf.errors.OpError):
            trace = None  # It runs only eagerly.
        # A schedule that reads a variable may change at any time.
        self._fill = None if trace is None or trace.variables else trace

    def value(self, schedule: LearningRateSchedule, step: int) -> float:
        index, position = divmod(step, _STEPS_PER_TABLE)
        filled_index, values = self._filled
        if index != filled_index:
            with tf.init_scope():
                if self._fill is None:
                    return float(_keras_value(schedule, step))
                values = self._fill(tf.constant(step - position, tf.int64)).numpy().tolist()
            self._filled = index, values
        return values[position]


_tables: dict[int, _Table] = {}
"""By the id of the schedule, which need not be hashable."""
