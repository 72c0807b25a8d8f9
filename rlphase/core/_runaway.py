"""Warns when values run away because BatchNorm gives the targets other statistics than the loss."""

import warnings
from collections.abc import Iterable

import numpy as np

from rlphase import _keras_compat
from rlphase._types import Row
from rlphase.buffers._buffer import Buffer
from rlphase.buffers._replay import ReplayBuffer
from rlphase.networks import Network
from rlphase.networks._flags import is_batch_norm
from rlphase.phase import PhaseTable

_OVERSHOOT = 2.0
"""Times the largest possible value. Sound runs pass that value by a quarter or so."""


class RunawayWatch:
    """Holds the metric "mean_q" against the value of the largest reward at every step, and warns once.

    The loss fits a network under each batch's statistics, and so never corrects what it gives under the moving ones.
    Targets that use the moving ones feed that error back.
    """

    def __init__(self) -> None:
        self._largest_reward = 1.0  # A new network's values are about 1, however small the rewards are.
        self._is_done = False

    def check(self, metrics: Row, source: Buffer, targets: Iterable[Network], phases: PhaseTable) -> None:
        """Takes the metrics of the updates that were just made from `source`."""
        # The stored rewards set no limit if they are rescaled or replaced, or if entropy is added to them.
        if not isinstance(source, ReplayBuffer) or source.reward_scale is not None or "temperature" in metrics:
            return
        reward_per_step = abs(metrics.get("mean_q", 0.0)) * (1 - source.discount)
        if self._is_done or reward_per_step <= _OVERSHOOT * self._largest_reward:
            return
        layers = (layer for target in targets for layer in _keras_compat.sublayers(target))
        phase = getattr(phases, "target", None)  # An agent of one's own may have no such pass.
        if phase is None or phase.training or not any(is_batch_norm(layer) and layer.trainable for layer in layers):
            self._is_done = True
            return
        rewards = source.contents()["columns"]["reward"]
        self._largest_reward = float(np.abs(rewards).max(initial=self._largest_reward))
        if reward_per_step > _OVERSHOOT * self._largest_reward:
            self._is_done = True
            warnings.warn(
                f"The values are running away: mean_q is {metrics['mean_q']:.3g}, and no return can pass "
                f"{self._largest_reward / (1 - source.discount):.3g}. BatchNorm gives the loss the batch's statistics, "
                "but the targets its moving ones. Use normalize_observations=True in place of a leading BatchNorm, "
                "add layer normalisation, or set phases=Phases(target=TRAIN.probe(), next_action=TRAIN.probe()).",
                stacklevel=4,
            )
