"""Runs TensorFlow code on NumPy arrays, with as little as possible spent on each call."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase import _stack

MODES = ("auto", "xla", "graph", "eager")
_MOST_METRICS = 16

Metrics: TypeAlias = dict[str, Any]
Program: TypeAlias = Callable[..., tuple[Metrics, Sequence[tf.Tensor]]]


class Compiler:
    """Runs an agent's programs, tracing each once per shape of its arguments.

    A program takes nests of tensors, and returns scalar metrics and a list of tensors. Its leaves that
    are not arrays, such as None or a phase, are constants of the trace.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._traces: dict[tuple, tuple[list[str], Callable]] = {}

    def run(self, program: Program, *arguments: Any) -> tuple[dict[str, float], list[np.ndarray]]:
        leaves = tf.nest.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        key = (program, *[(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in leaves])
        if key in self._traces:
            names, call = self._traces[key]
            results = call(arrays)
        else:
            names, call, results = self._first_run(program, arguments, arrays)
            self._traces[key] = names, call
        return dict(zip(names, results.pop().tolist())) if names else {}, results

    def _first_run(
        self, program: Program, arguments: tuple, arrays: list[np.ndarray]
    ) -> tuple[list[str], Callable, list[np.ndarray]]:
        names: list[str] = []
        # Not the arrays themselves, which the trace would keep alive.
        layout = tf.nest.map_structure(lambda x: ... if isinstance(x, np.ndarray) else x, arguments)

        def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            queue = iter(tensors)
            metrics, results = program(*tf.nest.map_structure(lambda x: next(queue) if x is ... else x, layout))
            names[:] = metrics
            return [*results, tf.stack(list(metrics.values()))] if metrics else list(results)

        def eager(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return [np.array(result) for result in flat(*map(tf.constant, arrays))]

        if self.mode == "eager":
            return names, eager, eager(arrays)
        xla = self.mode != "graph"
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
        try:
            trace = tf.function(flat, autograph=False, jit_compile=xla).get_concrete_function(*specs)
        except (TypeError, AttributeError, NotImplementedError) as error:
            if "symbolic" in str(error).lower():
                error.add_note('If a layer needs the values of its tensors in Python, set compile="eager".')
            raise
        call = _stack.direct_call(trace, inline=xla)
        try:
            return names, call, call(arrays)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if self.mode != "auto":
                raise
            reason = error.message.strip().splitlines()[0][:300]
        # Compilation failed before anything ran, so the call can be made again.
        self.mode = "graph"
        warnings.warn(
            f"XLA cannot compile this agent, so it runs in graph mode, which is slower. Set "
            f'compile="graph" to choose that and silence this warning. XLA said: {reason}',
            stacklevel=2,
        )
        return self._first_run(program, arguments, arrays)


def mean_over(count: Any, update: Callable[[tf.Tensor], Metrics]) -> Metrics:
    """Calls `update(0)` to `update(count - 1)` in a loop that compiles, and averages their metrics."""
    names: list[str] = []

    def body(index: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        metrics = update(index)
        names[:] = metrics
        # The loop's shapes are fixed before its body has said how many metrics there are.
        return index + 1, totals + tf.stack([*metrics.values()] + [0.0] * (_MOST_METRICS - len(metrics)))

    start = (tf.constant(0), tf.zeros(_MOST_METRICS))
    _, totals = tf.while_loop(lambda index, _: index < count, body, start, parallel_iterations=1)
    return dict(zip(names, tf.unstack(totals / tf.cast(count, tf.float32))))


def map_tensors(function: Callable[[Any], Any], nest: Any) -> Any:
    """`tf.nest.map_structure` that passes over None."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def fold_time(nest: Any) -> Any:
    """`[B, T, ...]` to `[B * T, ...]`."""
    return map_tensors(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), nest)


def unfold_time(nest: Any, like: tf.Tensor) -> Any:
    """`[B * T, ...]` to `[B, T, ...]`, where `like` is `[B, T]`."""
    shape = [tf.shape(like)[axis] if size is None else size for axis, size in enumerate(like.shape)]
    return map_tensors(lambda x: tf.reshape(x, [*shape, *x.shape[1:]]), nest)
