"""Finds the action masks that an env offers beside its observations."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rlphase._types import Env, Space
from rlphase.envs import _info
from rlphase.envs._checks import attribute, is_vector, space_of, which_have
from rlphase.spaces import MASK
from rlphase.spaces._members import discrete_ranges, is_continuous, leaves_as_declared
from rlphase.spaces._observations import has_mask

_METHOD = "action_masks"
_OTHER_NAMES = (
    *(MASK, _METHOD, "get_action_mask", "get_action_masks", "valid_action_mask", "legal_action_mask"),
    *("legal_actions", "legal_moves", "valid_actions", "valid_moves", "avail_actions", "available_actions"),
)
"""What other libraries call the legal actions. Some of them mean a list of indices, so none is read."""
_VAGUE_NAMES = ("mask", "masks")
"""These suggest an action mask only if they have its size."""
_ALL_NAMES = frozenset(_OTHER_NAMES + _VAGUE_NAMES)


class MaskFinder:
    """Looks for an env's mask in `info["action_mask"]`, and then in its method or attribute `action_masks`.

    A mask in the observation ranks between the two, and the codec reads it. If the env has none of the three, but
    something else that looks like a mask, one warning says so.

    Args:
        warn: False for code that would not use a mask anyway.
    """

    def __init__(self, env: Env, *, warn: bool) -> None:
        self._env = env
        self._size = _mask_size(space_of(env, "action"))
        self._in_observation = has_mask(space_of(env, "observation"))
        self._may_warn = warn and self._size > 0 and not self._in_observation
        self._has_looked = False
        """Whether the env's attributes have been searched. That waits for its first reset, which may set them."""
        self._on_env = False
        self._on_each_env = False

    def of_env(self, info: dict[str, Any]) -> Any:
        """The mask of a single env, or None."""
        if self._has_looked and not info and not self._on_env:
            return None
        mask = info.get(MASK)
        self._look_around(info, found=mask is not None)
        return self._ask_env() if mask is None and self._on_env else mask

    def of_envs(self, infos: _info.Infos, count: int) -> Any:
        """The masks of a vector env: None, one `[count, ...]` array, or a list with a mask or None for each env."""
        in_info = _info.has(infos, MASK)
        self._look_around(infos if isinstance(infos, dict) else infos[0] or {}, found=in_info)
        if not in_info:
            return self._ask_envs(count)
        if isinstance(infos, dict) and _is_numeric_array(infos[MASK]) and np.all(infos.get(f"_{MASK}", True)):
            return infos[MASK].reshape(count, -1)
        masks = [_info.entry(infos, MASK, row) for row in range(count)]
        if any(mask is None for mask in masks) and (asked := self._ask_envs(count)) is not None:
            return [other if mask is None else mask for mask, other in zip(masks, asked)]
        return masks

    def _ask_env(self) -> Any:
        offered = attribute(self._env, _METHOD)
        return offered() if callable(offered) else offered

    def _ask_envs(self, count: int) -> Any:
        if self._on_each_env:
            return list(self._env.unwrapped.get_attr(_METHOD))  # type: ignore[union-attr]
        masks: Any = self._ask_env() if self._on_env else None
        if isinstance(masks, dict):
            return [_info.entry({MASK: masks}, MASK, row) for row in range(count)]
        if _is_numeric_array(masks):
            return masks.reshape(count, -1)
        return None if masks is None else list(masks)

    def _look_around(self, info: dict[str, Any], *, found: bool) -> None:
        """Finds `action_masks` at the first call, and warns of a mask that would be ignored."""
        is_first = not self._has_looked
        if is_first and self._size and not self._in_observation:
            self._on_env = attribute(self._env, _METHOD) is not None
            self._on_each_env = not self._on_env and is_vector(self._env) and all(which_have(self._env, _METHOD))
        self._has_looked = True
        if found or self._on_env or self._on_each_env:
            self._may_warn = False
        if self._may_warn and (is_first or not _ALL_NAMES.isdisjoint(info)):
            places = [*self._lookalikes_in(info), *(self._lookalikes_on_env() if is_first else ())]
            if places:
                self._may_warn = False
                warnings.warn(
                    f"The env seems to offer its legal actions in {places[0]}, which is not read, so illegal actions "
                    f'may be chosen. Give a mask of ones and zeros as info["{MASK}"], as observation["{MASK}"], or '
                    f"from a method {_METHOD}() of every env.",
                    stacklevel=2,
                )

    def _lookalikes_in(self, info: dict[str, Any]) -> Iterator[str]:
        for name in sorted(_ALL_NAMES.intersection(info) - {MASK}):
            is_batch = is_vector(self._env) and isinstance(info[name], np.ndarray) and f"_{name}" in info
            value = info[name][0] if is_batch else info[name]
            if name in _OTHER_NAMES or (isinstance(value, np.ndarray | list | tuple) and _size_of(value) == self._size):
                yield f'info["{name}"]'

    def _lookalikes_on_env(self) -> Iterator[str]:
        env: Any = self._env
        space = space_of(env, "observation")
        for name, part in space.items() if isinstance(space, spaces.Dict) else ():
            if name in _OTHER_NAMES or (name in _VAGUE_NAMES and math.prod(part.shape or ()) == self._size):
                yield f'observation["{name}"]'
        base = env.unwrapped
        inner = base.envs[0].unwrapped if isinstance(base, SyncVectorEnv) else base
        if any(has_mask(getattr(each, "observation_space", None)) for each in (base, inner)):
            yield f'an observation["{MASK}"] that a wrapper has flattened or dropped'
        for name in _OTHER_NAMES:
            if attribute(env, name) is not None or (is_vector(env) and any(which_have(env, name))):
                yield f"its attribute `{name}`"


def _mask_size(action_space: Space) -> int:
    """The entries of a mask, in any space, also one that agents do not support."""
    kinds = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    leaves = [leaf for _, leaf in leaves_as_declared(action_space) if not is_continuous(leaf)]
    return sum(int(discrete_ranges(leaf)[1].sum()) if isinstance(leaf, kinds) else 1 for leaf in leaves)


def _size_of(value: Any) -> int:
    return value.size if isinstance(value, np.ndarray) else len(value)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind != "O"
