"""The bookkeeping around one call of `train`."""

import collections
import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from rlphase._archive import PathLike
from rlphase._checks import check_count
from rlphase.experience._playing import check_single_env
from rlphase.runs._checkpoints import read_run
from rlphase.runs._evaluation import evaluate
from rlphase.runs._folder import Folder
from rlphase.runs._progress import Progress
from rlphase.runs._signals import HeldSignals

_EVAL_EVERY = 10_000
_SECONDS_BETWEEN_CHECKPOINTS = 300
_RECENT_EPISODES = 20
_STEPS_BETWEEN_REDRAWS = 64

Row: TypeAlias = dict[str, float]
Callback: TypeAlias = Callable[[Any, Row], object]
Report: TypeAlias = tuple[int, Row]
"""A number of updates, and the means of their metrics."""


class StopTraining(Exception):
    """Raise this in a callback to end `train` normally."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `train`, which documents them."""

    steps: int
    eval_env: Any = None
    eval_every: int | None = None
    eval_episodes: int = 10
    log_every: int = 1000
    callbacks: Sequence[Callback] = ()
    progress: bool | None = None
    run_dir: PathLike | None = None
    checkpoint_every: int | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        check_count("steps", self.steps, minimum=0)
        for name in ("eval_every", "eval_episodes", "log_every", "checkpoint_every"):
            if getattr(self, name) is not None or name in ("eval_episodes", "log_every"):
                check_count(name, getattr(self, name))
        for name, needed in (("eval_every", "eval_env"), ("checkpoint_every", "run_dir"), ("resume", "run_dir")):
            if getattr(self, name) and getattr(self, needed) is None:
                raise ValueError(f"{name} does nothing without {needed}. Pass {needed}= too.")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be a list of functions f(agent, metrics), got {self.callbacks!r}.")


class Means:
    """Averages metrics over updates."""

    def __init__(self, reports: Iterable[Report] = ()) -> None:
        self._sums: Row = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)
        self.add(reports)

    def add(self, reports: Iterable[Report]) -> None:
        for count, metrics in reports:
            for key, value in metrics.items():
                self._sums[key] += count * value
                self._counts[key] += count

    def reports(self) -> list[Report]:
        return [(self._counts[key], {key: mean}) for key, mean in self.result().items()]

    def result(self) -> Row:
        return {key: total / self._counts[key] for key, total in self._sums.items()}


class Run:
    """Logs, evaluates and saves while an agent's loop runs. It draws on none of the agent's generators."""

    def __init__(self, agent: Any, options: Options) -> None:
        if options.eval_env is not None:
            check_single_env(agent, options.eval_env, "eval_env")
        self._agent, self._options = agent, options
        self.history: list[Row] = []
        self._means, self._best = Means(), -math.inf
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self._folder: Folder | None = None
        self._signals = HeldSignals(signal.SIGINT, *([signal.SIGTERM] if options.run_dir is not None else []))
        self._eval_every = None if options.eval_env is None else options.eval_every or _EVAL_EVERY

    @contextlib.contextmanager
    def running(self) -> Iterator["Run"]:
        agent, options = self._agent, self._options
        with self._signals, contextlib.ExitStack() as cleanup:
            if options.run_dir is not None:
                self._folder = cleanup.enter_context(contextlib.closing(Folder(options.run_dir, resume=options.resume)))
                if options.resume and self._folder.latest.exists():
                    self._load(agent._contents().restore(self._folder.latest))
                if self._folder.best.exists():  # It may be newer than the latest checkpoint.
                    self._best = read_run(self._folder.best)["eval/return"]
                self._folder.begin(agent._settings(), self.history)
            self.end = options.steps + (0 if options.resume else agent.steps)
            self._seen, self._saved, self._saved_at = agent.steps, agent.steps, time.monotonic()
            self._progress = Progress(type(agent).__name__, agent.steps, self.end, shown=options.progress is not False)
            cleanup.callback(self._progress.close)
            try:
                with contextlib.suppress(StopTraining):
                    yield self
            except BaseException as error:
                # Ctrl-C also reaches the processes of an async env, which then fail in their own way.
                if isinstance(error, KeyboardInterrupt) or self._signals.received is not None:
                    self._save()
                raise
            self._save()

    def goes_on(self) -> bool:
        return self._agent.steps < self.end and self._signals.received is None

    def note(self, reports: Iterable[Report], returns: list[float]) -> None:
        """Takes in what a step brought, clearing `returns`, and does what has fallen due."""
        self._means.add(reports)
        self._returns.extend(returns)
        returns.clear()
        before, steps = self._seen, self._agent.steps
        self._seen = steps

        def due(period: int | None) -> bool:
            return period is not None and steps // period > before // period

        last = steps >= self.end
        if last or due(self._options.log_every) or due(self._eval_every):
            self._log(evaluated=self._eval_every is not None and (last or due(self._eval_every)))
        if due(_STEPS_BETWEEN_REDRAWS):
            self._progress.move(steps)
        if self._folder is not None:
            overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if overdue if self._options.checkpoint_every is None else due(self._options.checkpoint_every):
                self._save()

    def _log(self, *, evaluated: bool) -> None:
        agent, options = self._agent, self._options
        recent = sum(self._returns) / len(self._returns) if self._returns else math.nan
        row = {"steps": agent.steps, "updates": agent.updates, "train/return": recent, "loss": math.nan}
        row |= self._means.result() | agent._health()
        self._means = Means()
        if evaluated:
            score = evaluate(agent, options.eval_env, options.eval_episodes, seed=agent.seed + 1).mean_return
            row["eval/return"] = score
            if self._folder is not None and score > self._best:
                agent._contents().save(self._folder.best, memory=False, run={"eval/return": score})
                self._best = score
        self.history.append(row)
        self._progress.log(row)
        if self._folder is not None:
            self._folder.log(self.history)
        for callback in options.callbacks:
            callback(agent, dict(row))

    def _save(self) -> None:
        if self._folder is not None and (self._agent.steps != self._saved or not self._folder.latest.exists()):
            run = {"history": self.history, "returns": list(self._returns), "means": self._means.reports()}
            self._agent._contents().save(self._folder.latest, memory=True, run=run)
            self._saved, self._saved_at = self._agent.steps, time.monotonic()

    def _load(self, run: dict[str, Any] | None) -> None:
        if run is not None:
            self.history = [
                {key: math.nan if math.isnan(value) else value for key, value in row.items()} for row in run["history"]
            ]
            self._returns.extend(run["returns"])
            self._means = Means(run["means"])
