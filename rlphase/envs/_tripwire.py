"""Notices when someone else steps or resets an env."""

import functools
from typing import Any

import gymnasium as gym

from rlphase._types import Env

_MOVES = ("step", "reset", "step_async", "reset_async", "send", "async_reset")


class Tripwire:
    """Stands in for the methods that move an env, from its making until its first use or `remove`.

    Nothing else would do: a step need not change any state that can be seen from outside.

    Attributes:
        tripped: whether one of them was called.
    """

    def __init__(self, env: Env) -> None:
        base = env.unwrapped
        inner = [each.unwrapped for each in base.envs] if isinstance(base, gym.vector.SyncVectorEnv) else []
        self.tripped = False
        self._wires = [
            _Wire(self, holder, name) for holder in (base, *inner) for name in _MOVES if hasattr(type(holder), name)
        ]

    def remove(self) -> None:
        while self._wires:
            self._wires.pop().remove()


class _Wire:
    def __init__(self, tripwire: Tripwire, holder: Any, name: str) -> None:
        self._tripwire, self._holder, self._name = tripwire, holder, name
        self._hidden, self.__wrapped__ = vars(holder).get(name), getattr(holder, name)
        vars(holder)[name] = self

    def remove(self) -> None:
        attributes = vars(self._holder)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._hidden is not None:
                attributes[self._name] = self._hidden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._tripwire.tripped = True
        self._tripwire.remove()
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the env gets the plain method."""
        if self._hidden is not None:
            return functools.partial, (self._hidden,)
        return functools.partial, (getattr(type(self._holder), self._name), self._holder)
