"""Compiles TensorFlow code and runs it on NumPy arrays, with helpers for writing code that compiles."""

import contextlib
import contextvars
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from rlphase import _tf_internals
from rlphase._tf_internals import ArrayFunction, ConcreteFunction, public_call
from rlphase._types import Nest

MODES = ("auto", "xla", "graph", "eager")
_CONVOLUTION = re.compile(r"Conv(\dD.*)?|DepthwiseConv.*|XlaConv.*")
_XLA_FAILURES = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.NotFoundError)
"""What a call raises if XLA cannot compile it. The last comes from a device that has no XLA compiler."""

Metrics: TypeAlias = dict[str, tf.Tensor]
Program: TypeAlias = Callable[..., Sequence[tf.Tensor]]
"""Takes nests of tensors, and returns a list of tensors."""
Result = TypeVar("Result")

_fusing = contextvars.ContextVar("fusing", default=False)
"""Whether the program that is being traced is a plain graph in which `fused` may use XLA."""


class Compiler:
    """Runs an agent's programs on NumPy arrays, and traces each once for each shape of its arguments.

    The leaves of the arguments that are not arrays, such as None or a phase, are constants of the trace.

    Args:
        mode: one of `MODES`. "auto" is XLA, except for programs that it would run slowly or cannot compile.

    Attributes:
        device: where the programs run, which is the device that was current when the compiler was made.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.device = _tf_internals.current_device()
        self._calls: dict[Hashable, ArrayFunction] = {}
        self._expects_convolutions = False

    @property
    def is_eager(self) -> bool:
        """Whether programs run as Python code, by the mode or by `tf.config.run_functions_eagerly(True)`."""
        return self.mode == "eager" or tf.config.functions_run_eagerly()

    @property
    def on_cpu(self) -> bool:
        return bool(tf.DeviceSpec.from_string(self.device).device_type == "CPU")

    def run(self, program: Program, *arguments: Nest) -> list[np.ndarray]:
        """The results of `program(*arguments)`."""
        arrays: list[np.ndarray] = []
        constants: list[Hashable] = [program]
        _sort_leaves(arguments, arrays, constants)
        if self.is_eager:
            return public_call(_on_arrays(program, arguments), self.device)(arrays)
        key = tuple(constants)
        if (call := self._calls.get(key)) is not None:
            return call(arrays)
        with tf.device(self.device):
            self._calls[key], results = self._compile_and_run(_on_arrays(program, arguments), arrays)
        return results

    def run_on_any_batch(self, program: Program, *arguments: Nest) -> list[np.ndarray]:
        """`run` with one trace for all batch sizes. That is a graph, since XLA would compile each size anew."""
        leaves = tf.nest.flatten(arguments)
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        if self.is_eager:
            return public_call(_on_arrays(program, arguments), self.device)(arrays)
        key = (program, *[(None, x.shape[1:], x.dtype) if isinstance(x, np.ndarray) else x for x in leaves])
        if key not in self._calls:
            flat = _on_arrays(program, arguments)
            specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays]
            call = public_call(flat, self.device)  # For a layer that needs the batch size as a Python number.
            with contextlib.suppress(TypeError, ValueError), tf.device(self.device):
                call = _tf_internals.direct_call(_trace(flat, specs, xla=False), inline=False)
            self._calls[key] = call
        return self._calls[key](arrays)

    def _compile_and_run(self, flat: Program, arrays: list[np.ndarray]) -> tuple[ArrayFunction, list[np.ndarray]]:
        """The compiled call and its first results. Only a call shows whether XLA can compile a trace."""
        trace, xla = self._trace_in_best_mode(flat, _specs(arrays))
        call = _tf_internals.direct_call(trace, inline=xla)
        try:
            return call, call(arrays)
        except _XLA_FAILURES as error:
            if self.mode != "auto":
                raise
            reason = error.message.strip().partition("\n")[0][:300]
        # Compilation failed before anything ran, so the call can be made again.
        self.mode = "graph"
        warnings.warn(
            f"XLA cannot compile this agent, so it runs in graph mode, which is slower. Set "
            f'compile="graph" to choose that and silence this warning. XLA said: {reason}',
            stacklevel=2,
        )
        return self._compile_and_run(flat, arrays)

    def _trace_in_best_mode(self, flat: Program, specs: list[tf.TensorSpec]) -> tuple[ConcreteFunction, bool]:
        """A trace of the program, and whether XLA is to compile it.

        On a CPU, XLA runs a convolution in a loop or a branch, and some kinds anywhere, many times slower than a
        graph does. The choice follows from the program alone; earlier programs only say which trace to try first.
        """
        if self.mode != "auto" or not self.on_cpu:
            xla = self.mode != "graph"
            return _trace(flat, specs, xla=xla), xla
        guess = not self._expects_convolutions
        trace = _trace(flat, specs, xla=guess, fusing=not guess)
        self._expects_convolutions = has_slow_convolution(trace)
        xla = not self._expects_convolutions
        if xla != guess:
            trace = _trace(flat, specs, xla=xla, fusing=not xla)
        return trace, xla


def _sort_leaves(nests: Sequence[Nest], arrays: list[np.ndarray], constants: list[Hashable]) -> None:
    """Appends the arrays among some nests' leaves to one list, and all that a trace takes for constant to the other.

    The order is that of `tf.nest.flatten`, which takes twice as long for plain lists and tuples.
    """
    for nest in nests:
        if nest is None:
            constants.append(None)
        elif isinstance(nest, np.ndarray):
            arrays.append(nest)
            constants += nest.shape, nest.dtype
        elif isinstance(nest, (list, tuple)):
            _sort_leaves(nest, arrays, constants)
        elif tf.nest.is_nested(nest):
            _sort_leaves(tf.nest.flatten(nest), arrays, constants)
        else:
            constants.append(nest)


def graph_of(program: Program, *arguments: Nest) -> ConcreteFunction:
    """A plain trace of a program, whose inputs are the arrays among its arguments."""
    arrays = [leaf for leaf in tf.nest.flatten(arguments) if isinstance(leaf, np.ndarray)]
    return _trace(_on_arrays(program, arguments), _specs(arrays), xla=False)


def _specs(arrays: list[np.ndarray]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(array.shape, array.dtype) for array in arrays]


def _on_arrays(program: Program, arguments: Nest) -> Program:
    """The program as a function of one tensor for each array among its arguments. The other leaves are fixed."""
    # An ellipsis marks the place of each array, so that the trace does not keep the array itself alive.
    layout = tf.nest.map_structure(lambda x: ... if isinstance(x, np.ndarray) else x, arguments)

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        queue = iter(tensors)
        return list(program(*tf.nest.map_structure(lambda x: next(queue) if x is ... else x, layout)))

    return flat


def _trace(flat: Program, specs: list[tf.TensorSpec], *, xla: bool, fusing: bool = False) -> ConcreteFunction:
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
    """Runs `compute()`, which must be elementwise arithmetic on large tensors, as one XLA kernel where that helps.

    It helps in a program that is a plain graph only because of its convolutions. There, an optimizer's arithmetic
    would take a fifth of the update if it ran op by op.
    """
    if not _fusing.get() or _tf_internals.inside_xla():
        return compute()
    return tf.function(compute, autograph=False, jit_compile=True)()


def has_slow_convolution(trace: ConcreteFunction) -> bool:
    """Whether a trace has a convolution that XLA runs slowly on a CPU: a rare kind, or any in a loop or a branch."""
    inner = [node for function in trace.graph.as_graph_def().library.function for node in function.node_def]
    if any(_CONVOLUTION.fullmatch(node.op) for node in inner):
        return True
    return not all(_is_plain(op) for op in trace.graph.get_operations() if _CONVOLUTION.fullmatch(op.type))


def _is_plain(convolution: tf.Operation) -> bool:
    """Whether a convolution is two-dimensional, in float32, with channels last, and has no groups or dilation."""
    if convolution.type != "Conv2D":
        # A gradient passes, since its forward op is checked too. The same op outside a tape is a Conv2DTranspose.
        return convolution.type.startswith("Conv2DBackprop") and "gradient_tape" in convolution.name
    images, kernel = convolution.inputs
    is_dilated = images.op.type == "SpaceToBatchND" or max(convolution.get_attr("dilations")) > 1
    is_usual = convolution.get_attr("data_format") == b"NHWC" and images.dtype == tf.float32
    is_1d = images.shape[1] == 1
    is_grouped = images.shape[3] != kernel.shape[2]
    return is_usual and not (is_dilated or is_1d or is_grouped)


def repeat(count: int | tf.Tensor, body: Callable[[tf.Tensor], object]) -> None:
    """Calls `body(0)` to `body(count - 1)` in a loop that compiles."""

    def step(index: tf.Tensor) -> list[tf.Tensor]:
        body(index)
        return [index + 1]

    tf.while_loop(lambda index: index < count, step, [tf.constant(0)], parallel_iterations=1)


def map_tensors(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """`tf.nest.map_structure`, which leaves each None as it is."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), nest)


def fold_time(nest: Nest) -> Nest:
    """Reshapes each tensor from `[B, T, ...]` to `[B * T, ...]`."""
    return map_tensors(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), nest)


def unfold_time(nest: Nest, like: tf.Tensor) -> Nest:
    """Reshapes each tensor from `[B * T, ...]` to `[B, T, ...]`, where `like` has the shape `[B, T]`."""
    shape = [tf.shape(like)[axis] if size is None else size for axis, size in enumerate(like.shape)]
    return map_tensors(lambda x: tf.reshape(x, [*shape, *x.shape[1:]]), nest)
