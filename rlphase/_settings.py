"""Settings, each declared once: with its default, its limits, and the line that describes it in `help()`."""

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import sys
import textwrap
import typing
from typing import Any, NamedTuple, Self, TypeVar

from rlphase._checks import check_count, check_number, check_type
from rlphase._defaults import Defaults, UnlessImages, UnlessManyEnvs
from rlphase._habits import check_keywords
from rlphase.schedules import Linear, check_rate


class _Limits(NamedTuple):
    low: float
    high: float
    excludes_low: bool


def setting(
    default: Any,
    *,
    at_least: float = -math.inf,
    above: float | None = None,
    at_most: float = math.inf,
    for_images: int | None = None,
    grows_with_envs: bool = False,
) -> Any:
    """Declares a setting of a config that is checked: `discount: float = setting(0.99, at_least=0, at_most=1)`.

    Its annotation says what it takes: `int`, `float`, `bool` or `schedules.Rate`, each with or without `| None`.
    A subclass that gives it another default keeps the limits.

    Args:
        default: its value unless the user gives one.
        at_least: the lowest value.
        above: in place of `at_least`, a bound that is itself refused.
        at_most: the highest value.
        for_images: another default, for a whole number, where the observations hold an image.
        grows_with_envs: for a rollout's `train_every`, whether the default gives way if there are many envs.
    """
    limits = _Limits(at_least if above is None else above, at_most, excludes_low=above is not None)
    default = default if for_images is None else UnlessImages(default, for_images)
    default = UnlessManyEnvs(default) if grows_with_envs else default
    return dataclasses.field(default=default, metadata={_Limits: limits})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, which checks each against its declaration, and lists them in its docstring."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = _with_settings(cls)

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        check_keywords(cls, settings)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for kind in type(self).__mro__:
            for name, annotation, limits in _declared_in(kind):
                _check(name, getattr(self, name), annotation, limits)


@functools.cache
def _declared_in(kind: type) -> list[tuple[str, Any, _Limits | None]]:
    """The settings that one class declares itself, and that are checked: the flags, and those made by `setting`."""
    fields = vars(kind).get("__dataclass_fields__", {})
    declared = []
    for name in inspect.get_annotations(kind):
        if name in fields and (limits := fields[name].metadata.get(_Limits)):
            declared.append((name, inspect.get_annotations(kind, eval_str=True)[name], limits))
        elif name in fields and fields[name].type is bool:
            declared.append((name, bool, None))
    return declared


def _check(name: str, value: Any, annotation: Any, limits: _Limits | None) -> None:
    kinds = typing.get_args(annotation) or (annotation,)
    if value is None and type(None) in kinds:
        return
    if limits is None or bool in kinds:
        check_type(name, value, bool)
    elif Linear in kinds:
        check_rate(name, value, limits.low, limits.high, above=limits.excludes_low)
    else:
        if float not in kinds:
            check_count(name, value, minimum=int(max(limits.low, -sys.maxsize)))
        check_number(name, value, limits.low, limits.high, above=limits.excludes_low)


SettingsT = TypeVar("SettingsT", bound=Settings)


def for_images(settings: SettingsT, defaults: Defaults) -> SettingsT:
    """The settings with the defaults that suit images, in those that the user has left alone."""
    changes: dict[str, Any] = {
        field.name: value.for_images
        for field in dataclasses.fields(settings)
        if isinstance(value := getattr(settings, field.name), UnlessImages)
    }
    return dataclasses.replace(settings, **changes) if changes and defaults.at_least(2) else settings


class Setting(NamedTuple):
    """One setting as the manual shows it."""

    name: str
    default: str
    description: str


def settings_of(config: type) -> list[Setting]:
    """The described settings of a config class, from the most particular to those that every agent has."""
    descriptions: dict[str, str] = {}
    for kind in config.__mro__:
        own = _descriptions_in(kind.__module__).get(kind.__qualname__, {})
        descriptions |= {name: text for name, text in own.items() if name not in descriptions}
    return [Setting(name, _shown(getattr(config, name, "required")), text) for name, text in descriptions.items()]


def _with_settings(config: type) -> str:
    """The docstring of a config class, followed by its settings."""
    entries = [f"{name}: {description} Default: {default}." for name, default, description in settings_of(config)]
    lines = [textwrap.fill(entry, 100, initial_indent="    ", subsequent_indent="        ") for entry in entries]
    return "\n".join([inspect.cleandoc(config.__doc__ or ""), "", "Attributes:", *lines])


def _shown(default: object) -> str:
    if isinstance(default, dataclasses.Field):  # Its class is not yet made a dataclass.
        default = default.default
    if isinstance(default, UnlessImages):
        return f"{default:,}, or {default.for_images:,} for images"
    if inspect.isfunction(default):
        return default.__name__
    if isinstance(default, str):
        return f'"{default}"'
    return f"{default:,}" if isinstance(default, int) and not isinstance(default, bool) else repr(default)


@functools.cache
def _descriptions_in(module: str) -> dict[str, dict[str, str]]:
    """By class and attribute, the strings that follow the attributes. Python itself throws them away."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError):  # It has no source file.
        return {}
    return {kind.name: _descriptions_of(kind) for kind in tree.body if isinstance(kind, ast.ClassDef)}


def _descriptions_of(kind: ast.ClassDef) -> dict[str, str]:
    descriptions = {}
    for pair in itertools.pairwise(kind.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                descriptions[name] = " ".join(text.split())
    return descriptions
