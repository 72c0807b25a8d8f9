"""Checks the steps that a checkpoint holds for a buffer, before the buffer takes them over."""

import math

import numpy as np

from rlphase._storage import _format
from rlphase._storage._schema import Damage, RowType, check_rows, check_schema
from rlphase.envs._transitions import Transitions
from rlphase.inputs._preprocessor import Preprocessor, Spec


def observation_types(preprocessor: Preprocessor) -> list[RowType]:
    return [(frame.shape, frame.dtype) for frame in preprocessor.padding]


def state_types(spec: Spec) -> list[RowType]:
    """Of an actor's state: the networks', and then the earlier frames of a stack."""
    earlier = spec.preprocessor.frame_stack - 1
    frames = [((earlier, *shape), dtype) for shape, dtype in observation_types(spec.preprocessor) if earlier]
    return [*((leaf.shape[1:], leaf.dtype) for leaf in spec.initial_state()), *frames]


def check_ring(saved: _format.Ring, capacity: int, own: _format.Ring, mask_size: int) -> None:
    """`saved` comes from a ring of `capacity` rows, and `own` from the ring that is to take it."""
    check_schema(saved, _format.Ring, "the replay")
    columns, size = saved["columns"], min(saved["written"], capacity)
    expected = {name: (column.shape[1:], column.dtype) for name, column in own["columns"].items() if name != "mask"}
    if "mask" in columns:
        expected["mask"] = (mask_size,), np.dtype(bool)
    if columns.keys() != expected.keys():
        raise Damage(f"the replay has the columns {list(columns)!r:.500}, not {list(expected)}")
    for name, row_type in expected.items():
        check_rows(f"the replay's {name}", [columns[name]], size, [row_type])
    links = np.concatenate([columns["next"], columns["previous"][columns["previous"] != capacity]])
    positions = [position for _, chain in saved["chains"] for position in chain]
    if not ((links >= 0) & (links < size)).all() or any(position >= saved["written"] for position in positions):
        raise Damage("a link in the replay leads to no row")
    if own["priorities"] is not None:
        check_rows("the replay's priorities", [saved["priorities"]], size, [((), np.float64)])
        priorities = np.asarray(saved["priorities"])
        if not (0 < saved["top_priority"] < math.inf and np.isfinite(priorities).all() and (priorities >= 0).all()):
            raise Damage("a priority in the replay is negative or not finite")


def check_waiting(saved: _format.Waiting, spec: Spec) -> None:
    check_schema(saved, _format.Waiting, "the round")
    if saved["transitions"] is None:
        return
    steps, actions = Transitions(**saved["transitions"]), spec.preprocessor.actions
    rows = steps.size
    flags = [each for each in (steps.first, steps.terminated, steps.random) if each is not None]
    masks = [each for each in (steps.masks, steps.next_masks) if each is not None]
    check_rows("the round's env ids", [steps.env_ids], rows, [((), _env_id_type(steps))])
    check_rows("the round's episode ends", flags, rows, [((), bool)] * len(flags))
    check_rows("the round's masks", masks, rows, [((actions.mask_size,), bool)] * len(masks))
    check_rows("the round's actions", [steps.actions], rows, [(actions.shape, actions.dtype)])
    check_rows("the round's rewards", [steps.rewards], rows, [((), np.float32)])
    for observations, states in ((steps.observations, steps.states), (steps.next_observations, steps.next_states)):
        check_rows("the round's observations", observations, rows, observation_types(spec.preprocessor))
        check_rows("the round's states", states, rows, state_types(spec))


def _env_id_type(steps: Transitions) -> type:
    """NumPy 1 counts in 32 bits on Windows."""
    return np.int32 if steps.env_ids.dtype == np.int32 else np.int64
