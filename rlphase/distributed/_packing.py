"""Transitions as they travel, with each observation once.

A transition holds its observation and the next one, and with four stacked frames six more in its states.
"""

from typing import NamedTuple

import numpy as np

from rlphase._compiled import map_tensors
from rlphase.envs._transitions import Transitions
from rlphase.spaces import Leaves


class Packed(NamedTuple):
    """What `pack` makes of transitions.

    Attributes:
        rest: the transitions, less all their observations.
        frames: for each leaf, the distinct observations.
        windows: `[N, frame_stack + 1]` rows of `frames`: the earlier ones, the observation, and the next one.
    """

    rest: Transitions
    frames: Leaves
    windows: np.ndarray


def pack(transitions: Transitions, frame_stack: int) -> Packed:
    windows, openings = _windows(transitions, frame_stack)
    leaves = len(transitions.observations)
    # The actor's state ends with the earlier frames, if frames are stacked.
    network_leaves = len(transitions.states) - (leaves if frame_stack > 1 else 0)
    stacks = [leaf[openings, None] for leaf in transitions.observations]
    for index, earlier in enumerate(transitions.states[network_leaves:]):
        stacks[index] = np.concatenate([earlier[openings], stacks[index]], axis=1)
    frames = [
        np.concatenate([following, stack.reshape(len(openings) * frame_stack, *following.shape[1:])])
        for following, stack in zip(transitions.next_observations, stacks)
    ]
    rest = transitions._replace(
        observations=[],
        next_observations=[],
        states=transitions.states[:network_leaves],
        next_states=transitions.next_states[:network_leaves],
    )
    return Packed(rest, frames, windows)


def _windows(transitions: Transitions, frame_stack: int) -> tuple[np.ndarray, list[int]]:
    """Also the steps that continue none of these. Their whole stacks come after all the next observations."""
    windows: list[list[int]] = []
    openings: list[int] = []
    latest: dict[int, list[int]] = {}
    for row, (env_id, first) in enumerate(zip(transitions.env_ids.tolist(), transitions.first.tolist())):
        if first or env_id not in latest:
            start = transitions.size + len(openings) * frame_stack
            latest[env_id] = list(range(start, start + frame_stack))
            openings.append(row)
        windows.append([*latest[env_id], row])
        latest[env_id] = windows[-1][1:]
    return np.array(windows, np.int32), openings


def unpack(packed: Packed) -> Transitions:
    """In new arrays. Those that arrive lie in Ray's memory, which a buffer would outlive."""
    rest, windows = map_tensors(np.array, packed.rest), packed.windows

    def frames(columns: int | slice) -> Leaves:
        rows = windows[:, columns]
        return [leaf.take(rows, axis=0) for leaf in packed.frames] if rows.size else []

    return rest._replace(
        observations=frames(-2),
        next_observations=frames(-1),
        states=[*rest.states, *frames(slice(None, -2))],
        next_states=[*rest.next_states, *frames(slice(1, -1))],
    )
