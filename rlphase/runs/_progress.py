"""Shows how training is going: a bar on a terminal, plain lines elsewhere."""

import datetime
import math
import sys
import time
from collections.abc import Mapping

from rich import progress
from rich.console import Console

_SHOWN = {"train/return": "return {:.1f}", "eval/return": "eval {:.1f}", "loss": "loss {:.3g}"}


class Progress:
    """Writes to standard error, which leaves standard output to the user's script."""

    def __init__(self, name: str, start: int, end: int, *, shown: bool) -> None:
        self._name, self._start, self._end, self._shown = name, start, end, shown
        self._began = time.monotonic()
        self._latest: dict[str, float] = {}
        self._bar = None
        if shown and sys.stderr.isatty():
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", style="bold", markup=False),
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.fields[status]}", markup=False),
                console=Console(stderr=True),
                redirect_stdout=sys.stdout.isatty(),
                refresh_per_second=4,
            )
            self._task = self._bar.add_task(name, total=end - start, status="compiling")
            self._bar.start()

    def _status(self, steps: int) -> str:
        speed = (steps - self._start) / max(time.monotonic() - self._began, 1e-9)
        left = datetime.timedelta(seconds=round(max(self._end - steps, 0) / speed)) if speed else "?"
        figures = [form.format(self._latest[key]) for key, form in _SHOWN.items() if key in self._latest]
        return "  ".join([f"{steps:,}/{self._end:,}", *figures, f"{speed:,.0f} steps/s", f"{left} left"])

    def move(self, steps: int) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=steps - self._start, status=self._status(steps))

    def log(self, metrics: Mapping[str, float]) -> None:
        self._latest |= {key: value for key, value in metrics.items() if not math.isnan(value)}
        self.move(int(metrics["steps"]))
        if self._shown and self._bar is None:
            print(f"{self._name}  {self._status(int(metrics['steps']))}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
