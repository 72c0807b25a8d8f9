"""The buffer of an off-policy agent."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlphase._checks import check_count, check_number
from rlphase._storage import _format
from rlphase._storage._schema import check_same, check_schema
from rlphase.buffers._buffer import OTHER_BUFFER, Buffer, ErrorSink, RewardFunction, Sample
from rlphase.buffers._minibatch import Arrays, Minibatch
from rlphase.buffers._ring import Ring, resized
from rlphase.buffers._saved_steps import check_ring
from rlphase.buffers._sequences import ReplayedSequences, Windows
from rlphase.envs._transitions import Steps, Transitions
from rlphase.inputs._preprocessor import Preprocessor, Spec
from rlphase.schedules import Rate, check_rate, value_at

_BYTES_PER_BURST = 2**25
_is_never_filled = contextvars.ContextVar("is_never_filled", default=False)


@contextlib.contextmanager
def never_filled() -> Iterator[None]:
    """Replays that are made in this block take no memory. An agent that only acts may run on a small machine."""
    token = _is_never_filled.set(True)
    try:
        yield
    finally:
        _is_never_filled.reset(token)


class ReplayBuffer(Buffer):
    """Keeps the newest transitions, and draws a `Minibatch` of them for each update.

    Args:
        spec: the agent's `spec`.
        capacity: observations kept. The final observation of an episode takes a place too.
        batch_size: transitions per update; for networks with state, rounded up to whole sequences.
        discount: the weight of the next step's value.
        n_step: rewards summed before bootstrapping.
        cut_returns: end an n-step return before an action that exploration drew at random.
        warmup_steps: transitions before the first update.
        train_every: transitions between bursts of updates.
        updates_per_train: updates per burst.
        priority_alpha: draw in proportion to this power of the errors that `Minibatch.prioritize` gives.
            None draws uniformly.
        priority_beta: the exponent of the importance weights.
        sequence_length: for networks with state, consecutive steps that are learned from together.
        burn_in: steps before those, which only bring the stored state up to date.
        noise_shape: the shape of `Minibatch.noise` for one transition.
    """

    on_policy = False

    def __init__(
        self,
        spec: Spec,
        *,
        capacity: int = 100_000,
        batch_size: int = 64,
        discount: float = 0.99,
        n_step: int = 1,
        cut_returns: bool = False,
        warmup_steps: int = 1000,
        train_every: int = 1,
        updates_per_train: int = 1,
        priority_alpha: float | None = None,
        priority_beta: Rate = 1.0,
        sequence_length: int = 8,
        burn_in: int = 4,
        noise_shape: tuple[int, ...] | None = None,
    ) -> None:
        counts = {"capacity": capacity, "batch_size": batch_size, "n_step": n_step, "train_every": train_every}
        for name, count in (
            counts | {"updates_per_train": updates_per_train, "sequence_length": sequence_length}
        ).items():
            check_count(name, count)
        check_count("warmup_steps", warmup_steps, minimum=0)
        check_count("burn_in", burn_in, minimum=0)
        check_number("discount", discount, 0.0, 1.0)
        check_number("priority_alpha", priority_alpha or 0.0, 0.0, 1.0)
        check_rate("priority_beta", priority_beta, 0.0, 1.0)
        self._spec, self.discount, self._n_step, self._noise_shape = spec, discount, n_step, noise_shape
        self._cut_returns = cut_returns
        self._warmup_steps, self._train_every, self._updates_per_train = warmup_steps, train_every, updates_per_train
        self._prioritized, self._beta = priority_alpha is not None, priority_beta
        self._recurrent, self._length, self._burn_in = bool(spec.initial_state()), sequence_length, burn_in
        self._examples = -(-batch_size // sequence_length) if self._recurrent else batch_size
        window = burn_in + sequence_length + n_step if self._recurrent else 2
        if _is_never_filled.get():
            capacity = window + spec.preprocessor.frame_stack + 1
        self._ring = Ring(spec, capacity, window, priority_alpha)
        self._powers = np.float32(discount) ** np.arange(n_step + 1, dtype=np.float32)
        self._stack_watch, self._due = StackWatch(spec.preprocessor, capacity), 0
        self.expect_envs(1)

    def expect_envs(self, count: int) -> None:
        """Sizes a burst: the most updates that one step of the envs can make due, within a bound on their memory."""
        self._ring.check_room_for(count)
        frame = sum(leaf.nbytes for leaf in self._spec.preprocessor.padding) * self._spec.preprocessor.frame_stack
        fitting = _BYTES_PER_BURST // (frame * self._ring.window * self._examples)
        most = self._updates_per_train * -(-count // self._train_every)
        # With priorities, each draw follows what the update before it left.
        self._slots = 1 if self._prioritized else int(max(1, min(most, fitting)))

    def add(self, transitions: Transitions) -> None:
        ring, period = self._ring, self._train_every
        start = max(ring.added, self._warmup_steps)
        ring.add(transitions)
        if ring.added > start and ring.ready:
            self._due += (ring.added // period - start // period) * self._updates_per_train
        self._stack_watch.look_at(transitions)

    @property
    def updates_due(self) -> int:
        return self._due if self._ring.ready else 0

    @property
    def steps_until_due(self) -> int:
        start = max(self._ring.added, self._warmup_steps)
        return (start // self._train_every + 1) * self._train_every - self._ring.added

    @property
    def warming_up(self) -> bool:
        return self._ring.added <= self._warmup_steps

    def why_no_update(self) -> str:
        return (
            f"the replay has had {self._ring.added:,} steps, and needs {self.steps_until_due:,} more: "
            f"warmup_steps is {self._warmup_steps:,}, and train_every is {self._train_every:,}"
        )

    @property
    def termination_rate(self) -> float:
        return self._ring.termination_rate

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        beta = value_at(self._beta, steps) if self._prioritized else 0.0
        rows, weights = self._ring.draw(generator, self._slots * self._examples, beta)
        arrays = self._sequences(rows, rewards) if self._recurrent else self._single_steps(rows, rewards)
        if self._noise_shape is not None:
            noise = generator.standard_normal((*arrays.rewards.shape, *self._noise_shape), np.float32)
            arrays = arrays._replace(noise=noise)
        count = min(self._due, self._slots)
        self._due -= count
        if weights is None:
            return Sample(arrays, self._unpack, self._slots, count, count, None, self._train_every)
        prioritize = functools.partial(self._ring.prioritize, rows)
        return Sample(arrays._replace(weights=weights), self._unpack, 1, count, count, prioritize, self._train_every)

    def _unpack(self, arrays: Arrays, on_errors: ErrorSink | None) -> Minibatch:
        if self._recurrent:
            return ReplayedSequences(self._spec, arrays, {}, on_errors).after_burn_in()
        return Minibatch(self._spec, arrays, {}, on_errors)

    def _single_steps(self, rows: np.ndarray, rewards: RewardFunction | None) -> Arrays:
        ring = self._ring
        if self._n_step == 1 and rewards is None:  # The same, in a fifth of the NumPy calls.
            returns, discounts, last = ring.rewards[rows], self._powers[1] * ~ring.terminated[rows], ring.next[rows]
        else:
            returns, discounts, last, _ = self._returns(rows, rewards)
        return Arrays(
            ring.frames(rows), ring.actions[rows], returns, discounts, ring.frames(last), *self._masks(rows, last)
        )

    def _sequences(self, starts: np.ndarray, rewards: RewardFunction | None) -> Arrays:
        """Windows run on across the ends of episodes, so none is ever padded."""
        ring, columns = self._ring, [starts]
        for _ in range(ring.window - 1):
            columns.append(ring.next[columns[-1]])
        window = np.stack(columns, axis=1)
        rows = window[:, self._burn_in : self._burn_in + self._length]
        returns, discounts, last, steps = (x.reshape(rows.shape) for x in self._returns(rows.ravel(), rewards))
        time = Windows(
            resets=ring.previous[window] == ring.capacity,
            acted=ring.acted[rows],
            bootstrap=(self._burn_in + np.arange(self._length) + steps).astype(np.int32),
            burn_in=np.zeros((len(starts), self._burn_in), bool),
            states=[column[starts] for column in ring.states],
        )
        return Arrays(
            ring.frames(window), ring.actions[rows], returns, discounts, [], *self._masks(rows, last), time=time
        )

    def _masks(self, rows: np.ndarray, last: np.ndarray) -> tuple[Any, Any]:
        masks = self._ring.masks
        return (None, None) if masks is None else (masks[rows], masks[last])

    def _returns(self, rows: np.ndarray, rewards: RewardFunction | None) -> tuple[np.ndarray, ...]:
        """The n-step returns and discounts, the rows to bootstrap from, and how many steps lead there.

        Fewer than n steps are taken at the end of an episode, at an env's newest row, and where a return is cut.
        """
        ring, path = self._ring, np.empty((self._n_step + 1, len(rows)), np.int64)
        path[0] = rows
        for index in range(self._n_step):
            here = path[index]
            goes_on = ring.acted[here] & ~ring.random[here] if index and self._cut_returns else ring.acted[here]
            path[index + 1] = np.where(goes_on, ring.next[here], here)
        visited, last = path[:-1], path[-1]
        acted = visited != path[1:]
        earned = (
            ring.rewards[visited] if rewards is None else rewards(self._steps(visited.ravel())).reshape(acted.shape)
        )
        returns = (self._powers[:-1, None] * np.where(acted, earned, np.float32(0))).sum(axis=0)
        steps = acted.sum(axis=0)
        return returns, self._powers[steps] * ~(ring.terminated[visited] & acted).any(axis=0), last, steps

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        return self._steps(self._ring.draw_uniformly(generator, count))

    def _steps(self, rows: np.ndarray) -> Steps:
        ring = self._ring
        before, after = ([column[each] for column in ring.observations] for each in (rows, ring.next[rows]))
        return Steps(before, ring.actions[rows], after, ring.terminated[rows])

    def snapshot(self) -> _format.ReplayBuffer:
        return {"updates_due": self._due}

    def load(self, snapshot: _format.ReplayBuffer) -> None:
        self._due = snapshot["updates_due"]

    def layout(self) -> dict[str, Any]:
        ring = self._ring
        return {"replay_capacity": ring.capacity, "replay window": ring.window, "prioritized": self._prioritized}

    def contents(self) -> _format.Ring:
        return self._ring.snapshot()

    def fit_contents(self, layout: dict[str, Any], contents: _format.Ring) -> _format.Ring:
        capacity, own_capacity = layout["replay_capacity"], self._ring.capacity
        check_same(layout | {"replay_capacity": own_capacity}, self.layout(), OTHER_BUFFER)
        check_schema(capacity, _format.Count, "replay_capacity")
        check_ring(contents, capacity, self._ring.snapshot(), self._spec.preprocessor.actions.mask_size)
        if capacity == own_capacity:
            return contents
        return resized(contents, capacity, own_capacity, self._spec.preprocessor.frame_stack)

    def load_contents(self, contents: _format.Ring | None) -> None:
        self._ring.load(contents)


_STEPS_TO_WATCH = 1000
_EVIDENCE = 3


class StackWatch:
    """Looks for images that move along one axis by one frame at each step, and warns once."""

    def __init__(self, preprocessor: Preprocessor, capacity: int) -> None:
        self._capacity, self._watched = capacity, 0
        self._suspects: dict[tuple[int, int], int] = {}
        """For each leaf and axis that may be a stack, how many steps have shown it."""
        for index, image in enumerate(preprocessor.observations.images):
            if image is not None and len(shape := image.axes.shape) > 2:
                axis = 0 if image.axes.channels_first or len(shape) == 4 else 2
                if shape[axis] > 1:
                    self._suspects[index, axis] = 0

    def look_at(self, transitions: Transitions) -> None:
        if not self._suspects or self._watched >= _STEPS_TO_WATCH:
            return
        rows = slice(_STEPS_TO_WATCH - self._watched)
        self._watched += transitions.size
        for index, axis in list(self._suspects):
            before, after = (
                np.moveaxis(leaves[index][rows], axis + 1, 1)
                for leaves in (transitions.observations, transitions.next_observations)
            )
            if not np.array_equal(before[:, 1:], after[:, :-1]):
                del self._suspects[index, axis]
                continue
            self._suspects[index, axis] += int(np.count_nonzero((before != after).reshape(len(before), -1).any(axis=1)))
            if self._suspects[index, axis] >= _EVIDENCE:
                self._suspects.clear()
                self._warn(frames=before.shape[1], frame_bytes=before[0, 0].nbytes)
                return

    def _warn(self, frames: int, frame_bytes: int) -> None:
        each = self._capacity * frame_bytes / 1e6
        warnings.warn(
            f"The env stacks {frames} frames, so a full replay keeps each frame {frames} times, in "
            f"{frames * each:,.1f} MB. Remove the env's stacking wrapper and set frame_stack={frames} in the config, "
            f"which saves {(frames - 1) * each:,.1f} MB.",
            stacklevel=2,
        )
