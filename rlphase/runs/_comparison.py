"""Compares the final scores of groups of runs, as Agarwal et al. (2021) advise."""

import dataclasses
import itertools
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlphase._checks import check_number
from rlphase._text import aligned, printable
from rlphase.runs._folder import history_of, is_path, read_record, record_path, runs_of
from rlphase.runs._logs import curve_of

_RESAMPLES = 10_000
_FEWEST_RUNS = 5
"""With fewer, resampling gives too narrow an interval."""


class _Run(NamedTuple):
    """The end of a run. What is not known of a bare score or a history is None."""

    name: str
    score: float
    steps: int | None = None
    env: str | None = None


@dataclasses.dataclass(frozen=True)
class Group:
    """The final scores of one group of runs.

    Attributes:
        scores: that of each run.
        iqm: their interquartile mean, which leaves out the lowest and the highest quarter.
        interval: its 95 % confidence interval, from resampling the runs of each env.
        worst: the lowest score.
        worst_run: the name of that run's folder, or else its place in the group.
    """

    scores: tuple[float, ...]
    iqm: float
    interval: tuple[float, float]
    worst: float
    worst_run: str


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Print it for a table.

    Attributes:
        metric: the key of the history that was compared.
        groups: by label.
        improvement: for each pair of labels, the probability that a run of the first scores higher than one of the
            second on the same env. Ties count half. Groups that share no env have none.
        cautions: what makes the comparison less sure than it looks.
    """

    metric: str
    groups: dict[str, Group]
    improvement: dict[tuple[str, str], float]
    cautions: list[str]

    def __str__(self) -> str:
        rows = [(f"final {self.metric}", "runs", "interquartile mean", "95% interval", "worst")]
        for label, group in self.groups.items():
            interval = " to ".join(map(_figure, group.interval))
            worst = f"{_figure(group.worst)} ({group.worst_run})"
            rows.append((label, str(len(group.scores)), _figure(group.iqm), interval, worst))
        lines = aligned(rows, gap=3)
        lines += [
            f"Probability of improvement of {later} over {earlier}: {self.improvement[later, earlier]:.2f}"
            for earlier, later in itertools.combinations(self.groups, 2)
            if (later, earlier) in self.improvement
        ]
        return "\n".join(map(printable, [*lines, *self.cautions]))


def _figure(score: float) -> str:
    return f"{score:.1f}" if abs(score) >= 100 else f"{score:.3g}"


def compare(groups: Mapping[str, Any] | Sequence[Any], *, metric: str | None = None) -> Comparison:
    """Each group's interquartile mean with its interval, its worst run, and the probabilities of improvement.

    Args:
        groups: a list of groups, or a dict from labels to groups. A group is a folder with a run for each seed below
            it, or a list of `run_dir`s, of histories or of scores.
        metric: a key of the history, whose last value is a run's score; higher is better. By default "eval/return",
            or "train/return" if a run never evaluated.
    """
    if isinstance(groups, str | os.PathLike):
        groups = [groups]
    if not isinstance(groups, Mapping):
        groups = {_name(group, f"group {number}"): group for number, group in enumerate(groups, 1)}
    found = {str(label): [(run, _history(run)) for run in runs_of(group)] for label, group in groups.items()}
    if metric is None:
        histories = [history for runs in found.values() for _, history in runs if history is not None]
        all_evaluated = all(any("eval/return" in row for row in history) for history in histories)
        metric = "score" if not histories else "eval/return" if all_evaluated else "train/return"
    ends = {
        label: [_end(run, history, metric, label, place) for place, (run, history) in enumerate(runs)]
        for label, runs in found.items()
    }
    scores = {label: _by_env(runs) for label, runs in ends.items()}
    improvement = {
        (one, other): float(np.mean([_share_won(mine, theirs) for mine, theirs in pairs]))
        for one, other in itertools.permutations(scores, 2)
        if (pairs := _on_the_same_env(scores[one], scores[other]))
    }
    return Comparison(metric, {label: _summary(runs) for label, runs in ends.items()}, improvement, _cautions(ends))


def _name(run: Any, otherwise: str) -> str:
    return str(run) if is_path(run) else otherwise


def _history(run: Any) -> Sequence[Mapping[str, Any]] | None:
    return None if isinstance(run, numbers.Real) else history_of(run)


def _end(run: Any, history: Sequence[Mapping[str, Any]] | None, metric: str, label: str, place: int) -> _Run:
    name = run.name if isinstance(run, Path) else f"run {place}"
    if history is None:
        check_number(f"Each score of {label}", run)
        return _Run(name, float(run))
    try:
        steps, score = curve_of(history, metric)[:, -1]
    except ValueError as error:
        raise ValueError(f"In {label}, {name}: {error}") from None
    record = (read_record(record_path(run)) if isinstance(run, Path) else None) or {}
    return _Run(name, float(score), int(steps), record.get("env"))


def _by_env(runs: Sequence[_Run]) -> dict[str | None, np.ndarray]:
    envs = dict.fromkeys(run.env for run in runs)
    return {env: np.array([run.score for run in runs if run.env == env]) for env in envs}


def _on_the_same_env(
    one: Mapping[str | None, np.ndarray], other: Mapping[str | None, np.ndarray]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The scores of two groups, env by env. Runs whose env is not known are taken to match any."""
    return [(one[mine], other[theirs]) for mine in one for theirs in other if mine == theirs or None in (mine, theirs)]


def _share_won(mine: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.mean((mine[:, None] > theirs) + 0.5 * (mine[:, None] == theirs)))


def _interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis. A quarter of the runs is rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def _summary(runs: Sequence[_Run]) -> Group:
    generator = np.random.default_rng(0)
    resampled = [generator.choice(np.sort(scores), (_RESAMPLES, len(scores))) for scores in _by_env(runs).values()]
    low, high = np.percentile(_interquartile_mean(np.concatenate(resampled, axis=1)), [2.5, 97.5])
    scores = tuple(run.score for run in runs)
    worst = min(runs, key=lambda run: run.score)
    iqm = float(_interquartile_mean(np.array(scores)))
    return Group(scores, iqm, (float(low), float(high)), worst.score, worst.name)


def _cautions(ends: Mapping[str, Sequence[_Run]]) -> list[str]:
    runs = [run for group in ends.values() for run in group]
    cautions = []
    if any(len(scores) < _FEWEST_RUNS for group in ends.values() for scores in _by_env(group).values()):
        cautions.append(f"With fewer than {_FEWEST_RUNS} runs, an interval is too narrow.")
    steps = [run.steps for run in runs if run.steps is not None]
    if steps and min(steps) < 0.99 * max(steps):  # A vector env may overshoot a little.
        cautions.append(f"The runs differ in length: their scores are from {min(steps):,} to {max(steps):,} steps.")
    if len({run.env for run in runs} - {None}) > 1:
        cautions.append("The runs are on several envs, whose scores are not brought to one scale.")
    return cautions
