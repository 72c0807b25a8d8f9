"""Single and vector environments behind one interface."""

import contextlib
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase.experience._transitions import Sight, as_reward, see
from rlphase.spaces import MASK, Actions, Observations, describe, refuse_old_gym

LONGEST_REPLAYED_EPISODE = 100_000
_USES = "_rlphase_uses"


class Outcome(NamedTuple):
    """What one env did with its action."""

    after: Sight | None
    """None if the env spent the step on a reset, which is no transition."""
    reward: float
    terminated: bool
    ended: bool
    now: Sight
    """What the next action is for: `after`, or the start of a new episode."""


def check_env(env: Any, observation_space: Any = None, action_space: Any = None, name: str = "env") -> None:
    refuse_old_gym(env)
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        raise TypeError(f"{name} must be a Gymnasium Env or VectorEnv, such as gymnasium.make(...) gives; got {env!r}.")
    prefix = "single_" if isinstance(env, gym.vector.VectorEnv) else ""
    for kind, own in (("observation", observation_space), ("action", action_space)):
        theirs = getattr(env, f"{prefix}{kind}_space")
        if own is not None and (describe(own) != describe(theirs) or (kind == "action" and own != theirs)):
            raise ValueError(
                f"The {kind} space of {name} is {theirs}, but the agent was built for {own}. "
                f"Build the agent from `{name}.{prefix}{kind}_space`, and give every env the same wrappers."
            )


def step_limit(env: Any) -> int | None:
    """The length at which the env times out, if it says."""
    base = env.unwrapped
    if not hasattr(base, "get_attr"):
        return getattr(env.spec, "max_episode_steps", None) or _wrapper_attribute(env, "_max_episode_steps")
    # Ask first: a missing attribute would end the processes of an async env.
    limited = base.call("has_wrapper_attr", "_max_episode_steps")
    return base.get_attr("_max_episode_steps")[0] if all(limited) else None


def _wrapper_attribute(env: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr(name)
    return None


def mark_used(env: Any) -> None:
    vars(env.unwrapped)[_USES] = vars(env.unwrapped).get(_USES, 0) + 1


def fingerprint(env: Any) -> str:
    """Changes if anyone else resets or steps the env, as far as that can be seen from outside."""
    generators = env.unwrapped.np_random
    states = [each.bit_generator.state for each in (generators if isinstance(generators, tuple) else [generators])]
    return repr((vars(env.unwrapped).get(_USES), _wrapper_attribute(env, "_elapsed_steps"), states))


class SingleEnv:
    """Also remembers how the episode came about, so that it can be played again."""

    count = 1

    def __init__(self, env: gym.Env, observations: Observations, actions: Actions) -> None:
        self._env, self._observations, self._actions = env, observations, actions
        self._origin: dict[str, Any] | None = None
        self._played: list[np.ndarray] = []

    def _see(self, observation: Any, info: dict) -> Sight:
        return see(self._observations, self._actions, observation, info.get(MASK))

    def reset(self, seed: int | None) -> list[Sight]:
        generator = None if seed is not None else self._env.unwrapped.np_random.bit_generator.state
        self._origin, self._played = {"seed": seed, "generator": generator}, []
        return [self._see(*self._env.reset(seed=seed))]

    def step(self, actions: np.ndarray) -> list[Outcome]:
        observation, reward, terminated, truncated, info = self._env.step(self._actions.to_env(actions)[0])
        after, reward = self._see(observation, info), as_reward(reward)
        if terminated or truncated:
            return [Outcome(after, reward, bool(terminated), True, self.reset(None)[0])]
        if len(self._played) < LONGEST_REPLAYED_EPISODE:
            self._played.append(actions)
        else:
            self._origin = None
        return [Outcome(after, reward, False, False, after)]

    def episode(self) -> dict[str, Any] | None:
        """What `play_again` needs, or None if the episode has grown too long to keep."""
        if self._origin is None:
            return None
        generator = self._env.unwrapped.np_random.bit_generator.state
        return {**self._origin, "actions": np.array(self._played), "generator_now": generator}

    def play_again(self, episode: dict[str, Any]) -> Sight | None:
        """Leads the env through a saved episode. Returns what it then shows, or None if it went another way."""
        if episode["seed"] is None:
            bits = self._env.unwrapped.np_random.bit_generator
            if bits.state["bit_generator"] != episode["generator"]["bit_generator"]:
                return None
            bits.state = episode["generator"]
        sight = self.reset(episode["seed"])[0]
        for actions in episode["actions"]:
            outcome = self.step(actions)[0]
            if outcome.ended:
                return None
            sight = outcome.now
        generator = self._env.unwrapped.np_random.bit_generator.state
        return sight if repr(generator) == repr(episode["generator_now"]) else None


class VectorEnv:
    def __init__(self, env: gym.vector.VectorEnv, observations: Observations, actions: Actions) -> None:
        self._env, self._observations, self._actions = env, observations, actions
        self.count = env.num_envs
        # Envs of one class share their metadata in Gymnasium up to 1.3, so it comes second.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._resetting = np.zeros(self.count, bool)

    def _see(self, batch: Any, info: dict) -> list[Sight]:
        rows = zip(*self._observations.split(batch, (self.count,)))
        masks = [_mask_in(info, index) for index in range(self.count)]
        if self._observations.has_mask and MASK not in info:
            masks = list(zip(*batch[MASK])) if isinstance(batch[MASK], tuple) else list(batch[MASK])
        return [Sight(row, None if mask is None else self._actions.as_mask(mask)) for row, mask in zip(rows, masks)]

    def reset(self, seed: int | None) -> list[Sight]:
        self._resetting[:] = False
        return self._see(*self._env.reset(seed=seed))

    def step(self, actions: np.ndarray) -> list[Outcome]:
        batch, rewards, terminated, truncated, info = self._env.step(self._actions.to_env(actions))
        ended, now = np.logical_or(terminated, truncated), self._see(batch, info)
        after: list[Sight | None] = list(now)
        if self._mode is AutoresetMode.NEXT_STEP:
            after = [None if resetting else sight for sight, resetting in zip(now, self._resetting)]
            now = [Sight(sight.leaves, None) if over else sight for sight, over in zip(now, ended)]
            self._resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(ended):
                mask = _mask_in(info.get("final_info", {}), index)
                after[index] = see(self._observations, self._actions, info["final_obs"][index], mask)
        elif ended.any():
            fresh = self._see(*self._env.reset(options={"reset_mask": ended}))
            now = [new if over else old for old, new, over in zip(now, fresh, ended)]
        columns = (map(as_reward, np.asarray(rewards).tolist()), np.asarray(terminated, bool).tolist(), ended.tolist())
        return list(map(Outcome, after, *columns, now))


def _mask_in(info: dict, index: Any) -> Any:
    present = MASK in info and (f"_{MASK}" not in info or info[f"_{MASK}"][index])
    return info[MASK][index] if present else None
