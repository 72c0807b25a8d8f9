"""Checks the state that a checkpoint holds outside variables and buffers, before any part takes it over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._storage import _format
from rlphase._storage._schema import Damage, check_rows, check_schema
from rlphase.buffers._replay import ReplayBuffer
from rlphase.buffers._rollout import RolloutBuffer
from rlphase.buffers._saved_steps import observation_types, state_types
from rlphase.checkpoints._registry import LEARNERS
from rlphase.inputs._preprocessor import Spec

_SCHEMAS: dict[str, Any] = {
    "clock": _format.Clock,
    "randomness": _format.Randomness,
    "preprocessor": _format.Preprocessor,
    "position": _format.Position | None,
    "observer": _format.Observer,
    "absorbing state": _format.AbsorbingState,
    "bursts": _format.Count,
    "past steps": _format.PastSteps | None,
    "rehearsal": _format.Rehearsal | None,
}
_BUFFER_SCHEMAS: dict[type, Any] = {ReplayBuffer: _format.ReplayBuffer, RolloutBuffer: _format.RolloutBuffer}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def check_parts(parts: Mapping[str, _format.Part], saved: Mapping[str, Any], spec: Spec) -> None:
    """A part of the user's own, such as a buffer, has to check for itself."""
    for full_name, part in parts.items():
        if full_name not in saved:
            raise Damage(f"it lacks the part {full_name!r}")
        name, snapshot = full_name.removeprefix(LEARNERS), saved[full_name]
        check_schema(snapshot, _BUFFER_SCHEMAS.get(type(part), _SCHEMAS.get(name, Any)), f"its {full_name}")
        if name == "preprocessor" or type(part) is RolloutBuffer:
            own = [(leaf.shape, leaf.dtype) for leaf in _arrays(part.snapshot())]
            check_rows(f"the statistics of the {full_name}", [leaf[None] for leaf in _arrays(snapshot)], 1, own)
        elif name == "position" and snapshot is not None and "lost" not in snapshot:
            _check_position(snapshot, spec)
        elif name == "observer":
            _check_observer(snapshot, spec)


def _arrays(nest: Any) -> list[np.ndarray]:
    return [leaf for leaf in tf.nest.flatten(nest) if isinstance(leaf, np.ndarray)]


def _check_position(position: _format.Position, spec: Spec) -> None:
    if missing := {"episode", "observation", "state", "chosen", "return_so_far"} - position.keys():
        raise Damage(f"its position lacks {sorted(missing)}")
    actions, episode = spec.preprocessor.actions, position["episode"]
    observation = [leaf[None] for leaf in position["observation"]]
    check_rows("the latest observation", observation, 1, observation_types(spec.preprocessor))
    check_rows("the latest state", position["state"], 1, state_types(spec))
    if position["chosen"] is not None:
        check_rows("the next action", position["chosen"], 1, [(actions.shape, actions.dtype), *state_types(spec)])
    if played := len(episode["actions"]):
        check_rows("the episode's actions", [episode["actions"]], played, [((1, *actions.shape), actions.dtype)])
    state = episode["generator"]
    if state is not None and state["bit_generator"] in _BIT_GENERATORS:
        getattr(np.random, state["bit_generator"])(0).state = state  # NumPy checks it.


def _check_observer(observer: _format.Observer, spec: Spec) -> None:
    if len(set(observer["env_ids"])) != len(observer["episodes"]):
        raise Damage("its observer does not have one episode for each env")
    for episode in filter(None, observer["episodes"]):
        check_rows("an observed observation", episode["observation"], 1, observation_types(spec.preprocessor))
        check_rows("an observed state", episode["state"], 1, state_types(spec))
        if episode["mask"] is not None:
            check_rows("an observed mask", [episode["mask"]], 1, [((spec.preprocessor.actions.mask_size,), bool)])
