"""The unit in which a replay hands out its rewards, with `normalize_rewards`. It stores them as they came."""

import numpy as np

from rlphase._storage import _format
from rlphase._storage._schema import check_schema, check_shaped_like
from rlphase.buffers._buffer import RewardFunction
from rlphase.buffers._reward_scale import RewardScale
from rlphase.buffers._ring import Ring
from rlphase.envs._transitions import Transitions

_RECENT_STEPS = 10
"""About how many rewards before a time-out are taken to go on for ever."""
_LARGEST_BONUS = 100.0
"""In large rewards: what a value may exceed that of a large reward at every step by."""
_MEASURE_EVERY = 256
"""Env steps between measurements of learned rewards."""
_MEASURED_STEPS = 1024


class BoundedScale:
    """Divides rewards by the deviation of their discounted return, or by more if values would pass a limit.

    The deviation alone bounds nothing: it is small for rare rewards, for short episodes and for one that never ends.
    So this also keeps the largest value that the rewards so far suggest. That is a discounted return, or what the
    last rewards before a time-out are worth if they go on for ever, as bootstrapping assumes.

    Args:
        discount: the weight of the next step's value.
        value_limit: what that largest value may be scaled to, or None for any size.
    """

    def __init__(self, discount: float, value_limit: float | None) -> None:
        self._discount = discount
        self._value_limit = value_limit
        self._deviation = RewardScale(discount)
        self._largest_value = 0.0
        self._episodes: dict[int, tuple[float, float]] = {}
        """For each env whose episode has not terminated: its discounted return, and the mean of its recent rewards."""

    def add(self, steps: Transitions) -> None:
        self._deviation.add(steps)
        if self._value_limit is None:
            return
        columns = steps.env_ids, steps.first, steps.rewards, steps.terminated
        for env_id, first, reward, terminated in zip(*(column.tolist() for column in columns)):
            if first and env_id in self._episodes:  # The episode before this one was cut off.
                _, recent = self._episodes.pop(env_id)
                self._largest_value = max(self._largest_value, abs(recent) / (1 - self._discount))
            total, recent = self._episodes.pop(env_id, (0.0, reward))
            total = reward + self._discount * total
            self._largest_value = max(self._largest_value, abs(total))
            if not terminated:
                self._episodes[env_id] = total, recent + (reward - recent) / _RECENT_STEPS

    def make_room_for(self, returns: np.ndarray, discounts: np.ndarray) -> None:
        """Raises the largest value to what any of some n-step returns is worth if it is earned again and again."""
        if self._value_limit is not None:
            self._largest_value = max(self._largest_value, float((np.abs(returns) / (1 - discounts)).max()))

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        scaled = self._deviation.scaled(rewards)
        if self._value_limit is None or not self._largest_value:
            return scaled
        # A stray reward must not shrink all others for good.
        credible = self._deviation.moments.large_reward * (1 / (1 - self._discount) + _LARGEST_BONUS)
        bounded = (rewards / (min(self._largest_value, credible) / self._value_limit)).astype(np.float32)
        return np.where(np.abs(bounded) < np.abs(scaled), bounded, scaled)

    def snapshot(self) -> _format.BoundedScale:
        return {
            "return_moments": self._deviation.moments.snapshot(),
            "returns": list(self._deviation.returns.items()),
            "largest_value": self._largest_value,
            "episodes": [(env_id, total, recent) for env_id, (total, recent) in self._episodes.items()],
        }

    def load(self, snapshot: _format.BoundedScale) -> None:
        moments = self._deviation.moments
        check_shaped_like("the statistics of the returns", snapshot["return_moments"], moments.snapshot())
        moments.load(snapshot["return_moments"])
        self._deviation.returns = dict(snapshot["returns"])
        self._largest_value = snapshot["largest_value"]
        self._episodes = {env_id: (total, recent) for env_id, total, recent in snapshot["episodes"]}


class ReplayScale:
    """One scale for the env's rewards, and one for those that GAIL or AIRL gives in their place.

    The first sees each step as it arrives. Learned rewards change, so the second keeps measuring stored steps.
    """

    def __init__(self, discount: float, value_limit: float | None) -> None:
        self._of_env = BoundedScale(discount, value_limit)
        self._of_learned = BoundedScale(discount, value_limit)
        self._measured_at: int | None = None
        """In which period of the replay's steps the learned rewards were last measured."""

    def add(self, steps: Transitions) -> None:
        # An imitator ignores the env's rewards, so they may be anything.
        if steps.size and np.isfinite(steps.rewards).all():
            self._of_env.add(steps)

    def for_draw(self, ring: Ring, generator: np.random.Generator, learned: RewardFunction | None) -> BoundedScale:
        """The scale for a draw from `ring`, whose rewards are the stored ones, or else the `learned` ones."""
        if learned is None:
            return self._of_env
        period = ring.added // _MEASURE_EVERY
        if period != self._measured_at:
            self._measured_at = period
            steps = _consecutive_steps(ring, generator, _MEASURED_STEPS)
            self._of_learned.add(steps._replace(rewards=learned(steps)))
        return self._of_learned

    def snapshot(self) -> _format.ReplayScale:
        return {"reward_scales": (self._of_env.snapshot(), self._of_learned.snapshot(), self._measured_at)}

    def load(self, snapshot: _format.ReplayScale) -> None:
        """Takes its entry of a replay's snapshot. If that replay scaled no rewards, it stays as it is."""
        check_schema(snapshot, _format.ReplayScale, "the buffer")
        if "reward_scales" in snapshot:
            of_env, of_learned, self._measured_at = snapshot["reward_scales"]
            self._of_env.load(of_env)
            self._of_learned.load(of_learned)


def _consecutive_steps(ring: Ring, generator: np.random.Generator, count: int) -> Transitions:
    """An env's steps from a random one on, through its episodes. After its newest, they go on from another."""
    rows: list[int] = []
    first = []
    row = None
    while len(rows) < count:
        goes_on = row is not None and ring.acted[row]
        if row is not None and not goes_on:
            row = ring.next[row]  # From a final observation to the next episode.
        if row is None or not ring.acted[row]:
            (row,) = ring.draw_uniformly(generator, 1)
        rows.append(row)
        first.append(not goes_on)
        row = ring.next[row]
    return ring.transitions(np.array(rows))._replace(first=np.array(first))
