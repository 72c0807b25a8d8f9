"""Converts TensorFlow functions to LiteRT and to ONNX."""

import contextlib
import io
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat, _tf_internals
from rlphase._checks import import_extra

_ONNX_OPSET = 17
_STDERR = 2


def to_litert(function: _tf_internals.ConcreteFunction, variables: Sequence[tf.Variable] = ()) -> bytes:
    """A model of built-in ops, whose signature `serving_default` has the names of the function's inputs and outputs.

    Args:
        function: takes named tensors, and returns a dict of tensors.
        variables: all that it reads. Their present values become constants.

    Raises:
        ValueError: if an op does not convert.
    """
    module = tf.Module()
    module.weights = list(variables)
    with tempfile.TemporaryDirectory() as folder, _quiet():
        tf.saved_model.save(module, folder, signatures=function)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            return bytes(converter.convert())
        except Exception as error:  # TensorFlow does not export the class of these errors.
            ops = re.findall(r"'tfl?\.(\w+)' op", str(error))
            raise _refusal("LiteRT", function, ops, str(error)) from error


def to_onnx(function: _tf_internals.Function, inputs: Sequence[tf.TensorSpec]) -> bytes:
    """A model of standard ops that ONNX Runtime accepts, with the names of the function's inputs and outputs.

    Raises:
        ValueError: if an op does not convert.
    """
    concrete = function.get_concrete_function(*inputs)
    with _quiet():
        tf2onnx = import_extra("tf2onnx", "onnx")
        runtime = import_extra("onnxruntime", "onnx")
        with _logged_errors("tf2onnx") as log:
            try:
                model, _ = tf2onnx.convert.from_function(function, inputs, _ONNX_OPSET, custom_rewriter=[_mend_ops])
                if log.getvalue():  # tf2onnx goes on after an op that it cannot convert.
                    raise ValueError(log.getvalue())
                content: bytes = model.SerializeToString()
                runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
            except Exception as error:  # The two libraries raise many kinds, with no base class in common.
                ops = re.findall(r"op \[.*: (\w+)\] is not supported", log.getvalue())
                raise _refusal("ONNX", concrete, ops, str(error)) from error
    return content


def _mend_ops(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter for tf2onnx, for the ops of stock layers that it lacks or gets wrong."""
    utils = import_extra("tf2onnx.utils", "onnx")

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        return str(graph.make_node(kind, list(inputs), attr=attributes).output[0])

    def number(value: float, like: str) -> str:
        constant = graph.make_const(utils.make_name("number"), np.array(value, np.float32))
        return op("Cast", constant.output[0], to=graph.get_dtype(like))

    missing = {  # GELU and CELU use them.
        "Erfc": lambda x: op("Sub", number(1, x), op("Erf", x)),
        "Expm1": lambda x: op("Sub", op("Exp", x), number(1, x)),
    }
    for node in nodes:
        if node.type == "OneHot":  # ONNX counts a negative index from the end, where TensorFlow gives zeros.
            indices, depth = node.input[:2]
            past_end = op("Cast", depth, to=graph.get_dtype(indices))
            mended = op("Where", op("Less", indices, number(0, indices)), past_end, indices)
            graph.copy_shape(indices, mended)
            graph.copy_dtype(indices, mended)
            graph.replace_input(node, indices, mended, 0)
        elif node.type in missing:
            graph.replace_all_inputs(node.output[0], missing[node.type](*node.input))
            graph.remove_node(node.name)
    return list(graph.get_nodes())


def _refusal(runtime: str, function: _tf_internals.ConcreteFunction, ops: Iterable[str], report: str) -> ValueError:
    ops = sorted(set(ops))
    cause = f"it cannot run this use of {', '.join(ops)}" if ops else report.strip().partition("\n")[0].rstrip(".")
    dtypes = {tensor.dtype for op in function.graph.get_operations() if op.type != "Cast" for tensor in op.inputs}
    if tf.bfloat16 in dtypes or (tf.float16 in dtypes and runtime == "LiteRT"):
        fix = "The network computes in half precision: build the agent in float32 and restore its checkpoint there"
    else:
        fix = "Write the layer that does this with other ops, in float32"
    return ValueError(
        f'The policy does not convert to {runtime}: {cause}. {fix}. Or export with format="saved_model", '
        "which has all of TensorFlow's ops."
    )


@contextlib.contextmanager
def _logged_errors(name: str) -> Iterator[io.StringIO]:
    """Collects the errors of a logger, in place of showing them."""
    logger = logging.getLogger(name)
    text = io.StringIO()
    handler = logging.StreamHandler(text)
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR)
    logger.propagate = False
    try:
        yield text
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drops what the converters log. Their C++ code heeds no setting, and writes straight to the file descriptor."""
    with _keras_compat.lock, _logged_errors("absl"), _logged_errors("tensorflow"), contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # A process without a console has no standard error.
            sys.stderr.flush()
            original = os.dup(_STDERR)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, _STDERR)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), _STDERR)
        yield
