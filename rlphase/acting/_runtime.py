"""Where a policy runs: in NumPy if it is small, and else in TensorFlow."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Program, graph_of
from rlphase._numpy import NumPyProgram, Untranslatable, Values
from rlphase.networks import Network
from rlphase.phase import PhaseContext

RUNTIMES = ("auto", "numpy", "tensorflow")
_MOST_WEIGHTS = 2**18
_MOST_WEIGHTS_TIMES_ROWS = 2**21


class Arguments(NamedTuple):
    """Those of the program that acts."""

    leaves: list[np.ndarray]
    state: list[np.ndarray]
    masks: np.ndarray | None
    noise: np.ndarray | None
    phase: PhaseContext


class Runtime:
    """Runs the program that acts.

    The two ways differ in the last bits, so the choice follows from the networks and the settings, never from a timing.

    Args:
        setting: one of `RUNTIMES`.
        networks: those that the program runs.
    """

    def __init__(self, program: Program, compiler: Compiler, setting: str, networks: Sequence[Network]) -> None:
        self._program, self._compiler, self._setting = program, compiler, setting
        self._size = sum(math.prod(weight.shape) for network in networks for weight in network.weights)
        self._translations: dict[Hashable, NumPyProgram | str] = {}
        """Or why there is none."""
        self._held: dict[NumPyProgram, Values] | None = None

    def run(self, arguments: Arguments) -> list[np.ndarray]:
        program = self._translation(arguments)
        if isinstance(program, str):
            return self._compiler.run(self._program, *arguments)
        if (held := self._held) is None:
            weights = program.read_weights()
        else:
            weights = held.get(program) or held.setdefault(program, program.read_weights())
        leaves, state, masks, noise, _ = arguments
        return program(weights, [array for array in (*leaves, *state, masks, noise) if array is not None])

    def why_tensorflow(self, arguments: Arguments) -> str | None:
        """None if NumPy runs the program on arguments like these."""
        program = self._translation(arguments)
        return program if isinstance(program, str) else None

    def hold_weights(self) -> None:
        """Until `release_weights`, nothing changes the weights, so they are read once and not for each call."""
        self._held = {}

    def release_weights(self) -> None:
        self._held = None

    def _translation(self, arguments: Arguments) -> NumPyProgram | str:
        leaves, _, masks, noise, phase = arguments
        key = len(leaves[0]), masks is None, None if noise is None else (noise.shape, noise.dtype), phase
        if (known := self._translations.get(key)) is None:
            known = self._translations[key] = self._ruled_out(len(leaves[0])) or self._translate(arguments)
        return known

    def _ruled_out(self, rows: int) -> str | None:
        if self._setting != "auto":
            return 'act_with is "tensorflow"' if self._setting == "tensorflow" else None
        if self._compiler.mode == "eager":
            return 'compile is "eager"'
        if tf.config.list_logical_devices("GPU"):
            return "the weights are on a GPU"
        if self._size > _MOST_WEIGHTS or self._size * rows > _MOST_WEIGHTS_TIMES_ROWS:
            return "the network is large"
        return None

    def _translate(self, arguments: Arguments) -> NumPyProgram | str:
        try:
            return NumPyProgram(graph_of(self._program, *arguments))
        except Untranslatable as what:
            if self._setting == "numpy":
                raise ValueError(f'act_with="numpy" cannot run {what}. Set act_with="auto".') from None
            return f"NumPy cannot run {what}"
