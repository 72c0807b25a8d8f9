"""The steps that a discriminator learns from: the expert's, and the learner's earlier ones."""

import math
from typing import NamedTuple

import numpy as np

from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase._storage._schema import check_schema
from rlphase._types import Array
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.demonstrations._encoding import encode_episodes
from rlphase.demonstrations._episode import endings
from rlphase.envs._transitions import Transitions
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.inputs._spec import Spec
from rlphase.spaces import Leaves

_SAMPLES_KEPT = 8
_MOST_BYTES = 2**25
"""Of the observations of past steps. Every checkpoint holds them."""


class Steps(NamedTuple):
    """What a discriminator may see of transitions. It lacks the rewards, and what demonstrations do not hold."""

    observations: Leaves
    actions: Array
    next_observations: Leaves
    terminated: Array
    masks: Array | None = None

    @classmethod
    def of(cls, steps: Transitions) -> "Steps":
        return cls(steps.observations, steps.actions, steps.next_observations, steps.terminated, steps.masks)

    def columns(self) -> list[np.ndarray]:
        masks = [] if self.masks is None else [self.masks]
        return [*self.observations, *self.next_observations, self.actions, self.terminated, *masks]


class Expert:
    """The steps of the demonstrations.

    Args:
        needs_actions: whether a step has its action.
        needs_next: whether it has its next observation.

    Attributes:
        step_limit: the env's, which tells time-outs from terminations.
    """

    def __init__(
        self, demonstrations: Demonstrations, preprocessor: Preprocessor, *, needs_actions: bool, needs_next: bool
    ) -> None:
        encoded = encode_episodes(demonstrations, preprocessor, needs_actions=needs_actions)
        self._episodes = list(demonstrations)
        self._with_next = needs_next
        self.step_limit: int | None = None
        self._rates: dict[int | None, tuple[float, float]] = {}

        lengths = np.array([len(each.leaves[0]) for each in encoded])
        starts = lengths.cumsum() - lengths
        steps = lengths - 1 if needs_next else [len(episode) for episode in self._episodes]
        self._rows = np.concatenate([start + np.arange(count) for start, count in zip(starts, steps)])
        """For each step, the row of its observation."""
        if not len(self._rows):
            raise ValueError(
                "The demonstrations hold no step together with the observation after it. Give longer ones."
            )
        self._observations = [np.concatenate(column) for column in zip(*(each.leaves for each in encoded))]
        actions = [each.actions[:count] for each, count in zip(encoded, steps) if each.actions is not None]
        self._actions = np.concatenate(actions) if actions else None
        masks = [each.masks for each in encoded if each.masks is not None]
        self._masks = np.concatenate(masks) if masks else None

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        steps = generator.integers(len(self._rows), size=count)
        rows = self._rows[steps]
        return Steps(
            observations=[leaf[rows] for leaf in self._observations],
            actions=None if self._actions is None else self._actions[steps],
            next_observations=[leaf[rows + 1] for leaf in self._observations] if self._with_next else [],
            terminated=None,
            masks=None if self._masks is None else self._masks[rows],
        )

    def termination_rates(self) -> tuple[float, float]:
        """The least and the most that the share of steps which end the task can be."""
        if self.step_limit not in self._rates:
            ended = endings(self._episodes, self.step_limit, "the learner neither gains nor loses by ending as often")
            steps = sum(map(len, self._episodes))
            self._rates[self.step_limit] = ended.count(True) / steps, (len(ended) - ended.count(False)) / steps
        return self._rates[self.step_limit]


class PastSteps:
    """A reservoir of all that an on-policy learner has done, so that a discriminator does not forget its mistakes.

    The n-th sample has a part in it in proportion to 1 / n. With equal parts, a long run would crowd out the early
    steps, which are those that a fresh agent takes.

    Args:
        share: how much of each sample it replaces. At 0 it keeps nothing.
    """

    def __init__(self, preprocessor: Preprocessor, share: float) -> None:
        self._preprocessor = preprocessor
        self._share = share
        self._kept: Steps | None = None
        self._samples = 0

    def mixed_into(self, latest: Steps, generator: np.random.Generator) -> Steps:
        """Takes in a sample of the learner's latest steps, and returns it with a share replaced by past ones."""
        if not self._share:
            return latest
        if not self._preprocessor.observations.has_mask:  # Masks from `info` may come and go.
            latest = latest._replace(masks=None)
        count = len(latest.terminated)
        kept = self._take_in(latest, count, generator)
        mixed = map_tensors(np.array, latest)
        rows = np.flatnonzero(generator.random(count) < self._share)
        _copy(kept, generator.integers(len(kept.terminated), size=len(rows)), mixed, rows)
        return mixed

    def _take_in(self, latest: Steps, count: int, generator: np.random.Generator) -> Steps:
        self._samples += 1
        if self._kept is None:
            step_bytes = 2 * sum(frame.nbytes for frame in self._preprocessor.padding)
            rows = np.arange(max(1, min(_SAMPLES_KEPT * count, _MOST_BYTES // step_bytes))) % count
            self._kept = map_tensors(lambda column: column[rows], latest)
        else:
            rows = np.flatnonzero(generator.random(len(self._kept.terminated)) < _part_of_newest(self._samples))
            _copy(latest, np.arange(len(rows)) % count, self._kept, rows)
        return self._kept

    def mixed_termination_rate(self, latest_rate: float) -> float:
        if self._kept is None:
            return latest_rate
        return latest_rate + self._share * (float(self._kept.terminated.mean()) - latest_rate)

    def snapshot(self) -> _format.PastSteps | None:
        return None if self._kept is None else {"bursts": self._samples, "columns": self._kept.columns()}

    def load(self, snapshot: _format.PastSteps | None) -> None:
        check_schema(snapshot, _format.PastSteps | None, "the past steps")
        self._kept = None if snapshot is None else self._checked(list(map(np.array, snapshot["columns"])))
        self._samples = 0 if snapshot is None else snapshot["bursts"]

    def _checked(self, columns: list[np.ndarray]) -> Steps:
        leaves = len(self._preprocessor.padding)
        before = columns[:leaves]
        after = columns[leaves : 2 * leaves]
        actions, terminated, *masks = columns[2 * leaves :]
        spec = Spec(self._preprocessor, (), {})
        rows = max(1, len(actions))
        spec.check_saved("the past steps", rows, observations=before, actions=actions, flags=terminated)
        spec.check_saved("the past steps", rows, observations=after, masks=masks or None)
        return Steps(before, actions, after, terminated, *masks)


def _part_of_newest(samples: int) -> float:
    harmonic_sum = math.log(samples + 0.5) + np.euler_gamma
    return 1 / (samples * harmonic_sum)


def _copy(source: Steps, source_rows: np.ndarray, target: Steps, target_rows: np.ndarray) -> None:
    for theirs, own in zip(source.columns(), target.columns()):
        own[target_rows] = theirs[source_rows]
