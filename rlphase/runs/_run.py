"""The bookkeeping around one call of `train`, `train_offline` or `clone_behavior`."""

import collections
import contextlib
import dataclasses
import math
import numbers
import signal
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase._metrics import Means, Total
from rlphase._settings import Settings, setting
from rlphase._signals import HeldSignals, left_half_done
from rlphase._storage._archive import PathLike
from rlphase._types import Env, Row
from rlphase.acting._episodes import Episode
from rlphase.acting._playing import play
from rlphase.checkpoints import _file
from rlphase.envs._checks import check_env_of, is_vector
from rlphase.runs import _resuming
from rlphase.runs._activity import Activity
from rlphase.runs._evaluation import metrics_of, scored
from rlphase.runs._folder import Folder, opened
from rlphase.runs._progress import Progress
from rlphase.runs._record import Record, as_json, record_of

if TYPE_CHECKING:
    from rlphase.core._agent import Agent

_EVAL_EVERY = 10_000
_SECONDS_BETWEEN_CHECKPOINTS = 300
_SECONDS_BETWEEN_LOOKS = 0.25
_RECENT_EPISODES = 20

Callback: TypeAlias = Callable[[Any, Row], object]


class StopTraining(Exception):
    """Raise this in a callback to end `train` normally."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """The arguments of `train`, which documents them. Each count is in the unit of the run's activity."""

    steps: int = setting(dataclasses.MISSING, at_least=0)
    eval_env: Env | None = None
    eval_every: int | None = setting(None, at_least=1)
    eval_episodes: int = setting(10, at_least=1)
    log_every: int = setting(1000, at_least=1)
    log_info: Sequence[str] = ()
    callbacks: Sequence[Callback] = ()
    progress: bool | None = None
    run_dir: PathLike | None = None
    checkpoint_every: int | None = setting(None, at_least=1)
    resume: bool | None = False
    autoreset_mode: AutoresetMode | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, needed in (("eval_every", "eval_env"), ("checkpoint_every", "run_dir"), ("resume", "run_dir")):
            if getattr(self, name) and getattr(self, needed) is None:
                raise ValueError(f"{name} does nothing without {needed}. Pass {needed}= too.")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be a list of functions f(agent, metrics), got {self.callbacks!r}.")
        if not isinstance(self.log_info, list | tuple) or not all(isinstance(key, str) for key in self.log_info):
            raise TypeError(f'log_info must be a list of keys of `info`, such as ["distance"]; got {self.log_info!r}.')


class Run:
    """Logs, evaluates and saves while an agent learns. It draws on none of the agent's generators.

    Inside `running()`, its user learns while `goes_on()`, and calls `note` at least every `steps_until_due`.

    Attributes:
        history: the metrics of each log point.
        end: the count at which the run is over.
    """

    def __init__(
        self, agent: "Agent[Any]", options: Options, *, activity: Activity | None = None, env: Any = None
    ) -> None:
        if options.eval_env is not None:
            check_env_of(agent, options.eval_env, "eval_env")
            agent.actor.preprocessor.watch.check_pixel_ranges(options.eval_env, "eval_env")
        self._agent = agent
        self._options = options
        self._activity = activity or Activity(agent)
        self._env = env
        self._eval_every = None if options.eval_env is None else options.eval_every or _EVAL_EVERY
        self._signals = HeldSignals(signal.SIGINT, *([signal.SIGTERM] if options.run_dir is not None else []))
        self.history: list[Row] = []
        self._means = Means()
        self._episodes: collections.deque[Episode] = collections.deque(maxlen=_RECENT_EPISODES)
        self._folder: Folder | None = None
        self._best_return = -math.inf
        self._saved_count: int | None = None
        """The count of the latest checkpoint, if that holds the agent as it was then."""
        self._owes_evaluation = False
        """Whether a signal broke off the evaluation of the last row. A resumed run makes up for it."""

    @contextlib.contextmanager
    def running(self) -> Iterator["Run"]:
        """Opens the folder and resumes. However the block ends, it saves what is sound."""
        options = self._options
        activity = self._activity
        with self._signals, self._agent.registry.guard.training(), contextlib.ExitStack() as cleanup:
            self.end = options.steps + (0 if options.resume else activity.count)
            if options.run_dir is not None:
                folder = opened(options.run_dir, resume=bool(options.resume), unit=activity.unit)
                self._folder = cleanup.enter_context(folder)
                if options.resume:
                    self._resume_in(self._folder)
                else:
                    self._folder.begin(self._record(), self.history, activity.count)
            first_count = activity.count
            self._saved_at = time.monotonic()
            self._take_metrics()  # They are from before this run.
            shown = options.progress is not False
            self._progress = Progress(activity.title, activity.count, self.end, shown=shown, unit=activity.unit)
            cleanup.callback(self._progress.close)
            try:
                self._make_up_for_evaluation()
                self._begin_stretch()
                with contextlib.suppress(StopTraining):
                    yield self
                self._check_optimizers()
            except BaseException as error:
                self._save_despite(error)
                raise
            # An activity with a state of its own may have changed the agent on its way out.
            self._save(even_if_saved=activity.count != first_count and activity.snapshot() is not None)

    def _resume_in(self, folder: Folder) -> None:
        """Takes over the folder's history, and brings its files to the point where the run goes on."""
        activity = self._activity
        history, progress, is_unsaved = _resuming.resume(self._agent, activity, folder)
        # One NaN object, so that equal histories compare as equal.
        self.history = [{key: x if x == x else math.nan for key, x in row.items()} for row in history]
        if progress is not None:
            self._episodes.extend(Episode(*episode) for episode in progress.get("episodes", ()))
            self._means = Means(progress.get("means", ()))
            self._owes_evaluation = bool(progress.get("owes_evaluation")) and self._eval_every is not None
        if not is_unsaved and not self._owes_evaluation:
            self._saved_count = activity.count

        trains = self._has_work_left() or is_unsaved
        record = _resuming.continued_record(self._record(), folder, activity, trains=trains)
        if not trains:  # A complete run keeps the settings that it was trained with.
            record = folder.read_record() or record
        if trains or self._owes_evaluation:
            self._best_return = _resuming.best_return(folder)
            logged_up_to = activity.count - self._owes_evaluation  # That row is logged again.
            folder.begin(record, self.history, logged_up_to)
        elif progress is not None:
            folder.metrics.write(self.history)

    def _record(self) -> Record:
        options = self._options
        activity = self._activity
        run = {
            "activity": activity.name,
            "settings": {name: _file.described(value) for name, value in activity.settings.items()},
            activity.unit: self.end,
            "eval_every": self._eval_every,
            "eval_episodes": 0 if options.eval_env is None else options.eval_episodes,
            "log_every": options.log_every,
            "log_info": options.log_info,
            "checkpoint_every": options.checkpoint_every,
        }
        return record_of(self._agent, self._env) | {"run": as_json(run), "changes": []}

    def _make_up_for_evaluation(self) -> None:
        if self._owes_evaluation:
            try:
                self._finish_row(self.history.pop(), evaluates=True, printed=True)
            except StopTraining:
                self.end = self._activity.count

    def _begin_stretch(self) -> None:
        """Starts the stretch to the next log point. A callback may have moved the agent to another count."""
        self._activity.begin_stretch()
        self._noted_count = self._activity.count
        self._plan()

    def _plan(self) -> None:
        """Sets the count and the time at which `note` next has something to do."""
        periods = (self._options.log_every, self._eval_every, self._options.checkpoint_every)
        self._due_at = min(self.end, *((self._noted_count // period + 1) * period for period in periods if period))
        self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def goes_on(self) -> bool:
        return self._has_work_left() and not self._is_signalled()

    def _is_signalled(self) -> bool:
        return self._signals.received is not None

    def _has_work_left(self) -> bool:
        return self._activity.count < self.end and not self._activity.has_stopped_early

    @property
    def steps_until_due(self) -> int:
        """How far the count may move before `note` must be called."""
        return self._due_at - self._activity.count

    def is_impatient(self) -> bool:
        """Whether `note` should be called now, for a signal, the progress bar or a timed checkpoint."""
        return self._is_signalled() or time.monotonic() > self._look_at

    def note(
        self,
        episodes: Iterable[Episode] = (),
        totals: Iterable[Total] = (),
        lending: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """Takes in what some steps brought, and does what has fallen due. Users' code runs inside `lending()`."""
        self._episodes.extend(episodes)
        self._means.add(totals)
        count = self._activity.count
        if count < self._due_at and time.monotonic() <= self._look_at:
            return
        options = self._options
        before = self._noted_count
        self._noted_count = count

        def is_due(period: int | None) -> bool:
            return period is not None and count // period > before // period

        is_last = count >= self.end
        if is_last or is_due(options.log_every) or is_due(self._eval_every):
            evaluates = self._eval_every is not None and (is_last or is_due(self._eval_every))
            with lending() if evaluates or options.callbacks else contextlib.nullcontext():
                self._log(evaluates=evaluates, printed=is_last or is_due(self._activity.print_every))
            self._begin_stretch()
        self._progress.move(self._activity.count)
        is_overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        if is_overdue if options.checkpoint_every is None else is_due(options.checkpoint_every):
            self._save()
        self._plan()

    def _take_metrics(self) -> list[Total]:
        return [total for _, each in self._agent.registry.with_learner() for total in each.metrics.drain()]

    def _check_optimizers(self) -> None:
        for optimizer in self._agent.registry.all_optimizers().values():
            optimizer.check()

    def _log(self, *, evaluates: bool, printed: bool) -> None:
        self._means.add(self._take_metrics())
        row = self._activity.row(Means(self._means.drain()).result(), self._episodes)
        self._finish_row(row, evaluates=evaluates, printed=printed or self._activity.has_stopped_early)

    def _finish_row(self, row: Row, *, evaluates: bool, printed: bool) -> None:
        """Adds what the evaluation and the callbacks bring, and logs the row."""
        added: Row = {}
        try:
            evaluation = self._evaluate() if evaluates else {}
            self._owes_evaluation = evaluation is None
            if evaluation is not None:
                row |= evaluation
                for callback in self._options.callbacks:
                    _call_back(callback, self._agent, row, added)
        finally:
            self.history.append(row | added)
            own_keys = [*added, *(f"info/{key}" for key in self._options.log_info)]
            self._progress.log(self.history[-1], own_keys, printed=printed)
            if self._folder is not None:
                self._folder.log(self.history)

    def _evaluate(self) -> Row | None:
        """None if a signal breaks it off."""
        agent = self._agent
        options = self._options
        env = options.eval_env
        assert env is not None
        needs_mode = is_vector(env) and not hasattr(env.unwrapped, "autoreset_mode")
        mode = options.autoreset_mode if needs_mode else None
        episodes = play(agent, env, options.eval_episodes, agent.seed + 1, autoreset_mode=mode, stop=self._is_signalled)
        result = scored(episodes)
        if len(result.returns) < options.eval_episodes:
            return None
        if self._folder is not None and result.mean_return > self._best_return and self._is_sound():
            _file.save(agent.registry, self._folder.best, memory=False, run={"eval/return": result.mean_return})
            self._best_return = result.mean_return
        return metrics_of(result)

    def _is_sound(self) -> bool:
        """Whether the agent may replace a checkpoint. If not, it warns."""
        if self._agent.registry.has_finite_weights():
            return True
        warnings.warn(
            "No checkpoint was written, because the agent's weights are not finite. Those in run_dir are untouched: "
            "build a new agent, and resume from there.",
            stacklevel=2,
        )
        return False

    def _save(self, *, even_if_saved: bool = False) -> None:
        activity = self._activity
        if self._folder is None:
            return
        if activity.count == self._saved_count and self._folder.latest.exists() and not even_if_saved:
            return
        self._saved_at = time.monotonic()
        if self._is_sound():
            self._means.add(self._take_metrics())
            run = {
                "activity": activity.name,
                "data": activity.data_checksum,
                "state": activity.snapshot(),
                "history": self.history,
                "episodes": list(self._episodes),
                "means": self._means.totals(),
                "owes_evaluation": self._owes_evaluation,
            }
            _file.save(self._agent.registry, self._folder.latest, memory=True, run=run)
            self._saved_count = activity.count
            self._saved_at = time.monotonic()

    def _save_despite(self, error: BaseException) -> None:
        """Saves a sound agent on the error's way out. If it cannot, it says so in a note on the error."""
        if self._folder is None or self._activity.count in (0, self._saved_count):
            return
        if left_half_done(error):
            error.add_note("No checkpoint was written, because this error may have left the agent half changed.")
        elif not self._agent.registry.has_finite_weights():
            error.add_note("No checkpoint was written, because the agent's weights are not finite.")
        else:
            try:
                self._save()
            except Exception as failure:
                error.add_note(f"No checkpoint could be written: {failure}")


def _call_back(callback: Callback, agent: Any, row: Row, added: Row) -> None:
    """Calls a callback, and keeps in `added` the keys that it adds. What it does to the others is its own affair."""
    metrics = row | added
    try:
        callback(agent, metrics)
    finally:
        added |= {str(key): _plain(value) for key, value in metrics.items() if key not in row}


def _plain(value: Any) -> Any:
    """A number, also from an array or a tensor of one entry; else text."""
    if hasattr(value, "__array__") and np.size(value) == 1:
        value = np.asarray(value).item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return math.nan if value is None else str(value)
