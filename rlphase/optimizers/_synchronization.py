"""Following other variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase import _stack
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._problem import Outcome, Task
from rlphase.optimizers._variables import Served, raw_variables, read
from rlphase.schedules import Rate, check_rate


class Synchronization(Optimizer):
    """Moves the variables by `tau * (source - target)` on every `every`-th call. It needs no objective.

    At `tau` 1 the copy is exact. Non-trainable weights, such as BatchNorm's statistics, are copied whole;
    seeds never are.
    """

    _needs_objective = False

    def __init__(self, source: Sequence[Any], tau: Rate = 1.0, every: Rate = 1) -> None:
        check_rate("tau", tau, 0.0, 1.0)
        check_rate("every", every, 1)
        self._source, self._tau, self._every = raw_variables("source", source), tau, every

    def _prepare(self, served: Served, seed: int) -> None:
        served.check_counterpart("the source", self._source)
        if set(map(id, served.all)) & set(map(id, self._source)):
            raise ValueError("The source and the target share a variable. Build the target from new layers.")
        self._waited = tf.Variable(0, dtype=tf.int64, trainable=False)

    def _own_slots(self) -> list[tf.Variable]:
        return [self._waited]

    def _run(self, task: Task) -> Outcome:
        served, tau = task.served, task.rate(self._tau)
        due = self._waited + 1 >= tf.cast(task.count(self._every), tf.int64)
        self._waited.assign(tf.where(due, tf.constant(0, tf.int64), self._waited + 1))
        step, landing = [], []
        for target, source, trainable in zip(served.all, read(self._source), served.is_trainable):
            source = tf.cast(source, target.dtype)
            if trainable:
                moved = tf.where(tau == 1, source, target + tf.cast(tau, target.dtype) * (source - target))
                landing.append(tf.where(due, moved, target))
                step.append(landing[-1] - target)
            elif not _stack.is_seed(target):
                target.assign(tf.where(due, source, target))
        return task.standing_still()._replace(step=step, landing=landing)
