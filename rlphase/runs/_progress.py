"""Shows how training is going: a bar on a terminal, plain lines elsewhere."""

import datetime
import math
import sys
import time
from collections.abc import Iterable, Mapping

from rich import progress
from rich.console import Console
from rich.table import Column

from rlphase._text import printable

_SHOWN = {
    "train/return": "return {:.1f}",
    "train/length": "length {:.0f}",
    "train/success": "success {:.0%}",
    "eval/return": "eval {:.1f}",
    "eval/success": "eval success {:.0%}",
    "loss": "loss {:.3g}",
    "held_out_loss": "held out {:.3g}",
}
_DETAILS = {
    "mean_q": "Q {:.3g}",
    "epsilon": "epsilon {:.2f}",
    "learning_rate": "lr {:.2g}",
    "clip_fraction": "clipped {:.0%}",
    "explained_variance": "explained {:.2f}",
}


def _short(value: float | str) -> str:
    return value[:40] if isinstance(value, str) else f"{value:.4g}"


def new_bars() -> progress.Progress:
    """A display with a bar for each of its tasks."""
    return progress.Progress(
        progress.TextColumn("{task.description}", style="bold", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[status]}", markup=False, table_column=Column(ratio=1)),
        console=Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        expand=True,
    )


class Progress:
    """Writes to standard error, which leaves standard output to the user's script.

    Args:
        bars: a display that it shares with other runs, in place of one of its own.
    """

    def __init__(
        self,
        name: str,
        start: int,
        end: int,
        *,
        shown: bool,
        unit: str = "steps",
        bars: progress.Progress | None = None,
    ) -> None:
        self._name = name
        self._start = start
        self._end = end
        self._shown = shown
        self._unit = unit
        self._began = time.monotonic()
        self._latest: dict[str, float] = {}
        self._own_keys: dict[str, None] = {}
        self._bar = None
        if shown and sys.stderr.isatty():
            self._bar = bars or new_bars()
            self._task = self._bar.add_task(name, total=end - start, status="compiling")
            self._bar.start()

    def _speed(self, steps: int) -> float:
        return (steps - self._start) / max(time.monotonic() - self._began, 1e-9)

    def _status(self, steps: int) -> str:
        speed = self._speed(steps)
        left = datetime.timedelta(seconds=round(max(self._end - steps, 0) / speed)) if speed else "?"
        own = [printable(f"{key} {_short(self._latest[key])}") for key in self._own_keys if key in self._latest]
        figures = [*self._figures(_SHOWN), *own, *self._figures(_DETAILS)]
        return "  ".join([f"{steps:,}/{self._end:,}", *figures, f"{speed:,.0f} {self._unit}/s", f"{left} left"])

    def _figures(self, forms: Mapping[str, str]) -> list[str]:
        known = [key for key in forms if key in self._latest and key not in self._own_keys]
        return [forms[key].format(self._latest[key]) for key in known]

    def move(self, steps: int) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=steps - self._start, status=self._status(steps))

    def log(self, metrics: Mapping[str, float], own_keys: Iterable[str], *, printed: bool = True) -> None:
        """`own_keys` are those that the user has named. Unless they are `printed`, only a bar shows the metrics."""
        self._own_keys |= dict.fromkeys(own_keys)
        self._latest |= {
            key: value for key, value in metrics.items() if isinstance(value, str) or not math.isnan(value)
        }
        self.move(int(metrics[self._unit]))
        if self._shown and printed and self._bar is None:
            print(f"{self._name}  {self._status(int(metrics[self._unit]))}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


class RelayedProgress(Progress):
    """The progress of a run in another process, of which only the log points are known."""

    def _speed(self, steps: int) -> float:
        return self._latest.get("steps_per_second", 0.0)
