"""Following other variables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase import _keras_compat
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._problem import Outcome, Task
from rlphase.optimizers._variables import Served, Tensors, only_if, raw_variables, read, subtracted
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
        self._source = raw_variables("source", source)
        self._tau = tau
        self._every = every

    def _prepare(self, served: Served, seed: int) -> None:
        served.check_counterpart("the source", self._source)
        if set(map(id, served.all)) & set(map(id, self._source)):
            raise ValueError("The source and the target share a variable. Build the target from new layers.")
        self._waited = tf.Variable(0, dtype=tf.int64, trainable=False)

    def _own_slots(self) -> list[tf.Variable]:
        return [self._waited]

    def _run(self, task: Task) -> Outcome:
        served = task.served
        due: Any = True
        if self._every != 1:
            due = self._waited + 1 >= tf.cast(task.count(self._every), tf.int64)
            self._waited.assign(tf.where(due, tf.constant(0, tf.int64), self._waited + 1))
        sources = [tf.cast(source, target.dtype) for source, target in zip(read(self._source), served.all)]
        tau = task.rate(self._tau)
        before = read(served.trainable)

        def follow(targets: Tensors) -> Tensors:
            return [
                tf.where(tau == 1, source, target + tf.cast(tau, target.dtype) * (source - target))
                for source, target in zip(served.only_trainable(sources), targets)
            ]

        for target, source, trainable in zip(served.all, sources, served.is_trainable):
            if not trainable and not _keras_compat.is_seed(target):
                target.assign(tf.where(due, source, target))
        after = only_if(due, follow, before)
        return task.standing_still()._replace(step=subtracted(after, before), exact_values=after)
