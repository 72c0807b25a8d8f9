"""Asks anything that acts for the actions of several envs: an agent, another object with `act`, or a function."""

import abc
import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlphase._types import Env, Nest, Space
from rlphase.acting._actor import Actor, Situation
from rlphase.envs._batched import ArrayCodec, Observed
from rlphase.spaces import MASK


class Prompt(NamedTuple):
    """What one action is needed for, as the env gave it."""

    observation: Nest
    mask: Any
    """None unless the env gives a mask beside the observation."""


class Controller(abc.ABC):
    """Chooses actions in several episodes at once, and keeps the state of each under the caller's key for it.

    Attributes:
        uses_masks: whether a prompt's mask reaches the code that acts.
    """

    uses_masks = True

    def __init__(self) -> None:
        self._states: dict[Hashable, Any] = {}

    @abc.abstractmethod
    def act(self, prompts: Mapping[Any, Prompt]) -> dict[Any, Nest]:
        """A member of the action space for each prompt, under the same key."""

    def meet(self, env: Env) -> None:  # noqa: B027 - most controllers have nothing to check.
        """Is told which env the next prompts come from."""

    def forget(self, key: Hashable) -> None:
        """Ends an episode, so that the next prompt under its key starts from the initial state."""
        self._states.pop(key, None)


def controller_for(agent: Any, action_space: Space, *, explore: bool = False, batch_size: int = 1) -> Controller:
    """The controller for anything that acts.

    Args:
        action_space: the env's.
        batch_size: the most prompts to expect at once. More cost an agent a new trace of its policy.
    """
    act = getattr(agent, "act", None)
    if act is None and not callable(agent):
        raise TypeError(f"Expected an agent with `act`, or a function from observation to action; got {agent!r}.")
    if _is_stock_act(act):
        return _InOneCall(act.__self__, action_space, explore=explore, batch_size=batch_size)  # type: ignore[union-attr]
    return _OneByOne(agent, explore=explore)


def _is_stock_act(act: Any) -> bool:
    """Whether a method is `Agent.act` itself, which only calls the actor. An override or a decorator may do more."""
    if not inspect.ismethod(act) or not isinstance(getattr(act.__self__, "actor", None), Actor):
        return False
    # A decorator copies `__module__` from the function that it wraps, but keeps the globals of its own module.
    modules = act.__module__, getattr(act.__func__, "__globals__", {}).get("__name__", "")
    return all(module.startswith("rlphase.") for module in modules)


class _InOneCall(Controller):
    """Runs an agent's policy once for all prompts. The batch is padded to one size, since each size is traced anew."""

    def __init__(self, agent: Any, action_space: Space, *, explore: bool, batch_size: int) -> None:
        super().__init__()
        self._agent = agent
        self._explore = explore
        self._batch_size = batch_size
        self._actor: Actor = agent.actor
        self._codec = ArrayCodec(self._actor.preprocessor.observations, self._actor.preprocessor.actions, action_space)
        self._initial_state = self._actor.flat_state(None, 1)

    def meet(self, env: Env) -> None:
        self._actor.preprocessor.watch.check_env(env, "the evaluation's env")

    def act(self, prompts: Mapping[Any, Prompt]) -> dict[Any, Nest]:
        seen = [self._codec.read_one(*prompt) for prompt in prompts.values()]
        states = [self._states.get(key, self._initial_state) for key in prompts]
        self._batch_size = max(self._batch_size, len(prompts))
        padding = self._batch_size - len(prompts)
        batch = self._codec.playable(Observed.join(seen + seen[:1] * padding), None)
        self._actor.preprocessor.watch.look_at(batch.leaves)
        state = [np.concatenate(rows) for rows in zip(*states, *states[:1] * padding)]

        generator = self._agent.registry.randomness.acting if self._explore else None
        actions, state = self._actor.select_actions(Situation(batch, state), generator, self._agent.steps)
        for row, key in enumerate(prompts):
            self._states[key] = [leaf[row : row + 1] for leaf in state]
        return {key: self._codec.action(actions[row : row + 1]) for row, key in enumerate(prompts)}


class _OneByOne(Controller):
    """Calls `act(observation, state)` or a function for each prompt, with the options that it has parameters for.

    It passes and keeps copies, so that the code that acts and the env never hold the same array.
    """

    def __init__(self, agent: Any, *, explore: bool) -> None:
        super().__init__()
        self._has_state = hasattr(agent, "act")
        self._function = agent.act if self._has_state else agent
        parameters = _parameters(self._function)
        takes_any = self._has_state and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.uses_masks = takes_any or MASK in parameters
        self._options = {"explore": explore} if self._has_state and (takes_any or "explore" in parameters) else {}

    def act(self, prompts: Mapping[Any, Prompt]) -> dict[Any, Nest]:
        return {key: copy.deepcopy(self._act(key, *copy.deepcopy(prompt))) for key, prompt in prompts.items()}

    def _act(self, key: Hashable, observation: Nest, mask: Any) -> Nest:
        options = self._options | {MASK: mask} if self.uses_masks and mask is not None else self._options
        if not self._has_state:
            return self._function(observation, **options)
        action, self._states[key] = self._function(observation, self._states.get(key), **options)
        return action


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return {}
