"""One op of a graph, as its translation sees it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


class Untranslatable(Exception):
    """Says what in a graph has no counterpart in NumPy."""


class Node:
    """An op whose shapes are all known.

    Attributes:
        shape: that of its first output.
        dtype: that of its first output.
        operands: the inputs that the translation takes in each call, which are all but its constants.
    """

    def __init__(self, op: tf.Operation, constant_of: Callable[[tf.Tensor], np.ndarray | None]) -> None:
        self._op, self._constant_of = op, constant_of
        self.shape, self.dtype = layout_of(op.outputs[0])
        self._operands = dict(enumerate(op.inputs))

    @property
    def operands(self) -> list[tf.Tensor]:
        return list(self._operands.values())

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [layout_of(output)[0] for output in self._op.outputs]

    def input_shape(self, index: int) -> tuple[int, ...]:
        return layout_of(self._op.inputs[index])[0]

    def attribute(self, name: str) -> Any:
        return self._op.get_attr(name)

    def constant(self, index: int) -> Any:
        """An input that is the same in every call, such as an axis, as Python numbers."""
        value = self._constant_of(self._op.inputs[index])
        self.require(value is not None)
        self.leave_out(index)
        return np.asarray(value).tolist()

    def leave_out(self, index: int) -> None:
        """Passes over an input that the shapes already tell."""
        del self._operands[index % len(self._op.inputs)]

    def require(self, condition: bool) -> None:
        if not condition:
            raise Untranslatable(f"this use of {self._op.type}")


def layout_of(tensor: tf.Tensor) -> tuple[tuple[int, ...], np.dtype]:
    dtype = tensor.dtype
    if dtype not in (tf.float32, tf.float64, tf.bool) and not dtype.is_integer:
        raise Untranslatable(f"values of dtype {dtype.name}")
    if not tensor.shape.is_fully_defined():
        raise Untranslatable(f"a {tensor.op.type} of unknown shape")
    return tuple(tensor.shape.as_list()), np.dtype(dtype.as_numpy_dtype)
