"""Saves and restores the running statistics of an env's wrappers, such as those of `NormalizeReward`."""

from collections.abc import Iterator
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np

from rlphase._types import Env

_MOMENTS = ("mean", "var", "count")


class WrapperState(TypedDict):
    """The statistics as a checkpoint keeps them, each under "<position>:<class of the wrapper>.<attribute>"."""

    statistics: dict[str, Any]
    statistics_at_reset: dict[str, Any]
    """As they were before the present episode began. Playing it again from those leads to `statistics`."""


class WrapperStatistics:
    """Reads and sets the running means and variances that the wrappers of an env keep across episodes."""

    def __init__(self, env: Env) -> None:
        self._places = {
            f"{index}:{type(wrapper).__name__}.{path}": (holder, attribute)
            for index, wrapper in enumerate(wrappers_of(env))
            for path, holder, attribute in _statistics_of(wrapper)
        }
        self._at_reset: dict[str, Any] = {}

    def note_reset(self) -> None:
        """Call it just before the env is reset."""
        if self._places:
            self._at_reset = self._read()

    def state(self) -> WrapperState | None:
        """What a checkpoint keeps, or None if no wrapper has statistics."""
        return {"statistics": self._read(), "statistics_at_reset": self._at_reset} if self._places else None

    def write(self, saved: dict[str, Any]) -> None:
        """Sets the statistics, unless they were saved from other wrappers."""
        if _shapes(saved) == _shapes(self._read()):
            for name, (holder, attribute) in self._places.items():
                value = saved[name]
                setattr(holder, attribute, value.copy() if isinstance(value, np.ndarray) else value)

    def differences(self, saved: WrapperState | None) -> list[str]:
        """The attributes whose statistics are not the saved ones, named like "NormalizeReward.return_rms"."""
        statistics = {} if saved is None else saved["statistics"]
        names = [name for name, value in self._read().items() if not np.array_equal(value, statistics.get(name, ()))]
        return list(dict.fromkeys(".".join(name.partition(":")[2].split(".")[:2]) for name in names))

    def _read(self) -> dict[str, Any]:
        values = {name: getattr(holder, attribute) for name, (holder, attribute) in self._places.items()}
        # Python's numbers stay what they are, since NumPy's would change the dtype of what is computed from them.
        return {name: np.array(x) if isinstance(x, np.ndarray | np.generic) else x for name, x in values.items()}


def wrappers_of(env: Any) -> Iterator[Any]:
    """The wrappers of an env from the outside in, and then those of each env in a SyncVectorEnv."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, gym.vector.SyncVectorEnv):
        for inner in env.envs:
            yield from wrappers_of(inner)


def _statistics_of(wrapper: Any) -> Iterator[tuple[str, Any, str]]:
    """For each statistic: its path, the object that holds it, and its attribute there.

    Any attribute with a mean, a variance and a count is taken, as Gymnasium's `RunningMeanStd` has them.
    """
    for name, value in vars(wrapper).items():
        attributes = getattr(value, "__dict__", {})
        if all(_is_numeric(attributes.get(moment)) for moment in _MOMENTS):
            yield from ((f"{name}.{moment}", value, moment) for moment in _MOMENTS)
    if isinstance(wrapper, gym.wrappers.NormalizeReward):
        yield "discounted_reward", wrapper, "discounted_reward"


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iuf")


def _shapes(statistics: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes without axes of one entry, which `NormalizeReward`'s statistics gain or lose in an update."""
    return {name: np.squeeze(value).shape for name, value in statistics.items()}
