"""Makes transitions of the steps that a user's own loop reports."""

import collections
import numbers
import warnings
from typing import Any, NamedTuple

import numpy as np

from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase._storage._schema import Damage, check_schema
from rlphase._types import Nest
from rlphase.acting._actor import Actor, Situation
from rlphase.envs._batched import Observed, observed
from rlphase.envs._transitions import Transitions, same_leaves
from rlphase.inputs._spec import Spec

_REMEMBERED_ACTS = 4096
_TOLERATED_BREAKS = 10


class _Act(NamedTuple):
    """What `observe` is not told of a call of `act`."""

    actions: np.ndarray
    """Before they were clipped or rounded."""
    masks: np.ndarray | None
    random: np.ndarray | None


class Observer:
    """Follows the episode of each env that `observe` hears of. Their ids are negative, unlike a collector's."""

    def __init__(self) -> None:
        self._episodes: dict[int | str, _format.ObservedEpisode | None] = {}
        self._ids: dict[int | str, int] = {}
        self._acts: collections.OrderedDict[int, _Act] = collections.OrderedDict()
        self._breaks = 0
        self._endings = 0
        self._warned = False

    def note_act(self, actor: Actor, situation: Situation, member: Nest, actions: np.ndarray) -> None:
        codec, seen = actor.preprocessor.actions, situation.observed
        if codec.continuous_size or seen.masks is not None or situation.random is not None or self._acts:
            key = _key(seen, codec.structure.pick(member))
            self._acts[key] = _Act(actions, seen.masks, situation.random)
            self._acts.move_to_end(key)
            if len(self._acts) > _REMEMBERED_ACTS:
                self._acts.popitem(last=False)

    def transition(
        self,
        actor: Actor,
        env_id: int | str,
        step: tuple[Nest, Nest, float, Nest],
        *,
        terminated: bool,
        ended: bool,
        next_mask: Any,
    ) -> Transitions:
        """Checks an observation, an action, its reward and the next observation, and follows the episode."""
        if not isinstance(env_id, numbers.Integral | str):
            raise TypeError(f"env_id must be a whole number or a string, got {env_id!r}.")
        env_id = str(env_id) if isinstance(env_id, str) else int(env_id)
        observation, action, reward, next_observation = step
        observations, codec = actor.preprocessor.observations, actor.preprocessor.actions
        before = observed(observations, codec, observation, None)
        after = observed(observations, codec, next_observation, next_mask)
        actions = codec.from_env(action)[None]
        if after.masks is not None and not ended:
            codec.check_playable(after.masks)
        episode = self._continued(env_id, before)
        masks = before.masks
        random = None
        if episode is not None and masks is None:
            masks = episode["mask"]
        if self._acts and (acted := self._acts.get(_key(before, codec.structure.split(action)))) is not None:
            actions = acted.actions
            masks = masks if acted.masks is None else acted.masks
            random = acted.random
        state = actor.flat_state(None, 1) if episode is None else episode["state"]
        next_state = actor.select_actions(Situation(Observed(before.leaves, masks), state))[1] if state else state
        self._endings += ended
        self._episodes[env_id] = (
            None if ended else {"observation": after.leaves, "mask": after.masks, "state": next_state}
        )
        return Transitions(
            env_ids=np.array([self._ids.setdefault(env_id, -1 - len(self._ids))]),
            first=np.array([episode is None]),
            observations=before.leaves,
            masks=masks,
            states=state,
            actions=actions,
            rewards=np.array([reward], np.float32),
            terminated=np.array([terminated]),
            next_observations=after.leaves,
            next_masks=after.masks,
            next_states=next_state,
            random=random,
        )

    def _continued(self, env_id: int | str, before: Observed) -> _format.ObservedEpisode | None:
        """The env's episode, if this observation is where it stood."""
        episode = self._episodes.get(env_id)
        if episode is None or same_leaves(episode["observation"], before.leaves):
            return episode
        self._breaks += 1
        if self._breaks >= _TOLERATED_BREAKS + self._endings and not self._warned:
            self._warned = True
            warnings.warn(
                f"Episodes keep breaking off: {self._breaks} times, an observation was not the previous "
                "next_observation, though that episode had not ended. With several envs, give `observe` each one's "
                "env_id=. If you reset an env early, pass truncated=True. If the env reuses its array, copy it.",
                stacklevel=4,
            )
        return None

    def snapshot(self) -> _format.Observer:
        return {"env_ids": list(self._ids), "episodes": [self._episodes[env_id] for env_id in self._ids]}

    def check_snapshot(self, snapshot: _format.Observer, spec: Spec) -> None:
        check_schema(snapshot, _format.Observer, "the observer")
        if len(set(snapshot["env_ids"])) != len(snapshot["episodes"]):
            raise Damage("its observer does not have one episode for each env")
        for each in filter(None, snapshot["episodes"]):
            spec.check_saved(
                "an episode", 1, observations=each["observation"], states=each["state"], masks=each["mask"]
            )

    def load(self, snapshot: _format.Observer) -> None:
        self._ids = {env_id: -1 - index for index, env_id in enumerate(snapshot["env_ids"])}
        self._episodes = dict(zip(self._ids, map_tensors(np.array, snapshot["episodes"])))
        self._acts.clear()


def _key(seen: Observed, action: list[Any]) -> int:
    return hash(tuple(array.tobytes() for array in (*seen.leaves, *action)))
