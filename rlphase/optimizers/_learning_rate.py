"""A learning rate that can be assigned to after the update is compiled."""

import math

import tensorflow as tf

from rlphase.optimizers._problem import Task
from rlphase.schedules import Rate, check_rate


class LearningRate:
    """A number or a schedule. It is a setting, and no slot: checkpoints neither keep it nor undo it."""

    def __init__(self, setting: Rate) -> None:
        check_rate("learning_rate", setting)
        self.setting = setting
        self._traced: list[Rate] = []
        self._number: tf.Variable | None = None
        """What compiled steps read: the number, or NaN while the schedule holds."""

    def assign(self, setting: Rate) -> None:
        check_rate("learning_rate", setting)
        if callable(setting) and any(setting != traced for traced in self._traced):
            raise ValueError(
                "The update is already compiled, so learning_rate takes a number, but no new schedule. Give the "
                "schedule to the optimizer's constructor, or assign its values as numbers."
            )
        self.setting = setting
        if self._number is not None:
            self._number.assign(self._as_number())

    def build(self) -> None:
        self._number = tf.Variable(self._as_number(), dtype=tf.float32, trainable=False)

    def value(self, task: Task) -> tf.Tensor:
        assert self._number is not None
        if not tf.executing_eagerly():
            self._traced.append(self.setting)
        number = self._number.read_value()
        return tf.where(tf.math.is_nan(number), task.rate(self.setting), number) if callable(self.setting) else number

    def _as_number(self) -> float:
        return math.nan if callable(self.setting) else float(self.setting)
