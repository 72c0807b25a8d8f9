"""Playing whole episodes with anything that acts."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from rlphase._checks import check_count
from rlphase._types import Env, Nest, Space
from rlphase.envs import _info
from rlphase.envs._autoreset import Autoreset
from rlphase.envs._checks import (
    as_reward,
    as_rewards,
    check_env_of,
    checked_reset,
    checked_step,
    is_vector,
    space_of,
    step_limit,
)
from rlphase.spaces import MASK

LONGEST_UNLIMITED_EPISODE = 100_000


@dataclasses.dataclass
class Played:
    """One episode. Its observations and actions are there only if they were asked for."""

    observations: list[Nest] = dataclasses.field(default_factory=list)
    actions: list[Nest] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminated: bool = False
    success: bool | None = None


def play(
    agent: Any,
    env: Env,
    episodes: int,
    seed: int | None,
    *,
    explore: bool = False,
    max_steps: int | None = None,
    keep: bool = False,
    finite_rewards: bool = True,
    autoreset_mode: AutoresetMode | str | None = None,
) -> Iterator[Played]:
    """Plays with an object that has `act`, or a function of the observation. `keep` records all that happens."""
    check_env_of(agent, env)
    check_count("episodes", episodes)
    if max_steps is not None:
        check_count("max_episode_steps", max_steps)
    if seed is not None:
        check_count("seed", seed, minimum=0)
    player = _Player(agent, env, explore=explore, max_steps=max_steps, keep=keep, finite_rewards=finite_rewards)
    seed = None if seed is None else int(seed)
    return player.in_vector_env(episodes, seed, autoreset_mode) if is_vector(env) else player.in_env(episodes, seed)


def _acting(agent: Any, explore: bool) -> Callable[[Nest, Nest, Any], tuple[Nest, Nest]]:
    """`act(observation, state, mask)`, on copies, so that agent and env never hold the same array."""
    if not hasattr(agent, "act") and not callable(agent):
        raise TypeError(f"Expected an agent with `act`, or a function from observation to action; got {agent!r}.")
    accepted = inspect.signature(agent.act).parameters if hasattr(agent, "act") else {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())

    def act(observation: Nest, state: Nest, mask: Any) -> tuple[Nest, Nest]:
        observation = copy.deepcopy(observation)
        if not hasattr(agent, "act"):
            return copy.deepcopy(agent(observation)), None
        options = {"explore": explore, MASK: copy.deepcopy(mask)}
        given = {key: value for key, value in options.items() if value is not None and (takes_any or key in accepted)}
        action, state = agent.act(observation, state, **given)
        return copy.deepcopy(action), state

    return act


def _copied(space: Space, member: Nest, row: int | None = None) -> Nest:
    """A copy of a member, or of one row of a batch, in the very nest of its space: an env may give lists for tuples."""
    if isinstance(space, spaces.Dict):
        return {key: _copied(part, member[key], row) for key, part in space.spaces.items() if key in member}
    if isinstance(space, spaces.Tuple):
        return tuple(_copied(part, entry, row) for part, entry in zip(space.spaces, member))
    return copy.deepcopy(member if row is None else member[row])


class _Player:
    def __init__(
        self, agent: Any, env: Any, *, explore: bool, max_steps: int | None, keep: bool, finite_rewards: bool
    ) -> None:
        self._act, self._env, self._mask_method = _acting(agent, explore), env, _info.mask_method(env)
        self._max_steps, self._keep, self._finite_rewards = max_steps, keep, finite_rewards
        self._unlimited = max_steps is None and step_limit(env) is None
        self._observation_space, self._action_space = space_of(env, "observation"), space_of(env, "action")

    def _choose(self, played: Played, observation: Nest, state: Nest, mask: Any) -> tuple[Nest, Nest]:
        if self._unlimited and len(played.rewards) == LONGEST_UNLIMITED_EPISODE:
            raise RuntimeError(
                f"An episode has not ended in {len(played.rewards):,} steps, and the env states no step limit. "
                "Wrap it in gymnasium.wrappers.TimeLimit, or give `evaluate` a max_episode_steps."
            )
        action, state = self._act(observation, state, mask)
        if self._keep:
            played.observations.append(_copied(self._observation_space, observation))
            played.actions.append(_copied(self._action_space, action))
        return action, state

    def _finish(self, played: Played, final: Nest, terminated: Any, success: Any) -> Played:
        if self._keep:
            played.observations.append(_copied(self._observation_space, final))
        played.terminated, played.success = bool(terminated), None if success is None else bool(success)
        return played

    def in_env(self, episodes: int, seed: int | None) -> Iterator[Played]:
        for episode in range(episodes):
            observation, info = checked_reset(self._env.reset(seed=seed if episode == 0 else None))
            played, state, terminated, truncated = Played(), None, False, False
            while not (terminated or truncated or len(played.rewards) == self._max_steps):
                mask = info.get(MASK)
                if mask is None and self._mask_method is not None:
                    mask = self._mask_method()
                action, state = self._choose(played, observation, state, mask)
                observation, reward, terminated, truncated, info = checked_step(self._env.step(action))
                played.rewards.append(as_reward(reward, must_be_finite=self._finite_rewards))
            yield self._finish(played, observation, terminated, info.get("is_success"))

    def in_vector_env(self, episodes: int, seed: int | None, mode: AutoresetMode | str | None) -> Iterator[Played]:
        """Each env plays a share that is fixed beforehand. The first episodes to end would be the short ones.

        An env cannot be reset alone in every mode, so after an episode is cut short, all are reset together.
        """
        count, autoreset = self._env.num_envs, Autoreset(self._env, mode)
        shares = [len(range(index, episodes, count)) for index in range(count)]
        while any(shares):
            yield from self._until_all_wait(shares, seed, autoreset)
            seed = None

    def _until_all_wait(self, shares: list[int], seed: int | None, autoreset: Autoreset) -> Iterator[Played]:
        env, count, autoreset.resetting = self._env, len(shares), None
        observations, infos = checked_reset(env.reset(seed=seed))
        rows, masks = self._rows(observations), self._masks(infos)
        playing = {index: Played() for index in range(count) if shares[index]}
        states: list[Nest] = [None] * count
        actions: list[Nest] = [None] * count
        while playing:
            for index in range(count):
                if autoreset.resetting is None or not autoreset.resetting[index]:
                    played = playing.get(index, Played())
                    actions[index], states[index] = self._choose(played, rows[index], states[index], masks[index])
            observations, rewards, terminated, truncated, infos = checked_step(env.step(self._batch(actions)))
            rewards = as_rewards(rewards, count, must_be_finite=self._finite_rewards)
            ended = np.logical_or(terminated, truncated).reshape(count)
            spent = autoreset.follow(rewards, ended, infos)
            rows, masks = self._rows(observations), self._masks(infos)
            for index in [index for index in playing if spent is None or not spent[index]]:
                playing[index].rewards.append(float(rewards[index]))
                if ended[index] or len(playing[index].rewards) == self._max_steps:
                    final, success = _info.final_observation(infos, index), _info.last_entry(infos, "is_success", index)
                    yield self._finish(
                        playing.pop(index), rows[index] if final is None else final, terminated[index], success
                    )
                    shares[index] -= 1
                    if shares[index] and ended[index]:
                        playing[index] = Played()
            states = [None if over else state for state, over in zip(states, ended)]
            if autoreset.mode is AutoresetMode.DISABLED and ended.any():
                observations, infos = checked_reset(env.reset(options={"reset_mask": ended.copy()}))
                fresh_rows, fresh_masks = self._rows(observations), self._masks(infos)
                autoreset.check_left_alone(np.array(list(map(data_equivalence, fresh_rows, rows))), ended)
                for index in np.flatnonzero(ended).tolist():
                    rows[index], masks[index] = fresh_rows[index], fresh_masks[index]

    def _rows(self, batch: Nest) -> list[Nest]:
        return [_copied(self._observation_space, batch, index) for index in range(self._env.num_envs)]

    def _batch(self, actions: list[Nest]) -> Nest:
        empty: Any = create_empty_array(self._action_space, len(actions))
        return concatenate(self._action_space, actions, empty)

    def _masks(self, infos: _info.Infos) -> list[Any]:
        if self._mask_method is not None and not _info.has(infos, MASK):
            return list(self._mask_method())
        return [copy.deepcopy(_info.entry(infos, MASK, index)) for index in range(self._env.num_envs)]
