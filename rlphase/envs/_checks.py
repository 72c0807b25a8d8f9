"""Asks an env what it is, and checks what it returns."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rlphase._types import Env, Space
from rlphase.spaces import describe, refuse_old_gym
from rlphase.spaces._members import LARGEST_FLOAT, RowError


def is_vector(env: Env) -> bool:
    """Whether an env is a vector env. Some, such as EnvPool's, do not subclass Gymnasium's."""
    return isinstance(env, gym.vector.VectorEnv) or getattr(env, "is_vector_env", False) is True


def env_count(env: Any) -> int:
    """The number of envs in a vector env, or 1."""
    return int(env.num_envs) if is_vector(env) else 1


def space_of(env: Env, kind: str) -> Space:
    """The "observation" or "action" space of one env."""
    single = getattr(env, f"single_{kind}_space", None) if is_vector(env) else None
    return getattr(env, f"{kind}_space") if single is None else single


def check_env(
    env: Env, observation_space: Space | None = None, action_space: Space | None = None, name: str = "env"
) -> None:
    """Requires a Gymnasium env with an agent's spaces, where they are given. Errors call the env `name`."""
    refuse_old_gym(env)
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        if hasattr(env, "possible_agents"):
            raise TypeError(
                f"{name} is a PettingZoo game. Pass `rlphase.Players(make_game)`, with the function that makes it, "
                "such as `rlphase.Players(tictactoe_v3.env)`."
            )
        raise TypeError(f"{name} must be a Gymnasium Env or VectorEnv, such as gymnasium.make(...) gives; got {env!r}.")
    prefix = "single_" if hasattr(env, "single_observation_space") else ""
    for kind, expected in (("observation", observation_space), ("action", action_space)):
        found = space_of(env, kind)
        # The bounds of observations may differ. Those of actions decide what an agent's outputs mean.
        if expected is None or (describe(expected) == describe(found) and (kind == "observation" or expected == found)):
            continue
        if prefix and describe(expected) == describe(getattr(env, f"{kind}_space")):
            raise ValueError(
                f"The agent was built for the batched {kind} space of a vector env, {expected}. Build it from "
                f"`{name}.single_observation_space` and `{name}.single_action_space`."
            )
        raise ValueError(
            f"The {kind} space of {name} is {found}, but the agent was built for {expected}. "
            f"Build the agent from `{name}.{prefix}{kind}_space`, and give every env the same wrappers."
        )


def check_env_of(agent: object, env: Env, name: str = "env") -> None:
    """`check_env` with the spaces of anything that acts, if it has any."""
    check_env(env, getattr(agent, "observation_space", None), getattr(agent, "action_space", None), name)


def registered_id(env: object) -> str | None:
    """The id that Gymnasium made an env from, or the envs of a vector env."""
    for holder in (env, *getattr(getattr(env, "unwrapped", None), "envs", ())[:1]):
        if isinstance(spec := getattr(getattr(holder, "unwrapped", None), "spec", None), EnvSpec):
            return spec.id
    return None


def step_limit(env: Env) -> int | None:
    """The length at which the env times out, if it says."""
    if hasattr(env.unwrapped, "get_attr"):
        limits = attribute_of_each(env, "_max_episode_steps")
        return None if limits is None else limits[0]
    return getattr(env.spec, "max_episode_steps", None) or attribute(env, "_max_episode_steps")


def attribute(env: Any, name: str) -> Any:
    """An attribute of an env or a vector env, from the outermost wrapper that has it; None if there is none."""
    if not is_vector(env):
        with contextlib.suppress(AttributeError):
            return env.get_wrapper_attr(name)
        return None
    while not hasattr(env, name) and isinstance(env, gym.vector.VectorWrapper):
        env = env.env
    return getattr(env, name, None)


def which_have(env: Any, name: str) -> tuple[bool, ...]:
    """Whether each env inside a vector env has an attribute. Only Gymnasium's own vector envs can tell."""
    base = env.unwrapped
    can_tell = isinstance(base, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return base.call("has_wrapper_attr", name) if can_tell else (False,)


def attribute_of_each(env: Any, name: str) -> tuple[Any, ...] | None:
    """An attribute of each env inside a vector env, or None unless all have it. A method is called."""
    # Asking an AsyncVectorEnv for a missing attribute would end its processes.
    return env.unwrapped.get_attr(name) if all(which_have(env, name)) else None


def checked_reset(result: Any) -> tuple[Any, Any]:
    """Checks what `reset` returned. Gives the observation, and the info as a dict or a list of dicts."""
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | list | None):
        raise TypeError(
            f"The env's `reset` must return (observation, info), but gave a {type(result).__name__}. "
            "End it with `return observation, {}`."
        )
    observation, info = result
    return observation, dict(info) if isinstance(info, Mapping) else info or {}


def checked_step(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Checks what `step` returned. Gives its five values, with the info as a dict or a list of dicts."""
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise TypeError(
            f"The env's `step` must return (observation, reward, terminated, truncated, info), but gave {found}. "
            "Split the old `done` into `terminated`, for the task's own end, and `truncated`, for a time-out."
        )
    observation, reward, terminated, truncated, info = result
    if not isinstance(info, (dict, list)) and info is not None:
        if not isinstance(info, Mapping):
            raise TypeError(f"The env's `step` must return a dict as its info, but gave {info!r}. Return {{}}.")
        info = dict(info)
    return observation, reward, terminated, truncated, info or {}


def as_reward(reward: Any, *, must_be_finite: bool = True) -> float:
    """Checks that a reward is one number. One that must be finite must be so in float32."""
    if not isinstance(reward, (float, int)):
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise ValueError(f"The reward must be one number, got {reward!r}.")
        reward = array.item()
    if must_be_finite and not abs(reward) <= LARGEST_FLOAT:
        raise _not_finite(reward, 0)
    return float(reward)


def as_rewards(rewards: Any, count: int, *, must_be_finite: bool = True) -> np.ndarray:
    """`as_reward` for those of a vector env. Gives a new float64 array."""
    array = np.asarray(rewards)
    if array.size != count or array.dtype.kind not in "biuf":
        raise ValueError(f"The rewards must be one number for each of the {count} envs, got {rewards!r}.")
    array = array.astype(np.float64).ravel()
    if must_be_finite and not (good := np.abs(array) <= LARGEST_FLOAT).all():
        raise _not_finite(array[good.argmin()], int(good.argmin()))
    return array


def _not_finite(reward: float, row: int) -> RowError:
    fault = "float32 cannot hold it" if math.isfinite(reward) else "NaN or infinity cannot be learned from"
    return RowError(
        f"The reward is {reward}, and {fault}. Mend the env, or replace such rewards with "
        "gymnasium.wrappers.TransformReward.",
        row,
    )
