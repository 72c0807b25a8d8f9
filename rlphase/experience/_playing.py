"""Playing whole episodes with anything that acts."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym

from rlphase._checks import check_count
from rlphase.experience._envs import check_env, mark_used, step_limit
from rlphase.experience._transitions import as_reward
from rlphase.spaces import MASK

LONGEST_UNLIMITED_EPISODE = 100_000


class Played(NamedTuple):
    observations: list[Any]
    actions: list[Any]
    rewards: list[float]
    terminated: bool


def check_single_env(agent: Any, env: Any, name: str = "env") -> None:
    check_env(env, getattr(agent, "observation_space", None), getattr(agent, "action_space", None), name)
    if isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            f"{name} must be a single env: the first episodes that a vector env ends are its short ones. "
            "Pass gymnasium.make(...)."
        )


def play(
    agent: Any,
    env: Any,
    episodes: int,
    seed: int | None,
    *,
    explore: bool = False,
    max_steps: int | None = None,
    keep: bool = False,
) -> Iterator[Played]:
    """Plays with an object that has `act`, or a function of the observation. `keep` records all that happens."""
    check_single_env(agent, env)
    check_count("episodes", episodes)
    if max_steps is not None:
        check_count("max_episode_steps", max_steps)
    if not hasattr(agent, "act") and not callable(agent):
        raise TypeError(f"Expected an agent with `act`, or a function from observation to action; got {agent!r}.")
    accepted = inspect.signature(agent.act).parameters if hasattr(agent, "act") else {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())

    def act(observation: Any, state: Any, info: dict) -> tuple[Any, Any]:
        if not hasattr(agent, "act"):
            return agent(observation), None
        options = {"explore": explore, MASK: info.get(MASK)}
        given = {
            name: value for name, value in options.items() if value is not None and (takes_any or name in accepted)
        }
        return agent.act(observation, state, **given)

    mark_used(env)
    unlimited = max_steps is None and step_limit(env) is None
    for episode in range(episodes):
        observation, info = env.reset(seed=seed if episode == 0 else None)
        observations, actions, rewards, _ = Played([copy.deepcopy(observation)] if keep else [], [], [], False)
        state, terminated, truncated = None, False, False
        while not (terminated or truncated or len(rewards) == max_steps):
            if unlimited and len(rewards) == LONGEST_UNLIMITED_EPISODE:
                raise RuntimeError(
                    f"An episode has not ended in {len(rewards):,} steps, and the env states no step limit. "
                    "Wrap it in gymnasium.wrappers.TimeLimit, or give `evaluate` a max_episode_steps."
                )
            action, state = act(observation, state, info)
            observation, reward, terminated, truncated, info = env.step(action)
            rewards.append(as_reward(reward))
            if keep:
                observations.append(copy.deepcopy(observation))
                actions.append(copy.deepcopy(action))
        yield Played(observations, actions, rewards, bool(terminated))
