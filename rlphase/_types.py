"""Names for the types that cannot be spelled out."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym

Nest: TypeAlias = Any
"""A tensor or an array, or dicts, lists and tuples of them."""

Array: TypeAlias = Any
"""A NumPy array on the host, and a tensor in compiled code."""

Factory: TypeAlias = Callable[[], Any]
"""Makes a new network each time it is called: anything that `as_network` takes."""

AnyOptimizer: TypeAlias = Any
"""One of rlphase's optimizers, or one of Keras'."""

Space: TypeAlias = gym.Space[Any]
Env: TypeAlias = gym.Env[Any, Any] | gym.vector.VectorEnv
Row: TypeAlias = dict[str, float]
"""Metrics by name."""
