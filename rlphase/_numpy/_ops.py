"""The NumPy counterpart of each TensorFlow op that ordinary layers and policies use.

A policy with any other op acts in TensorFlow. A test compares every op that is listed here with TensorFlow's own.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlphase._numpy._node import Node

Function: TypeAlias = Callable[..., Any]
Translation: TypeAlias = Callable[[Node], Function | None]
"""Takes an op, and gives a NumPy function of its operands, or None if its result is its operand unchanged."""

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
_PRODUCTS_ON_ONE_THREAD = 2**18
"""For a larger matrix product OpenBLAS wakes its threads, which then spin on the cores that the update needs."""


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


_PLAIN: dict[str, Function] = {
    "Abs": np.abs,
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "AddV2": np.add,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Log": np.log,
    "LogSoftmax": _log_softmax,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Relu6": lambda x: np.minimum(np.maximum(x, 0), 6),
    "Rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "SelectV2": np.where,
    "Selu": lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)),
    "Sigmoid": lambda x: np.reciprocal(1 + np.exp(-x)),
    "Softmax": _softmax,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
"""The ops that need nothing but their operands."""


def _always(function: Function) -> Translation:
    return lambda node: function


def _relu(node: Node) -> Function:
    return functools.partial(np.maximum, np.zeros(node.shape, node.dtype))  # Broadcasting one zero is slower.


def _leaky_relu(node: Node) -> Function:
    slope = node.attribute("alpha")
    return lambda x: np.where(x > 0, x, slope * x)


def _bias_add(node: Node) -> Function:
    node.require(node.attribute("data_format") == b"NHWC")
    return np.add


def _matrix_product(node: Node) -> Function:
    """Multiplies a large batch in blocks of rows, each of which is small enough for OpenBLAS to use one thread."""
    if node.attribute("transpose_a") or node.attribute("transpose_b"):
        return _transposing(node.attribute("transpose_a"), node.attribute("transpose_b"))
    rows, inner = node.input_shape(0)
    columns = node.shape[1]
    block = max(1, _PRODUCTS_ON_ONE_THREAD // max(1, inner * columns))
    if rows <= block:
        return np.dot
    block = max(size for size in range(1, block + 1) if rows % size == 0)
    return lambda x, y: np.matmul(x.reshape(-1, block, inner), y).reshape(rows, columns)


def _transposing(first: bool, second: bool) -> Function:
    """A matrix product that first transposes one of its operands, both or neither."""
    return lambda x, y: np.matmul(x.swapaxes(-1, -2) if first else x, y.swapaxes(-1, -2) if second else y)


def _einsum(node: Node) -> Function:
    return functools.partial(np.einsum, node.attribute("equation").decode())


def _cast(node: Node) -> Function | None:
    return None if node.attribute("SrcT") == node.attribute("DstT") else operator.methodcaller("astype", node.dtype)


def _reshape(node: Node) -> Function | None:
    if len(node.operands) > 1:
        node.leave_out(1)
    return None if node.shape == node.input_shape(0) else operator.methodcaller("reshape", node.shape)


def _broadcast(node: Node) -> Function:
    node.leave_out(1)
    return functools.partial(np.broadcast_to, shape=node.shape)


def _fill(node: Node) -> Function:
    node.leave_out(0)
    return functools.partial(np.full, node.shape)


def _transpose(node: Node) -> Function:
    return operator.methodcaller("transpose", node.constant(1))


def _tile(node: Node) -> Function:
    return functools.partial(np.tile, reps=node.constant(1))


def _concatenate(node: Node) -> Function:
    axis = node.constant(-1)
    return lambda *parts: np.concatenate(parts, axis)


def _stack(node: Node) -> Function:
    axis = node.attribute("axis")
    return lambda *parts: np.stack(parts, axis)


def _picking(indices: list[tuple[Any, ...]]) -> Function:
    """Indexes an array with each of the indices. It gives a tuple of results if there are several."""
    return operator.itemgetter(*indices)


def _unstack(node: Node) -> Function:
    before = (slice(None),) * (node.attribute("axis") % len(node.input_shape(0)))
    return _picking([(*before, index) for index in range(len(node.output_shapes))])


def _split_along(node: Node, axis: int) -> Function:
    axis %= len(node.shape)
    sizes = [shape[axis] for shape in node.output_shapes]
    before = (slice(None),) * axis
    return _picking([(*before, slice(end - size, end)) for size, end in zip(sizes, np.cumsum(sizes).tolist())])


def _split_by_sizes(node: Node) -> Function:
    node.leave_out(1)
    return _split_along(node, node.constant(2))


def _strided_slice(node: Node) -> Function:
    """Rebuilds the Python index that TensorFlow has encoded as three vectors and five bit masks."""

    def is_set(mask: str, position: int) -> bool:
        return bool(node.attribute(f"{mask}_mask") >> position & 1)

    index: list[Any] = []
    for position, (start, end, stride) in enumerate(zip(*map(node.constant, (1, 2, 3)))):
        if is_set("ellipsis", position):
            index.append(...)
        elif is_set("new_axis", position):
            index.append(None)
        elif is_set("shrink_axis", position):
            index.append(start)
        else:
            first = None if is_set("begin", position) else start
            stop = None if is_set("end", position) else end
            index.append(slice(first, stop, stride))
    return _picking([tuple(index)])


def _gather(node: Node) -> Function:
    node.require(not node.attribute("batch_dims"))
    axis = node.constant(2) if len(node.operands) > 2 else 0
    return lambda table, indices: table.take(indices, axis, mode="clip")  # XLA clips them too.


def _one_hot(node: Node) -> Function:
    node.require(node.attribute("axis") in (-1, len(node.shape) - 1))
    choices = np.arange(node.constant(1))
    return lambda indices, on, off: np.where(indices[..., None] == choices, on, off)


def _arg_max(node: Node) -> Function:
    axis = node.constant(1)
    dtype = node.dtype
    return lambda x: x.argmax(axis).astype(dtype)


def _reduction(combine: np.ufunc, node: Node) -> Function:
    axes = tuple(np.ravel(node.constant(1)).tolist())
    dtype = node.dtype
    keep = node.attribute("keep_dims")
    return lambda x: combine.reduce(x, axes, dtype, keepdims=keep)


def _mean(node: Node) -> Function:
    total = _reduction(np.add, node)
    count = np.array(math.prod(node.input_shape(0)) // max(1, math.prod(node.shape)), node.dtype)
    return lambda x: total(x) / count


TRANSLATIONS: dict[str, Translation] = {
    **{name: _always(function) for name, function in _PLAIN.items()},
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), _reshape),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    "Any": functools.partial(_reduction, np.logical_or),
    "ArgMax": _arg_max,
    "BatchMatMulV2": lambda node: _transposing(node.attribute("adj_x"), node.attribute("adj_y")),
    "BiasAdd": _bias_add,
    "BroadcastTo": _broadcast,
    "Cast": _cast,
    "ConcatV2": _concatenate,
    "Einsum": _einsum,
    "Fill": _fill,
    "LeakyRelu": _leaky_relu,
    "MatMul": _matrix_product,
    "Max": functools.partial(_reduction, np.maximum),
    "Mean": _mean,
    "OneHot": _one_hot,
    "Pack": _stack,
    "Relu": _relu,
    "Split": lambda node: _split_along(node, node.constant(0)),
    "SplitV": _split_by_sizes,
    "StridedSlice": _strided_slice,
    "Sum": functools.partial(_reduction, np.add),
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unstack,
}
