"""The storage of a replay: one ring of rows, linked into a chain for each env.

A row is one observation and, unless it is the last of its episode, the action taken there. So each observation is
stored once, however many frames are stacked, and any number of envs share the ring. With two envs, a and b, where
a's episode ends after its second step:

    row        0    1    2    3    4    5    6    7
    holds      a0   a1   b0   b1   a2   b2   a0'  a1'     a2 is a final observation, and a0' starts the next episode
    acted      yes  yes  yes  yes  no   no   yes  no      b2 and a1' are the newest rows, which have no action yet
    next       1    4    3    5    6    5    7    7       also across the end of an episode; a newest row has itself
    previous   -    0    -    2    1    3    -    6       within the episode; "-" is the row of padding

A *position* counts all rows ever written, and its row is `position % capacity`.
"""

import collections
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from rlphase._checks import check_fits_in_memory
from rlphase._storage import _format
from rlphase._storage._schema import Damage, RowType, check_rows, check_schema
from rlphase.buffers._priorities import Priorities
from rlphase.envs._transitions import Transitions
from rlphase.inputs._spec import Spec
from rlphase.spaces import Leaves

ONE_STEP = 2
"""The window of a single step: the row of its observation, and that of the next one."""
_MOST_ROWS_OF_A_STEP = 2
"""A step that starts an episode writes its observation too, beside the next one."""
_SMALLEST_PRIORITY = 1e-6


@dataclasses.dataclass
class _Placement:
    """The positions that a batch of transitions goes to.

    Attributes:
        observations: for each transition, the position of its observation.
        next_observations: for each, the position of its next observation, which is always a new row.
        openings: the indices of the transitions that start a chain or an episode, whose observation is new too.
        episode_links: pairs of the final observation of an episode, and the first of that env's next.
        completed: for sequences, the positions that now have a whole window after them.
    """

    observations: list[int] = dataclasses.field(default_factory=list)
    next_observations: list[int] = dataclasses.field(default_factory=list)
    openings: list[int] = dataclasses.field(default_factory=list)
    episode_links: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    completed: list[int] = dataclasses.field(default_factory=list)


class Ring:
    """The rows of a replay, and which of them a draw may start from.

    Args:
        window: how many consecutive rows of one env a draw needs.
        alpha: the exponent of priorities, or None to draw uniformly.

    Attributes:
        next: for each row, the one after it in its env, or itself if there is none yet.
        previous: the one before it in its episode, or else row `capacity`, which holds the padding of a stack.
        acted: whether the row has an action, a reward and a next observation.
        random: whether exploration drew its action at random.
        added: how many transitions the ring has ever been given.
        written: how many rows it has ever written, which is the position of the next.
    """

    masks: np.ndarray | None
    _top_priority: float

    def __init__(self, spec: Spec, capacity: int, window: int, alpha: float | None) -> None:
        self.capacity = capacity
        self._window = window
        self._alpha = alpha
        self._frame_stack = spec.preprocessor.frame_stack
        self._chain_length = window + self._frame_stack - 1
        """How many of each env's newest rows are still to be linked to, or drawn from."""
        self._reach = capacity - _MOST_ROWS_OF_A_STEP
        """How far back a row may lie, and still outlast the next step."""
        row_types = spec.row_types()
        (self._mask_type,) = row_types["masks"]
        self._row_types: dict[str, RowType] = {
            **{f"observation_{index}": each for index, each in enumerate(row_types["observations"])},
            **{f"state_{index}": each for index, each in enumerate(row_types["network_states"])},
            "action": row_types["actions"][0],
            "reward": row_types["rewards"][0],
            **dict.fromkeys(("acted", "terminated", "drawable", "random"), ((), bool)),
            **dict.fromkeys(("next", "previous"), ((), np.int64)),
        }
        row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self._row_types.values())
        fix = "Lower replay_capacity, or make the observations smaller, as uint8 if they are images."
        check_fits_in_memory(f"A replay of {capacity:,} steps", capacity * row_bytes, fix)
        self.check_room_for(1)

        columns = {name: np.zeros((capacity + 1, *shape), dtype) for name, (shape, dtype) in self._row_types.items()}
        self._columns = columns
        self.observations = [column for name, column in columns.items() if name.startswith("observation_")]
        self.states = [column for name, column in columns.items() if name.startswith("state_")]
        self.actions = columns["action"]
        self.rewards = columns["reward"]
        self.acted = columns["acted"]
        self.terminated = columns["terminated"]
        self.random = columns["random"]
        self.next = columns["next"]
        self.previous = columns["previous"]
        self._drawable = columns["drawable"]

        self.previous[capacity] = capacity
        for column, frame in zip(self.observations, spec.preprocessor.padding):
            column[capacity] = frame
        self._priorities = None if alpha is None else Priorities(capacity)
        self.written = 0
        self.load(None)

    def check_room_for(self, envs: int) -> None:
        needed = envs * (self._chain_length + _MOST_ROWS_OF_A_STEP)
        if self.capacity < needed:
            raise ValueError(
                f"replay_capacity is {self.capacity}, but {envs} env(s) with these frames and sequences "
                f"need at least {needed}. Raise it."
            )

    @property
    def ready(self) -> bool:
        """Whether there is a row to draw."""
        return self._drawable_count > 0

    @property
    def termination_rate(self) -> float:
        return self._terminations / max(1, min(self.added, self.written, self.capacity))

    def add(self, transitions: Transitions) -> None:
        """Writes transitions over the oldest rows. The result does not depend on how they are cut into batches."""
        if self.masks is None and (transitions.masks is not None or transitions.next_masks is not None):
            self._make_masks()
        self.added += transitions.size
        if transitions.size == 1 and self._window == ONE_STEP and not transitions.first[0]:
            chain = self._chains[transitions.env_ids.item()]
            if chain and self.written - chain[0] <= self._reach:
                self._add_one(transitions, chain)
                return
        while True:
            start = self.written
            placement = self._place(transitions)
            if self.written > self.capacity:
                self._forget(np.arange(max(start, self.capacity), self.written) % self.capacity)
            placed = len(placement.observations)
            if placed == transitions.size:
                self._write(transitions, placement)
                return
            self._write(transitions.take(slice(placed)), placement)
            transitions = transitions.take(slice(placed, None))

    def _add_one(self, step: Transitions, chain: collections.deque[int]) -> None:
        """`add` for one step that continues a chain. Numbers as indices take a third of the time that arrays do."""
        row = chain[-1] % self.capacity
        next_row = self.written % self.capacity
        if self.written >= self.capacity:
            self._forget(np.array([next_row]))
        chain.append(self.written)
        self.written += 1

        for column, leaf in zip(self.observations + self.states, [*step.next_observations, *step.next_states]):
            column[next_row] = leaf[0]
        if self.masks is not None:
            self.masks[next_row] = True if step.next_masks is None else step.next_masks[0]
        self.previous[next_row] = row
        self.next[row] = self.next[next_row] = next_row
        self.actions[row] = step.actions[0]
        self.rewards[row] = step.rewards[0]
        self.terminated[row] = step.terminated[0]
        self.random[row] = step.random is not None and step.random[0]
        self.acted[row] = True
        self._terminations += bool(step.terminated[0])
        self._make_drawable(np.array([row]))

    def _place(self, transitions: Transitions) -> _Placement:
        """Gives transitions their positions, until one would overwrite a row that an earlier one links to."""
        placement = _Placement()
        # This loop runs for every step of every env, so it keeps to local names and calls no function of its own.
        observations = placement.observations
        next_observations = placement.next_observations
        chains = self._chains
        window = self._window
        has_sequences = window > ONE_STEP
        reach = self._reach
        written = oldest_needed = self.written
        limit = oldest_needed + reach
        for env_id, first in zip(transitions.env_ids.tolist(), transitions.first.tolist()):
            if written > limit:
                break
            chain = chains[env_id]
            if chain and chain[0] < oldest_needed:
                if written - chain[0] > reach:  # The ring has caught up with an idle env.
                    chain.clear()
                else:
                    oldest_needed = chain[0]
                    limit = oldest_needed + reach
            if first or not chain:
                placement.openings.append(len(observations))
                if chain:
                    placement.episode_links.append((chain[-1], written))
                chain.append(written)
                written += 1
                if has_sequences and len(chain) >= window:
                    placement.completed.append(chain[-window])
            observations.append(chain[-1])
            next_observations.append(written)
            chain.append(written)
            written += 1
            if has_sequences and len(chain) >= window:
                placement.completed.append(chain[-window])
        self.written = written
        return placement

    def _rows(self, positions: list[int]) -> np.ndarray:
        return np.fromiter(positions, np.int64, len(positions)) % self.capacity

    def _write(self, steps: Transitions, placement: _Placement) -> None:
        rows = self._rows(placement.observations)
        next_rows = self._rows(placement.next_observations)
        if placement.openings:
            openings = np.array(placement.openings)
            observations = [leaf[openings] for leaf in steps.observations]
            masks = None if steps.masks is None else steps.masks[openings]
            states = [leaf[openings] for leaf in steps.states]
            self._write_rows(rows[openings], observations, masks, states, previous=self.capacity)
        self._write_rows(next_rows, steps.next_observations, steps.next_masks, steps.next_states, previous=rows)
        self.actions[rows] = steps.actions
        self.rewards[rows] = steps.rewards
        self.terminated[rows] = steps.terminated
        self.random[rows] = False if steps.random is None else steps.random
        self.acted[rows] = True
        self.next[rows] = next_rows
        self._terminations += int(np.count_nonzero(steps.terminated))
        if placement.episode_links:
            ends, starts = np.array(placement.episode_links).T % self.capacity
            self.next[ends] = starts
        if self._window == ONE_STEP:
            self._make_drawable(rows)
        else:
            completed = self._rows(placement.completed)
            self._make_drawable(completed[self.acted[completed]])

    def _make_drawable(self, rows: np.ndarray) -> None:
        """With priorities, a new row gets the highest so far, so that it is soon learned from."""
        self._drawable[rows] = True
        self._drawable_count += len(rows)
        if self._priorities is not None:
            self._priorities.set(rows, self._top_priority)

    def _write_rows(
        self, rows: np.ndarray, observations: Leaves, masks: np.ndarray | None, states: Leaves, previous: Any
    ) -> None:
        for column, leaf in zip(self.observations, observations):
            column[rows] = leaf
        for column, leaf in zip(self.states, states):
            column[rows] = leaf
        if self.masks is not None:
            self.masks[rows] = True if masks is None else masks
        self.previous[rows] = previous
        self.next[rows] = rows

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
        self.masks = self._columns["mask"] = np.ones((self.capacity + 1, *self._mask_type[0]), bool)

    def draw(self, generator: np.random.Generator, count: int, beta: float) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows to learn from and, with priorities, their importance weights, the largest being 1."""
        if self._priorities is None:
            return self.draw_uniformly(generator, count), None
        rows = self._priorities.draw(generator, count)
        priorities = self._priorities.values[rows]
        return rows, ((priorities.min() / priorities) ** beta).astype(np.float32)

    def draw_uniformly(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Draws from all filled rows, a tenth more often than should be needed, and keeps the drawable ones."""
        size = min(self.written, self.capacity)
        tries = int(1.1 * count * size / self._drawable_count) + 8
        while True:
            rows: np.ndarray = (generator.random(tries) * size).astype(np.int64)
            rows = rows[self._drawable[rows]]
            if len(rows) >= count:
                return rows[:count]

    def prioritize(self, rows: np.ndarray, errors: np.ndarray) -> None:
        assert self._priorities is not None and self._alpha is not None
        finite = np.isfinite(errors)
        priorities = np.maximum(errors[finite].astype(np.float64), _SMALLEST_PRIORITY) ** self._alpha
        self._priorities.set(rows[finite], priorities)
        self._top_priority = float(priorities.max(initial=self._top_priority))

    def ages(self, rows: np.ndarray) -> np.ndarray:
        """How many rows have been written after each of these."""
        return (self.written - 1 - rows) % self.capacity

    def frames(self, rows: np.ndarray) -> list[np.ndarray]:
        """The observations of rows; if frames are stacked, with an axis for them after those of `rows`."""
        stacks = self.stacks(rows)
        return [column.take(stacks, axis=0) for column in self.observations]

    def stacks(self, rows: np.ndarray) -> np.ndarray:
        """The row of each of the frames that `frames` gives."""
        if self._frame_stack == 1:
            return rows
        history = [rows]
        for _ in range(self._frame_stack - 1):
            history.append(self.previous[history[-1]])
        return np.stack(history[::-1], axis=-1)

    def starts_episode(self, rows: np.ndarray) -> np.ndarray:
        return self.previous[rows] == self.capacity

    def transitions(self, rows: np.ndarray) -> Transitions:
        """The single steps from some rows, without their envs, states or stacked frames."""
        following: np.ndarray = self.next.take(rows)
        return Transitions(
            env_ids=np.zeros(len(rows), np.int64),
            first=self.starts_episode(rows),
            observations=[column[rows] for column in self.observations],
            masks=None if self.masks is None else self.masks[rows],
            states=[],
            actions=self.actions[rows],
            rewards=self.rewards[rows],
            terminated=self.terminated[rows],
            next_observations=[column[following] for column in self.observations],
            next_masks=None if self.masks is None else self.masks[following],
            next_states=[],
        )

    def snapshot(self) -> _format.Ring:
        size = min(self.written, self.capacity)
        return {
            "columns": {name: column[:size] for name, column in self._columns.items()},
            "priorities": None if self._priorities is None else self._priorities.values[:size],
            "top_priority": self._top_priority,
            "written": self.written,
            "added": self.added,
            "chains": [(env_id, list(chain)) for env_id, chain in self._chains.items()],
        }

    def check_snapshot(self, saved: _format.Ring, capacity: int) -> None:
        """Refuses a snapshot, of a ring of `capacity` rows, that is damaged or holds other steps than this ring."""
        check_schema(saved, _format.Ring, "the replay")
        columns = saved["columns"]
        size = min(saved["written"], capacity)
        row_types = self._row_types | ({"mask": self._mask_type} if "mask" in columns else {})
        if columns.keys() != row_types.keys():
            raise Damage(f"the replay has the columns {list(columns)!r:.500}, not {list(row_types)}")
        for name, row_type in row_types.items():
            check_rows(f"the replay's {name}", [columns[name]], size, [row_type])
        links = np.concatenate([columns["next"], columns["previous"][columns["previous"] != capacity]])
        positions = [position for _, chain in saved["chains"] for position in chain]
        if not ((links >= 0) & (links < size)).all() or any(position >= saved["written"] for position in positions):
            raise Damage("a link in the replay leads to no row")
        if self._priorities is not None:
            check_rows("the replay's priorities", [saved["priorities"]], size, [((), np.float64)])
            priorities = np.append(np.asarray(saved["priorities"]), saved["top_priority"])
            if not (np.isfinite(priorities).all() and (priorities >= 0).all() and saved["top_priority"] > 0):
                raise Damage("a priority in the replay is negative or not finite")

    def load(self, snapshot: _format.Ring | None) -> None:
        """Takes over a snapshot, or becomes empty. Rows that were never written stay untouched, and take no memory."""
        used = min(self.written, self.capacity)
        saved = snapshot or _format.Ring(columns={}, priorities=None, top_priority=1.0, written=0, added=0, chains=[])
        self.written = saved["written"]
        self.added = saved["added"]
        self._top_priority = saved["top_priority"]
        self._chains: dict[int, collections.deque[int]] = collections.defaultdict(
            functools.partial(collections.deque, maxlen=self._chain_length)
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
        self._drawable_count = int(self._drawable[: self.written].sum())
        self._terminations = int(self.terminated[: self.written].sum())
        if self._priorities is not None and (used or self.written):
            self._priorities.set_all(np.zeros(0) if saved["priorities"] is None else saved["priorities"])


def resized(saved: _format.Ring, old_capacity: int, capacity: int, frame_stack: int) -> _format.Ring:
    """A saved ring for another capacity: the newest rows that fit, as if they were all that was ever written."""
    old = saved["columns"]
    written = saved["written"]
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
    whole = np.ones(len(columns["next"]), bool)
    later = dropped
    for _ in range(frame_stack - 1):
        later = columns["next"][later[columns["acted"][later]]]
        whole[later] = False
    return whole
