"""Merges a TOML file or a config.json with the flags, into the plan of a run."""

import dataclasses
import importlib.machinery
import json
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlphase._storage._archive import as_path
from rlphase._storage._schema import errors_naming
from rlphase.cli._messages import is_users_own
from rlphase.cli._options import OPTIONS, canonical, flag
from rlphase.cli._values import Described, literal, names_code, value_of
from rlphase.runs._folder import is_record, record_path
from rlphase.runs._record import Record, as_json

_OVERRULED = {"widths": "torso", "torso": "widths", "optimizer": "learning_rate"}
"""A flag on the left also takes the place of the file's key on the right."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run as plain data, which a worker process can be sent.

    Attributes:
        given: the options, settings and arguments by name, in the forms that `value_of` takes.
        flags: the names among them that were on the command line.
        file: the file that gave the others, if any.
        record: that file's content, if it is a config.json.
    """

    given: dict[str, Any]
    flags: frozenset[str] = frozenset()
    file: Path | None = None
    record: Record | None = None

    def option(self, name: str) -> Any:
        return self.given.get(name, OPTIONS[name].default)


def plan_of(words: Sequence[str], flags: Mapping[str, Any]) -> Plan:
    """The plan of `rlphase train`, from the words before its flags: an agent and an env, or a file."""
    if len(words) > 2:
        raise ValueError(f"train takes an agent and an env, or one file; got {' '.join(words)!r}.")
    if len(words) != 1 or not re.search(r"[/\\]|\.(toml|json)$", words[0], re.IGNORECASE):
        return merged({}, dict(zip(("agent", "env"), words)) | dict(flags))
    file = as_path(words[0])
    file = record_path(file) if file.is_dir() else file
    content = _read(file)
    if file.suffix.lower() != ".json":
        return merged({canonical(name): value for name, value in content.items()}, flags, file)
    _check_repeatable(content, file)
    with errors_naming(file):
        in_file = _run_in(content)
    return merged(in_file, flags, file, content)


def merged(
    in_file: Mapping[str, Any], flags: Mapping[str, Any], file: Path | None = None, record: Record | None = None
) -> Plan:
    """The flags over what a file says. It refuses what the file cannot be trusted with, or could not describe."""
    overruled = {*flags, *(key for name, key in _OVERRULED.items() if name in flags)}
    kept = {name: value for name, value in in_file.items() if name not in overruled}
    env_args = in_file.get("env_args", {})
    if not isinstance(env_args, dict):
        raise ValueError(f"In {str(file)!r}, env_args must be a table: a line [env_args], and then a line for each.")
    if record is not None and "env" in flags and _without_module(flags["env"]) != _without_module(in_file.get("env")):
        env_args = {}  # They are another env's.
    env_args = env_args | {name: literal(text) for name, text in flags.get("env_args", {}).items()}

    code = {name: value for name, value in kept.items() if names_code(name, value)}
    if foreign := [name for name in code if record is not None or not _is_own_module(code[name])]:
        repeated = " ".join(f"{flag(name)} {shlex.quote(code[name])}" for name in sorted(foreign))
        raise ValueError(f"{str(file)!r} names code, which a file may not import. If you trust it, add: {repeated}")
    for name, value in (kept | {f"env_args {key}=": value for key, value in env_args.items()}).items():
        if isinstance(value, Described) and '"kind": "unknown"' in json.dumps(value.description):
            how = f"--env-args {name.split()[1]}..." if " " in name else f"{flag(name)}, as a value or as module:name"
            raise ValueError(f"{str(file)!r} holds no code, and so cannot describe all of the run. Give {how}.")
    return Plan(kept | dict(flags) | {"env_args": env_args}, frozenset(flags), file, record)


def _without_module(name: Any) -> str:
    return str(name).rpartition(":")[2]


def _is_own_module(name: str) -> bool:
    """Whether `module:name` is in the user's own files. Those of Python and its packages could do anything."""
    package = re.split(r"[.:]", name)[0]
    spec = importlib.machinery.PathFinder.find_spec(package, [os.getcwd(), *sys.path])
    places = [] if spec is None else [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return bool(places) and package not in sys.stdlib_module_names and all(map(is_users_own, places))


def _read(file: Path) -> Any:
    try:
        text = file.read_text(encoding="utf-8-sig")
        return json.loads(text) if file.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise ValueError(f"Cannot read {str(file)!r}: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"{str(file)!r} is not UTF-8 text. Save it with that encoding.") from None
    except (ValueError, RecursionError) as error:  # Both parsers name the line.
        raise ValueError(f"{str(file)!r} is broken: {error}") from None


def _check_repeatable(record: Any, file: Path) -> None:
    if not is_record(record):
        obstacle = "is not the config.json of a run. Write settings of your own as TOML"
    elif "recipe" not in record:
        obstacle = "is from rlphase 0.2, which did not record all that repeats a run. Write its settings as TOML"
    elif "learner" in record or record.get("run", {}).get("activity") != "train":
        obstacle = "is of a run on demonstrations, which it does not hold. Repeat that run from Python"
    else:
        return
    raise ValueError(f"{str(file)!r} {obstacle}.")


def env_in(record: Record) -> dict[str, Any]:
    """The options "env" and "env_args" of a recorded run."""
    command = record.get("command", {})
    name = command.get("env", record["env"])
    if name is not None and _without_module(name) != record["env"]:  # The user's own function made it.
        return {"env": name, "env_args": command.get("env_args", {})}
    return {"env": name, "env_args": {key: Described(value) for key, value in record.get("env_args", {}).items()}}


def _run_in(record: Record) -> dict[str, Any]:
    recipe = record["recipe"]
    arguments = {name: Described(each) for name, each in recipe["arguments"].items() if name not in ("config", "seed")}
    config = recipe["arguments"].get("config") or {"arguments": {}}
    settings = {name: Described(each) for name, each in config["arguments"].items()}
    settings |= {name: shown for name, shown in record["config"].items() if _is_edited(shown, settings.get(name))}
    options = {
        "agent": recipe["agent"] if recipe["is_stock"] else Described({"kind": "unknown"}),
        "seeds": record["seed"],
        "envs": record.get("envs", 1),
        **{name: value for name, value in record["run"].items() if name in OPTIONS and name != "run_dir"},
    }
    command = {name: value for name, value in record.get("command", {}).items() if name != "run_dir"}
    return arguments | settings | options | command | env_in(record)


def _is_edited(shown: Any, described: Described | None) -> bool:
    """Whether a user has changed a setting under "config", which otherwise only shows what the recipe says."""
    if described is None or '"kind": "unknown"' in json.dumps(described.description):
        return False
    value = value_of("config", described)
    return shown not in (as_json(value), getattr(value, "for_images", as_json(value)))
