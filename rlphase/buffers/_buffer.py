"""The contract between what keeps transitions and what learns from them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from rlphase._storage._schema import check_same
from rlphase._types import Nest
from rlphase.envs._transitions import Steps, Transitions

RewardFunction: TypeAlias = Callable[[Steps], np.ndarray]
ErrorSink: TypeAlias = Callable[[tf.Tensor], None]

OTHER_BUFFER = "Build the agent as it was built then, or leave its buffer behind with weights_only=True."


class Sample(NamedTuple):
    """The data of one compiled call.

    Attributes:
        arrays: `slots` batches, one after the other.
        unpack: makes what `train_step` takes of one batch's tensors, and of where its errors go.
        used: how many of the batches to learn from. A short burst is drawn full, so that one trace serves all.
        updates: what that adds to `agent.updates`.
        prioritize: takes the errors of the one batch, if the buffer wants them.
        train_every: the transitions from one burst of updates to the next.
    """

    arrays: Nest
    unpack: Callable[[Nest, ErrorSink | None], Any]
    slots: int
    used: int
    updates: int
    prioritize: Callable[[np.ndarray], None] | None = None
    train_every: int = 1


class Buffer:
    """Keeps transitions, and says when updates are due and what they learn from.

    Attributes:
        discount: the weight of the next step's value.
        on_policy: whether a sample must be learned from by the very policy that collected it.
    """

    discount: float
    on_policy: bool

    def add(self, transitions: Transitions) -> None:
        """Keeps transitions, which may make updates due."""
        raise NotImplementedError

    @property
    def updates_due(self) -> int:
        """How many calls of `train_step` are due."""
        raise NotImplementedError

    @property
    def steps_until_due(self) -> int:
        """How many transitions it takes at least to make more of them due."""
        raise NotImplementedError

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        """Draws for some of the updates that are due, which then no longer are.

        Args:
            generator: makes the draws.
            steps: what schedules are read at.
            rewards: gives rewards in place of the env's.
        """
        raise NotImplementedError

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        """Single steps, drawn uniformly from those that the next sample comes from."""
        raise NotImplementedError

    @property
    def termination_rate(self) -> float:
        """The share of those steps that end the task."""
        raise NotImplementedError

    def expect_envs(self, count: int) -> None:
        """Learns how many envs will feed it, and refuses if it cannot hold so many."""

    @property
    def warming_up(self) -> bool:
        """Whether it waits to be filled before it makes any update due."""
        return False

    def why_no_update(self) -> str:
        """What has to happen before the next update."""
        raise NotImplementedError

    def snapshot(self) -> Any:
        """Its counters and statistics, which every checkpoint keeps."""
        raise NotImplementedError

    def load(self, snapshot: Any) -> None:
        """Takes over what `snapshot` gave."""
        raise NotImplementedError

    def layout(self) -> dict[str, Any]:
        """What saved transitions must agree on to be loaded here."""
        return {}

    def contents(self) -> Any:
        """Its transitions, which a checkpoint may leave out."""
        raise NotImplementedError

    def fit_contents(self, layout: dict[str, Any], contents: Any) -> Any:
        """Saved contents as `load_contents` takes them. It raises if they do not fit, and changes nothing."""
        check_same(layout, self.layout(), OTHER_BUFFER)
        return contents

    def load_contents(self, contents: Any) -> None:
        """Takes over what `contents` gave, or for None becomes empty."""
        raise NotImplementedError


class Relabeled(NamedTuple):
    """A view of a buffer, with other rewards than the env's."""

    buffer: Buffer
    rewards: RewardFunction

    @property
    def on_policy(self) -> bool:
        return self.buffer.on_policy

    @property
    def updates_due(self) -> int:
        return self.buffer.updates_due

    def sample(self, generator: np.random.Generator, steps: int) -> Sample:
        return self.buffer.sample(generator, steps, self.rewards)
