"""Runs a small traced function in NumPy, where it takes less time than a call into TensorFlow takes to start."""

from rlphase._numpy._arithmetic import arithmetic
from rlphase._numpy._node import Untranslatable
from rlphase._numpy._program import NumPyProgram, Values

__all__ = ["NumPyProgram", "Untranslatable", "Values", "arithmetic"]
