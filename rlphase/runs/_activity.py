"""What differs between the runs of `train`, `train_offline` and `clone_behavior`."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlphase._types import Row
from rlphase.acting._episodes import Episode

if TYPE_CHECKING:
    from rlphase.core._agent import Agent


class Activity:
    """What a run counts, logs and saves, beside the agent. This base class is for `train`, and counts env steps.

    Attributes:
        name: the function that runs it. A folder resumes only the activity that began it.
        unit: what `count` counts, and the first key of each row of the history.
        title: what the progress display calls it.
        data_checksum: that of the demonstrations that it learns from, if any.
        print_every: where there is no bar, only the log points at multiples of this, and the last, are printed.
        settings: its own arguments that bear on what is learned, for the run's config.json.
    """

    name = "train"
    unit = "steps"
    data_checksum: int | None = None
    print_every = 1

    def __init__(self, agent: "Agent[Any]") -> None:
        self.agent = agent
        self.title = type(agent).__name__
        self.settings: dict[str, Any] = {}

    @property
    def count(self) -> int:
        """How far it has come."""
        return self.agent.steps

    @property
    def has_stopped_early(self) -> bool:
        """Whether it has nothing more to do, whatever its count."""
        return False

    def begin_stretch(self) -> None:
        """Is called at the start and after each log point."""
        self._began_at = time.monotonic()
        self._began_with = self.count

    def row(self, means: Row, episodes: Sequence[Episode]) -> Row:
        """The metrics of a log point, from the means since the last one and the latest episodes."""
        agent = self.agent
        seconds = max(time.monotonic() - self._began_at, 1e-9)
        return {
            "steps": agent.steps,
            "updates": agent.updates,
            **_about(episodes),
            "loss": math.nan,
            **means,
            **agent.policy.metrics(agent.steps),
            **self.about_optimizers(),
            "steps_per_second": (self.count - self._began_with) / seconds,
        }

    def about_optimizers(self) -> Row:
        registry = self.agent.registry
        return registry.learning_rates(self.agent.steps) | {"skipped_updates": registry.skipped_updates()}

    def snapshot(self) -> Any:
        """What it needs to go on exactly, beside the agent; or None."""
        return None

    def load(self, snapshot: Any) -> None:
        """Takes over what `snapshot` gave, once the agent is restored. A live agent may have changed since."""


def _about(episodes: Sequence[Episode]) -> Row:
    def mean(values: list[Any]) -> float:
        known = [value for value in values if value is not None]
        return sum(known) / len(known) if known else math.nan

    row = {
        "train/return": mean([episode.total for episode in episodes]),
        "train/length": mean([episode.length for episode in episodes]),
    }
    if any(episode.success is not None for episode in episodes):
        row["train/success"] = mean([bool(episode.success) for episode in episodes])
    return row
