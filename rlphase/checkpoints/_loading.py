"""Builds an agent from the recipe in its checkpoint, with what the user gives in place of parts of it."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import keras
from gymnasium import spaces

from rlphase import _defaults
from rlphase._keras_compat import under_policy
from rlphase._storage import _archive, _format
from rlphase._storage._schema import Damage, Refusal, check_schema, errors_naming
from rlphase._types import Factory
from rlphase.checkpoints import _file
from rlphase.checkpoints._rebuild import SizeLimit, rebuild
from rlphase.demonstrations._demonstrations import Kept, LeftOut

_SIZES_IN_CONFIG = {"replay_capacity": 0.01} | dict.fromkeys(
    ("n_step", "batch_size", "sequence_length", "burn_in", "atoms"), 1
)
"""What a unit of each counts for against the `SizeLimit`. A replay takes most of its memory only as it fills."""


def load(path: _archive.PathLike, stock: Mapping[str, type], overrides: dict[str, Any], *, weights_only: bool) -> Any:
    """The work of `rlphase.load`. `stock` has rlphase's own agents by name."""
    if (folder := _archive.as_path(path)).is_dir():
        if not (folder / "latest.ckpt").exists():
            raise FileNotFoundError(f"The folder {str(path)!r} has no latest.ckpt. Pass a run_dir, or a checkpoint.")
        path = folder / "latest.ckpt"
    checkpoint = _file.read(path)
    if checkpoint["recipe"] is None:
        raise ValueError(
            f"{str(path)!r} has checkpoint format 1, which does not say how to build the agent. Build it as it was "
            "built then, and call agent.restore(path). What that agent saves, rlphase.load can open."
        )
    limit = SizeLimit(_archive.as_path(path).stat().st_size)
    with errors_naming(path):
        call = _Call(checkpoint["recipe"], overrides, stock, limit)
    call.check_overrides()  # These errors are the caller's, and not the file's.
    with errors_naming(path):
        call.check_complete()
        try:
            with limit.on_layers():
                agent = call.build(checkpoint["defaults"], checkpoint["forms"])
        except (Refusal, Warning):
            raise
        except Exception as error:
            raise Refusal(
                f"describes an agent that cannot be built: {error!r:.1000}. Check the keywords given to rlphase.load. "
                "If they are right, the file is damaged or from another Keras: build the agent, and call its `restore`."
            ) from error
    agent.restore(path, **({"weights_only": weights_only} if weights_only else {}))
    return agent


def _kind(description: _format.Description) -> str | None:
    if not isinstance(description, dict):
        return None
    check_schema(description, _format.Entry, "an argument in its recipe")
    return description["kind"]


class _Call:
    """The call of one agent's constructor. That of GAIL or AIRL holds the call that makes its learner."""

    def __init__(
        self, recipe: _format.Recipe, overrides: Mapping[str, Any], stock: Mapping[str, type], limit: SizeLimit
    ) -> None:
        check_schema(recipe, _format.Recipe, "its recipe")
        self._recipe = recipe
        self._overrides = dict(overrides)
        self._limit = limit
        self._class: Any = self._overrides.pop("agent_class", None)
        if self._class is None and recipe["is_stock"]:
            if recipe["agent"] not in stock:
                raise Refusal(f"holds a {recipe['agent']!r:.100}, which this rlphase lacks. Upgrade rlphase.")
            self._class = stock[recipe["agent"]]
        self._learner = None
        described = [*recipe["positional"], *recipe["arguments"].values()]
        learners = [each["arguments"]["recipe"] for each in described if _kind(each) == "learner"]
        if learners and isinstance(self._overrides.get("learner", {}), Mapping):  # Else the user gave a whole agent.
            self._learner = _Call(learners[0], self._overrides.pop("learner", {}), stock, limit)

    def check_overrides(self) -> None:
        """Refuses a keyword that is neither an argument of the agent nor a setting of its config."""
        if self._learner is not None:
            self._learner.check_overrides()
        if self._class is None:
            return
        if not isinstance(self._class, type) or not hasattr(self._class, "config_class"):
            raise TypeError(f"agent_class must be a subclass of rlphase.Agent, got {self._class!r}.")
        parameters = self._parameters()
        unknown = self._overrides.keys() - parameters.keys() - self._changed_settings().keys()
        if unknown and not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            hint = "" if self._learner is None else " Those of its learner go in a dict: learner={...}."
            raise TypeError(
                f"{self._class.__name__} has no argument or setting {min(unknown)!r}. It takes "
                f"{', '.join(parameters)}, and the settings of its config.{hint}"
            )

    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self._class.__init__).parameters.items())[1:])

    def _changed_settings(self) -> dict[str, Any]:
        """The overrides that are settings of the config."""
        names = {field.name for field in dataclasses.fields(self._class.config_class)} - self._parameters().keys()
        return {name: value for name, value in self._overrides.items() if name in names}

    def check_complete(self) -> None:
        """Names every keyword that the user still has to give, since the file could not describe it."""
        own = self.missing()
        learners = {} if self._learner is None else self._learner.missing()
        reasons = [f"its {what}" for what in own.values()] + [f"its learner's {what}" for what in learners.values()]
        keywords = [f"{name}=..." for name in own]
        if learners:
            keywords.append(f"learner=dict({', '.join(f'{name}=...' for name in learners)})")
        if reasons:
            raise Refusal(
                f"holds no code, and so cannot describe {'; '.join(reasons)}. Pass what the agent was built with: "
                f"rlphase.load(path, {', '.join(keywords)})."
            )

    def missing(self) -> dict[str, str]:
        """The keywords that this call lacks, each with what it stands for."""
        if any(_kind(each) == "unknown" for each in self._recipe["positional"]):
            raise Refusal("cannot describe an argument that had no name. Build the agent, and call its `restore`.")
        missing = {} if self._class else {"agent_class": f"class, {self._recipe['agent']!r:.100}"}
        described = dict(self._recipe["arguments"])
        if _kind(described.get("config")) == "config" and "config" not in self._overrides:
            described |= described["config"]["arguments"]
        for name, description in described.items():
            if not name.isidentifier():
                raise Damage(f"{name!r:.100} is no name of an argument")
            if _kind(description) == "unknown" and name not in self._overrides:
                missing[name] = f"{name}, because of {description['arguments']['what']!r:.100}"
        return missing

    def build(self, versions: list[int | None], forms: list[dict[str, _format.Form]]) -> Any:
        """Calls the constructor. The versions of the defaults and the forms are this agent's, then its learner's."""
        learner = None if self._learner is None else self._learner.build(versions[1:], forms[1:])
        settings = self._changed_settings()
        arguments = {name: self._given(name) for name in self._overrides.keys() - settings.keys()}
        positional = [self._value(each, learner) for each in self._recipe["positional"]]
        for name, description in self._recipe["arguments"].items():
            if name not in arguments:
                arguments[name] = self._value(description, learner)
        if settings:
            arguments["config"] = dataclasses.replace(arguments.get("config") or self._class.config_class(), **settings)
        if "observation_space" in arguments and arguments.get("config") is not None:
            frame_size = spaces.flatdim(arguments["observation_space"])
            self._limit.check("a stack of frames", frame_size * (arguments["config"].frame_stack - 1))
        with (
            _defaults.as_of(versions[0] or _defaults.UNLESS_STATED, forms[0]),
            under_policy(self._recipe["dtype_policy"]),
        ):
            return self._class(*positional, **arguments)

    def _given(self, name: str) -> Any:
        value = self._overrides[name]
        is_factory = callable(value) and not isinstance(value, keras.layers.Layer)
        return self._unlimited(value) if is_factory and name.endswith(("torso", "network")) else value

    def _unlimited(self, factory: Factory) -> Factory:
        """A user's own factory may load a large frozen model, whose weights are in no checkpoint."""

        def make() -> Any:
            self._limit.suspended = True
            try:
                return factory()
            finally:
                self._limit.suspended = False

        return make

    def _value(self, description: _format.Description, learner: Any) -> Any:
        """`rebuild`, and the kinds that can only be a whole argument of an agent."""
        match _kind(description):
            case "learner":
                return learner
            case "factory":
                return lambda: rebuild(description["arguments"]["makes"], self._limit)
            case "demonstrations":
                episodes = description["arguments"]["episodes"]
                return LeftOut() if episodes is None else Kept.from_fields(rebuild(episodes, self._limit))
            case "config":
                return self._config(description["arguments"])
        return rebuild(description, self._limit)

    def _config(self, described: Mapping[str, _format.Description]) -> Any:
        changed = self._changed_settings()
        settings = {name: rebuild(each, self._limit) for name, each in described.items() if name not in changed}
        for name, weight in _SIZES_IN_CONFIG.items():
            if isinstance(size := settings.get(name), int):
                self._limit.check(f"a setting {name}", weight * max(size, getattr(size, "for_images", 0)))
        return self._class.config_class(**settings, **changed)
