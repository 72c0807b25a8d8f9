"""A sample of all that an on-policy learner has done, so that a discriminator does not forget its mistakes."""

import math

import numpy as np

from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase._storage._schema import check_rows
from rlphase.buffers._saved_steps import observation_types
from rlphase.envs._transitions import Steps
from rlphase.inputs._preprocessor import Preprocessor

_BURSTS_KEPT = 8
_MOST_BYTES = 2**25
"""Of observations. Every checkpoint holds them."""


class PastSteps:
    """A reservoir, in which the n-th burst has a part in proportion to 1 / n.

    With equal parts, a long run would crowd out the early steps, which are those that a fresh agent takes.

    Args:
        share: how much of each burst it replaces. At 0 it keeps nothing.
    """

    def __init__(self, preprocessor: Preprocessor, share: float) -> None:
        self._preprocessor, self._share = preprocessor, share
        self._kept: Steps | None = None
        self._bursts = 0

    def mixed_into(self, latest: Steps, generator: np.random.Generator) -> Steps:
        """Takes in the steps of a burst, and returns them with a share replaced by past ones."""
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
        self._bursts += 1
        if self._kept is None:
            step_bytes = 2 * sum(frame.nbytes for frame in self._preprocessor.padding)
            rows = np.arange(max(1, min(_BURSTS_KEPT * count, _MOST_BYTES // step_bytes))) % count
            self._kept = map_tensors(lambda column: column[rows], latest)
        else:
            rows = np.flatnonzero(generator.random(len(self._kept.terminated)) < _part_of_newest(self._bursts))
            _copy(latest, np.arange(len(rows)) % count, self._kept, rows)
        return self._kept

    def mixed_termination_rate(self, latest_rate: float) -> float:
        if self._kept is None:
            return latest_rate
        return latest_rate + self._share * (float(self._kept.terminated.mean()) - latest_rate)

    def snapshot(self) -> _format.PastSteps | None:
        return None if self._kept is None else {"bursts": self._bursts, "columns": _columns(self._kept)}

    def load(self, snapshot: _format.PastSteps | None) -> None:
        if snapshot is None:
            self._kept, self._bursts = None, 0
            return
        actions, has_mask = self._preprocessor.actions, self._preprocessor.observations.has_mask
        seen, columns = observation_types(self._preprocessor), list(map(np.array, snapshot["columns"]))
        types = [*seen, *seen, (actions.shape, actions.dtype), ((), bool), *[((actions.mask_size,), bool)] * has_mask]
        check_rows("the past steps", columns, max(1, len(columns[0])), types)
        before, after = columns[: len(seen)], columns[len(seen) : 2 * len(seen)]
        chosen, terminated, *masks = columns[2 * len(seen) :]
        self._kept, self._bursts = Steps(before, chosen, after, terminated, *masks), snapshot["bursts"]


def _part_of_newest(bursts: int) -> float:
    harmonic_sum = math.log(bursts + 0.5) + np.euler_gamma
    return 1 / (bursts * harmonic_sum)


def _columns(steps: Steps) -> list[np.ndarray]:
    masks = [] if steps.masks is None else [steps.masks]
    return [*steps.observations, *steps.next_observations, steps.actions, steps.terminated, *masks]


def _copy(source: Steps, picks: np.ndarray, target: Steps, rows: np.ndarray) -> None:
    for theirs, own in zip(_columns(source), _columns(target)):
        own[rows] = theirs[picks]
