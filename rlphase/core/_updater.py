"""Runs a `train_step`, compiled, on what a buffer draws."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Metrics, map_tensors, repeat
from rlphase._metrics import Total
from rlphase._signals import uninterrupted
from rlphase._types import Nest
from rlphase.acting._actor import Actor
from rlphase.buffers._buffer import ErrorSink, Sample
from rlphase.core._clock import Clock
from rlphase.optimizers import Optimizer
from rlphase.optimizers._dead_variables import IDLE_UPDATES

_MOST_METRICS = 24


class Source(Protocol):
    """What updates draw from: a buffer, or a view of one."""

    @property
    def on_policy(self) -> bool: ...
    @property
    def updates_due(self) -> int: ...
    def sample(self, generator: np.random.Generator, steps: int) -> Sample: ...


class Meters:
    """Sums metrics in a variable, so that they can be reported from inside a loss, a branch or a loop."""

    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._totals = tf.Variable(tf.zeros(2 * _MOST_METRICS), trainable=False)
        """The sums, and then the counts."""

    def add(self, metrics: Mapping[str, tf.Tensor | float]) -> None:
        values, picks = [0.0, 1.0], np.zeros(2 * _MOST_METRICS, np.int32)
        for name, value in metrics.items():
            if name not in self._names and len(self._names) == _MOST_METRICS:
                raise ValueError(
                    f"An agent can report at most {_MOST_METRICS} metrics. Leave out {name!r}, or another."
                )
            index = self._names.setdefault(name, len(self._names))
            picks[index], picks[_MOST_METRICS + index] = len(values), 1
            values.append(tf.stop_gradient(tf.reduce_mean(tf.cast(value, tf.float32))))
        self._totals.assign_add(tf.gather(tf.stack(values), picks), read_value=False)

    def clear(self) -> None:
        self._totals.assign(tf.zeros(2 * _MOST_METRICS), read_value=False)

    def read(self) -> tf.Tensor:
        return self._totals.read_value()

    def by_name(self, totals: np.ndarray) -> list[Total]:
        values = totals.tolist()
        return [total for total in zip(self._names, values[_MOST_METRICS:], values) if total[1]]


class Updater:
    """A burst of updates is one call, since a call costs more than a small network's update."""

    def __init__(
        self,
        train_step: Callable[[Any], Metrics | None],
        clock: Clock,
        compiler: Compiler,
        optimizers: Mapping[str, Optimizer],
    ) -> None:
        self._train_step, self._clock, self._compiler, self._optimizers = train_step, clock, compiler, optimizers
        self.meters = Meters()
        self._unchecked = 0

    def run_due(self, source: Source, actor: Actor, generator: np.random.Generator) -> list[Total]:
        """Runs the updates that are due, and returns their metrics."""
        totals, normalizer = [], actor.preprocessor.normalizer
        if not source.on_policy:
            normalizer.publish()
        while source.updates_due:
            sample = source.sample(generator, self._clock.steps)
            totals += self.run(sample)
        if source.on_policy:  # Only now: a round is learned from under the statistics that it was played with.
            normalizer.publish()
        return totals

    def run(self, sample: Sample) -> list[Total]:
        clock = self._clock
        counts = np.array([clock.steps, clock.updates, sample.used], np.int64)
        shape = sample.unpack, sample.slots, sample.prioritize is not None
        metrics, *results = self._compiler.run(self._burst, sample.arrays, *shape, counts)
        with uninterrupted:
            clock.updates += sample.updates
            if sample.prioritize is not None:
                sample.prioritize(results.pop())
        totals = self.meters.by_name(metrics)
        self._unchecked += max(sample.used, sample.updates)
        if self._unchecked >= IDLE_UPDATES or not math.isfinite(sum([total for _, _, total in totals])):
            self._unchecked = 0
            for optimizer in self._optimizers.values():
                optimizer.check()
        return totals

    def _burst(
        self,
        arrays: Nest,
        unpack: Callable[[Nest, ErrorSink | None], Any],
        slots: int,
        prioritized: bool,
        counts: tf.Tensor,
    ) -> list[tf.Tensor]:
        """Gives the metrics, then the next actions and state, and then the errors."""
        steps, updates, count = tf.unstack(counts)
        errors: list[tf.Tensor] = []

        def update(arrays: Nest, updates: tf.Tensor) -> None:
            with self._clock.showing(steps, updates):
                metrics = self._train_step(unpack(arrays, errors.append if prioritized else None))
            if not isinstance(metrics, Mapping | None):
                raise TypeError(f"train_step must return a dict of metrics, such as `update.metrics`; got {metrics!r}.")
            if metrics:
                self.meters.add(metrics)

        self.meters.clear()
        if slots == 1:
            update(arrays, updates)
        else:
            batches = map_tensors(lambda x: tf.reshape(x, [slots, x.shape[0] // slots, *x.shape[1:]]), arrays)
            repeat(
                tf.cast(count, tf.int32),
                lambda index: update(
                    map_tensors(lambda x: tf.gather(x, index), batches), updates + tf.cast(index, tf.int64)
                ),
            )
        if prioritized and len(errors) != 1:
            raise ValueError("With priorities, train_step must call `batch.prioritize(errors)` once, outside its loss.")
        return [self.meters.read(), *errors]
