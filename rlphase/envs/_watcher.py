"""Notices when other code steps or resets the env that an agent trains on."""

import functools
from typing import Any

from rlphase._types import Env

_WATCHED_METHODS = ("step", "reset", "step_async", "reset_async", "send", "async_reset")


class EnvWatcher:
    """Replaces the methods that move an env with ones that report their use, until the first use or `stop`.

    Comparing the env before and after would not do: a step need not change anything that can be seen from outside.

    Attributes:
        used: whether one of the methods was called.
    """

    def __init__(self, env: Env) -> None:
        self.used = False
        base = env.unwrapped
        inner = getattr(base, "envs", None)  # The envs that a vector env holds in this process.
        holders = [base, *(getattr(each, "unwrapped", each) for each in inner)] if isinstance(inner, list) else [base]
        self._methods = [
            _WatchedMethod(self, holder, name)
            for holder in holders
            for name in _WATCHED_METHODS
            if hasattr(type(holder), name) and hasattr(holder, "__dict__")
        ]

    def stop(self) -> None:
        """Gives the env its own methods back."""
        while self._methods:
            self._methods.pop().remove()


class _WatchedMethod:
    """Hides a method of one object, by taking its name among that object's attributes."""

    def __init__(self, watcher: EnvWatcher, holder: Any, name: str) -> None:
        self._watcher = watcher
        self._holder = holder
        self._name = name
        self._replaced = vars(holder).get(name)
        """What the object itself had under the name, such as another agent's watcher; usually None."""
        self.__wrapped__ = getattr(holder, name)
        vars(holder)[name] = self

    def remove(self) -> None:
        attributes = vars(self._holder)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._replaced is not None:
                attributes[self._name] = self._replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watcher.used = True
        self._watcher.stop()
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the env gets the plain method."""
        if self._replaced is not None:
            return functools.partial, (self._replaced,)
        return functools.partial, (getattr(type(self._holder), self._name), self._holder)
