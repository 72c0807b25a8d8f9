"""The options of a run that are no settings of its agent, and the reading of flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlphase import _NAMES_BY_MODULE

MOST_SEEDS = 10_000

AGENTS = {
    re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower(): name
    for module, names in _NAMES_BY_MODULE.items()
    for name in names
    if module.startswith("rlphase.agents.") and f"{name}Config" in names
}
"""By its name on the command line, such as "categorical-dqn", the class name of each agent that rlphase exports."""


class Option(NamedTuple):
    default: Any
    help: str


OPTIONS = {
    "agent": Option(None, f"One of {', '.join(AGENTS)}; or your own class, as module:name."),
    "env": Option(None, "A Gymnasium id; or your own class or function that makes an env, as module:name."),
    "env_args": Option({}, "The env's arguments, as in: --env-args is_slippery=false max_episode_steps=200"),
    "envs": Option(1, "Copies of the env to step together."),
    "steps": Option(100_000, "Env steps in all, for each seed."),
    "seeds": Option(0, "One seed or several, as in 3, 0-4 or 1,5,7."),
    "run_dir": Option(None, "Gets a folder for each seed. By default it is under runs/. A second call resumes."),
    "jobs": Option(None, "Seeds to train at once, each in a process. By default, as many as there are cores."),
    "learning_rate": Option(None, "That of every network: a number, or a schedule like 'Linear(1e-3, 0, 100000)'."),
    "widths": Option(None, "The widths of the default torso's layers, as in: --widths 128 128"),
    "eval_every": Option(10_000, "Steps between evaluations. There is one at the end too."),
    "eval_episodes": Option(10, "Episodes of each evaluation, or 0 for none."),
    "log_every": Option(1000, "Steps between log points."),
    "log_info": Option((), "Keys of the env's `info` to log."),
    "checkpoint_every": Option(None, "Steps between checkpoints. By default they come every five minutes."),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_flags(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The words before the first flag, and each flag's value as text. Several values of a flag are joined by commas.

    argparse cannot do this, since the flags that exist depend on the agent that the words themselves name.
    """
    leading: list[str] = []
    values: dict[str, list[str]] = {}
    current = leading
    for word in words:
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            current = values.setdefault(canonical(name), [])
            if canonical(name) != "env_args":
                current.clear()
            current += [value] if has_value else []
        else:
            current.append(word)
    flags: dict[str, Any] = {}
    for name, given in values.items():
        if name == "env_args":
            flags[name] = dict(map(_pair, given))
        elif given:
            flags[name] = ",".join(given)
        elif name in OPTIONS:
            raise ValueError(f"{flag(name)} needs a value. {OPTIONS[name].help}")
        else:
            flags[name.removeprefix("no_")] = not name.startswith("no_")
    return leading, flags


def canonical(name: str) -> str:
    """The name of a flag, or of a key in a file, as the settings spell it."""
    name = name.replace("-", "_")
    return "seeds" if name == "seed" else name


def _pair(word: str) -> tuple[str, str]:
    name, has_value, value = word.partition("=")
    if not has_value:
        raise ValueError(f"--env-args takes pairs such as is_slippery=false, got {word!r}.")
    return name, value


def seeds_in(value: Any) -> list[int]:
    """The seeds of a number, a list, or text such as "0-4" or "1,5,7"."""
    seeds: list[int] = []
    for part in map(str, value if isinstance(value, list) and value else str(value).split(",")):
        match = re.fullmatch(r"\s*(\d+)(?:\s*-\s*(\d+))?\s*", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"seeds must be like 3, 0-4 or 1,5,7; got {value!r}.")
        first = int(match[1])
        last = int(match[2] or match[1])
        if len(seeds) + last - first >= MOST_SEEDS:
            raise ValueError(f"seeds must be at most {MOST_SEEDS:,} in number, got {value!r}.")
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def add_to_help(group: argparse._ActionsContainer, name: str, text: str) -> None:
    group.add_argument(flag(name), metavar="X", help=text.replace("%", "%%"))
