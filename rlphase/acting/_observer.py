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
_SLIPS = {
    "greedy": (
        100,
        "`observe` keeps getting the agent's greedy actions, so it never tries others, and an on-policy agent learns "
        "from steps that are not its policy's. While training, call agent.act(observation, state, explore=True).",
    ),
    "dropped state": (
        20,
        "`act` keeps being called without its state in mid-episode, so the agent acts without its memory or its "
        "earlier frames, but learns with them. Write `action, state = agent.act(observation, state, ...)`.",
    ),
    "kept state": (
        5,
        "`act` keeps getting an old state at the start of an episode, so the agent acts on the episode before, but "
        "learns without it. Pass state=None after each reset.",
    ),
}
"""The usual slips in a loop of one's own: how often in a row each is tolerated, and the warning that follows."""


class _Act(NamedTuple):
    """What `observe` is not told of a call of `act`."""

    actions: np.ndarray
    """Before they were clipped or rounded."""
    masks: np.ndarray | None
    random: np.ndarray | None
    explored: bool
    had_state: bool
    """Whether its state was another than the initial one."""


class Observer:
    """Follows the episode of each env that `observe` hears of. Their ids are negative, unlike a collector's."""

    def __init__(self) -> None:
        self._episodes: dict[int | str, _format.ObservedEpisode | None] = {}
        self._ids: dict[int | str, int] = {}
        self._acts: collections.OrderedDict[int, _Act] = collections.OrderedDict()
        self._breaks = 0
        self._endings = 0
        self._warned = False
        self._slips_in_a_row = dict.fromkeys(_SLIPS, 0)
        """For each slip that has not been warned of yet."""

    def note_act(
        self, actor: Actor, situation: Situation, member: Nest, actions: np.ndarray, *, explored: bool
    ) -> None:
        """Remembers a call of `act`, by its observation and the `member` of the action space that it gave."""
        key = _key(situation.observed, actor.preprocessor.actions.structure.pick(member))
        had_state = not _is_initial(actor, situation.state)
        self._acts[key] = _Act(actions, situation.observed.masks, situation.random, explored, had_state)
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
        must_explore: bool,
    ) -> Transitions:
        """Checks an observation, an action, its reward and the next observation, and follows the episode.

        With `must_explore`, it warns if the actions are always greedy.
        """
        if not isinstance(env_id, numbers.Integral | str):
            raise TypeError(f"env_id must be a whole number or a string, got {env_id!r}.")
        env_id = str(env_id) if isinstance(env_id, str) else int(env_id)
        observation, action, reward, next_observation = step
        observations = actor.preprocessor.observations
        codec = actor.preprocessor.actions
        before = observed(observations, codec, observation, None)
        after = observed(observations, codec, next_observation, next_mask)
        actions = codec.from_env(action)[None]
        if after.masks is not None and not ended:
            codec.masks.check_playable(after.masks)
        episode = self._continued(env_id, before)
        masks = before.masks
        random = None
        if episode is not None and masks is None:
            masks = episode["mask"]
        acted = self._acts.get(_key(before, codec.structure.split(action))) if self._acts else None
        if acted is not None:
            actions = acted.actions
            masks = masks if acted.masks is None else acted.masks
            random = acted.random
        state = actor.flat_state(None, 1) if episode is None else episode["state"]
        self._count_slip("greedy", must_explore and acted is not None and not acted.explored)
        if acted is not None and episode is None:
            self._count_slip("kept state", acted.had_state)
        elif acted is not None and not _is_initial(actor, state):
            self._count_slip("dropped state", not acted.had_state)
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

    def _count_slip(self, slip: str, happened: bool) -> None:
        if slip not in self._slips_in_a_row:
            return
        self._slips_in_a_row[slip] = self._slips_in_a_row[slip] + 1 if happened else 0
        tolerated, warning = _SLIPS[slip]
        if self._slips_in_a_row[slip] == tolerated:
            del self._slips_in_a_row[slip]
            warnings.warn(warning, stacklevel=4)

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


def _is_initial(actor: Actor, state: list[np.ndarray]) -> bool:
    return not state or same_leaves(state, actor.flat_state(None, 1))


def _key(seen: Observed, action: list[Any]) -> int:
    return hash(tuple(array.tobytes() for array in (*seen.leaves, *action)))
