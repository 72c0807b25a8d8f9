"""Reads `info`, whether a vector env gives it as a dict of arrays or as a list of dicts."""

from typing import Any, TypeAlias

import numpy as np

Infos: TypeAlias = dict[str, Any] | list[dict[str, Any]]

_FINAL_OBSERVATION = ("final_obs", "final_observation", "terminal_observation")


def has(infos: Infos, key: str) -> bool:
    """Whether the info of any env holds `key`."""
    return key in infos if isinstance(infos, dict) else any(info and key in info for info in infos)


def entry(infos: Infos, key: str, index: int) -> Any:
    """What one env's info holds under `key`, or None."""
    if isinstance(infos, list):
        return (infos[index] or {}).get(key)
    # Gymnasium pairs each key with "_key", which says which envs have given it.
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


def final_entry(infos: Infos, key: str, index: int) -> Any:
    """`entry` in the "final_info", where an env that resets in the same step keeps the info of its last step."""
    return (entry(infos, "final_info", index) or {}).get(key)


def step_entry(infos: Infos, key: str, index: int) -> Any:
    """`entry` for the step that was taken, and never for a reset that followed it."""
    final = entry(infos, "final_info", index)
    return entry(infos, key, index) if final is None else final.get(key)
