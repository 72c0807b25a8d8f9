"""The settings that every agent has."""

import dataclasses
from typing import Any

from rlphase._checks import check_count, check_type
from rlphase._compiled import MODES
from rlphase.phase import Phases


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    phases: Phases | None = None
    """The phase of each forward pass. What is left None, the agent chooses."""
    compile: str = "auto"
    """"xla", "graph" or "eager". "auto" is XLA, or graph mode with a warning if XLA cannot compile a layer."""
    normalize_observations: bool = False
    """Standardise each Box but uint8 images by running statistics, which are saved and exported."""

    def __post_init__(self) -> None:
        if self.phases is not None:
            check_type("phases", self.phases, Phases)
        if self.compile not in MODES:
            raise ValueError(f"compile must be one of {MODES}, got {self.compile!r}.")
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_type(field.name, getattr(self, field.name), bool)

    def _check_counts(self, *names: str, minimum: int = 1) -> None:
        for name in names:
            check_count(name, getattr(self, name), minimum=minimum)


def config_or_default(config: Any, kind: type, agent: object) -> Any:
    if config is not None and not isinstance(config, kind):
        raise TypeError(f"{type(agent).__name__} takes config=rlphase.{kind.__name__}(...), got {config!r}.")
    return kind() if config is None else config
