"""Checks on an env, and on what it returns."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlphase._types import Env, Space
from rlphase.spaces import describe, refuse_old_gym
from rlphase.spaces._members import LARGEST_FLOAT, BadRow


def is_vector(env: Env) -> bool:
    """Some vector envs, such as EnvPool's, do not subclass Gymnasium's."""
    return isinstance(env, gym.vector.VectorEnv) or getattr(env, "is_vector_env", False) is True


def env_count(env: Any) -> int:
    return int(env.num_envs) if is_vector(env) else 1


def space_of(env: Env, kind: str) -> Space:
    """The "observation" or "action" space of one env."""
    single = getattr(env, f"single_{kind}_space", None) if is_vector(env) else None
    return getattr(env, f"{kind}_space") if single is None else single


def check_env(
    env: Env, observation_space: Space | None = None, action_space: Space | None = None, name: str = "env"
) -> None:
    refuse_old_gym(env)
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        raise TypeError(f"{name} must be a Gymnasium Env or VectorEnv, such as gymnasium.make(...) gives; got {env!r}.")
    prefix = "single_" if hasattr(env, "single_observation_space") else ""
    for kind, own in (("observation", observation_space), ("action", action_space)):
        theirs = space_of(env, kind)
        if own is None or (describe(own) == describe(theirs) and (kind == "observation" or own == theirs)):
            continue
        if prefix and describe(own) == describe(getattr(env, f"{kind}_space")):
            raise ValueError(
                f"The agent was built for the batched {kind} space of a vector env, {own}. Build it from "
                f"`{name}.single_observation_space` and `{name}.single_action_space`."
            )
        raise ValueError(
            f"The {kind} space of {name} is {theirs}, but the agent was built for {own}. "
            f"Build the agent from `{name}.{prefix}{kind}_space`, and give every env the same wrappers."
        )


def check_env_of(agent: object, env: Env, name: str = "env") -> None:
    check_env(env, getattr(agent, "observation_space", None), getattr(agent, "action_space", None), name)


def registered_id(env: object) -> str | None:
    """The id that Gymnasium made an env from, or the envs of a vector env."""
    for holder in (env, *getattr(getattr(env, "unwrapped", None), "envs", ())[:1]):
        if isinstance(spec := getattr(getattr(holder, "unwrapped", None), "spec", None), EnvSpec):
            return spec.id
    return None


def step_limit(env: Env) -> int | None:
    """The length at which the env times out, if it says."""
    base = env.unwrapped
    if not hasattr(base, "get_attr"):
        return getattr(env.spec, "max_episode_steps", None) or wrapper_attribute(env, "_max_episode_steps")
    return base.get_attr("_max_episode_steps")[0] if all_have(base, "_max_episode_steps") else None


def all_have(env: Any, name: str) -> bool:
    """Whether each env of Gymnasium's own vector env has an attribute. A missing one would end an async env."""
    own = isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return own and all(env.call("has_wrapper_attr", name))


def wrapper_attribute(env: Any, name: str) -> Any:
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr(name)
    return None


def checked_reset(result: Any) -> tuple[Any, Any]:
    """The observation and the info that `reset` gave."""
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | list | None):
        raise TypeError(
            f"The env's `reset` must return (observation, info), but gave a {type(result).__name__}. "
            "End it with `return observation, {}`."
        )
    observation, info = result
    return observation, dict(info) if isinstance(info, Mapping) else info or {}


def checked_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The five values that `step` gave."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise TypeError(
            f"The env's `step` must return (observation, reward, terminated, truncated, info), but gave {found}. "
            "Split the old `done` into `terminated`, for the task's own end, and `truncated`, for a time-out."
        )
    observation, reward, terminated, truncated, info = result
    if not isinstance(info, dict | list | None):
        if not isinstance(info, Mapping):
            raise TypeError(f"The env's `step` must return a dict as its info, but gave {info!r}. Return {{}}.")
        info = dict(info)
    return observation, reward, terminated, truncated, info or {}


def as_reward(reward: Any, *, must_be_finite: bool = True) -> float:
    if not isinstance(reward, float | int):
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise ValueError(f"The reward must be one number, got {reward!r}.")
        reward = array.item()
    if must_be_finite and not abs(reward) <= LARGEST_FLOAT:
        raise _not_finite(reward, 0)
    return float(reward)


def as_rewards(rewards: Any, count: int, *, must_be_finite: bool = True) -> np.ndarray:
    array = np.asarray(rewards)
    if array.size != count or array.dtype.kind not in "biuf":
        raise ValueError(f"The rewards must be one number for each of the {count} envs, got {rewards!r}.")
    array = array.astype(np.float64).ravel()
    if must_be_finite and not (good := np.abs(array) <= LARGEST_FLOAT).all():
        raise _not_finite(array[good.argmin()], int(good.argmin()))
    return array


def _not_finite(reward: float, row: int) -> BadRow:
    fault = "float32 cannot hold it" if math.isfinite(reward) else "NaN or infinity cannot be learned from"
    return BadRow(
        f"The reward is {reward}, and {fault}. Mend the env, or replace such rewards with "
        "gymnasium.wrappers.TransformReward.",
        row,
    )
