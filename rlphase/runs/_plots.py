"""Pictures of runs and of return distributions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlphase._checks import import_extra
from rlphase.phase import EVAL
from rlphase.runs._folder import history_of, runs_of
from rlphase.runs._logs import curve_of, unit_of


def _axes(ax: Any) -> Any:
    if ax is None:  # A figure of its own leaves pyplot's global state and backend alone.
        ax = import_extra("matplotlib.figure", "plot").Figure(figsize=(6.4, 3.6), layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    return ax


def plot_learning_curves(runs: Any, *, metric: str = "train/return", ax: Any = None) -> Any:
    """Draws a metric against steps, and returns the Matplotlib figure.

    Args:
        runs: a run, which is a `run_dir` or a history; a list of runs, or a folder of them, one for each seed;
            or a dict from labels to either. Seeds are drawn as their median, in a band from the lowest to the highest.
        metric: a key of the history.
        ax: Matplotlib axes to draw on.
    """
    ax = _axes(ax)
    groups = runs if isinstance(runs, Mapping) else {"": runs}
    lines = []
    unit = "steps"
    for group in groups.values():
        histories = list(map(history_of, runs_of(group)))
        curves = [curve_of(history, metric) for history in histories]
        unit = unit_of(histories[0][0])
        steps = np.unique(np.concatenate([curve[0] for curve in curves]))
        values = np.array([np.interp(steps, curve[0], curve[1], left=np.nan, right=np.nan) for curve in curves])
        lines += ax.plot(steps, np.nanmedian(values, axis=0), marker="o" if len(steps) == 1 else None)
        if len(curves) > 1:
            ax.fill_between(
                steps, np.nanmin(values, 0), np.nanmax(values, 0), color=lines[-1].get_color(), alpha=0.18, lw=0
            )
    ax.set_xlabel("env steps" if unit == "steps" else unit)
    ax.set_ylabel(metric, parse_math=False)
    ax.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "plot").EngFormatter(sep=""))
    if isinstance(runs, Mapping):
        for text in ax.legend(lines, list(map(str, groups)), frameon=False).get_texts():
            text.set_parse_math(False)
    return ax.figure


def plot_return_distribution(agent: Any, observation: Any, state: Any = None, *, ax: Any = None) -> Any:
    """Draws what a `CategoricalDQN` expects of each action in one observation, and returns the figure."""
    if not hasattr(agent, "support"):
        raise TypeError(f"A {type(agent).__name__} learns no distribution of returns. Pass a CategoricalDQN.")
    codec = agent.actor.preprocessor.observations
    outputs, _ = agent.predict(codec.nest([leaf[None] for leaf in codec.split(observation)]), state, phase=EVAL)
    ax = _axes(ax)
    support = agent.support
    edges = np.append(support, 2 * support[-1] - support[-2]) - (support[1] - support[0]) / 2
    for action, (mass, mean) in enumerate(
        zip(outputs["probabilities"][0], outputs["q_values"][0]), agent.action_space.start
    ):
        bars = ax.stairs(mass, edges, fill=True, alpha=0.45, label=f"action {action}, mean {mean:.1f}")
        ax.axvline(mean, color=bars.get_facecolor()[:3], linestyle="--", linewidth=1)
    ax.set(xlabel="discounted return", ylabel="probability")
    ax.legend(frameon=False)
    return ax.figure
