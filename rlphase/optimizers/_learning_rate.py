"""A learning rate that can be assigned to after the update is compiled."""

import tensorflow as tf

from rlphase.optimizers._problem import Task, is_tracing_for_use
from rlphase.schedules import Rate, check_rate


class LearningRate:
    """A number or a schedule. It is a setting, and no slot: checkpoints neither keep it nor undo it."""

    def __init__(self, setting: Rate) -> None:
        check_rate("learning_rate", setting)
        self.setting = setting
        self._traced: list[Rate] = []
        """The settings that compiled steps were traced with."""
        self._assigned: tf.Variable | None = None
        """What compiled steps read: whether the setting is a number, and that number."""

    def assign(self, setting: Rate) -> None:
        check_rate("learning_rate", setting)
        if callable(setting) and any(setting != traced for traced in self._traced):
            raise ValueError(
                "The update is already compiled, so learning_rate takes a number, but no new schedule. Give the "
                "schedule to the optimizer's constructor, or assign its values as numbers."
            )
        self.setting = setting
        if self._assigned is not None:
            self._assigned.assign(self._as_pair())

    def build(self) -> None:
        self._assigned = tf.Variable(self._as_pair(), dtype=tf.float32, trainable=False)

    def value(self, task: Task) -> tf.Tensor:
        """The rate for a step, at its task's clock."""
        assert self._assigned is not None
        if is_tracing_for_use():
            self._traced.append(self.setting)
        is_number, number = tf.unstack(self._assigned.read_value())
        return tf.where(is_number > 0, number, task.rate(self.setting)) if callable(self.setting) else number

    def _as_pair(self) -> list[float]:
        return [0.0, 0.0] if callable(self.setting) else [1.0, float(self.setting)]
