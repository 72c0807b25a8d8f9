"""Builds an agent from the recipe in its checkpoint."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import keras

from rlphase import _defaults
from rlphase._dtype_policy import under_policy
from rlphase._storage import _archive, _format
from rlphase._storage._schema import Damage, Refusal, check_schema, errors_naming
from rlphase.agents._categorical_dqn import CategoricalDQN
from rlphase.agents._dqn import DQN
from rlphase.agents._ppo import PPO
from rlphase.agents._sac import SAC
from rlphase.agents._td3 import TD3
from rlphase.agents._trpo import TRPO
from rlphase.checkpoints import _file
from rlphase.checkpoints._limits import Limits
from rlphase.checkpoints._rebuild import ValueBuilder, checked_policy
from rlphase.core._agent import Agent, config_class_of
from rlphase.demonstrations._demonstrations import Kept, LeftOut
from rlphase.imitation._airl import AIRL
from rlphase.imitation._gail import GAIL

_AGENTS: dict[str, type[Agent[Any]]] = {
    kind.__name__: kind for kind in (DQN, CategoricalDQN, PPO, TRPO, SAC, TD3, GAIL, AIRL)
}
_DEFAULTS_UNLESS_STATED = 2


def load(
    path: _archive.PathLike,
    *,
    agent_class: type[Agent[Any]] | None = None,
    weights_only: bool = False,
    **overrides: Any,
) -> Any:
    """The agent that a checkpoint holds, ready to act and to go on training. No code in a file is ever run.

    Args:
        path: a checkpoint, or a `run_dir` for its latest.
        agent_class: your own class or subclass, if the agent was one.
        weights_only: as in `Agent.restore`: a new agent, with the saved networks and normalisers.
        overrides: arguments of the agent's constructor, or settings of its config, in place of the file's. They
            are needed for what a file cannot describe, such as a `torso=` with a layer of your own. For the
            learner of GAIL or AIRL, give a dict of them as `learner=`.
    """
    path = _checkpoint_at(path)
    checkpoint = _file.read(path)
    if checkpoint["recipe"] is None:
        raise ValueError(
            f"{str(path)!r} has checkpoint format 1, which does not say how to build the agent. Build it as it was "
            "built then, and call agent.restore(path). What that agent saves, rlphase.load can open."
        )
    with errors_naming(path):
        call = _Call(checkpoint["recipe"], overrides | {"agent_class": agent_class})
    call.check_overrides()
    with errors_naming(path):
        call.check_complete()
        agent = _built(call, checkpoint)
    agent.restore(path, **({"weights_only": weights_only} if weights_only else {}))
    return agent


def _checkpoint_at(path: _archive.PathLike) -> _archive.PathLike:
    if not (folder := _archive.as_path(path)).is_dir():
        return path
    if not (latest := folder / "latest.ckpt").exists():
        raise FileNotFoundError(f"The folder {str(path)!r} has no latest.ckpt. Pass a run_dir, or a checkpoint file.")
    return latest


def _built(call: "_Call", checkpoint: _format.Checkpoint) -> Agent[Any]:
    limits, memory = Limits(checkpoint), checkpoint["memory"]
    (call.learner or call).check_capacity(None if memory is None else memory["layout"].get("replay_capacity"), limits)
    try:
        with limits.enforced():
            return call.build(limits, checkpoint["defaults"])
    except (Refusal, Warning):
        raise
    except Exception as error:
        raise Refusal(
            f"describes an agent that cannot be built: {error!r:.1000}. Check the keywords given to rlphase.load. If "
            "they are right, the file is damaged or from another Keras: build the agent, and call its `restore`."
        ) from error


def _kind(description: _format.Description) -> str | None:
    if not isinstance(description, dict):
        return None
    check_schema(description, _format.Entry, "an argument in its recipe")
    return description["kind"]


class _Call:
    """One agent's recipe, with what the user gives in place of parts of it."""

    def __init__(self, recipe: _format.Recipe, overrides: Mapping[str, Any], *, is_learner: bool = False) -> None:
        check_schema(recipe, _format.Recipe, "its recipe")
        self._recipe, self._overrides = recipe, dict(overrides)
        self._class: Any = self._overrides.pop("agent_class", None)
        if self._class is None and recipe["is_stock"]:
            if recipe["agent"] not in _AGENTS:
                raise Refusal(f"holds a {recipe['agent']!r:.100}, which this rlphase lacks. Upgrade rlphase.")
            self._class = _AGENTS[recipe["agent"]]
        described = [*recipe["positional"], *recipe["arguments"].values()]
        learners = [each["arguments"]["recipe"] for each in described if _kind(each) == "learner"]
        if len(learners) > (0 if is_learner else 1):
            raise Damage("its recipe has too many learners")
        self.learner = None
        if learners and isinstance(self._overrides.get("learner", {}), Mapping):
            self.learner = _Call(learners[0], self._overrides.pop("learner", {}), is_learner=True)
        config = recipe["arguments"].get("config")
        self._settings: dict[str, Any] = config["arguments"] if config and _kind(config) == "config" else {}

    def check_overrides(self) -> None:
        if self.learner is not None:
            self.learner.check_overrides()
        if self._class is None:
            return
        if not isinstance(self._class, type) or not issubclass(self._class, Agent):
            raise TypeError(f"agent_class must be a subclass of rlphase.Agent, got {self._class!r}.")
        parameters = self._parameters()
        unknown = self._overrides.keys() - parameters.keys() - self._changed_settings().keys()
        if unknown and not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            hint = "" if self.learner is None else " Those of its learner go in a dict: learner={...}."
            raise TypeError(
                f"{self._class.__name__} has no argument or setting {min(unknown)!r}. It takes "
                f"{', '.join(parameters)}, and the settings of its config.{hint}"
            )

    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self._class.__init__).parameters.items())[1:])

    def _changed_settings(self) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(config_class_of(self._class))} - self._parameters().keys()
        return {name: value for name, value in self._overrides.items() if name in names}

    def check_complete(self) -> None:
        reasons, keywords = [], []
        for call in filter(None, (self, self.learner)):
            lacking = call.lacking()
            owner = "its" if call is self else "its learner's"
            reasons += [f"{owner} {reason}" for reason in lacking.values()]
            if call is self:
                keywords += [f"{name}=..." for name in lacking]
            elif lacking:
                keywords.append(f"learner=dict({', '.join(f'{name}=...' for name in lacking)})")
        if reasons:
            raise Refusal(
                f"holds no code, and so cannot describe {'; '.join(reasons)}. Pass what the agent was built with: "
                f"rlphase.load(path, {', '.join(keywords)})."
            )

    def lacking(self) -> dict[str, str]:
        """The keywords that the user still has to give, each with what it stands for."""
        if any(_kind(each) == "unknown" for each in self._recipe["positional"]):
            raise Refusal("cannot describe an argument that had no name. Build the agent, and call its `restore`.")
        lacking = {} if self._class else {"agent_class": f"class, {self._recipe['agent']!r:.100}"}
        described = self._recipe["arguments"] | ({} if "config" in self._overrides else self._settings)
        for name, description in described.items():
            if not name.isidentifier():
                raise Damage(f"{name!r:.100} is no name of an argument")
            if _kind(description) == "unknown" and name not in self._overrides:
                lacking[name] = f"{name}, because of {description['arguments']['what']!r:.100}"
        return lacking

    def check_capacity(self, saved: Any, limits: Limits) -> None:
        """The file's recipe must agree with the file's replay. The user may still ask for another capacity."""
        if saved is None or not self._recipe["is_stock"] or "replay_capacity" not in self._settings:
            return
        capacity = ValueBuilder(limits).build(self._settings["replay_capacity"])
        if saved not in (capacity, getattr(capacity, "for_images", None)):
            raise Damage(f"its config has a replay_capacity of {capacity!r:.100}, and its replay {saved!r:.100}")

    def build(self, limits: Limits, versions: list[int | None]) -> Agent[Any]:
        """`versions` are those of the defaults: this agent's, and then its learner's."""
        learner = None if self.learner is None else self.learner.build(limits, versions[1:])
        settings = self._changed_settings()
        arguments = {name: value for name, value in self._overrides.items() if name not in settings}
        for name, value in arguments.items():
            if name.endswith(("torso", "network")) and callable(value) and not isinstance(value, keras.layers.Layer):
                arguments[name] = limits.trusted(value)
        positional = [self._value(each, limits, learner) for each in self._recipe["positional"]]
        for name, description in self._recipe["arguments"].items():
            if name not in arguments:
                arguments[name] = self._value(description, limits, learner)
        if settings:
            config = arguments.get("config")
            arguments["config"] = dataclasses.replace(config or config_class_of(self._class)(), **settings)
        if "observation_space" in arguments and arguments.get("config") is not None:
            limits.check_stack(arguments["observation_space"], arguments["config"].frame_stack)
        policy = checked_policy(self._recipe["dtype_policy"])
        with _defaults.as_of(versions[0] or _DEFAULTS_UNLESS_STATED), under_policy(policy):
            return self._class(*positional, **arguments)

    def _value(self, description: _format.Description, limits: Limits, learner: Agent[Any] | None) -> Any:
        match _kind(description):
            case "learner":
                return learner
            case "factory":
                return lambda: ValueBuilder(limits).build(description["arguments"]["makes"])
            case "demonstrations":
                episodes = description["arguments"]["episodes"]
                return LeftOut() if episodes is None else Kept.from_fields(ValueBuilder(limits).build(episodes))
            case "config":
                return self._config(description["arguments"], limits)
        return ValueBuilder(limits).build(description)

    def _config(self, described: Mapping[str, _format.Description], limits: Limits) -> Any:
        changed = self._changed_settings()
        settings = {name: ValueBuilder(limits).build(each) for name, each in described.items() if name not in changed}
        for name, value in settings.items():
            limits.check_setting(name, value)
        return config_class_of(self._class)(**settings, **changed)
