"""Reads `info`, whether a vector env gives it as a dict of arrays or as a list of dicts."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from rlphase._types import Env
from rlphase.envs._checks import all_have, is_vector, space_of, wrapper_attribute
from rlphase.spaces import MASK
from rlphase.spaces._actions import has_discrete_part

Infos: TypeAlias = dict[str, Any] | list[dict[str, Any]]

_FINAL_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")


def has(infos: Infos, key: str) -> bool:
    return key in infos if isinstance(infos, dict) else any(info and key in info for info in infos)


def entry(infos: Infos, key: str, index: int) -> Any:
    """What one env's info holds under `key`, or None."""
    if isinstance(infos, list):
        return (infos[index] or {}).get(key)
    if key not in infos or (f"_{key}" in infos and not infos[f"_{key}"][index]):
        return None
    column = infos[key]
    if isinstance(column, dict):
        entries = {name: entry(column, name, index) for name in column if not str(name).startswith("_")}
        return {name: value for name, value in entries.items() if value is not None}
    if isinstance(column, tuple):
        return tuple(part[index] for part in column)
    return column[index] if isinstance(column, list) or np.ndim(column) else column


def final_observation(infos: Infos, index: int) -> Any:
    """The last observation of an episode, from an env that has already started the next; else None."""
    found = (entry(infos, key, index) for key in _FINAL_OBSERVATION)
    return next((observation for observation in found if observation is not None), None)


def last_entry(infos: Infos, key: str, index: int) -> Any:
    """`entry` for the step that was taken, even if a reset in the same step has moved its info aside."""
    final = entry(infos, "final_info", index)
    if final is not None and key in final:
        return final[key]
    # Beside it stands the info of the reset, and what wrappers of the vector env have added.
    return entry(infos, key, index) if final is None or key == "episode" else None


def mask_method(env: Env) -> Callable[[], Any] | None:
    """The env's `action_masks()`, which for a vector env gives a mask for each of its envs.

    None also if the observations hold the mask, or the actions have nothing to mask.
    """
    observation_space = space_of(env, "observation")
    if isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces:
        return None
    if not has_discrete_part(space_of(env, "action")):
        return None
    if not is_vector(env):
        method = wrapper_attribute(env, "action_masks")
        return method if callable(method) else None
    base: Any = env.unwrapped
    for holder in (env, base):
        if callable(method := getattr(holder, "action_masks", None)):
            return method
    return (lambda: base.call("action_masks")) if all_have(base, "action_masks") else None
