"""The memory of an on-policy agent: the transitions since its last round."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlphase.experience._normalizer import Moments
from rlphase.experience._transitions import Relabel, Steps, Transition, stack_sights, unstack_sights


def _stack(transitions: Sequence[tuple]) -> Transition:
    stream, first, before, action, reward, after, terminated, state, next_state = zip(*transitions)
    return Transition(
        stream=np.array(stream),
        first=np.array(first, bool),
        before=stack_sights(before),
        action=np.array(action),
        reward=np.array(reward, np.float32),
        after=stack_sights(after),
        terminated=np.array(terminated, bool),
        state=[np.array(column) for column in zip(*state)],
        next_state=[np.array(column) for column in zip(*next_state)],
    )


class Rollout:
    """Gathers transitions, and hands them out `size` at a time.

    Args:
        discount: if given, rewards are divided by the running deviation of the discounted return.
    """

    _waiting: list[tuple]
    """Transitions as plain tuples, which Python's garbage collector leaves alone. Named ones would pile up
    and set off full collections, each of which walks all of TensorFlow's objects."""

    def __init__(self, size: int, discount: float | None) -> None:
        self._size, self._discount = size, discount
        self.return_moments = Moments(())
        self.load(None)

    def add(self, transition: Transition) -> None:
        stream, first, before, action, reward, after, terminated, state, next_state = transition
        seen, then = (tuple(before.leaves), before.mask), (tuple(after.leaves), after.mask)
        self._waiting.append((stream, first, seen, action, reward, then, terminated, tuple(state), tuple(next_state)))
        self.added += 1

    @property
    def ready(self) -> bool:
        return len(self._waiting) >= self._size

    @property
    def termination_rate(self) -> float:
        return float(np.mean([Transition(*row).terminated for row in self._waiting[: self._size]]))

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        stacked = _stack(self._waiting[: self._size])
        rows = generator.integers(len(stacked.action), size=count)
        before, after = ([leaf[rows] for leaf in sight.leaves] for sight in (stacked.before, stacked.after))
        return Steps(before, stacked.action[rows], after)

    def take(self, relabel: Relabel | None) -> Transition:
        """The oldest transitions, env after env. `first` marks each row that does not continue the one above."""
        taken, self._waiting = self._waiting[: self._size], self._waiting[self._size :]
        rows = _stack(sorted(taken, key=lambda row: row[0]))
        if relabel is not None:
            rows = rows._replace(
                reward=relabel(Steps(rows.before.leaves, rows.action, rows.after.leaves), rows.terminated)
            )
        if self._discount is not None:
            rows = rows._replace(reward=self._scaled_rewards(rows, self._discount))
        return rows._replace(first=rows.first | (np.diff(rows.stream, prepend=rows.stream[0] - 1) != 0))

    def _scaled_rewards(self, rows: Transition, discount: float) -> np.ndarray:
        returns = []
        for stream, first, reward in zip(rows.stream.tolist(), rows.first.tolist(), rows.reward.tolist()):
            returns.append(reward + (0.0 if first else discount * self._returns.get(stream, 0.0)))
            self._returns[stream] = returns[-1]
        self.return_moments.add_many(np.array(returns))
        # Returns that do not vary give no scale, and dividing by their deviation would blow the rewards up.
        deviation = max(float(self.return_moments.deviation), 0.01 * abs(float(self.return_moments.mean)))
        return (rows.reward / (deviation or 1.0)).astype(np.float32)

    def layout(self) -> dict[str, Any]:
        return {}

    def snapshot(self) -> dict[str, Any]:
        return {
            "waiting": _stack(self._waiting)._asdict() if self._waiting else None,
            "added": self.added,
            "returns": list(self._returns.items()),
        }

    def load(self, snapshot: dict[str, Any] | None) -> None:
        """Takes over a snapshot, or becomes empty."""
        self._waiting = []
        self._returns: dict[int, float] = {}
        self.added = 0
        if snapshot is None:
            return
        self._returns, self.added = dict(snapshot["returns"]), snapshot["added"]
        if (saved := snapshot["waiting"]) is not None:
            columns = {name: saved[name].tolist() for name in ("stream", "first", "reward", "terminated")}
            columns |= {name: unstack_sights(*saved[name]) for name in ("before", "after")}
            columns["action"] = np.array(saved["action"])
            for name in ("state", "next_state"):
                columns[name] = [[np.array(leaf[row]) for leaf in saved[name]] for row in range(len(saved["first"]))]
            self._waiting = list(zip(*(columns[name] for name in Transition._fields)))
