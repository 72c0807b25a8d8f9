"""The buffer of an off-policy agent."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from rlphase._defaults import UnlessImages
from rlphase._settings import Settings, setting
from rlphase._storage import _format
from rlphase._storage._schema import check_rows, check_same, check_schema
from rlphase._types import Env
from rlphase.buffers._buffer import OTHER_BUFFER, Buffer, RewardFunction, Sample, example_transitions
from rlphase.buffers._hindsight import Hindsight, Relabeler
from rlphase.buffers._minibatch import Arrays, Minibatch, Unpack
from rlphase.buffers._replay_scale import ReplayScale
from rlphase.buffers._ring import ONE_STEP, Ring, resized
from rlphase.buffers._sequences import UnpackWindows, Windows
from rlphase.buffers._stack_warning import StackWatch
from rlphase.envs._goals import GoalLayout
from rlphase.envs._transitions import Transitions
from rlphase.inputs._spec import Spec
from rlphase.schedules import Linear, Rate, value_at

_MOST_BYTES_PER_SAMPLE = 2**25
_ZERO = np.zeros(1, np.float32)
_is_never_filled = contextvars.ContextVar("is_never_filled", default=False)


@contextlib.contextmanager
def never_filled() -> Iterator[None]:
    """Replays that are made in this block take no memory. An agent that only acts may run on a small machine."""
    token = _is_never_filled.set(True)
    try:
        yield
    finally:
        _is_never_filled.reset(token)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaySettings(Settings):
    """The settings of a `ReplayBuffer`."""

    discount: float = setting(0.99, at_least=0, at_most=1)
    """The weight of the next step's value."""
    batch_size: int = setting(256, at_least=1)
    """Transitions per update. For a network with state, it is rounded up to whole sequences."""
    replay_capacity: int = setting(1_000_000, at_least=1, for_images=100_000)
    """Observations kept, each once and in its own dtype. The final one of an episode takes a place too."""
    warmup_steps: int = setting(1000, at_least=0)
    """Env steps before the first update. With continuous actions, the agent acts at random until then."""
    train_every: int = setting(1, at_least=1)
    """Env steps, summed over all envs, after which `updates_per_train` updates fall due."""
    updates_per_train: int = setting(1, at_least=1)
    """Updates for every `train_every` steps."""
    n_step: int = setting(1, at_least=1)
    """Rewards summed before bootstrapping. With `hindsight`, DQN's default gives way to 1."""
    n_step_recent: int | None = setting(None, at_least=1)
    """Only so many of the newest steps sum `n_step` rewards, and older ones take one. None is no limit."""
    normalize_rewards: bool = False
    """Divide rewards by the running standard deviation of the discounted return, when they are drawn."""
    prioritized: bool = False
    """Replay transitions in proportion to their errors (Schaul et al., 2016)."""
    priority_alpha: float = setting(0.6, at_least=0, at_most=1)
    """The exponent of the errors."""
    priority_beta: Rate = setting(Linear(0.4, 1.0, 100_000), at_least=0, at_most=1)
    """The exponent of the importance weights, whose largest in a batch is 1."""
    sequence_length: int = setting(8, at_least=1)
    """For a network with state: consecutive steps that are learned from together."""
    burn_in: int = setting(4, at_least=0)
    """For a network with state: steps before those, which only bring the stored state up to date."""
    hindsight: bool | Hindsight = False
    """For a goal env, draw most steps with a goal that their episode achieved: True, or a `rlphase.Hindsight`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.hindsight, bool | Hindsight):
            raise TypeError(f"hindsight must be True, False or a rlphase.Hindsight(...), got {self.hindsight!r}.")
        # The later actions of a return were chosen for the real goal, so under a new one a long return is too low.
        if self.hindsight and isinstance(self.n_step, UnlessImages):  # It is an agent's default, and not the user's.
            object.__setattr__(self, "n_step", 1)


class _Returns(NamedTuple):
    """What follows each of some rows, over up to `n_step` steps."""

    rewards: np.ndarray
    discounts: np.ndarray
    terminated: np.ndarray
    last: np.ndarray
    """The row to bootstrap from."""
    steps: Any = 1
    """How many steps lead there."""


class ReplayBuffer(Buffer):
    """Keeps the newest transitions, and draws a `Minibatch` of them for each update.

    Args:
        spec: the agent's `spec`.
        config: a `ReplayConfig`. Without one, the capacity is 100,000, a batch has 64 steps and `priority_beta` is 1.
        capacity: in place of the config's `replay_capacity`.
        cut_returns: end an n-step return before an action that exploration drew at random.
        noise_shape: the shape of `Minibatch.noise` for one transition.
        value_limit: with `normalize_rewards`, divide rewards by more where values would grow beyond this size.
        settings: any others of the config's settings, in its place. A `priority_alpha` turns priorities on.

    Attributes:
        reward_scale: what rewards are divided by, or None without `normalize_rewards`.
    """

    on_policy = False

    def __init__(
        self,
        spec: Spec,
        config: ReplaySettings | None = None,
        *,
        capacity: int | None = None,
        cut_returns: bool = False,
        noise_shape: tuple[int, ...] | None = None,
        value_limit: float | None = None,
        **settings: Any,
    ) -> None:
        if capacity is not None:
            settings["replay_capacity"] = capacity
        if (alpha := settings.pop("priority_alpha", None)) is not None:
            settings = {"prioritized": True, "priority_alpha": alpha} | settings
        config = config or ReplaySettings(replay_capacity=100_000, batch_size=64, priority_beta=1.0)
        self._config = config = dataclasses.replace(config, **settings)
        self.discount = config.discount
        if value_limit is not None and config.normalize_rewards and config.discount == 1:
            raise ValueError("With a discount of 1, no scale of the rewards keeps values within a limit. Lower it.")
        self.reward_scale = ReplayScale(config.discount, value_limit) if config.normalize_rewards else None
        self._spec = spec
        self._cut_returns = cut_returns
        self._noise_shape = noise_shape
        self._powers = np.float32(config.discount) ** np.arange(config.n_step + 1, dtype=np.float32)
        self._recurrent = spec.state_leaves > 0
        self._unpack = UnpackWindows(spec) if self._recurrent else Unpack(Minibatch, spec)
        self._examples = math.ceil(config.batch_size / (config.sequence_length if self._recurrent else 1))
        self._window = config.burn_in + config.sequence_length + config.n_step if self._recurrent else ONE_STEP
        self._ring = self._new_ring(self._least_capacity() if _is_never_filled.get() else config.replay_capacity)
        self._relabeler = self._new_relabeler(config.hindsight) if config.hindsight else None
        self._stack_watch = StackWatch(spec.preprocessor, config.replay_capacity)
        self._offline = False
        self._due = 0
        self.expect_envs(1)

    def _least_capacity(self) -> int:
        return self._window + self._spec.preprocessor.frame_stack + 1

    def _new_ring(self, capacity: int) -> Ring:
        alpha = self._config.priority_alpha if self._config.prioritized else None
        return Ring(self._spec, capacity, self._window, alpha)

    def _new_relabeler(self, hindsight: bool | Hindsight) -> Relabeler:
        preprocessor = self._spec.preprocessor
        layout = GoalLayout(preprocessor.observations)
        if self._recurrent:
            raise ValueError(
                "Hindsight cannot train a network with state: the states in the replay were computed under the real "
                "goal, and would be wrong under a new one. Use frame_stack for memory, or leave hindsight off."
            )
        # Networks get achieved goals as desired ones, which the statistics of the real desired goals may not cover.
        for pair in zip(layout.achieved, layout.desired):
            preprocessor.normalizer.pool(*pair)
        return Relabeler(hindsight if isinstance(hindsight, Hindsight) else Hindsight(), layout, self._ring)

    def empty_copy(self, capacity: int, *, offline: bool = False) -> Self:
        """An empty replay with the same settings and `reward_scale`. With `offline`, its batches say that they are."""
        twin = copy.copy(self)
        ring = self._new_ring(capacity)
        relabeler = self._relabeler and self._relabeler.for_ring(ring)
        vars(twin).update(_ring=ring, _relabeler=relabeler, _offline=offline, _due=0)
        return twin

    def read_env(self, env: Env) -> None:
        if self._relabeler is not None:
            self._relabeler.read_env(env)

    def expect_envs(self, count: int) -> None:
        """Sizes a sample: the most updates that one step of the envs can make due, within a bound on their memory."""
        self._ring.check_room_for(count)
        preprocessor = self._spec.preprocessor
        observation_bytes = sum(leaf.nbytes for leaf in preprocessor.padding) * preprocessor.frame_stack
        fitting = _MOST_BYTES_PER_SAMPLE // (observation_bytes * self._window * self._examples)
        most_due = self._config.updates_per_train * math.ceil(count / self._config.train_every)
        # With priorities, each draw follows what the update before it left.
        self._batches_per_sample = 1 if self._config.prioritized else int(max(1, min(most_due, fitting)))

    def add(self, transitions: Transitions) -> None:
        period = self._config.train_every
        start = max(self._ring.added, self._config.warmup_steps)
        self._ring.add(transitions)
        if self._ring.added > start and self._ring.ready:
            self._due += (self._ring.added // period - start // period) * self._config.updates_per_train
        if self.reward_scale is not None:
            self.reward_scale.add(transitions)
        self._stack_watch.look_at(transitions)

    @property
    def updates_due(self) -> int:
        return self._due if self._ring.ready else 0

    @property
    def steps_until_due(self) -> int:
        period = self._config.train_every
        start = max(self._ring.added, self._config.warmup_steps)
        return (start // period + 1) * period - self._ring.added

    @property
    def warming_up(self) -> bool:
        return self._ring.added <= self._config.warmup_steps

    def why_no_update(self) -> str:
        return (
            f"the replay has had {self._ring.added:,} steps, and needs {self.steps_until_due:,} more: "
            f"warmup_steps is {self._config.warmup_steps:,}, and train_every is {self._config.train_every:,}"
        )

    @property
    def termination_rate(self) -> float:
        return self._ring.termination_rate

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        beta = value_at(self._config.priority_beta, steps) if self._config.prioritized else 0.0
        rows, weights = self._ring.draw(generator, self._batches_per_sample * self._examples, beta)
        if self._relabeler is not None:
            arrays = self._relabeled_steps(self._relabeler, rows, generator, rewards)
        else:
            arrays = self._sequences(rows, rewards) if self._recurrent else self._single_steps(rows, rewards)
        if self.reward_scale is not None:
            scale = self.reward_scale.for_draw(self._ring, generator, rewards)
            if self._relabeler is not None:  # New goals may pay what no recorded step ever did.
                scale.make_room_for(arrays.rewards, arrays.discounts)
            arrays = arrays._replace(rewards=scale.scaled(arrays.rewards))
        if self._noise_shape is not None:
            noise = generator.standard_normal((*arrays.rewards.shape, *self._noise_shape), np.float32)
            arrays = arrays._replace(noise=noise)
        used = min(self._due, self._batches_per_sample)
        self._due -= used
        if weights is None:
            return Sample(arrays, self._unpack, batches=self._batches_per_sample, used=used, offline=self._offline)
        prioritize = functools.partial(self._ring.prioritize, rows)
        return Sample(arrays._replace(weights=weights), self._unpack, prioritize=prioritize, offline=self._offline)

    def example(self) -> Sample:
        replay = self.empty_copy(self._least_capacity())
        vars(replay).update(reward_scale=None, _relabeler=None)  # Neither may see made-up steps.
        replay.add(example_transitions(self._spec, self._window))
        return replay.sample(np.random.default_rng(0), 0)

    def _single_steps(self, rows: np.ndarray, rewards: RewardFunction | None) -> Arrays:
        ring = self._ring
        if self._config.n_step == 1 and rewards is None:  # The same, in a fifth of the NumPy calls.
            terminated = ring.terminated[rows]
            discounts = np.where(terminated, _ZERO, self._powers[1:])
            returns = _Returns(ring.rewards[rows], discounts, terminated, ring.next[rows])
        else:
            returns = self._returns(rows, rewards)
        return self._arrays(ring.frames(rows), rows, returns, ring.frames(returns.last))

    def _relabeled_steps(
        self, relabeler: Relabeler, rows: np.ndarray, generator: np.random.Generator, rewards: RewardFunction | None
    ) -> Arrays:
        if rewards is not None:
            raise ValueError(
                "GAIL and AIRL learn rewards for the real goals, which say nothing of the new goals of hindsight. "
                "Build their learner without hindsight."
            )
        relabeler.catch_up()
        goals = relabeler.draw_goals(rows, generator)
        path = self._path(rows)
        earned, ended = relabeler.outcomes(path[:-1], goals)
        for step in range(1, self._config.n_step):  # A return stops where its new goal ends the episode.
            path[step + 1 :] = np.where(ended[step - 1], path[step], path[step + 1 :])
        returns = self._sum_along(path, earned, ended)
        arrays = self._arrays(relabeler.frames(rows, goals), rows, returns, relabeler.frames(returns.last, goals))
        if (masks := arrays.next_masks) is not None:  # An env may allow no action after a success that now is none.
            masks[~masks.any(axis=1) & ~returns.terminated] = True
        return arrays

    def _sequences(self, starts: np.ndarray, rewards: RewardFunction | None) -> Arrays:
        """A window from each of `starts`. Windows run on across the ends of episodes, so none is ever padded."""
        ring = self._ring
        columns = [starts]
        for _ in range(self._window - 1):
            columns.append(ring.next[columns[-1]])
        window = np.stack(columns, axis=1)
        learned = self._config.burn_in + np.arange(self._config.sequence_length)
        rows = window[:, learned]
        returns = _Returns(*(np.reshape(each, rows.shape) for each in self._returns(rows.ravel(), rewards)))
        windows = Windows(
            resets=ring.starts_episode(window),
            acted=ring.acted[rows],
            bootstrap=(learned + returns.steps).astype(np.int32),
            burn_in=np.zeros((len(starts), self._config.burn_in), bool),
            states=[column[starts] for column in ring.states],
        )
        return self._arrays(ring.frames(window), rows, returns, [])._replace(windows=windows)

    def _arrays(self, observations: list[Any], rows: np.ndarray, returns: _Returns, following: list[Any]) -> Arrays:
        masks = self._ring.masks
        return Arrays(
            observations=observations,
            actions=self._ring.actions[rows],
            rewards=returns.rewards,
            discounts=returns.discounts,
            terminated=returns.terminated,
            next_observations=following,
            masks=None if masks is None else masks[rows],
            next_masks=None if masks is None else masks[returns.last],
        )

    def _returns(self, rows: np.ndarray, rewards: RewardFunction | None) -> _Returns:
        """The n-step returns, of the recorded rewards or of those that a function gives."""
        ring = self._ring
        path = self._path(rows)
        visited = path[:-1]
        if rewards is None:
            earned = ring.rewards[visited]
        else:
            earned = rewards(ring.transitions(visited.ravel())).reshape(visited.shape)
        return self._sum_along(path, earned, ring.terminated[visited])

    def _path(self, rows: np.ndarray) -> np.ndarray:
        """`path[k]` is the row k steps on. It stays at the end of an episode, at an env's newest row, and at a cut."""
        ring = self._ring
        path = np.empty((self._config.n_step + 1, len(rows)), np.int64)
        path[0] = rows
        is_recent = self._is_recent(rows)
        for step in range(self._config.n_step):
            here = path[step]
            goes_on = ring.acted[here]
            if step and self._cut_returns:
                goes_on &= ~ring.random[here]
            if step and is_recent is not None:
                goes_on &= is_recent
            path[step + 1] = np.where(goes_on, ring.next[here], here)
        return path

    def _is_recent(self, rows: np.ndarray) -> np.ndarray | None:
        """Which rows are among the `n_step_recent`, or None if all count. The order of logs says nothing of age."""
        if self._config.n_step_recent is None or self._offline:
            return None
        return self._ring.ages(rows) < self._config.n_step_recent

    def _sum_along(self, path: np.ndarray, earned: np.ndarray, ended: np.ndarray) -> _Returns:
        """The returns of a path, from the reward and the termination `[n_step, B]` of the step from each row."""
        moved = path[:-1] != path[1:]
        steps = moved.sum(axis=0)
        terminated = (ended & moved).any(axis=0)
        return _Returns(
            rewards=(self._powers[:-1, None] * np.where(moved, earned, np.float32(0))).sum(axis=0),
            discounts=self._powers[steps] * ~terminated,
            terminated=terminated,
            last=path[-1],
            steps=steps,
        )

    def sample_steps(self, generator: np.random.Generator, count: int) -> Transitions:
        return self._ring.transitions(self._ring.draw_uniformly(generator, count))

    def snapshot(self) -> _format.ReplayBuffer:
        scale: _format.ReplayScale = {} if self.reward_scale is None else self.reward_scale.snapshot()
        return {"updates_due": self._due, **scale}

    def load(self, snapshot: _format.ReplayBuffer) -> None:
        check_schema(snapshot, _format.ReplayBuffer, "the buffer")
        self._due = snapshot["updates_due"]
        if self.reward_scale is not None:
            self.reward_scale.load(snapshot)

    def layout(self) -> dict[str, Any]:
        prioritized = self._config.prioritized
        return {"replay_capacity": self._ring.capacity, "replay window": self._window, "prioritized": prioritized}

    def contents(self) -> _format.Ring:
        contents = self._ring.snapshot()
        if self._relabeler is not None:
            contents["best_goal_rewards"] = self._relabeler.best_rewards
        return contents

    def fit_contents(self, layout: dict[str, Any], contents: _format.Ring) -> _format.Ring:
        saved_capacity = layout["replay_capacity"]
        check_same(layout | {"replay_capacity": self._ring.capacity}, self.layout(), OTHER_BUFFER)
        check_schema(saved_capacity, _format.Count, "replay_capacity")
        self._ring.check_snapshot(contents, saved_capacity)
        if "best_goal_rewards" in contents:
            check_rows("the replay's best goal rewards", [contents["best_goal_rewards"]], 2, [((), np.float64)])
        if saved_capacity == self._ring.capacity:
            return contents
        return contents | resized(contents, saved_capacity, self._ring.capacity, self._spec.preprocessor.frame_stack)

    def load_contents(self, contents: _format.Ring | None) -> None:
        self._ring.load(contents)
        if self._relabeler is not None:
            self._relabeler.start_over(self._ring, None if contents is None else contents.get("best_goal_rewards"))
