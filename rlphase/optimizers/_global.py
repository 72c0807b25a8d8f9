"""Several learners that move one set of variables."""

import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rlphase import _keras_compat, _tf_internals
from rlphase.optimizers._problem import Outcome, Task
from rlphase.optimizers._variables import Served, Tensors, choose, norm, raw_variables, read, write
from rlphase.optimizers._wrappers import Wrapper

_lock = threading.Lock()


def blend(shared: tf.Tensor, before: tf.Tensor, written: tf.Tensor, *, trainable: bool) -> tf.Tensor:
    """The shared value, after taking in that a learner's passes rewrote its copy from `before` to `written`.

    Writes do not add up as steps do: two learners who each lower a variance would take it below zero.
    """
    if shared.dtype == tf.bool:
        return tf.where(written == before, shared, written)
    if not shared.dtype.is_floating:
        return shared + (written - before)
    if not trainable:
        blended = tf.where(shared == before, written, (shared + written) / 2)
        return tf.where(written == before, shared, blended)
    # Averaging a kernel would halve the steps of the others. So add the part of this write that they have
    # not made already.
    own = written - before
    made = tf.math.divide_no_nan(tf.reduce_sum((shared - before) * own), tf.reduce_sum(own * own))
    return shared + tf.clip_by_value(1 - made, 0, 1) * own


class Global(Wrapper):
    """Adds the inner step to `shared`, and then sets the local variables to the shared ones.

    Steps add up, and the writes of forward passes are blended. Each thread needs its own `Global`, inner
    optimizer and local variables. The deltas are the whole local change.
    """

    _outermost_only = True

    def __init__(self, inner: Any, shared: Sequence[Any]) -> None:
        super().__init__(inner)
        self._shared = raw_variables("shared", shared)
        with _lock, tf.init_scope():  # All who share these variables find one section on the first of them.
            self._section = vars(self._shared[0]).setdefault("_rlphase_section", _Section())

    def _prepare(self, served: Served, seed: int) -> None:
        served.check_counterpart("the shared ones", self._shared)
        if set(map(id, served.all)) & set(map(id, self._shared)):
            raise ValueError("The local and the shared variables overlap. Build each from new layers.")

    def _run(self, task: Task) -> Outcome:
        served = task.served
        before = read(served.all)
        outcome = self._wrapped[0]._run(task)
        written = read(served.all)
        finite = tf.math.is_finite(norm(outcome.step)) & outcome.finite

        def exchange() -> Tensors:
            steps = iter(outcome.step)
            old = read(self._shared)
            new = []
            for shared, start, now, trainable, local in zip(old, before, written, served.is_trainable, served.all):
                value = shared if _keras_compat.is_seed(local) else blend(shared, start, now, trainable=trainable)
                new.append(value + next(steps) if trainable else value)
            write(self._shared, choose(finite, new, old))
            # The section is left once its results exist, so they must wait for the writes.
            return read(self._shared)

        values = self._section.run(exchange)
        for local, value, trainable in zip(served.all, values, served.is_trainable):
            if not trainable and not _keras_compat.is_seed(local):
                local.assign(value)
        return outcome._replace(exact_values=served.only_trainable(values), finite=finite)


class _Section:
    """Lets one exchange run at a time."""

    def __init__(self) -> None:
        self._section = tf.CriticalSection()

    def run(self, exchange: Any) -> Tensors:
        # An XLA program holds the variables that it writes from its start to its end.
        return (
            exchange()
            if _tf_internals.inside_xla()
            else self._section.execute(exchange, exclusive_resource_access=False)
        )
