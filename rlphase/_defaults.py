"""What rlphase decides for the user when it builds an agent.

A later release may decide otherwise. So a checkpoint keeps these decisions, and its agent is built again under them.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, Self

LATEST = 3
"""Version 2 changed what counts as an image and its torso, the padding of stacked discrete observations,
and the scale of actions that are bounded on one side. Version 3 has default torsos standardise their inputs,
and keeps the padding of a stack at zero wherever observations are standardised."""
UNLESS_STATED = 2
"""The version of a checkpoint that states none, because none mattered when it was written."""

_in_force = contextvars.ContextVar[tuple[int, Mapping[str, Any]]]("defaults")


class Defaults:
    """The decisions that one agent is built with.

    Attributes:
        version: the version of the defaults.
        forms: by name, the form in which each network takes its inputs, as `Form.as_data` gives it.
        saved_forms: the forms in the checkpoint that the agent is built for. They spare the search.
    """

    def __init__(self) -> None:
        self.version, self.saved_forms = _in_force.get((LATEST, {}))
        self._asked: set[int] = set()
        self.forms: dict[str, Any] = {}

    def at_least(self, version: int) -> bool:
        """Compares the version. Ask only where the answer changes what is stored, or what it means."""
        self._asked.add(version)
        return self.version >= version

    @property
    def mattered(self) -> bool:
        """Whether some other version would have built the agent in another way."""
        return bool(self._asked)

    def differ_from(self, version: int) -> bool:
        """Whether that version would have built the agent in another way."""
        return any((version >= asked) != (self.version >= asked) for asked in self._asked)


@contextlib.contextmanager
def as_of(version: int, forms: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Agents that are built inside the block get this version of the defaults, and try these forms first."""
    token = _in_force.set((version, forms or {}))
    try:
        yield
    finally:
        _in_force.reset(token)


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


class UnlessManyEnvs(int):
    """The default length of a rollout, which grows if there are many envs. The same number set by the user does not."""

    def __new__(cls, usual: int) -> Self:
        return super().__new__(cls, usual)
