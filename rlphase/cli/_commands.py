"""`rlphase evaluate`, `export` and `compare`."""

import contextlib
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

import rlphase
from rlphase._checks import import_extra
from rlphase._habits import advice_on
from rlphase._storage._archive import as_path
from rlphase._storage._schema import errors_naming
from rlphase._text import printable
from rlphase.cli import _building
from rlphase.cli._options import flag
from rlphase.cli._plan import env_in, merged
from rlphase.cli._values import names_code, value_of
from rlphase.runs._folder import read_record, record_path, runs_in

_FORMAT_OF_SUFFIX = {".onnx": "onnx", ".tflite": "litert"}
_ENV_FLAGS = ("env", "env_args")


def evaluate(run: str, episodes: int, seed: int, video: str | None, flags: Mapping[str, Any]) -> None:
    checkpoint = _checkpoint(run)
    file = record_path(checkpoint.parent)
    record = read_record(file)
    with errors_naming(file):
        recorded = {} if record is None else env_in(record)
    plan = merged(recorded, {name: flags[name] for name in _ENV_FLAGS if name in flags}, file, record)
    if video is not None:
        import_extra("moviepy", "video")
    agent = _load(checkpoint, flags)
    env = _building.make_env(plan, 1, **({} if video is None else {"render_mode": "rgb_array"}))
    if record is not None and "env" not in flags:
        _warn_of_wrappers(record.get("env_classes", ""), env)
    if video is not None:
        if not isinstance(env, gym.Env):
            raise ValueError(f"--video records a single Gymnasium env, but this is a {type(env).__name__}.")
        env = gym.wrappers.RecordVideo(env, str(as_path(video)), episode_trigger=lambda episode: episode == 0)
    with contextlib.closing(env):
        result = rlphase.evaluate(agent, env, episodes, seed=seed)
    print(printable(f"{checkpoint}, after {agent.steps:,} steps: {result}"))


def _warn_of_wrappers(classes: str, env: gym.Env[Any, Any]) -> None:
    """A run from Python may have had wrappers, which its env's id does not bring back."""
    expected = [name for name in str(classes).split(" > ") if name and not name.endswith("VectorEnv")]
    if missing := [name for name in expected if name not in str(env)]:
        warnings.warn(
            f"The run's env had {', '.join(missing)}, which this one lacks. To add that, give a function of your own "
            "that makes the env, as --env module:name.",
            stacklevel=2,
        )


def export(run: str, path: str, format: str | None, flags: Mapping[str, Any]) -> None:
    format = format or _FORMAT_OF_SUFFIX.get(Path(path).suffix.lower(), "saved_model")
    _load(_checkpoint(run), flags).export(path, format=format)
    print(printable(f"Wrote {path}, as {format}."))


def compare(groups: Sequence[str], metric: str | None, plot: str | None) -> None:
    comparison = rlphase.compare(groups, metric=metric)
    print(comparison)
    if plot is not None:
        figure = rlphase.plot_learning_curves({group: group for group in groups}, metric=comparison.metric)
        as_path(plot).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(as_path(plot), dpi=150)


def _checkpoint(run: str) -> Path:
    """A checkpoint itself, or the latest of the only run in a folder."""
    path = as_path(run)
    if path.is_file():
        return path
    runs = [path] if (path / "latest.ckpt").exists() else runs_in(path)
    if len(runs) > 1:
        raise ValueError(f"{run!r} holds {len(runs)} runs. Choose one, such as {str(runs[0])!r}.")
    if not runs or not (runs[0] / "latest.ckpt").exists():
        raise FileNotFoundError(f"There is no latest.ckpt in {run!r}. Give a run's folder, or a checkpoint.")
    return runs[0] / "latest.ckpt"


def _load(checkpoint: Path, flags: Mapping[str, Any]) -> Any:
    """The agent of a checkpoint. Flags stand for the keywords of `rlphase.load`."""
    overrides = {name: value_of(name, text) for name, text in flags.items() if name not in ("agent", *_ENV_FLAGS)}
    if "agent" in flags:
        overrides["agent_class"] = _building.agent_class(flags["agent"])
    record = read_record(record_path(checkpoint.parent)) or {}
    try:
        return rlphase.load(checkpoint, **overrides)
    except TypeError as error:
        known = ["episodes", "video", "format", *_ENV_FLAGS, "agent", "torso", *record.get("config", ())]
        for name in flags.keys() - known:
            error.add_note(advice_on(name, known))
        raise
    except ValueError as error:
        if "holds no code" in str(error):
            named = [
                f"{flag(key)} {shlex.quote(x)}"
                for key, x in record.get("command", {}).items()
                if names_code(key, x) and key != "env"
            ]
            error.add_note(f"Here, these are flags: {' '.join(named) or '--agent or --torso module:name'}")
        raise
