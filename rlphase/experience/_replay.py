"""Replay memory: one ring of rows, linked into a chain for each env.

A row is one observation and, unless it is the last of its episode, the action taken there. So each
observation is stored once, however many frames are stacked, and any number of envs share the ring.
"""

import collections
import math
from typing import Any

import numpy as np

from rlphase._checks import check_fits_in_memory
from rlphase.experience._priorities import Priorities
from rlphase.experience._transitions import Batch, Relabel, Sequences, Sight, Steps, Transition
from rlphase.spaces import Actions, Leaves, Observations

_SMALLEST_PRIORITY = 1e-6


class Replay:
    """Keeps transitions, and draws n-step batches or sequences of them.

    Args:
        state: the network's state for one env, as flat `[1, ...]` arrays; empty unless it is recurrent.
        window: how many consecutive rows a draw needs.
        alpha: the exponent of priorities, or None to draw uniformly.
    """

    _top_priority: float

    def __init__(
        self,
        capacity: int,
        observations: Observations,
        actions: Actions,
        *,
        discount: float,
        n_step: int = 1,
        frame_stack: int = 1,
        state: Leaves = (),
        window: int = 2,
        alpha: float | None = None,
    ) -> None:
        self.capacity, self._discount, self._n_step = capacity, np.float32(discount), n_step
        self._frame_stack, self._window, self._alpha, self._mask_size = frame_stack, window, alpha, actions.mask_size
        self._span = window + frame_stack - 1
        layout: dict[str, tuple[tuple[int, ...], Any]] = {
            **{f"observation_{i}": (leaf.shape, leaf.dtype) for i, leaf in enumerate(observations.leaves)},
            **{f"state_{i}": (leaf.shape[1:], leaf.dtype) for i, leaf in enumerate(state)},
            "action": (actions.shape, actions.dtype),
            "reward": ((), np.float32),
            **dict.fromkeys(("acted", "terminated", "drawable"), ((), bool)),
            **dict.fromkeys(("next", "previous"), ((), np.int64)),
        }
        row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        fix = "Lower replay_capacity, or make the observations smaller, as uint8 if they are images."
        check_fits_in_memory(f"A replay of {capacity:,} steps", capacity * row_bytes, fix)
        self.check_streams(1)
        # One more row stays zero. It stands for the frames before the start of an episode.
        self._columns = {name: np.zeros((capacity + 1, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self._observations = [self._columns[f"observation_{i}"] for i in range(len(observations.leaves))]
        self._state = [self._columns[f"state_{i}"] for i in range(len(state))]
        (self._action, self._reward, self._acted, self._terminated, self._drawable, self._next, self._previous) = (
            self._columns[name] for name in ("action", "reward", "acted", "terminated", "drawable", "next", "previous")
        )
        self._previous[capacity] = capacity
        self._priorities = None if alpha is None else Priorities(capacity)
        self.load(None)

    def check_streams(self, streams: int) -> None:
        needed = streams * (self._span + 2)
        if self.capacity < needed:
            raise ValueError(
                f"replay_capacity is {self.capacity}, but {streams} env(s) with these frames and sequences "
                f"need at least {needed}. Raise it."
            )

    @property
    def ready(self) -> bool:
        return self._drawable_count > 0

    @property
    def termination_rate(self) -> float:
        return self._terminations / max(1, min(self.added, self.capacity))

    def add(self, transition: Transition) -> None:
        chain = self._chains[transition.stream]
        if chain and chain[0] < self._written + 2 - self.capacity:  # The ring has caught up with an idle env.
            chain.clear()
        if transition.first or not chain:
            self._append(chain, transition.before, transition.state, self.capacity)
        row = chain[-1] % self.capacity
        self._action[row], self._reward[row], self._acted[row] = transition.action, transition.reward, True
        self._terminated[row] = transition.terminated
        self._terminations += transition.terminated
        self._append(chain, transition.after, transition.next_state, row)
        self.added += 1

    def _append(self, chain: collections.deque[int], sight: Sight, state: Leaves, previous: int) -> None:
        row = self._written % self.capacity
        if self._written >= self.capacity:
            self._forget(row)
        for column, leaf in zip(self._observations, sight.leaves):
            column[row] = leaf
        for column, leaf in zip(self._state, state):
            column[row] = leaf
        if sight.mask is not None and "mask" not in self._columns:
            self._columns["mask"] = np.ones((self.capacity + 1, self._mask_size), bool)
        if "mask" in self._columns:
            self._columns["mask"][row] = True if sight.mask is None else sight.mask
        self._previous[row], self._next[row], self._acted[row], self._terminated[row] = previous, row, False, False
        if chain:
            self._next[chain[-1] % self.capacity] = row
        chain.append(self._written)
        self._written += 1
        if len(chain) >= self._window and self._acted[start := chain[-self._window] % self.capacity]:
            self._set_drawable(start, True)

    def _forget(self, row: int) -> None:
        """Withdraws a row, and the later ones whose stack of frames includes it."""
        self._terminations -= bool(self._terminated[row])
        for _ in range(self._frame_stack):
            self._set_drawable(row, False)
            if not self._acted[row]:
                break
            row = self._next[row]

    def _set_drawable(self, row: int, drawable: bool) -> None:
        self._drawable_count += drawable - bool(self._drawable[row])
        self._drawable[row] = drawable
        if self._priorities is not None:
            self._priorities.set_one(row, self._top_priority if drawable else 0.0)

    def draw(
        self, generator: np.random.Generator, count: int, beta: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows to learn from and, with priorities, their importance weights, the largest being 1."""
        if self._priorities is None:
            return self._draw_uniformly(generator, count), None
        rows = self._priorities.draw(generator, count)
        priorities = self._priorities.values[rows]
        return rows, ((priorities.min() / priorities) ** beta).astype(np.float32)

    def _draw_uniformly(self, generator: np.random.Generator, count: int) -> np.ndarray:
        size = min(self._written, self.capacity)
        tries = int(1.1 * count * size / self._drawable_count) + 8
        while True:
            rows = (generator.random(tries) * size).astype(np.int64)
            rows = rows[self._drawable[rows]]
            if len(rows) >= count:
                return rows[:count]

    def prioritize(self, rows: np.ndarray, errors: np.ndarray) -> None:
        assert self._priorities is not None and self._alpha is not None
        finite = np.isfinite(errors)
        priorities = np.maximum(errors[finite].astype(np.float64), _SMALLEST_PRIORITY) ** self._alpha
        self._priorities.set_many(rows[finite], priorities)
        self._top_priority = float(priorities.max(initial=self._top_priority))

    def batch(self, rows: np.ndarray, relabel: Relabel | None = None) -> Batch:
        if self._n_step == 1 and relabel is None:  # The same, in a fifth of the NumPy calls.
            rewards, discounts, last = self._reward[rows], self._discount * ~self._terminated[rows], self._next[rows]
        else:
            rewards, discounts, last, _ = self._returns(rows, relabel)
        return Batch(self._frames(rows), self._action[rows], rewards, discounts, self._frames(last), self._masks(last))

    def sequences(self, starts: np.ndarray, burn_in: int, length: int, relabel: Relabel | None = None) -> Sequences:
        """Windows run on across the ends of episodes, so none is ever padded."""
        columns = [starts]
        for _ in range(self._window - 1):
            columns.append(self._next[columns[-1]])
        window = np.stack(columns, axis=1)
        rows = window[:, burn_in : burn_in + length]
        rewards, discounts, last, steps = (x.reshape(rows.shape) for x in self._returns(rows.ravel(), relabel))
        return Sequences(
            observations=self._frames(window),
            resets=self._previous[window] == self.capacity,
            state=[column[starts] for column in self._state],
            steps=Batch(None, self._action[rows], rewards, discounts, None, self._masks(last)),
            acted=self._acted[rows],
            bootstrap=(burn_in + np.arange(length) + steps).astype(np.int32),
        )

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        return self._steps(self._draw_uniformly(generator, count))

    def _steps(self, rows: np.ndarray) -> Steps:
        after = self._next[rows]
        return Steps([c[rows] for c in self._observations], self._action[rows], [c[after] for c in self._observations])

    def _returns(self, rows: np.ndarray, relabel: Relabel | None) -> tuple[np.ndarray, ...]:
        """The n-step returns and discounts, the rows to bootstrap from, and how many steps lead there.

        Fewer than n steps are taken at the end of an episode, and at an env's newest row.
        """
        path = np.empty((self._n_step + 1, len(rows)), np.int64)
        path[0] = rows
        for index in range(self._n_step):
            path[index + 1] = np.where(self._acted[path[index]], self._next[path[index]], path[index])
        visited, last = path[:-1], path[-1]
        acted, terminated = self._acted[visited], self._terminated[visited]
        if relabel is None:
            rewards = self._reward[visited]
        else:
            rewards = relabel(self._steps(visited.ravel()), terminated.ravel()).reshape(visited.shape)
        powers, steps = self._discount ** np.arange(self._n_step + 1, dtype=np.float32), acted.sum(axis=0)
        returns = (powers[:-1, None] * np.where(acted, rewards, np.float32(0))).sum(axis=0)
        return returns, powers[steps] * ~terminated.any(axis=0), last, steps

    def _frames(self, rows: np.ndarray) -> Leaves:
        """The observations of rows; if frames are stacked, with an axis for them after those of `rows`."""
        if self._frame_stack > 1:
            history = [rows]
            for _ in range(self._frame_stack - 1):
                history.append(self._previous[history[-1]])
            rows = np.stack(history[::-1], axis=-1)
        return [column.take(rows, axis=0) for column in self._observations]

    def _masks(self, rows: np.ndarray) -> np.ndarray | None:
        return self._columns["mask"][rows] if "mask" in self._columns else None

    def bytes_per_draw(self) -> int:
        return sum(column[0].nbytes for column in self._observations) * self._frame_stack * self._window

    def layout(self) -> dict[str, Any]:
        """What a saved replay must agree on to be loaded here."""
        return {"replay_capacity": self.capacity, "replay window": self._window, "prioritized": self._alpha is not None}

    def snapshot(self) -> dict[str, Any]:
        size = min(self._written, self.capacity)
        return {
            "columns": {name: column[:size] for name, column in self._columns.items()},
            "priorities": None if self._priorities is None else self._priorities.values[:size],
            "top_priority": self._top_priority,
            "written": self._written,
            "added": self.added,
            "chains": [[stream, list(chain)] for stream, chain in self._chains.items()],
        }

    def load(self, snapshot: dict[str, Any] | None) -> None:
        """Takes over a snapshot, or becomes empty."""
        saved = snapshot or {"columns": {}, "top_priority": 1.0, "written": 0, "added": 0, "chains": []}
        self._written, self.added, self._top_priority = saved["written"], saved["added"], saved["top_priority"]
        span = self._span
        self._chains: dict[int, collections.deque[int]] = collections.defaultdict(
            lambda: collections.deque(maxlen=span)
        )
        for stream, chain in saved["chains"]:
            self._chains[stream].extend(chain)
        self._columns.pop("mask", None)
        if "mask" in saved["columns"]:
            self._columns["mask"] = np.ones((self.capacity + 1, self._mask_size), bool)
        self._drawable[:], self._terminated[:] = False, False
        for name, values in saved["columns"].items():
            self._columns[name][: len(values)] = values
        self._drawable_count, self._terminations = int(self._drawable.sum()), int(self._terminated.sum())
        if self._priorities is not None:
            self._priorities.set_all(saved.get("priorities", np.zeros(0)))
