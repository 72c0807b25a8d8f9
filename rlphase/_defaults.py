"""Lets an agent be built as an earlier release built it, so that its checkpoints restore."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Self

LATEST = 2
"""Version 2 changed what counts as an image and its torso, the padding of stacked choices, the inputs of an
Embedding, and the scale of actions that are bounded on one side."""

_version = contextvars.ContextVar("version", default=LATEST)


class Defaults:
    """The version of the defaults that one agent is built with.

    Attributes:
        mattered: whether another version would have built the agent in another way.
    """

    def __init__(self) -> None:
        self.version, self.mattered = _version.get(), False

    def at_least(self, version: int) -> bool:
        """Ask only where the answer changes what is stored, or what it means."""
        self.mattered = True
        return self.version >= version


@contextlib.contextmanager
def as_of(version: int) -> Iterator[None]:
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)


class UnlessImages(int):
    """The default of a setting, which gives way to `for_images` if the agent sees an image.

    It is a number of its own type, so that a config can tell it from the same number set by the user.
    """

    for_images: int

    def __new__(cls, usual: int, for_images: int) -> Self:
        default = super().__new__(cls, usual)
        default.for_images = for_images
        return default

    def __getnewargs__(self) -> Any:
        return int(self), self.for_images
