"""Hindsight replay (Andrychowicz et al., 2017): steps are drawn as if a goal that they led to had been the aim."""

import array
import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import numpy as np

from rlphase._settings import Settings, setting
from rlphase._types import Env
from rlphase.buffers._ring import Ring
from rlphase.envs._goals import REWARD, TERMINATED, BatchedFunction, GoalFunction, GoalLayout, goal_functions
from rlphase.spaces import Leaves

REAL_GOAL = -1
"""In place of the row of a new goal, for a step that keeps its own."""
_STRATEGIES = ("future", "final")


@dataclasses.dataclass(frozen=True)
class LeftOutFunction:
    """Stands in for a function that was given to a `Hindsight`, in an agent that was loaded without it."""

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            "This agent's Hindsight was given functions, and a checkpoint holds no code. To train it further, pass "
            "them again: rlphase.load(path, hindsight=rlphase.Hindsight(...))."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hindsight(Settings):
    """How a replay relabels goals, as the `hindsight` of a config.

    Each function takes `(achieved_goal, desired_goal, info)`, for one step or for a batch, and must not read `info`.
    """

    strategy: str = "future"
    """A step's new goal is one achieved later in its episode: "future" draws any, and "final" takes the last."""
    share: float = setting(0.8, at_least=0, at_most=1)
    """The chance that a drawn step gets a new goal."""
    compute_reward: GoalFunction | None = None
    """The reward for a pair of goals. By default, the env's method of this name."""
    compute_terminated: GoalFunction | None = None
    """Whether a pair of goals ends the episode. By default the env's method, or else inferred from recorded steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, got {self.strategy!r}.")
        for name, function in _given_functions(self).items():
            if not callable(function):
                raise TypeError(f"{name} must be a function of (achieved_goal, desired_goal, info), got {function!r}.")


def _given_functions(settings: Hindsight) -> dict[str, GoalFunction]:
    return {name: function for name in (REWARD, TERMINATED) if (function := getattr(settings, name)) is not None}


def without_code(settings: Hindsight) -> Hindsight:
    """The settings as plain data. An agent that has them can act, and asks for the functions before it learns."""
    left_out: dict[str, Any] = dict.fromkeys(_given_functions(settings), LeftOutFunction())
    return dataclasses.replace(settings, **left_out)


class Relabeler:
    """Draws new goals for the steps in a ring, and tells what those steps would have earned and ended under them.

    A goal is named by the row whose "achieved_goal" it is. Call `catch_up` before each draw.

    Attributes:
        best_rewards: the highest `compute_reward` of a recorded step that did not terminate, and of one that did. If
            the second is higher, the env ends on success, and any reward above the first is one.
    """

    def __init__(self, settings: Hindsight, layout: GoalLayout, ring: Ring) -> None:
        self._settings = settings
        self._layout = layout
        self._env: Env | None = None
        self._functions = _given_functions(settings)
        self._batched: dict[str, BatchedFunction] = {}
        self._warned: set[str] = set()
        self.start_over(ring)

    def start_over(self, ring: Ring, best_rewards: np.ndarray | None = None) -> None:
        """Takes a ring whose rows are all new to it."""
        self._ring = ring
        self._episodes = _Episodes(ring.capacity)
        self._seen = 0
        self.best_rewards = np.full(2, -np.inf) if best_rewards is None else np.array(best_rewards)

    def for_ring(self, ring: Ring) -> Self:
        """One with the same functions, for another ring."""
        twin = copy.copy(self)
        twin.start_over(ring)
        return twin

    def read_env(self, env: Env) -> None:
        """Takes from an env the functions that the settings leave open."""
        if env is not self._env:
            functions = goal_functions(env) | _given_functions(self._settings)
            _check_complete(functions)
            self._env = env
            self._functions = functions
            self._batched = {}

    def catch_up(self) -> None:
        """Notes the episodes of the rows that were written since the last call, and checks their steps."""
        ring = self._ring
        oldest = max(0, ring.written - ring.capacity)
        positions = np.arange(max(self._seen, oldest), ring.written)
        rows = positions % ring.capacity
        previous = ring.previous[rows]
        # A link to a row that has since been overwritten seems to lead to before the oldest.
        distances = (rows - previous) % ring.capacity
        continues = ~ring.starts_episode(rows) & (distances > 0) & (positions - distances >= oldest)
        if not self._batched:
            self._try_functions(np.flatnonzero(ring.acted[: ring.written]))
        self._review(previous[continues])
        self._episodes.add(rows, previous, continues)
        self._seen = ring.written

    def draw_goals(self, rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """For the step from each row, a goal that it or a later step of its episode achieved; or `REAL_GOAL`."""
        chosen = generator.random(len(rows)) < self._settings.share
        count = np.count_nonzero(chosen)
        fractions = generator.random(count) if self._settings.strategy == "future" else np.zeros(count)
        goals = np.full(len(rows), REAL_GOAL)
        goals[chosen] = self._episodes.later_rows(rows[chosen], fractions)
        return goals

    def outcomes(self, rows: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and the terminations `[n, B]` of the steps from rows `[n, B]`, under goals `[B]`."""
        ring = self._ring
        rewards = ring.rewards[rows]
        terminated = ring.terminated[rows]
        relabeled = (goals != REAL_GOAL) & ring.acted[rows]
        steps = rows[relabeled]
        achieved = self._achieved(ring.next[steps])
        desired = self._as_desired(goals[relabeled.nonzero()[1]])
        new_rewards = self._batched[REWARD](achieved, desired)
        crashed, penalties = self._crashes(steps)
        rewards[relabeled] = new_rewards + penalties
        terminated[relabeled] = self._ends(achieved, desired, new_rewards) | crashed
        return rewards, terminated

    def frames(self, rows: np.ndarray, goals: np.ndarray) -> list[np.ndarray]:
        """`Ring.frames` with the new goals in every frame, except the padding from before an episode."""
        leaves = self._ring.frames(rows)
        has_new_goal = self._ring.stacks(rows) != self._ring.capacity  # That row holds the padding.
        has_new_goal[goals == REAL_GOAL] = False
        relabeled = has_new_goal.nonzero()
        for index, values in zip(self._layout.desired, self._as_desired(goals[relabeled[0]])):
            leaves[index][relabeled] = values
        return leaves

    def _achieved(self, rows: np.ndarray) -> Leaves:
        return [self._ring.observations[index].take(rows, axis=0) for index in self._layout.achieved]

    def _as_desired(self, goals: np.ndarray) -> Leaves:
        dtypes = [self._ring.observations[index].dtype for index in self._layout.desired]
        return [leaf.astype(dtype, copy=False) for leaf, dtype in zip(self._achieved(goals), dtypes)]

    def _real_goals(self, steps: np.ndarray) -> tuple[Leaves, Leaves]:
        """The achieved and the desired goal that the steps from some rows returned."""
        rows = self._ring.next[steps]
        return self._achieved(rows), [self._ring.observations[index][rows] for index in self._layout.desired]

    def _ends(self, achieved: Leaves, desired: Leaves, rewards: np.ndarray) -> np.ndarray:
        """Whether each pair of goals ends an episode. `rewards` are those of the pairs."""
        if TERMINATED in self._batched:
            return self._batched[TERMINATED](achieved, desired) != 0
        going_on, ending = self.best_rewards
        return (rewards > going_on) & (ending > going_on)

    def _crashes(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each recorded step terminated for a reason other than its goal, and what `step` added for that.

        Both hold under any goal. Where steps cost something, an ending without its penalty would be worth seeking.
        """
        crashed = self._ring.terminated[steps]
        penalties = np.zeros(len(steps))
        if (endings := np.flatnonzero(crashed)).size:
            real = self._real_goals(steps[endings])
            rewards = self._batched[REWARD](*real)
            crashed[endings] = ~self._ends(*real, rewards)
            penalties[endings] = np.where(crashed[endings], self._ring.rewards[steps[endings]] - rewards, 0)
        return crashed, penalties

    def _try_functions(self, steps: np.ndarray) -> None:
        _check_complete(self._functions)
        goals = self._real_goals(steps)
        batched = {}
        for name, function in self._functions.items():
            try:
                batched[name] = BatchedFunction(name, function, self._layout, *goals)
            except NotImplementedError:  # A base class such as gymnasium-robotics' GoalEnv declares both.
                if name == REWARD:
                    raise
        self._batched = batched

    def _review(self, steps: np.ndarray) -> None:
        """Holds the functions against recorded steps, and brings `best_rewards` up to date."""
        achieved, desired = self._real_goals(steps)
        rewards = self._batched[REWARD](achieved, desired)
        paid = self._ring.rewards[steps]
        terminated = self._ring.terminated[steps]
        best = [rewards[~terminated].max(initial=-np.inf), rewards[terminated].max(initial=-np.inf)]
        self.best_rewards = np.maximum(self.best_rewards, best)

        differs = np.abs(rewards - paid) > 1e-4 * (1 + np.abs(paid))
        if differs.any():
            self._warn(REWARD, f"{rewards[differs][0]:.6g}", f"{paid[differs][0]:.6g}")
        if TERMINATED not in self._batched:
            return
        ends = self._ends(achieved, desired, rewards)
        if (ends & ~terminated).any():
            self._warn(TERMINATED, "True", "False")
        # An ending that it misses may be a crash, unless it came right at the goal, where no step has ever gone on.
        missed = terminated & ~ends & (rewards > self.best_rewards[0])
        if missed.any() and (rewards >= self._batched[REWARD](desired, desired))[missed].any():
            self._warn(TERMINATED, "False", "True")

    def _warn(self, name: str, computed: str, recorded: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(
                f"{name} gives {computed} for a recorded step where the env's `step` gave {recorded}. Steps with a new "
                f"goal follow {name}, and the others follow `step`. If a wrapper or the function is at fault, pass "
                f"rlphase.Hindsight({name}=...).",
                stacklevel=2,
            )


def _check_complete(functions: Mapping[str, GoalFunction]) -> None:
    for function in functions.values():
        if isinstance(function, LeftOutFunction):
            function()
    if REWARD not in functions:
        raise ValueError(
            "Hindsight needs compute_reward(achieved_goal, desired_goal, info). Define it on the env, or pass "
            "hindsight=rlphase.Hindsight(compute_reward=...). Ray actors, `observe` and `train_offline` show the "
            "agent no env, so they need the latter."
        )


@dataclasses.dataclass(eq=False, slots=True)
class _Episode:
    rows: "array.array[int]"
    """Its newest rows in order, among them all that are still in the ring."""
    length: int = 0


class _Episodes:
    """The episode of each row of a ring, which finds a later row without following the links to it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._episodes = np.empty(capacity, object)
        self._counts = np.zeros(capacity, np.int64)
        """For each row, the length of its episode up to and including it."""

    def add(self, rows: np.ndarray, previous: np.ndarray, continues: np.ndarray) -> None:
        """Takes new rows, oldest first. Each that `continues` joins the episode of its `previous` row."""
        for row, before, joins in zip(rows.tolist(), previous.tolist(), continues.tolist()):
            episode = self._episodes[before] if joins else _Episode(array.array("q"))
            episode.rows.append(row)
            episode.length += 1
            if len(episode.rows) > 2 * self._capacity:
                del episode.rows[: self._capacity]
            self._episodes[row] = episode
            self._counts[row] = episode.length

    def later_rows(self, rows: np.ndarray, fractions: np.ndarray) -> list[int]:
        """For each row, a later one of its episode: the last for a fraction of 0, and the next for one just below 1."""
        return [
            episode.rows[-1 - int(fraction * (episode.length - count))]
            for episode, count, fraction in zip(self._episodes[rows], self._counts[rows].tolist(), fractions.tolist())
        ]
