"""What an env's wrappers keep from one episode to the next, which playing an episode again does not bring back."""

import collections
import itertools
import numbers
import zlib
from collections.abc import Iterator
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np

from rlphase._types import Env

_MOMENTS = ("mean", "var", "count")
_DEEPEST_LOOK = 3
_MOST_PARTS = 16


class WrapperState(TypedDict):
    """As a checkpoint keeps it. Each name is "<position>:<class of the wrapper>.<attribute>"."""

    statistics: dict[str, Any]
    statistics_at_reset: dict[str, Any]
    checksums: dict[str, int]


class Wrappers:
    """Reads and sets running statistics, such as `NormalizeReward`'s. Of other state it can only tell a change."""

    def __init__(self, env: Env) -> None:
        self._wrappers = {f"{index}:{type(each).__name__}": each for index, each in enumerate(_wrappers_of(env))}
        self._statistics = {
            f"{name}.{path}": (holder, attribute)
            for name, wrapper in self._wrappers.items()
            for path, holder, attribute in _statistics_of(wrapper)
        }
        self._at_reset: dict[str, Any] = {}

    def note_reset(self) -> None:
        """Call it just before the env is reset."""
        if self._statistics:
            self._at_reset = self._read()

    def state(self) -> WrapperState | None:
        """None if there is nothing to keep."""
        statistics, checksums = self._read(), self._checksums()
        if not statistics and not checksums:
            return None
        return {"statistics": statistics, "statistics_at_reset": self._at_reset, "checksums": checksums}

    def set_statistics(self, saved: dict[str, Any]) -> None:
        """Does nothing if they come from other wrappers."""
        if _shapes(saved) == _shapes(self._read()):
            for name, (holder, attribute) in self._statistics.items():
                value = saved[name]
                setattr(holder, attribute, value.copy() if isinstance(value, np.ndarray) else value)

    def differences(self, saved: WrapperState | None) -> list[str]:
        """The wrappers' attributes that are not as they were. An older checkpoint says nothing of them."""
        statistics, checksums = ({}, {}) if saved is None else (saved["statistics"], saved["checksums"])
        names = [name for name, value in self._read().items() if not np.array_equal(value, statistics.get(name, ()))]
        names += [name for name, checksum in self._checksums().items() if checksum != checksums.get(name, checksum)]
        return list(dict.fromkeys(".".join(name.partition(":")[2].split(".")[:2]) for name in names))

    def _read(self) -> dict[str, Any]:
        values = {name: getattr(holder, attribute) for name, (holder, attribute) in self._statistics.items()}
        # Python's numbers stay what they are, since NumPy's would change the dtype of what is computed from them.
        return {name: np.array(x) if isinstance(x, np.ndarray | np.generic) else x for name, x in values.items()}

    def _checksums(self) -> dict[str, int]:
        """Gymnasium's own wrappers are left out: what else they keep, such as times, does not reach the agent."""
        checksums = {}
        for name, wrapper in self._wrappers.items():
            if not type(wrapper).__module__.startswith("gymnasium."):
                for attribute, value in vars(wrapper).items():
                    if content := b"".join(_numbers_in(value, _DEEPEST_LOOK)):
                        checksums[f"{name}.{attribute}"] = zlib.crc32(content)
        return checksums


def _wrappers_of(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        for inner in env.envs:
            yield from _wrappers_of(inner)


def _statistics_of(wrapper: Any) -> Iterator[tuple[str, Any, str]]:
    """The path, the holder and the name of each. Copies of Gymnasium's `RunningMeanStd` count too."""
    for name, value in vars(wrapper).items():
        attributes = getattr(value, "__dict__", {})
        if all(_is_numeric(attributes.get(moment)) for moment in _MOMENTS):
            yield from ((f"{name}.{moment}", value, moment) for moment in _MOMENTS)
    if isinstance(wrapper, gym.wrappers.NormalizeReward):
        yield "discounted_reward", wrapper, "discounted_reward"


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iuf")


def _shapes(statistics: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Without axes of one entry, which `NormalizeReward`'s statistics may gain or lose as they are updated."""
    return {name: np.squeeze(value).shape for name, value in statistics.items()}


def _numbers_in(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, numbers.Integral):
        yield str(int(value)).encode()
    elif _is_numeric(value):
        yield np.asarray(value).tobytes()
    elif depth and not callable(value) and not isinstance(value, gym.Env | gym.vector.VectorEnv | gym.Space):
        for part in _parts_of(value):
            yield from _numbers_in(part, depth - 1)


def _parts_of(value: Any) -> list[Any]:
    """Of a long collection, its length and its end: it may hold a whole run."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple | collections.deque):
        value = getattr(value, "__dict__", {}).values()
    return [len(value), *itertools.islice(reversed(value), _MOST_PARTS)] if value else []
