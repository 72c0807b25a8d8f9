"""Counts the arithmetic in a graph, to tell whether NumPy would run it faster than TensorFlow."""

import math

import tensorflow as tf

from rlphase._numpy._ops import TRANSLATIONS

_EINSUM_COST = 16
"""`np.einsum` does not use BLAS, so each of its multiply-adds takes about as long as this many of a matrix product."""


def arithmetic(graph: tf.Graph) -> int:
    """The multiply-adds of a graph's products, plus one for each element that its other NumPy ops compute."""
    return sum(
        (op.outputs[0].shape.num_elements() or 0) * _cost_per_element(op)
        for op in graph.get_operations()
        if op.type in TRANSLATIONS and all(tensor.shape.is_fully_defined() for tensor in op.inputs)
    )


def _cost_per_element(op: tf.Operation) -> int:
    if op.type in ("MatMul", "BatchMatMulV2"):
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return int(op.inputs[0].shape[-2 if is_transposed else -1])
    if op.type == "Einsum":
        return _EINSUM_COST * _summed_terms(op)
    return 1


def _summed_terms(einsum: tf.Operation) -> int:
    """How many terms make up each element of the result: the product of the axes that the result lacks."""
    operands, result = einsum.get_attr("equation").decode().split("->")
    sizes: dict[str, int] = {}
    for letters, tensor in zip(operands.split(","), einsum.inputs):
        leading, _, trailing = letters.partition("...")
        sizes.update(zip(leading, tensor.shape))
        sizes.update(zip(reversed(trailing), tensor.shape[::-1]))
    return math.prod(size for letter, size in sizes.items() if letter not in result)
