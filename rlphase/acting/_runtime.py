"""Decides where a policy runs: in NumPy if its forward pass is small, and otherwise in TensorFlow."""

import re
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Program, graph_of
from rlphase._numpy import NumPyProgram, Untranslatable, arithmetic
from rlphase.acting._weight_cache import WeightCache
from rlphase.phase import PhaseContext

RUNTIMES = ("auto", "numpy", "tensorflow")

# Up to this many multiply-adds, NumPy is done in about the time that a call into TensorFlow takes.
_MOST_ARITHMETIC_PER_ENV = 2**18
_MOST_ARITHMETIC_PER_CALL = 2**21
_TRANSLATED_IN_0_2 = re.compile(
    r"\b(Add|All|Cos|Expm1|Floor(Div|Mod)?|Log1p|LogicalOr|Min|Reciprocal|Round|Sign|Sin|Slice|ZerosLike)\b"
)
"""Programs that force NumPy on networks with these ops must keep working."""


class Arguments(NamedTuple):
    """The arguments of the program that chooses actions. Each array has one row for each env."""

    leaves: list[np.ndarray]
    state: list[np.ndarray]
    masks: np.ndarray | None
    noise: np.ndarray | None
    phase: PhaseContext


class Runtime:
    """Runs the program that chooses actions, in NumPy or in TensorFlow, always on the present weights.

    The two differ in the last bits. So that a seed gives one run, the choice between them follows from the program
    and the settings, and never from a timing.

    Args:
        program: takes the fields of `Arguments`, as tensors.
        variables: those that it reads.
        compiler: runs the program in TensorFlow.
        setting: the config's `act_with`, one of `RUNTIMES`.

    Attributes:
        weights: those of the program in NumPy.
    """

    def __init__(self, program: Program, variables: Sequence[tf.Variable], compiler: Compiler, setting: str) -> None:
        self.weights = WeightCache(variables if compiler.on_cpu and setting != "tensorflow" else [])
        self._program = program
        self._compiler = compiler
        self._setting = setting
        self._translations: dict[Hashable, NumPyProgram | str] = {}
        """For each kind of arguments, the NumPy program, or the reason why TensorFlow runs in its place."""

    def run(self, arguments: Arguments) -> list[np.ndarray]:
        """The actions, followed by the leaves of the next state."""
        program = self._translation(arguments)
        if isinstance(program, str):
            return self._compiler.run(self._program, *arguments)
        leaves, state, masks, noise, _ = arguments
        inputs = [array for array in (*leaves, *state, masks, noise) if array is not None]
        return program(self.weights.of(program), inputs)

    def why_tensorflow(self, arguments: Arguments) -> str | None:
        """The reason why arguments like these run in TensorFlow, or None if they run in NumPy."""
        program = self._translation(arguments)
        return program if isinstance(program, str) else None

    def _translation(self, arguments: Arguments) -> NumPyProgram | str:
        if self._setting == "auto" and self._compiler.is_eager:
            return 'compile is "eager"' if self._compiler.mode == "eager" else "functions run eagerly"
        leaves, _, masks, noise, phase = arguments
        key = (len(leaves[0]), masks is None, None if noise is None else (noise.shape, noise.dtype), phase)
        if (known := self._translations.get(key)) is None:
            known = self._translations[key] = self._translate(arguments)
        return known

    def _translate(self, arguments: Arguments) -> NumPyProgram | str:
        if self._setting == "tensorflow":
            return 'act_with is "tensorflow"'
        if self._setting == "auto" and not self._compiler.on_cpu:
            return "the weights are on a GPU"
        trace = graph_of(self._program, *arguments)
        limit = min(_MOST_ARITHMETIC_PER_ENV * len(arguments.leaves[0]), _MOST_ARITHMETIC_PER_CALL)
        if self._setting == "auto" and arithmetic(trace.graph) > limit:
            return "the network is large"
        try:
            return NumPyProgram(trace)
        except Untranslatable as what:
            if self._setting == "numpy":
                message = f'act_with="numpy" cannot run {what}. Set act_with="auto".'
                if not _TRANSLATED_IN_0_2.search(str(what)):
                    raise ValueError(message) from None
                warnings.warn(f"{message} TensorFlow acts in its place.", stacklevel=2)
            return f"NumPy cannot run {what}"
