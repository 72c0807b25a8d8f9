"""The storage of a replay: one ring of rows, linked into a chain for each env.

A row is one observation and, unless it is the last of its episode, the action taken there. So each
observation is stored once, however many frames are stacked, and any number of envs share the ring.
"""

import collections
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rlphase._checks import check_fits_in_memory
from rlphase._storage import _format
from rlphase.buffers._priorities import Priorities
from rlphase.envs._transitions import Transitions
from rlphase.inputs._preprocessor import Spec
from rlphase.spaces import Leaves

_SMALLEST_PRIORITY = 1e-6


class _Placement(NamedTuple):
    """Where transitions go, as positions that count all rows ever written."""

    befores: list[int]
    afters: list[int]
    openings: list[int]
    """The transitions that start a chain or an episode, and so write two rows."""
    joins: list[tuple[int, int]]
    """The final observation of an episode, and the first of the next."""
    completed: list[int]
    """For sequences, the rows that now have a whole window after them."""


class Ring:
    """Rows, and which of them a draw may start from.

    Args:
        window: how many consecutive rows a draw needs.
        alpha: the exponent of priorities, or None to draw uniformly.

    Attributes:
        next: for each row, the one after it in its env, or itself if there is none yet.
        previous: the one before it in its episode, or else `capacity`, which holds the padding of a stack.
        random: whether exploration drew its action at random.
        added: how many transitions it has ever been given.
    """

    masks: np.ndarray | None
    _top_priority: float

    def __init__(self, spec: Spec, capacity: int, window: int, alpha: float | None) -> None:
        preprocessor, state = spec.preprocessor, spec.initial_state()
        self.capacity, self.window, self._alpha = capacity, window, alpha
        self._frame_stack, self._mask_size = preprocessor.frame_stack, preprocessor.actions.mask_size
        self._span = window + self._frame_stack - 1
        layout: dict[str, tuple[tuple[int, ...], Any]] = {
            **{f"observation_{i}": (frame.shape, frame.dtype) for i, frame in enumerate(preprocessor.padding)},
            **{f"state_{i}": (leaf.shape[1:], leaf.dtype) for i, leaf in enumerate(state)},
            "action": (preprocessor.actions.shape, preprocessor.actions.dtype),
            "reward": ((), np.float32),
            **dict.fromkeys(("acted", "terminated", "drawable", "random"), ((), bool)),
            **dict.fromkeys(("next", "previous"), ((), np.int64)),
        }
        row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        fix = "Lower replay_capacity, or make the observations smaller, as uint8 if they are images."
        check_fits_in_memory(f"A replay of {capacity:,} steps", capacity * row_bytes, fix)
        self.check_room_for(1)
        self._columns = {name: np.zeros((capacity + 1, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self.observations = [self._columns[f"observation_{i}"] for i in range(len(preprocessor.padding))]
        self.states = [self._columns[f"state_{i}"] for i in range(len(state))]
        columns = [self._columns[name] for name in _format.RING_COLUMNS]
        self.actions, self.rewards, self.acted, self.terminated = columns[:4]
        self._drawable, self.next, self.previous, self.random = columns[4:]
        self.previous[capacity] = capacity
        for column, frame in zip(self.observations, preprocessor.padding):
            column[capacity] = frame
        self._priorities = None if alpha is None else Priorities(capacity)
        self._written = 0
        self.load(None)

    def check_room_for(self, envs: int) -> None:
        needed = envs * (self._span + 2)
        if self.capacity < needed:
            raise ValueError(
                f"replay_capacity is {self.capacity}, but {envs} env(s) with these frames and sequences "
                f"need at least {needed}. Raise it."
            )

    @property
    def ready(self) -> bool:
        return self._drawable_count > 0

    @property
    def termination_rate(self) -> float:
        return self._terminations / max(1, min(self.added, self._written, self.capacity))

    def add(self, transitions: Transitions) -> None:
        """The result does not depend on how transitions are cut into batches."""
        if self.masks is None and (transitions.masks is not None or transitions.next_masks is not None):
            self._make_masks()
        env_ids, first, done = transitions.env_ids.tolist(), transitions.first.tolist(), 0
        while done < len(env_ids):
            start, placement = self._written, self._place(env_ids, first, done)
            count = len(placement.afters)
            if self._written > self.capacity:
                self._forget(np.arange(max(start, self.capacity), self._written) % self.capacity)
            self._write(
                transitions if count == len(env_ids) else transitions.take(slice(done, done + count)), placement
            )
            done += count
        self.added += done

    def _place(self, env_ids: list[int], first: list[bool], start: int) -> _Placement:
        """Places transitions from `start` on, until one would overwrite a row that an earlier one links to."""
        placement = befores, afters, openings, joins, completed = _Placement([], [], [], [], [])
        chains, window, reach = self._chains, self.window, self.capacity - 2
        written = oldest = self._written
        has_sequences = window > 2
        for index in range(start, len(env_ids)):
            if written - oldest > reach:
                break
            chain = chains[env_ids[index]]
            if chain and chain[0] < oldest:
                if written - chain[0] > reach:  # The ring has caught up with an idle env.
                    chain.clear()
                else:
                    oldest = chain[0]
            if first[index] or not chain:
                openings.append(index - start)
                if chain:
                    joins.append((chain[-1], written))
                chain.append(written)
                written += 1
                if has_sequences and len(chain) >= window:
                    completed.append(chain[-window])
            befores.append(chain[-1])
            afters.append(written)
            chain.append(written)
            written += 1
            if has_sequences and len(chain) >= window:
                completed.append(chain[-window])
        self._written = written
        return placement

    def _rows(self, positions: list[Any]) -> np.ndarray:
        return np.array(positions, np.int64) % self.capacity

    def _write(self, transitions: Transitions, placement: _Placement) -> None:
        befores, afters = self._rows([placement.befores, placement.afters])
        if placement.openings:
            openings = np.array(placement.openings)
            observations, states = ([x[openings] for x in xs] for xs in (transitions.observations, transitions.states))
            masks = None if transitions.masks is None else transitions.masks[openings]
            self._write_rows(befores[openings], observations, masks, states, self.capacity)
        self._write_rows(
            afters, transitions.next_observations, transitions.next_masks, transitions.next_states, befores
        )
        self.actions[befores], self.rewards[befores] = transitions.actions, transitions.rewards
        self.terminated[befores], self.acted[befores], self.next[befores] = transitions.terminated, True, afters
        self.random[befores] = False if transitions.random is None else transitions.random
        self._terminations += int(np.count_nonzero(transitions.terminated))
        if placement.joins:
            ends, starts = self._rows(placement.joins).T
            self.next[ends] = starts
        if self.window == 2:
            completed = befores
        else:
            completed = self._rows(placement.completed)
            completed = completed[self.acted[completed]]
        self._drawable[completed] = True
        self._drawable_count += len(completed)
        if self._priorities is not None:
            self._priorities.set(completed, self._top_priority)

    def _write_rows(
        self, rows: np.ndarray, observations: Leaves, masks: np.ndarray | None, states: Leaves, previous: Any
    ) -> None:
        for column, leaf in zip(self.observations, observations):
            column[rows] = leaf
        for column, leaf in zip(self.states, states):
            column[rows] = leaf
        if self.masks is not None:
            self.masks[rows] = True if masks is None else masks
        self.previous[rows], self.next[rows] = previous, rows

    def _forget(self, rows: np.ndarray) -> None:
        """Withdraws rows, and the later ones whose stack of frames includes them."""
        withdrawn = later = rows
        for _ in range(self._frame_stack - 1):
            later = self.next[later[self.acted[later]]]
            withdrawn = np.union1d(withdrawn, later)
        self._terminations -= int(np.count_nonzero(self.terminated[rows]))
        self._drawable_count -= int(np.count_nonzero(self._drawable[withdrawn]))
        self._drawable[withdrawn] = self.acted[rows] = self.terminated[rows] = False
        if self._priorities is not None:
            self._priorities.set(withdrawn, 0.0)

    def _make_masks(self) -> None:
        self.masks = self._columns["mask"] = np.ones((self.capacity + 1, self._mask_size), bool)

    def draw(self, generator: np.random.Generator, count: int, beta: float) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows to learn from and, with priorities, their importance weights, the largest being 1."""
        if self._priorities is None:
            return self.draw_uniformly(generator, count), None
        rows = self._priorities.draw(generator, count)
        priorities = self._priorities.values[rows]
        return rows, ((priorities.min() / priorities) ** beta).astype(np.float32)

    def draw_uniformly(self, generator: np.random.Generator, count: int) -> np.ndarray:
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
        self._priorities.set(rows[finite], priorities)
        self._top_priority = float(priorities.max(initial=self._top_priority))

    def frames(self, rows: np.ndarray) -> list[np.ndarray]:
        """The observations of rows; if frames are stacked, with an axis for them after those of `rows`."""
        if self._frame_stack > 1:
            history = [rows]
            for _ in range(self._frame_stack - 1):
                history.append(self.previous[history[-1]])
            rows = np.stack(history[::-1], axis=-1)
        return [column.take(rows, axis=0) for column in self.observations]

    def snapshot(self) -> _format.Ring:
        size = min(self._written, self.capacity)
        return {
            "columns": {name: column[:size] for name, column in self._columns.items()},
            "priorities": None if self._priorities is None else self._priorities.values[:size],
            "top_priority": self._top_priority,
            "written": self._written,
            "added": self.added,
            "chains": [(env_id, list(chain)) for env_id, chain in self._chains.items()],
        }

    def load(self, snapshot: _format.Ring | None) -> None:
        """Takes over a snapshot, or becomes empty. Rows that were never written stay untouched, and take no memory."""
        used = min(self._written, self.capacity)
        saved = snapshot or _format.Ring(columns={}, priorities=None, top_priority=1.0, written=0, added=0, chains=[])
        self._written, self.added, self._top_priority = saved["written"], saved["added"], saved["top_priority"]
        self._chains: dict[int, collections.deque[int]] = collections.defaultdict(
            functools.partial(collections.deque, maxlen=self._span)
        )
        for env_id, chain in saved["chains"]:
            self._chains[env_id].extend(chain)
        self._columns.pop("mask", None)
        self.masks = None
        if "mask" in saved["columns"]:
            self._make_masks()
        self._drawable[:used] = self.acted[:used] = self.terminated[:used] = False
        for name, values in saved["columns"].items():
            self._columns[name][: len(values)] = values
        self._drawable_count = int(self._drawable[: self._written].sum())
        self._terminations = int(self.terminated[: self._written].sum())
        if self._priorities is not None and (used or self._written):
            self._priorities.set_all(np.zeros(0) if saved["priorities"] is None else saved["priorities"])


def resized(saved: _format.Ring, old_capacity: int, capacity: int, frame_stack: int) -> _format.Ring:
    """The newest rows that fit, oldest first, as if they were all that had ever been written."""
    old, written = saved["columns"], saved["written"]
    size = min(written, old_capacity)
    kept = min(size, capacity)
    first = written - kept
    dropped, rows = np.split(np.arange(written - size, written) % old_capacity, [size - kept])
    own = np.arange(kept)
    new_row = np.full(size, -1)
    new_row[rows] = own

    columns = {name: column[rows] for name, column in old.items()}
    columns["next"] = np.maximum(new_row[columns["next"]], own)
    opens_episode = columns["previous"] == old_capacity
    previous = new_row[np.where(opens_episode, rows, columns["previous"])]
    # A row whose predecessor is gone links to itself. It must not pass for the start of an episode.
    previous = np.where((previous >= 0) & (previous < own), previous, own)
    columns["previous"] = np.where(opens_episode, capacity, previous)

    whole = _with_whole_stacks(old, dropped, frame_stack)[rows]
    columns["drawable"] &= whole
    return {
        "columns": columns,
        "priorities": None if saved["priorities"] is None else np.where(whole, saved["priorities"][rows], 0.0),
        "top_priority": saved["top_priority"],
        "written": kept,
        "added": saved["added"],
        "chains": [
            (env_id, [position - first for position in chain])
            for env_id, chain in saved["chains"]
            if chain and min(chain) >= first
        ],
    }


def _with_whole_stacks(columns: dict[str, np.ndarray], dropped: np.ndarray, frame_stack: int) -> np.ndarray:
    """For each old row, whether its stack of frames has none of the dropped rows before it."""
    whole, later = np.ones(len(columns["next"]), bool), dropped
    for _ in range(frame_stack - 1):
        later = columns["next"][later[columns["acted"][later]]]
        whole[later] = False
    return whole
