"""Goal envs: where the goals lie in an observation, and the two functions that judge them."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeAlias

import gymnasium as gym
import numpy as np

from rlphase._types import Env, Nest
from rlphase.envs._checks import attribute
from rlphase.spaces import Leaves, Observations, describe
from rlphase.spaces._members import Structure

GoalFunction: TypeAlias = Callable[[Any, Any, Any], Any]
"""Takes an achieved goal, a desired goal and `info`."""

REWARD = "compute_reward"
TERMINATED = "compute_terminated"

_TRIAL_STEPS = 32


class GoalLayout:
    """Which leaves of an observation hold its two goals. It refuses a space that has none.

    Attributes:
        achieved: the indices of the leaves of "achieved_goal".
        desired: those of "desired_goal", in the same order.
    """

    def __init__(self, observations: Observations) -> None:
        leaves = observations.leaves
        self.achieved = [index for index, leaf in enumerate(leaves) if leaf.path[:1] == ("achieved_goal",)]
        self.desired = [index for index, leaf in enumerate(leaves) if leaf.path[:1] == ("desired_goal",)]

        def form(indices: list[int]) -> list[Any]:
            return [(leaves[index].path[1:], leaves[index].space.shape) for index in indices]

        if not self.desired or form(self.achieved) != form(self.desired):
            raise ValueError(
                "Hindsight needs observations with two goals of the same shape, as in "
                'spaces.Dict({"observation": ..., "achieved_goal": goal_space, "desired_goal": goal_space}); '
                f"got {describe(observations.space)}. Give the env that form, and do not flatten it."
            )
        self._goal = Structure(observations.space["desired_goal"], "goal")

    def nest(self, leaves: Leaves) -> Nest:
        """A batch of goals as the env's functions take it."""
        return self._goal.nest(leaves)

    def unstack(self, leaves: Leaves) -> Iterable[Nest]:
        """The single goals of a batch."""
        is_one_array = not self._goal.leaves[0].path
        return leaves[0] if is_one_array else map(self._goal.nest, zip(*leaves))


def goal_functions(env: Env) -> dict[str, GoalFunction]:
    """By name, those of the two functions that an env has under its wrappers. For a vector env, its first env's."""
    base: Any = env.unwrapped
    if isinstance(base, gym.vector.AsyncVectorEnv):
        # A call in its processes would run in all of them, and an error there would end them.
        with contextlib.closing(base.env_fns[0]()) as local:
            return goal_functions(local)
    if isinstance(base, gym.vector.SyncVectorEnv):
        return goal_functions(base.envs[0])
    return {name: function for name in (REWARD, TERMINATED) if callable(function := attribute(env, name))}


class BatchedFunction:
    """A goal function that gives one number for each of `[N, ...]` pairs of goals, whether or not it takes batches.

    Args:
        name: what errors call it.
        achieved: recorded goals, on which it is tried.
        desired: the goals that were asked for there.
    """

    def __init__(
        self, name: str, function: GoalFunction, layout: GoalLayout, achieved: Leaves, desired: Leaves
    ) -> None:
        self._name = name
        self._function = function
        self._layout = layout
        self._info = _NoInfo(name)
        # Recorded steps may all be failures, for which one answer would do. So each also gets its own goal.
        rows = np.arange(_TRIAL_STEPS) % len(achieved[0])
        achieved = [leaf[rows] for leaf in achieved]
        desired = [np.concatenate([real[rows], own]).astype(real.dtype) for real, own in zip(desired, achieved)]
        self._takes_batches = self._is_right_in_batches([np.concatenate([leaf, leaf]) for leaf in achieved], desired)

    def __call__(self, achieved: Leaves, desired: Leaves) -> np.ndarray:
        if not len(achieved[0]):
            return np.zeros(0)
        return self._at_once(achieved, desired) if self._takes_batches else self._one_by_one(achieved, desired)

    def _is_right_in_batches(self, achieved: Leaves, desired: Leaves) -> bool:
        try:
            expected = self._one_by_one(achieved, desired)
        except Exception as error:  # It may take nothing but batches.
            if isinstance(error, _ReadsInfo) or self._tried_at_once(achieved, desired) is None:
                raise
            return True
        found = self._tried_at_once(achieved, desired)
        return found is not None and np.allclose(found, expected)

    def _tried_at_once(self, achieved: Leaves, desired: Leaves) -> np.ndarray | None:
        with contextlib.suppress(Exception):  # Code that was written for one goal may raise anything.
            return self._at_once(achieved, desired)
        return None

    def _at_once(self, achieved: Leaves, desired: Leaves) -> np.ndarray:
        batches = [self._layout.nest(_copies(each)) for each in (achieved, desired)]
        return self._numbers(self._function(batches[0], batches[1], self._info), len(achieved[0]))

    def _one_by_one(self, achieved: Leaves, desired: Leaves) -> np.ndarray:
        pairs = zip(self._layout.unstack(_copies(achieved)), self._layout.unstack(_copies(desired)))
        return self._numbers([self._function(one, other, self._info) for one, other in pairs], len(achieved[0]))

    def _numbers(self, answers: Any, count: int) -> np.ndarray:
        numbers = np.asarray(answers).ravel()
        if numbers.size != count or numbers.dtype.kind not in "biuf" or not np.isfinite(numbers).all():
            raise ValueError(
                f"{self._name} must give one finite number or bool for each pair of goals, but for "
                f"{count} pairs it gave {numbers!r:.200}. Pass rlphase.Hindsight({self._name}=...)."
            )
        return numbers.astype(np.float64)


def _copies(leaves: Leaves) -> Leaves:
    """A goal function may compute in place."""
    return [leaf.copy() for leaf in leaves]


class _ReadsInfo(ValueError):
    """A goal function depends on something that a replay does not keep."""


class _NoInfo(dict[str, Any]):
    """The `info` that a goal function gets. With an empty dict, `info.get` would give a wrong result in silence."""

    def __init__(self, reader: str) -> None:
        self._reader = reader

    def _refuse(self, *arguments: Any) -> NoReturn:
        what = f"info[{arguments[0]!r}]" if arguments else "info"
        raise _ReadsInfo(
            f"{self._reader} reads {what}, but a replay keeps no info. Put that value into the achieved goal, or pass "
            f"rlphase.Hindsight({self._reader}=...) with a function of the two goals alone."
        )

    __getitem__ = __contains__ = __iter__ = __len__ = get = pop = keys = values = items = copy = _refuse
