"""What a run's config.json says, and how two such records differ."""

import json
import platform
import re
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

import rlphase
from rlphase._text import printable
from rlphase.buffers._replay import ReplayBuffer
from rlphase.checkpoints._describe import entry
from rlphase.checkpoints._file import described, recipe_of
from rlphase.envs._checks import registered_id

if TYPE_CHECKING:
    from rlphase.core._agent import Agent

Record: TypeAlias = dict[str, Any]
"""The content of a config.json. docs/formats.md lists its keys."""

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_NOT_ENV_ARGUMENTS = ("render_mode", "num_envs", "wrappers")
_SPACES = ("observation_space", "action_space")


def record_of(agent: "Agent[Any]", env: Any = None) -> Record:
    """The part of a record that describes the agent and its env, in JSON's types."""
    registry = agent.registry
    record = {
        **registry.all_settings(),
        **_about_env(env),
        "recipe": _without_spaces(recipe_of(registry, memory=False, initializers=True)),
        "defaults": registry.defaults.version,
        "optimizer_settings": {name: described(each) for name, each in registry.all_optimizers().items()},
        "start_checksum": _checksum_of(agent),
        "versions": {
            "python": platform.python_version(),
            **{module.__name__: module.__version__ for module in (rlphase, tf, keras, np, gym)},
        },
    }
    return as_json(record)


def as_json(value: Any) -> Any:
    """A value as it is read back from config.json. What JSON has no form for becomes text."""
    return json.loads(json.dumps(value, default=_stand_in))


def _about_env(env: Any) -> Record:
    if env is None:
        return {"env": None}
    layers = _layers_of(env)
    specs = [spec for each in layers if isinstance(spec := getattr(each, "spec", None), gym.envs.registration.EnvSpec)]
    arguments = {}
    if specs:
        arguments = {name: value for name, value in specs[0].kwargs.items() if name not in _NOT_ENV_ARGUMENTS}
        if specs[0].max_episode_steps != getattr(gym.registry.get(specs[0].id), "max_episode_steps", None):
            arguments["max_episode_steps"] = specs[0].max_episode_steps or -1  # To `gym.make`, -1 means no limit.
    return {
        "env": registered_id(env),
        "env_args": {name: described(value) for name, value in arguments.items()},
        "envs": getattr(env, "num_envs", 1),
        "env_classes": " > ".join(type(each).__name__ for each in layers),
    }


def _layers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and the env. Of a `SyncVectorEnv`, it goes on into the first env."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *_layers_of(env.env)]
    return [env, *_layers_of(env.envs[0])] if isinstance(env, gym.vector.SyncVectorEnv) else [env]


def _without_spaces(description: Any) -> Any:
    """The env gives the spaces again, and the bounds of an image would fill pages."""
    if isinstance(description, dict):
        return {key: _without_spaces(value) for key, value in description.items() if key not in _SPACES}
    return list(map(_without_spaces, description)) if isinstance(description, list) else description


def _checksum_of(agent: "Agent[Any]") -> int:
    """Tells an agent that is as its constructor left it from one that has since been trained, restored or filled."""
    buffer = agent.registry.buffer
    stored_steps = buffer.contents()["added"] if isinstance(buffer, ReplayBuffer) else 0
    checksum = zlib.crc32(f"{agent.steps} {agent.updates} {stored_steps}".encode())
    for network in agent.networks.values():
        for weight in network.get_weights():
            checksum = zlib.crc32(np.asarray(weight).tobytes(), checksum)
    return checksum


def _stand_in(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return entry("unknown", what="array") if isinstance(value, np.ndarray) else _as_text(value)


def _as_text(value: Any) -> str:
    """A setting in words that are the same in every process."""
    text = repr(value)
    for part in (value, getattr(value, "learning_rate", None)):
        if isinstance(part, LearningRateSchedule):
            text = text.replace(repr(part), _schedule_as_text(part))
    return _ADDRESS.sub("", text)


def _schedule_as_text(schedule: LearningRateSchedule) -> str:
    try:
        settings = schedule.get_config()
    except NotImplementedError:
        settings = {}
    arguments = ", ".join(f"{key}={_as_text(value)}" for key, value in settings.items() if key != "name")
    return f"{type(schedule).__name__}({arguments})"


# Comparing two records.


def settings_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """All in a record that bears on what is learned, by flat names such as "discount" or "optimizer.clip_norm"."""
    settings = {"seed": record["seed"], **record["config"]}
    if record.get("env") is not None:
        settings["env"] = record["env"]
    if "env_args" in record:
        settings["env_args"] = _in_words(entry("dict", **record["env_args"]))
        settings |= {name: record[name] for name in ("envs", "env_classes")}
    settings |= record.get("optimizers", {})
    for name, optimizer in record.get("optimizer_settings", {}).items():
        settings |= {f"{name}.{key}": _in_words(value) for key, value in optimizer["arguments"].items()}
    for name, argument in record.get("recipe", {}).get("arguments", {}).items():
        is_listed = name in settings or name in ("config", "learner", "demonstrations")
        if not is_listed:
            settings[name] = _in_words(argument)
    settings |= {f"--{name}": value for name, value in record.get("command", {}).items()}
    activity = record.get("run", {})
    settings |= {f"{activity['activity']}.{key}": _in_words(x) for key, x in activity.get("settings", {}).items()}
    if "learner" in record:
        settings |= {f"learner's {name}": value for name, value in settings_in(record["learner"]).items()}
    return settings


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Both values of each setting that differs. One that a side lacks, as an older record may, is no change."""
    changed = [name for name in after if name in before and before[name] != after[name]]
    has_detail = {name.partition(".")[0] for name in changed if "." in name}
    return {name: [before[name], after[name]] for name in changed if name not in has_detail}


def listed(changes: Mapping[str, list[Any]]) -> str:
    """Differences as part of a message."""
    phrases = [f"{name} was {old!s:.300} and is {new!s:.300}" for name, (old, new) in changes.items()]
    return printable("; ".join(phrases))


def _in_words(description: Any) -> Any:
    """A description as the call that it stands for, such as "Linear(start=1.0, end=0.1, steps=100)"."""
    if isinstance(description, list):
        return f"[{', '.join(str(_in_words(each)) for each in description)}]"
    if not isinstance(description, dict) or "kind" not in description:
        return description
    arguments = ", ".join(f"{name}={_in_words(value)}" for name, value in description["arguments"].items())
    return f"{description['kind'].rpartition('.')[2]}({arguments})"
