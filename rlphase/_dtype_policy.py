"""Keras' global dtype policy, which layers take on when they are made."""

import contextlib
from collections.abc import Iterator

import keras

POLICIES = ("float16", "bfloat16", "float32", "float64", "mixed_float16", "mixed_bfloat16")


def global_policy() -> str:
    return str(keras.mixed_precision.global_policy().name)


@contextlib.contextmanager
def under_policy(name: str) -> Iterator[None]:
    """Sets the policy for the length of a block."""
    if name == global_policy():
        yield
        return
    if name not in POLICIES:
        raise ValueError(f"{name!r:.100} is no dtype policy. It must be one of {POLICIES}.")
    before = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)
