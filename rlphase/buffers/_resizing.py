"""Moves a saved replay into a ring of another capacity."""

import numpy as np

from rlphase._storage import _format


def resized(saved: _format.Ring, old_capacity: int, capacity: int, frame_stack: int) -> _format.Ring:
    """The newest rows that fit, oldest first, as if they were all that had ever been written."""
    old, written = saved["columns"], saved["written"]
    size = min(written, old_capacity)
    kept = min(size, capacity)
    first = written - kept
    dropped, rows = np.split(np.arange(written - size, written) % old_capacity, [size - kept])
    own = np.arange(kept)
    new_row = np.full(size, -1)
    new_row[rows] = own

    columns = {name: column[rows] for name, column in old.items()}
    columns["next"] = np.maximum(new_row[columns["next"]], own)
    opens_episode = columns["previous"] == old_capacity
    previous = new_row[np.where(opens_episode, rows, columns["previous"])]
    # A row whose predecessor is gone links to itself. It must not pass for the start of an episode.
    previous = np.where((previous >= 0) & (previous < own), previous, own)
    columns["previous"] = np.where(opens_episode, capacity, previous)

    whole = _with_whole_stacks(old, dropped, frame_stack)[rows]
    columns["drawable"] &= whole
    return {
        "columns": columns,
        "priorities": None if saved["priorities"] is None else np.where(whole, saved["priorities"][rows], 0.0),
        "top_priority": saved["top_priority"],
        "written": kept,
        "added": saved["added"],
        "chains": [
            (env_id, [position - first for position in chain])
            for env_id, chain in saved["chains"]
            if chain and min(chain) >= first
        ],
    }


def _with_whole_stacks(columns: dict[str, np.ndarray], dropped: np.ndarray, frame_stack: int) -> np.ndarray:
    """For each old row, whether its stack of frames has none of the dropped rows before it."""
    whole, later = np.ones(len(columns["next"]), bool), dropped
    for _ in range(frame_stack - 1):
        later = columns["next"][later[columns["acted"][later]]]
        whole[later] = False
    return whole
