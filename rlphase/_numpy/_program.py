"""Turns a traced function into a list of NumPy calls.

Each tensor gets a slot in one list of values, and each op becomes a call that reads some slots and fills another.
A call runs as seldom as it can: once if it depends only on constants, once for each reading of the weights if it
depends only on those, and otherwise for each set of inputs.
"""

import enum
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase import _tf_internals
from rlphase._numpy._node import Node, Untranslatable, layout_of
from rlphase._numpy._ops import TRANSLATIONS, Function

Values: TypeAlias = list[Any]
"""The value of each tensor of a program, by slot."""

_IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "EnsureShape")
_ON_VARIABLES = ("ReadVariableOp", "AssignVariableOp", "ResourceGather")


class _Stage(enum.IntEnum):
    """What a tensor depends on, and so how often it is computed."""

    CONSTANTS = 0
    WEIGHTS = 1
    INPUTS = 2


class _Call(NamedTuple):
    """A NumPy function, with the slots of its operands and of its result."""

    function: Function
    operands: tuple[int, ...]
    result: int


class NumPyProgram:
    """Computes what a concrete function does, within rounding.

    Attributes:
        handles: those of the variables that it reads.

    Raises:
        Untranslatable: if the function draws noise, changes a variable, or has an op that `TRANSLATIONS` lacks.
    """

    def __init__(self, function: _tf_internals.ConcreteFunction) -> None:
        self._slots: dict[str, int] = {}
        """The slot of each tensor, by name."""
        self._stages: list[_Stage] = []
        self._constants: Values = []
        self._calls: dict[_Stage, list[_Call]] = {stage: [] for stage in _Stage}
        self._handles: dict[int, tuple[tf.Tensor, tf.DType]] = {}
        """By slot, the variable that is read into it."""
        self._examples: Values = []
        """The values that follow from zero weights and inputs, to check the shape and dtype of each call."""

        self._sources = _sources(function.graph)
        self._captured = {inner.name: outer for outer, inner in function.graph.captures}
        inputs = [tensor for tensor in function.inputs if tensor.name not in self._captured]
        for tensor in inputs:
            self._slots[tensor.name] = self._new_slot(_Stage.INPUTS, np.zeros(*layout_of(tensor)))
        self._input_count = len(inputs)
        with np.errstate(all="ignore"):
            for op in self._needed(function):
                self._translate(op)
        self._outputs = [self._slot(tensor) for tensor in function.outputs]
        self.handles = [handle for handle, _ in self._handles.values()]
        self._read = _tf_internals.variable_reader(list(self._handles.values()))
        self._weight_calls = self._calls[_Stage.WEIGHTS]
        self._input_calls = self._calls[_Stage.INPUTS]
        del self._examples, self._sources, self._captured

    def read_weights(self, known: Sequence[np.ndarray] | None = None) -> Values:
        """Reads the variables, and computes what depends on them alone. Later writes do not change the result.

        Args:
            known: the value of each of `handles`, if the caller has them already.
        """
        values = self._constants.copy()
        for slot, value in zip(self._handles, self._read() if known is None else known):
            values[slot] = value
        if self._weight_calls:
            _run(self._weight_calls, values)
        return values

    def __call__(self, weights: Values, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The function's outputs, for weights that `read_weights` gave."""
        values = weights.copy()
        values[: self._input_count] = inputs
        _run(self._input_calls, values)
        return [values[slot].copy() for slot in self._outputs]

    def _source(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._sources.get(tensor.name, tensor)

    def _slot(self, tensor: tf.Tensor) -> int:
        return self._slots[self._source(tensor).name]

    def _new_slot(self, stage: _Stage, example: Any) -> int:
        self._stages.append(stage)
        self._examples.append(example)
        self._constants.append(example if stage is _Stage.CONSTANTS else None)
        return len(self._stages) - 1

    def _needed(self, function: _tf_internals.ConcreteFunction) -> list[tf.Operation]:
        """The ops that the outputs depend on, in order. Constants and variables get their slots on the way."""
        needed: set[str] = set()
        waiting = list(function.outputs)
        while waiting:
            tensor = self._source(waiting.pop())
            if tensor.name in self._slots or tensor.op.name in needed:
                continue
            if tensor.dtype == tf.resource:
                self._add_variable(tensor)
            elif (value := tf.get_static_value(self._captured.get(tensor.name, tensor))) is not None:
                self._slots[tensor.name] = self._new_slot(_Stage.CONSTANTS, np.asarray(value, layout_of(tensor)[1]))
            else:
                needed.add(tensor.op.name)
                waiting += tensor.op.inputs
        return [op for op in function.graph.get_operations() if op.name in needed]

    def _add_variable(self, handle: tf.Tensor) -> None:
        variable = next((each for each in handle.graph.variables if each.handle is self._captured[handle.name]), None)
        if variable is None:
            raise Untranslatable("a resource that is no plain variable")
        slot = self._slots[handle.name] = self._new_slot(_Stage.WEIGHTS, np.zeros(*layout_of(variable)))
        self._handles[slot] = variable.handle, variable.dtype

    def _constant_of(self, tensor: tf.Tensor) -> np.ndarray | None:
        return self._constants[self._slot(tensor)]

    def _translate(self, op: tf.Operation) -> None:
        if op.type not in TRANSLATIONS:
            raise Untranslatable(f"the op {op.type}")
        node = Node(op, self._constant_of)
        function = TRANSLATIONS[op.type](node)
        operands = [self._slot(tensor) for tensor in node.operands]
        result = operands[0] if function is None else self._add_call(function, operands)
        for index, output in enumerate(op.outputs):
            slot = result if len(op.outputs) == 1 else self._add_call(operator.itemgetter(index), [result])
            node.require((self._examples[slot].shape, self._examples[slot].dtype) == layout_of(output))
            self._slots[output.name] = slot

    def _add_call(self, function: Function, operands: list[int]) -> int:
        stage = max(self._stages[slot] for slot in operands)
        result = self._new_slot(stage, function(*[self._examples[slot] for slot in operands]))
        self._calls[stage].append(_Call(function, tuple(operands), result))
        return result


def _sources(graph: tf.Graph) -> dict[str, tf.Tensor]:
    """Maps the name of each tensor that merely repeats another, such as an Identity's output, to that other tensor.

    A read of a variable maps to the value last written to it, or else to its handle, whose slot holds its value.
    """
    sources: dict[str, tf.Tensor] = {}
    written: dict[str, tf.Tensor] = {}
    for op in graph.get_operations():
        inputs = [sources.get(tensor.name, tensor) for tensor in op.inputs]
        if op.type in _IDENTITIES:
            sources |= {output.name: source for output, source in zip(op.outputs, inputs)}
        elif op.type == "ReadVariableOp":
            sources[op.outputs[0].name] = written.get(inputs[0].name, inputs[0])
        elif op.type == "AssignVariableOp":
            written[inputs[0].name] = inputs[1]
        elif op.op_def.is_stateful and (op.type not in _ON_VARIABLES or inputs[0].name in written):
            raise Untranslatable(f"the op {op.type}")
    # A pass in EVAL may write a variable, but then puts it back.
    if any(value.name != handle for handle, value in written.items()):
        raise Untranslatable("a pass that draws noise or changes a variable")
    return sources


@np.errstate(all="ignore")  # TensorFlow gives inf and NaN without a warning too.
def _run(calls: list[_Call], values: Values) -> None:
    for function, operands, result in calls:
        if len(operands) == 1:  # Spelled out, since this takes half the time.
            values[result] = function(values[operands[0]])
        elif len(operands) == 2:
            values[result] = function(values[operands[0]], values[operands[1]])
        else:
            values[result] = function(*[values[slot] for slot in operands])
