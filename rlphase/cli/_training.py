"""`rlphase train`."""

import argparse
import contextlib
import inspect
import math
import os
import re
import signal
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlphase._checks import check_count, check_type
from rlphase._settings import settings_of
from rlphase._signals import HeldSignals
from rlphase._storage._archive import as_path
from rlphase._text import printable
from rlphase._types import Row
from rlphase.cli import _building, _workers
from rlphase.cli._options import OPTIONS, add_to_help, seeds_in
from rlphase.cli._plan import Plan, plan_of
from rlphase.cli._values import Described, is_factory, names_code
from rlphase.core._agent import Agent
from rlphase.runs._folder import read_record, record_path
from rlphase.runs._progress import RelayedProgress, new_bars
from rlphase.runs._record import differences, listed, record_of, settings_in

_LOWEST_COUNTS = {
    "steps": 0,
    "envs": 1,
    "jobs": 1,
    "eval_every": 1,
    "eval_episodes": 0,
    "log_every": 1,
    "checkpoint_every": 1,
}
_SAME_RUN = {"run_dir", "jobs", "steps", "eval_every", "eval_episodes", "log_every", "log_info", "checkpoint_every"}
"""The options that do not change what is learned at each step."""


def train(words: Sequence[str], flags: Mapping[str, Any]) -> None:
    plan = plan_of(words, flags)
    kind = _building.agent_class(plan.option("agent"))
    _building.check_names(plan, kind)
    _building.constructor_arguments(plan, kind)  # A bad value is reported once, and before any process starts.
    counts = _counts(plan)
    folders = _folders(plan)
    jobs = min(counts["jobs"] or _cores(), len(folders))
    try:
        if jobs == 1:
            for seed, folder in folders.items():
                print(_outcome(folder, train_seed(plan, seed, folder)))
        else:
            _building.make_env(plan).close()  # If it cannot be made, no process need start.
            with HeldSignals(signal.SIGINT, signal.SIGTERM) as signals:
                _train_in_processes(plan, folders, jobs, stop=lambda: signals.received is not None)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The same command goes on from the last checkpoints.")
        raise


def _counts(plan: Plan) -> dict[str, Any]:
    counts = {name: _building.whole(name, plan.option(name)) for name in _LOWEST_COUNTS}
    for name, count in counts.items():
        if count is not None or name in ("steps", "envs", "log_every", "eval_episodes"):
            check_count(name, count, minimum=_LOWEST_COUNTS[name])
    return counts


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _folders(plan: Plan) -> dict[int, Path]:
    """The folder of each seed."""
    run_dir = plan.option("run_dir") or f"runs/{_name_of(plan)}"
    check_type("run_dir", run_dir, str)
    run_dir = as_path(run_dir)
    seeds = seeds_in(plan.option("seeds"))
    if (record := read_record(record_path(run_dir))) is None:
        return {seed: run_dir / f"seed-{seed}" for seed in seeds}
    if len(seeds) > 1:
        raise ValueError(f"{str(run_dir)!r} is the folder of one run. For several seeds, give the folder above it.")
    return {seeds[0] if "seeds" in plan.given else record["seed"]: run_dir}


def _name_of(plan: Plan) -> str:
    if plan.file is None:
        return re.sub(r"[^\w.-]", "-", f"{plan.option('agent')}-{plan.option('env')}")
    if plan.record is None:
        return plan.file.stem
    folder = plan.file.absolute().parent
    return f"{(folder.parent if folder.name.startswith('seed-') else folder).name}-repeat"


def train_seed(plan: Plan, seed: int, folder: Path, report: Callable[[Row], object] | None = None) -> Row:
    """Trains or resumes one seed, and returns its last row. `report` gets each row, in place of a progress display."""
    counts = _counts(plan)
    log_info = plan.option("log_info")
    with contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context(contextlib.closing(_building.make_env(plan, counts["envs"])))
        agent = _building.make_agent(plan, env, seed)
        agent.registry.settings["command"] = _beyond_the_recipe(plan)
        _warn_unless_repeated(plan, agent, env)
        evaluation = {}
        if counts["eval_episodes"]:
            evaluation = {name: counts[name] for name in ("eval_every", "eval_episodes")}
            evaluation["eval_env"] = cleanup.enter_context(contextlib.closing(_building.make_env(plan)))
        history = agent.train(
            env,
            counts["steps"],
            **evaluation,
            log_every=counts["log_every"],
            log_info=log_info.split(",") if isinstance(log_info, str) else log_info,
            callbacks=[] if report is None else [lambda _, row: report(row)],
            progress=report is None,
            run_dir=folder,
            checkpoint_every=counts["checkpoint_every"],
            resume=True,
        )
    return history[-1] if history else {"steps": agent.steps}


def _beyond_the_recipe(plan: Plan) -> dict[str, Any]:
    """What config.json must keep of the command, since it cannot be read from the agent or the env."""
    kept = {name: value for name, value in plan.given.items() if names_code(name, value)}
    if "env" in kept:
        kept["env_args"] = {name: x for name, x in plan.option("env_args").items() if not isinstance(x, Described)}
    if "agent" in kept and "learning_rate" in plan.given and isinstance(plan.given["learning_rate"], str | float):
        kept["learning_rate"] = plan.given["learning_rate"]
    return kept


def _warn_unless_repeated(plan: Plan, agent: Agent[Any], env: Any) -> None:
    """Says in what way a run from a config.json is not the recorded one, unless flags ask for another run."""
    if plan.record is None:
        return
    first = plan.record
    second = record_of(agent, env)
    found = differences(settings_in(first), settings_in(second))
    reasons = []
    if any(name not in _SAME_RUN and not names_code(name, plan.given[name]) for name in plan.flags):
        found = {} if plan.flags & {"env", "envs"} else {key: x for key, x in found.items() if key == "env_classes"}
    else:
        found |= differences(first.get("versions", {}), second["versions"])
        if first.get("start_checksum") != second["start_checksum"]:
            reasons.append("its agent began with other weights or data, as it would after cloning or training")
        if first.get("changes"):
            reasons.append('its settings were changed on the way, as "changes" lists, and these are the last ones')
    reasons += [listed(found)] if found else []
    if reasons:
        warnings.warn(f"This may not repeat the run of {str(plan.file)!r}: {'; '.join(reasons)}.", stacklevel=2)


def _outcome(folder: Path, row: Row) -> str:
    scores = [
        f"{key} {row[key]:.1f}" for key in ("train/return", "eval/return") if not math.isnan(row.get(key, math.nan))
    ]
    scores += [f"eval/success {row['eval/success']:.0%}"] if "eval/success" in row else []
    return printable(", ".join([f"{folder}: {row['steps']:,} steps", *scores]))


def _train_in_processes(plan: Plan, folders: Mapping[int, Path], jobs: int, stop: Callable[[], bool]) -> None:
    steps = _counts(plan)["steps"]
    bars = new_bars()
    displays: dict[int, RelayedProgress] = {}
    last_rows: dict[int, Row] = {}
    failures: dict[str, list[int]] = {}
    calls = {seed: (plan, seed, folder) for seed, folder in folders.items()}
    news = _workers.run(f"{__name__}:train_seed", calls, jobs, stop)
    try:
        for seed, kind, content in news:
            if kind == "started":
                displays[seed] = RelayedProgress(f"seed {seed}", 0, steps, shown=True, bars=bars)
            elif kind == "warning":
                warnings.warn(content, stacklevel=1)  # Python shows the same text only once.
            elif kind == "error":
                failures.setdefault(content, []).append(seed)
            else:
                displays[seed].log(content, (), printed=kind == "report")
                if kind == "result":
                    last_rows[seed] = content
    finally:
        news.close()
        if bars.live.is_started:
            bars.stop()
    for seed in sorted(last_rows):
        print(_outcome(folders[seed], last_rows[seed]))
    if failures:
        texts = [f"Seed {', '.join(map(str, sorted(seeds)))} failed: {text}" for text, seeds in failures.items()]
        raise RuntimeError("\n".join(texts))


def add_settings_to_help(parser: argparse.ArgumentParser, words: Sequence[str], flags: Mapping[str, Any]) -> None:
    kind = _building.agent_class(plan_of(words, flags).option("agent"))
    group = parser.add_argument_group(f"settings of {kind.__name__}")
    docstrings = "\n".join(inspect.cleandoc(base.__doc__ or "") for base in reversed(kind.__mro__))
    documented = dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", docstrings, re.MULTILINE))
    texts = {}
    for name in _building.arguments_of(kind):
        example = "'MLP((64, 64))'" if is_factory(name) else "'Adam(1e-3, clip_norm=0.5)'"
        how = f" Write it like {example}, or as module:name." if names_code(name, ":") else ""
        texts[name] = documented.get(name, "") + how
    texts |= {name: f"{text} Default: {default}." for name, default, text in settings_of(kind.config_class)}
    texts |= {name: "" for name in kind.config_class.__dataclass_fields__ if name not in texts}
    for name, text in texts.items():
        if name not in OPTIONS:
            add_to_help(group, name, text)
    group.description = "A setting that is true or false can stand alone, as --name or --no-name."
