"""Runs a `train_step`, compiled, on what a buffer draws."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Metrics, Program, graph_of, map_tensors, repeat
from rlphase._metrics import Total
from rlphase._signals import uninterrupted
from rlphase._types import Nest
from rlphase.acting._weight_cache import WeightCache
from rlphase.buffers._buffer import Sample
from rlphase.buffers._minibatch import UpdateContext
from rlphase.core._clock import Clock
from rlphase.core._meters import Meters
from rlphase.optimizers._dead_variables import IDLE_UPDATES
from rlphase.optimizers._ownership import SkippedSteps


class _Plan(NamedTuple):
    """What a trace takes for constant about a sample, which documents these, and about who acts."""

    unpack: Callable[[Nest, UpdateContext], Any]
    batches: int
    updates_per_batch: int
    prioritized: bool
    offline: bool
    acting_weights: WeightCache | None


class Updater:
    """Makes all the updates of a sample in one compiled call, since a call costs more than a small network's update.

    Args:
        skipped: has the optimizers to watch for steps that are not finite, and for variables that do not move.

    Attributes:
        meters: where `train_step` reports its metrics.
        in_train_step: whether `train_step` is running or being traced.
    """

    def __init__(
        self,
        train_step: Callable[[Any], Metrics | None],
        clock: Clock,
        compiler: Compiler,
        skipped: SkippedSteps,
    ) -> None:
        self._train_step = train_step
        self._clock = clock
        self._compiler = compiler
        self._skipped = skipped
        self.meters = Meters()
        self.in_train_step = False
        self._unchecked_updates = 0
        self._programs: dict[_Plan, Program] = {}

    def run(self, sample: Sample, seed: int, acting_weights: WeightCache | None = None) -> list[Total]:
        """Learns from one sample, and returns the metrics.

        Args:
            seed: that of `Minibatch.normal`.
            acting_weights: the cache of the policy that acts next, which gets the new weights from the same call.
        """
        if acting_weights is not None:
            acting_weights.forget()
        program = self._program(sample, acting_weights)
        report, weights, *errors = self._compiler.run(program, sample.arrays, self._counts(sample, seed))
        if acting_weights is not None:
            acting_weights.take_vector(weights)
        skipped, *totals = report.tolist()
        updates = sample.used * sample.updates_per_batch
        with uninterrupted:
            self._clock.updates += updates
            if sample.prioritize is not None:
                sample.prioritize(*errors)
        self._check_optimizers(int(skipped), max(updates, sample.used))
        return self.meters.by_name(totals)

    def trace(self, sample: Sample) -> None:
        """Goes through the Python code of an update on a sample, and computes nothing."""
        graph_of(self._program(sample, acting_weights=None), sample.arrays, self._counts(sample, seed=0))

    def _program(self, sample: Sample, acting_weights: WeightCache | None) -> Program:
        """`_learn` for samples like this one. The compiler keeps its traces by the function object."""
        if not isinstance(sample, Sample):
            raise TypeError(f"A buffer's `sample` must return a parts.Sample, as Sample.of gives; got {sample!r:.200}.")
        prioritized = sample.prioritize is not None
        plan = _Plan(
            sample.unpack, sample.batches, sample.updates_per_batch, prioritized, sample.offline, acting_weights
        )
        if (program := self._programs.get(plan)) is None:
            program = self._programs[plan] = functools.partial(self._learn, plan)
        return program

    def _counts(self, sample: Sample, seed: int) -> np.ndarray:
        return np.array([seed % 2**31, self._clock.steps, self._clock.updates, sample.used], np.int64)

    def _check_optimizers(self, skipped: int, updates: int) -> None:
        """Asks the optimizers after a skipped step, and otherwise only now and then, since that takes a while."""
        self._unchecked_updates += updates
        if self._skipped.take(skipped) or self._unchecked_updates >= IDLE_UPDATES:
            self._unchecked_updates = 0
            for optimizer in self._skipped.optimizers.values():
                optimizer.check()

    def _learn(self, plan: _Plan, arrays: Nest, counts: tf.Tensor) -> list[tf.Tensor]:
        """The compiled call.

        Returns:
            One vector of the steps skipped so far and the metrics, since each result costs time; the acting weights;
            and, with priorities, the errors.
        """
        seed, steps, first_update, used = tf.unstack(counts)
        errors: list[tf.Tensor] = []

        def learn_from(batch: Nest, index: tf.Tensor | int) -> None:
            updates = first_update + tf.cast(index, tf.int64) * plan.updates_per_batch
            context = UpdateContext(
                seed=seed,
                steps=steps,
                updates=updates,
                calls=updates // max(plan.updates_per_batch, 1),
                errors=errors if plan.prioritized else None,
                offline=plan.offline,
            )
            self._call_train_step(batch, plan, context)

        self.meters.clear()
        if plan.batches == 1:
            learn_from(arrays, 0)
        else:
            batches = map_tensors(
                lambda x: tf.reshape(x, [plan.batches, x.shape[0] // plan.batches, *x.shape[1:]]), arrays
            )
            repeat(tf.cast(used, tf.int32), lambda i: learn_from(map_tensors(lambda x: tf.gather(x, i), batches), i))
        if plan.prioritized and len(errors) != 1:
            raise ValueError("With priorities, train_step must call `batch.prioritize(errors)` once, outside its loss.")
        report = tf.concat([[tf.cast(self._skipped.in_graph(), tf.float32)], self.meters.read()], axis=0)
        return [report, tf.zeros(0) if plan.acting_weights is None else plan.acting_weights.as_vector(), *errors]

    def _call_train_step(self, batch: Nest, plan: _Plan, context: UpdateContext) -> None:
        self.meters.begin_train_step()
        self.in_train_step = True
        try:
            with self._clock.during(context):
                metrics = self._train_step(plan.unpack(batch, context))
        finally:
            self.in_train_step = False
        if not isinstance(metrics, Mapping | None):
            raise TypeError(f"train_step must return a dict of metrics, such as `update.metrics`; got {metrics!r}.")
        if metrics:
            self.meters.add(metrics)
