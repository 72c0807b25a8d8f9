"""Runs TensorFlow code on NumPy arrays, with as little as possible spent on each call."""

import contextlib
import contextvars
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from rlphase import _tf_internals
from rlphase._types import Nest

MODES = ("auto", "xla", "graph", "eager")
_CONVOLUTION = re.compile(r"Conv(\dD.*)?|DepthwiseConv.*|XlaConv.*")
_XLA_FAILURES = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.NotFoundError)
"""The last is what a device with no XLA compiler raises."""

Metrics: TypeAlias = dict[str, tf.Tensor]
Program: TypeAlias = Callable[..., Sequence[tf.Tensor]]
_fusing = contextvars.ContextVar("fusing", default=False)
Result = TypeVar("Result")
_Call: TypeAlias = Callable[[list[np.ndarray]], list[np.ndarray]]


class Compiler:
    """Runs an agent's programs, tracing each once per shape of its arguments.

    A program takes nests of tensors, and returns a list of tensors. The leaves of its arguments that are not
    arrays, such as None or a phase, are constants of the trace.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._calls: dict[Hashable, _Call] = {}
        self._expects_convolutions = False

    def run(self, program: Program, *arguments: Nest) -> list[np.ndarray]:
        leaves = tf.nest.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        key = (program, *[(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in leaves])
        if (call := self._calls.get(key)) is not None:
            return call(arrays)
        self._calls[key], results = self._first_run(_flat(program, arguments), arrays)
        return results

    def run_on_any_batch(self, program: Program, *arguments: Nest) -> list[np.ndarray]:
        """`run` with one trace for all batch sizes. That is a graph, since XLA would compile each size anew."""
        leaves = tf.nest.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        key = (program, *[(None, x.shape[1:], x.dtype) if isinstance(x, np.ndarray) else x for x in leaves])
        if key not in self._calls:
            flat = _flat(program, arguments)
            self._calls[key] = _eagerly(flat)
            if self.mode != "eager":
                specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays]
                with contextlib.suppress(TypeError, ValueError):  # A layer may need the batch size in Python.
                    self._calls[key] = _tf_internals.direct_call(_trace(flat, specs, xla=False), inline=False)
        return self._calls[key](arrays)

    def _first_run(self, flat: Program, arrays: list[np.ndarray]) -> tuple[_Call, list[np.ndarray]]:
        if self.mode == "eager":
            return _eagerly(flat), _eagerly(flat)(arrays)
        trace, xla = self._trace_in_best_mode(flat, [tf.TensorSpec(array.shape, array.dtype) for array in arrays])
        call = _tf_internals.direct_call(trace, inline=xla)
        try:
            return call, call(arrays)
        except _XLA_FAILURES as error:
            if self.mode != "auto":
                raise
            reason = (error.message.strip().splitlines() or [""])[0][:300]
        # Compilation failed before anything ran, so the call can be made again.
        self.mode = "graph"
        warnings.warn(
            f"XLA cannot compile this agent, so it runs in graph mode, which is slower. Set "
            f'compile="graph" to choose that and silence this warning. XLA said: {reason}',
            stacklevel=2,
        )
        return self._first_run(flat, arrays)

    def _trace_in_best_mode(self, flat: Program, specs: list[tf.TensorSpec]) -> tuple[Any, bool]:
        """A trace, and whether it is for XLA.

        On a CPU, XLA runs a convolution in a loop or a branch, and some kinds anywhere, many times slower than a
        graph does. The choice follows from the program alone; earlier programs only say which trace to try first.
        """
        if self.mode != "auto" or tf.config.list_logical_devices("GPU"):
            return _trace(flat, specs, xla=self.mode != "graph"), self.mode != "graph"
        xla = not self._expects_convolutions
        trace = _trace(flat, specs, xla=xla, fusing=not xla)
        self._expects_convolutions = has_slow_convolution(trace)
        if self._expects_convolutions == xla:
            xla = not xla
            trace = _trace(flat, specs, xla=xla, fusing=not xla)
        return trace, xla


def graph_of(program: Program, *arguments: Nest) -> _tf_internals.ConcreteFunction:
    """A plain trace of a program, whose inputs are the arrays among its arguments."""
    arrays = [leaf for leaf in tf.nest.flatten(arguments) if isinstance(leaf, np.ndarray)]
    return _trace(_flat(program, arguments), [tf.TensorSpec(array.shape, array.dtype) for array in arrays], xla=False)


def _flat(program: Program, arguments: Nest) -> Program:
    """The program as a function of the arrays among its arguments."""
    # Not the arrays themselves, which the trace would keep alive.
    layout = tf.nest.map_structure(lambda x: ... if isinstance(x, np.ndarray) else x, arguments)

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        queue = iter(tensors)
        return list(program(*tf.nest.map_structure(lambda x: next(queue) if x is ... else x, layout)))

    return flat


def _eagerly(flat: Program) -> _Call:
    return lambda arrays: [np.array(result) for result in flat(*map(tf.constant, arrays))]


def _trace(flat: Program, specs: list[tf.TensorSpec], *, xla: bool, fusing: bool = False) -> Any:
    token = _fusing.set(fusing)
    try:
        return tf.function(flat, autograph=False, jit_compile=xla).get_concrete_function(*specs)
    except (TypeError, AttributeError, NotImplementedError) as error:
        if "symbolic" in str(error).lower():
            error.add_note('If a layer needs the values of its tensors in Python, set compile="eager".')
        raise
    finally:
        _fusing.reset(token)


def fused(compute: Callable[[], Result]) -> Result:
    """`compute()`, which is elementwise arithmetic on large tensors.

    In a program that is a graph only for the sake of its convolutions, XLA still compiles this part: op by op, it
    would take a fifth of the update.
    """
    if not _fusing.get() or _tf_internals.inside_xla():
        return compute()
    return tf.function(compute, autograph=False, jit_compile=True)()


def has_slow_convolution(trace: Any) -> bool:
    """Whether a concrete function holds a convolution other than a plain one outside any loop, branch or call."""
    inner = [node for function in trace.graph.as_graph_def().library.function for node in function.node_def]
    if any(_CONVOLUTION.fullmatch(node.op) for node in inner):
        return True
    return not all(_is_plain(op) for op in trace.graph.get_operations() if _CONVOLUTION.fullmatch(op.type))


def _is_plain(convolution: tf.Operation) -> bool:
    """Whether it is two-dimensional with no groups or dilation, or the gradient of one that is judged by itself."""
    if convolution.type != "Conv2D":
        return convolution.type.startswith("Conv2DBackprop") and "gradient_tape" in convolution.name
    images, kernel = convolution.inputs
    is_dilated = images.op.type == "SpaceToBatchND" or max(convolution.get_attr("dilations")) > 1
    is_usual = convolution.get_attr("data_format") == b"NHWC" and images.dtype == tf.float32
    return is_usual and not is_dilated and images.shape[1] != 1 and images.shape[3] == kernel.shape[2]


def repeat(count: int | tf.Tensor, body: Callable[[tf.Tensor], object]) -> None:
    """Calls `body(0)` to `body(count - 1)` in a loop that compiles."""

    def step(index: tf.Tensor) -> list[tf.Tensor]:
        body(index)
        return [index + 1]

    tf.while_loop(lambda index: index < count, step, [tf.constant(0)], parallel_iterations=1)


def map_tensors(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """`tf.nest.map_structure` that passes over None."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def fold_time(nest: Nest) -> Nest:
    """`[B, T, ...]` to `[B * T, ...]`."""
    return map_tensors(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), nest)


def unfold_time(nest: Nest, like: tf.Tensor) -> Nest:
    """`[B * T, ...]` to `[B, T, ...]`, where `like` is `[B, T]`."""
    shape = [tf.shape(like)[axis] if size is None else size for axis, size in enumerate(like.shape)]
    return map_tensors(lambda x: tf.reshape(x, [*shape, *x.shape[1:]]), nest)
