"""The bookkeeping around one call of `train`."""

import collections
import contextlib
import dataclasses
import math
import numbers
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._checks import check_count
from rlphase._metrics import Means, Total
from rlphase._signals import HeldSignals, left_half_done
from rlphase._storage._archive import PathLike
from rlphase._types import Env, Row
from rlphase.acting._episodes import Episode
from rlphase.checkpoints import _file
from rlphase.envs._checks import check_env_of, is_vector
from rlphase.optimizers._dead_variables import IDLE_UPDATES
from rlphase.runs import _folder
from rlphase.runs._evaluation import evaluate, metrics_of
from rlphase.runs._folder import Folder, Trainee, opened
from rlphase.runs._progress import Progress

_EVAL_EVERY = 10_000
_SECONDS_BETWEEN_CHECKPOINTS = 300
_SECONDS_BETWEEN_LOOKS = 0.25
_RECENT_EPISODES = 20

Callback: TypeAlias = Callable[[Any, Row], object]


class StopTraining(Exception):
    """Raise this in a callback to end `train` normally."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `train`, which documents them."""

    steps: int
    eval_env: Env | None = None
    eval_every: int | None = None
    eval_episodes: int = 10
    log_every: int = 1000
    log_info: Sequence[str] = ()
    callbacks: Sequence[Callback] = ()
    progress: bool | None = None
    run_dir: PathLike | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    autoreset_mode: AutoresetMode | str | None = None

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
        if not isinstance(self.log_info, list | tuple) or not all(isinstance(key, str) for key in self.log_info):
            raise TypeError(f'log_info must be a list of keys of `info`, such as ["distance"]; got {self.log_info!r}.')


class Run:
    """Logs, evaluates and saves while an agent's loop runs. It draws on none of the agent's generators."""

    def __init__(self, agent: Trainee, options: Options, env_id: str | None = None) -> None:
        if options.eval_env is not None:
            check_env_of(agent, options.eval_env, "eval_env")
        self._agent, self._options, self._env_id = agent, options, env_id
        self.history: list[Row] = []
        self._means, self._best = Means(), -math.inf
        self._episodes: collections.deque[Episode] = collections.deque(maxlen=_RECENT_EPISODES)
        self._folder: Folder | None = None
        self._saved: int | None = None
        """The steps of the latest checkpoint."""
        self._checked_at: int | None = None
        self._skipped = 0
        self._signals = HeldSignals(signal.SIGINT, *([signal.SIGTERM] if options.run_dir is not None else []))
        self._eval_every = None if options.eval_env is None else options.eval_every or _EVAL_EVERY

    @contextlib.contextmanager
    def running(self) -> Iterator["Run"]:
        agent, options = self._agent, self._options
        with self._signals, contextlib.ExitStack() as cleanup:
            if options.run_dir is not None:
                self._folder = cleanup.enter_context(opened(options.run_dir, resume=options.resume))
                self._open(self._folder)
            self.end = options.steps + (0 if options.resume else agent.steps)
            self._saved_at = time.monotonic()
            self._take_metrics()  # They are from before this run.
            self._count_from_here()
            self._progress = Progress(type(agent).__name__, agent.steps, self.end, shown=options.progress is not False)
            cleanup.callback(self._progress.close)
            try:
                with contextlib.suppress(StopTraining):
                    yield self
            except BaseException as error:
                self._save_despite(error)
                raise
            self._save()

    def _open(self, folder: Folder) -> None:
        if self._options.resume:
            self._saved, run = _folder.resume(self._agent, folder)
            self._load(run)
            self._best = _folder.best_return(folder)
        folder.begin(_folder.config_of(self._agent) | {"env": self._env_id}, self.history, self._agent.steps)

    def _count_from_here(self) -> None:
        """Starts the stretch to the next log point. A callback may have moved the agent to other steps."""
        self._seen = self._logged = self._agent.steps
        self._logged_at = time.monotonic()
        self._look_at = self._logged_at + _SECONDS_BETWEEN_LOOKS
        self._plan()

    def _plan(self) -> None:
        periods = (self._options.log_every, self._eval_every, self._options.checkpoint_every)
        self._due_at = min(self.end, *((self._seen // period + 1) * period for period in periods if period))

    def goes_on(self) -> bool:
        return self._agent.steps < self.end and self._signals.received is None

    @property
    def steps_until_due(self) -> int:
        """How many steps may pass before `note` must be called."""
        return self._due_at - self._agent.steps

    def is_impatient(self) -> bool:
        """Whether `note` should be called now, for a signal, the progress bar or a timed checkpoint."""
        return self._signals.received is not None or time.monotonic() > self._look_at

    def note(
        self,
        episodes: Iterable[Episode],
        totals: Iterable[Total] = (),
        lending: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """Takes in what some steps brought, and does what has fallen due. Users' code runs inside `lending()`."""
        self._episodes.extend(episodes)
        self._means.add(totals)
        steps, options = self._agent.steps, self._options
        if steps < self._due_at and time.monotonic() <= self._look_at:
            return
        before, self._seen = self._seen, steps

        def due(period: int | None) -> bool:
            return period is not None and steps // period > before // period

        last = steps >= self.end
        if last or due(options.log_every) or due(self._eval_every):
            evaluated = self._eval_every is not None and (last or due(self._eval_every))
            with lending() if evaluated or options.callbacks else contextlib.nullcontext():
                self._log(evaluated=evaluated)
            self._count_from_here()
        self._progress.move(self._agent.steps)
        if self._folder is not None:
            overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if overdue if options.checkpoint_every is None else due(options.checkpoint_every):
                self._save()
        self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self._plan()

    def _take_metrics(self) -> list[Total]:
        return [total for _, each in self._agent.registry.with_learner() for total in each.metrics.drain()]

    def _log(self, *, evaluated: bool) -> None:
        agent = self._agent
        self._means.add(self._take_metrics())
        row = {"steps": agent.steps, "updates": agent.updates, **_about("train", self._episodes), "loss": math.nan}
        means = Means(self._means.drain()).result()
        row |= means | agent.policy.metrics(agent.steps)
        row |= agent.registry.learning_rates(agent.steps) | {"skipped_updates": self._skipped_updates(means)}
        row["steps_per_second"] = (agent.steps - self._logged) / max(time.monotonic() - self._logged_at, 1e-9)
        added: Row = {}
        try:
            if evaluated:
                row |= self._evaluate()
            for callback in self._options.callbacks:
                call_back(callback, agent, row, added)
        finally:
            self.history.append(row | added)
            self._progress.log(self.history[-1], [*added, *(f"info/{key}" for key in self._options.log_info)])
            if self._folder is not None:
                self._folder.log(self.history)

    def _skipped_updates(self, means: Row) -> int:
        """Many fast envs reach a log point every few steps, so the optimizers are not asked at each of them.

        A skipped step shows as a metric that is not finite.
        """
        is_recent = self._checked_at is not None and 0 <= self._agent.updates - self._checked_at < IDLE_UPDATES
        if not is_recent or not math.isfinite(sum(means.values())) or self._agent.steps >= self.end:
            self._checked_at, self._skipped = self._agent.updates, self._agent.registry.check_optimizers()
        return self._skipped

    def _evaluate(self) -> Row:
        agent, options = self._agent, self._options
        assert options.eval_env is not None
        mode = options.autoreset_mode if is_vector(options.eval_env) else None
        mode = None if hasattr(options.eval_env.unwrapped, "autoreset_mode") else mode
        result = evaluate(agent, options.eval_env, options.eval_episodes, seed=agent.seed + 1, autoreset_mode=mode)
        if self._folder is not None and result.mean_return > self._best:
            _file.save(agent.registry, self._folder.best, memory=False, run={"eval/return": result.mean_return})
            self._best = result.mean_return
        return metrics_of(result)

    def _save(self) -> None:
        if self._folder is not None and (self._agent.steps != self._saved or not self._folder.latest.exists()):
            self._means.add(self._take_metrics())
            run = {"history": self.history, "episodes": list(self._episodes), "means": self._means.totals()}
            _file.save(self._agent.registry, self._folder.latest, memory=True, run=run)
            self._saved, self._saved_at = self._agent.steps, time.monotonic()

    def _save_despite(self, error: BaseException) -> None:
        """Saves a sound agent on the error's way out. If it cannot, it says so in a note on the error."""
        if self._folder is None or self._agent.steps in (0, self._saved):
            return
        if left_half_done(error):
            error.add_note("No checkpoint was written, because this error may have left the agent half changed.")
        elif not _folder.has_finite_weights(self._agent):
            error.add_note("No checkpoint was written, because the agent's weights are not finite.")
        else:
            try:
                self._save()
            except Exception as failure:
                error.add_note(f"No checkpoint could be written: {failure}")

    def _load(self, run: dict[str, Any]) -> None:
        # One NaN object, so that equal histories compare as equal.
        self.history = [{key: x if x == x else math.nan for key, x in row.items()} for row in run["history"]]
        self._episodes.extend(Episode(*episode) for episode in run.get("episodes", ()))
        self._means = Means(run.get("means", ()))


def call_back(callback: Callback, agent: Any, row: Row, added: Row) -> None:
    """Keeps the keys that the callback adds. What it does to the others is its own affair."""
    shown = row | added
    try:
        callback(agent, shown)
    finally:
        added |= {str(key): _plain(value) for key, value in shown.items() if key not in row}


def _about(prefix: str, episodes: Sequence[Episode]) -> Row:
    def mean(values: list[Any]) -> float:
        known = [value for value in values if value is not None]
        return sum(known) / len(known) if known else math.nan

    row = {
        f"{prefix}/return": mean([episode.total for episode in episodes]),
        f"{prefix}/length": mean([episode.length for episode in episodes]),
    }
    if any(episode.success is not None for episode in episodes):
        row[f"{prefix}/success"] = mean([bool(episode.success) for episode in episodes])
    return row


def _plain(value: Any) -> Any:
    """A number, also from an array or a tensor of one entry; else text."""
    if hasattr(value, "__array__") and np.size(value) == 1:
        value = np.asarray(value).item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return math.nan if value is None else str(value)
