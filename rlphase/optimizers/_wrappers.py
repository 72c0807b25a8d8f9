"""Optimizers that change, test or repeat the step of others."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from rlphase._checks import check_count, check_number
from rlphase._compiled import map_tensors
from rlphase.optimizers._gradient import as_optimizer
from rlphase.optimizers._optimizer import Optimizer, Random
from rlphase.optimizers._problem import Outcome, Task
from rlphase.optimizers._variables import Tensors, added, choose, norm, read, scaled, write
from rlphase.schedules import Rate, check_rate


class Wrapper(Optimizer):
    """The base of optimizers that work on the steps of others."""

    _needs_objective = False
    _outermost_only = False

    def __init__(self, *inner: Any) -> None:
        self._wrapped = [as_optimizer(optimizer) for optimizer in inner]
        for optimizer in self._wrapped:
            if isinstance(optimizer, Wrapper) and optimizer._outermost_only:
                name = type(optimizer).__name__
                raise ValueError(
                    f"{name} publishes its step at once, so {type(self).__name__} could not change it. "
                    f"Put {name} outermost."
                )

    def _inner(self) -> list[Optimizer]:
        return self._wrapped

    def _own_slots(self) -> list[tf.Variable]:
        return []


class Clip(Wrapper):
    """The inner step, clipped to `threshold`.

    `mode` is "global_norm" for the norm of the whole step, "norm" for each variable's, or "value" for
    each entry.
    """

    def __init__(self, inner: Any, threshold: Rate, mode: str = "global_norm") -> None:
        super().__init__(inner)
        check_rate("threshold", threshold, above=True)
        if mode not in ("global_norm", "norm", "value"):
            raise ValueError(f'mode must be "global_norm", "norm" or "value", got {mode!r}.')
        self._threshold = threshold
        self._mode = mode

    def _run(self, task: Task) -> Outcome:
        outcome = self._wrapped[0]._run(task)
        limit = task.rate(self._threshold)

        def within_norm(step: Tensors) -> Tensors:
            return scaled(step, limit / tf.maximum(norm(step), limit))

        if self._mode == "global_norm":
            step = within_norm(outcome.step)
        elif self._mode == "norm":
            step = [within_norm([entry])[0] for entry in outcome.step]
        else:
            step = [tf.clip_by_value(x, -tf.cast(limit, x.dtype), tf.cast(limit, x.dtype)) for x in outcome.step]
        return outcome._replace(step=step, exact_values=None)


def _accepted(task: Task, outcome: Outcome, step: Tensors, accept: tf.Tensor) -> Outcome:
    """The outcome with `step` if `accept` is true, and else with no step."""
    return outcome._replace(
        step=choose(accept, step, task.served.zero_step()), should_move=accept & outcome.should_move, exact_values=None
    )


class LineSearch(Wrapper):
    """The inner step, shrunk until the loss beats the start within the KL bound; else no step.

    Args:
        inner: the optimizer that proposes the step.
        iterations: how many lengths to try, the whole step first.
        backtrack: the ratio of each length to the one before.
        max_kl: the largest batch-mean KL to accept.
    """

    _needs_objective = True

    def __init__(self, inner: Any, iterations: Rate = 10, backtrack: Rate = 0.75, max_kl: Rate | None = None) -> None:
        super().__init__(inner)
        check_rate("iterations", iterations, 1)
        check_rate("backtrack", backtrack, 0.0, 1 - 1e-6, above=True)
        if max_kl is not None:
            check_rate("max_kl", max_kl)
        self._iterations = iterations
        self._backtrack = backtrack
        self._max_kl = max_kl
        self._needs_kl = max_kl is not None

    def _run(self, task: Task) -> Outcome:
        outcome = self._wrapped[0]._run(task)
        start = task.trial_loss(None)
        backtrack = task.rate(self._backtrack)
        divergence = task.divergence() if self._needs_kl else None

        def attempt(index: tf.Tensor, *_: tf.Tensor) -> tuple:
            length = backtrack ** tf.cast(index, tf.float32)
            with task.moved(scaled(outcome.step, length)):
                good = task.mean_loss(task.phase.probe()) < start
                if divergence is not None and self._max_kl is not None:
                    good &= tf.cast(divergence(), tf.float32) <= task.rate(self._max_kl)
            return index + 1, length, good

        _, length, good = tf.while_loop(
            lambda index, _, good: (index < task.count(self._iterations)) & ~good,
            attempt,
            (tf.constant(0), tf.constant(1.0), tf.constant(False)),
            parallel_iterations=1,
        )
        return _accepted(task, outcome, scaled(outcome.step, length), good)


class DoubleCheck(Wrapper):
    """The inner step if it lowers the loss; else no step, and the inner optimizer's slots are rewound."""

    _needs_objective = True

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)

    def _run(self, task: Task) -> Outcome:
        slots = self._slots()
        before = read(slots)
        outcome = self._wrapped[0]._run(task)
        fell = task.trial_loss(outcome.step) < task.trial_loss(None)
        write(slots, choose(fell, read(slots), before))
        return _accepted(task, outcome, outcome.step, fell)


class Subsample(Wrapper, Random):
    """The inner step on a random `fraction` of the batch, drawn without replacement.

    `fraction` sets a shape, so it takes no schedule. `seed` fixes the draws; by default the agent's does.
    """

    def __init__(self, inner: Any, fraction: float, *, seed: int | None = None) -> None:
        super().__init__(inner)
        check_number("fraction", fraction, 0.0, 1.0, above=True)
        if seed is not None:
            check_count("seed", seed, minimum=0)
        self._fraction = fraction
        self._seed = seed

    def _run(self, task: Task) -> Outcome:
        leaves = [leaf for leaf in tf.nest.flatten((task.batch, task.reference)) if leaf is not None]
        lengths = {leaf.shape[0] for leaf in leaves if leaf.shape.rank}
        if len(lengths) != 1 or None in lengths:
            raise ValueError(
                "Subsample needs a batch whose tensors all have one known length along their first axis, got "
                f"shapes {[tuple(leaf.shape) for leaf in leaves]}. Pass the examples as `batch`."
            )
        rows = lengths.pop()
        keys = self._draws.uniform(rows)
        chosen = tf.math.top_k(keys, max(1, math.floor(rows * self._fraction + 0.5))).indices
        batch, reference = map_tensors(
            lambda leaf: tf.gather(leaf, chosen) if leaf.shape.rank else leaf, (task.batch, task.reference)
        )
        outcome = self._wrapped[0]._run(dataclasses.replace(task, batch=batch, reference=reference))
        return outcome._replace(outputs=None)  # They are for a part of the batch.


def _follow(task: Task, optimizer: Optimizer, total: Outcome, origin: Tensors, first: Any) -> tuple[Outcome, Tensors]:
    """Adds to `total` a step that starts where `total` ends.

    The variables rest at `origin`: their first values plus all writes so far, with no step in them. Returns the new
    total and origin. If `first` is true, the total takes the loss and the gradient norm of this step.
    """
    trainable = task.served.trainable
    task.take(total)
    reached = read(trainable)
    outcome = optimizer._run(task)
    origin = [base + (now - then) for base, now, then in zip(origin, read(trainable), reached)]
    write(trainable, origin)
    total = Outcome(
        step=added(total.step, outcome.step),
        seeds=outcome.seeds,
        loss=tf.where(first, outcome.loss, total.loss),
        gradient_norm=tf.where(first, outcome.gradient_norm, total.gradient_norm),
        finite=tf.logical_and(total.finite, outcome.finite),
        should_move=tf.logical_or(total.should_move, outcome.should_move),
    )
    return total, origin


def _loop_variables(outcome: Outcome) -> list[Any]:
    """The fields of an outcome that are always tensors, and so can pass through a `tf.while_loop`."""
    return [outcome.step, outcome.seeds, outcome.loss, outcome.gradient_norm, outcome.finite, outcome.should_move]


class MultiStep(Wrapper):
    """The inner step, taken `steps` times on one batch and one reference."""

    def __init__(self, inner: Any, steps: Rate) -> None:
        super().__init__(inner)
        check_rate("steps", steps, 1)
        self._steps = steps

    def _run(self, task: Task) -> Outcome:
        def again(index: tf.Tensor, total: list, origin: Tensors) -> tuple:
            outcome, origin = _follow(task, self._wrapped[0], Outcome(*total), origin, index == 0)
            return index + 1, _loop_variables(outcome), origin

        start = (tf.constant(0), _loop_variables(task.standing_still()), read(task.served.trainable))
        _, total, _ = tf.while_loop(
            lambda index, *_: index < task.count(self._steps), again, start, parallel_iterations=1
        )
        return Outcome(*total)


class Plus(Wrapper):
    """The step of `first`, and from there the step of `second`."""

    def __init__(self, first: Any, second: Any) -> None:
        super().__init__(first, second)

    def _run(self, task: Task) -> Outcome:
        first, second = self._wrapped
        outcome = first._run(task)
        first_has_no_loss = not any(part._needs_objective for part in first._parts())
        total, _ = _follow(task, second, outcome, read(task.served.trainable), first_has_no_loss)
        return total._replace(outputs=outcome.outputs)
