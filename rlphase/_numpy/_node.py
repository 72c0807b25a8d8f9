"""What the translation of an op into NumPy may ask about that op."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


class Untranslatable(Exception):
    """Names the part of a graph that has no counterpart in NumPy."""


class Node:
    """An op of a graph whose shapes are all known.

    Args:
        op: the op.
        constant_of: gives the value of a tensor that is the same in every call, and None for any other.

    Attributes:
        shape: the shape of its first output.
        dtype: the dtype of its first output.
    """

    def __init__(self, op: tf.Operation, constant_of: Callable[[tf.Tensor], np.ndarray | None]) -> None:
        self._op = op
        self._constant_of = constant_of
        self.shape, self.dtype = layout_of(op.outputs[0])
        self._operands = dict(enumerate(op.inputs))

    @property
    def operands(self) -> list[tf.Tensor]:
        """The inputs that the NumPy function gets in each call: all but those given to `constant` or `leave_out`."""
        return list(self._operands.values())

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [layout_of(output)[0] for output in self._op.outputs]

    def input_shape(self, index: int) -> tuple[int, ...]:
        return layout_of(self._op.inputs[index])[0]

    def attribute(self, name: str) -> Any:
        return self._op.get_attr(name)

    def constant(self, index: int) -> Any:
        """The value of a constant input, such as an axis, in Python numbers. It is no longer an operand."""
        value = self._constant_of(self._op.inputs[index])
        self.require(value is not None)
        self.leave_out(index)
        return np.asarray(value).tolist()

    def leave_out(self, index: int) -> None:
        """Drops an input from the operands, such as the shape of a Reshape, which `self.shape` already gives."""
        del self._operands[index % len(self._op.inputs)]

    def require(self, condition: bool) -> None:
        """Refuses the op unless the condition holds."""
        if not condition:
            raise Untranslatable(f"this use of {self._op.type}")


def layout_of(tensor: tf.Tensor) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the dtype of a tensor, if NumPy can compute with it."""
    dtype = tensor.dtype
    if dtype not in (tf.float32, tf.float64, tf.bool) and not dtype.is_integer:
        raise Untranslatable(f"values of dtype {dtype.name}")
    if not tensor.shape.is_fully_defined():
        raise Untranslatable(f"a {tensor.op.type} of unknown shape")
    return tuple(tensor.shape.as_list()), np.dtype(dtype.as_numpy_dtype)
