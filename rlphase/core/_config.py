"""The settings that several agents have."""

import dataclasses
from typing import TypeVar

from rlphase._checks import check_type
from rlphase._compiled import MODES
from rlphase._settings import Settings, setting
from rlphase.acting._runtime import RUNTIMES
from rlphase.buffers._replay import ReplaySettings
from rlphase.buffers._rollout import RolloutSettings
from rlphase.phase import Phases
from rlphase.schedules import Rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The settings of every agent. An agent of your own subclasses it, as a frozen, keyword-only dataclass.

    Declare a setting with `parts.setting` to have it checked. A string on the line below describes it in `help()`.
    """

    phases: Phases | None = None
    """The phase of each forward pass. What is left None, the agent chooses."""
    compile: str = "auto"
    """"xla", "graph" or "eager". "auto" is XLA, but graph mode where XLA fails or is slow at convolutions."""
    act_with: str = "auto"
    """"numpy" or "tensorflow". "auto" is NumPy, which is faster, for a small network whose ops it can run."""
    normalize_observations: bool = False
    """Standardise each Box but images, and clip to ±10, before a torso of your own too. Default torsos always do."""
    frame_stack: int = setting(1, at_least=1)
    """Observations that the networks see at once, joined along their last axis."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.phases is not None:
            check_type("phases", self.phases, Phases)
        if self.compile not in MODES:
            raise ValueError(f"compile must be one of {MODES}, got {self.compile!r}.")
        if self.act_with not in RUNTIMES:
            raise ValueError(f"act_with must be one of {RUNTIMES}, got {self.act_with!r}.")


ConfigT = TypeVar("ConfigT", bound=Config)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayConfig(ReplaySettings, Config):
    """The settings of an agent with a replay and target networks. `ReplayBuffer(spec, config)` takes them."""

    target_sync_every: int = setting(1, at_least=1)
    """Updates between moves of the target networks."""
    target_tau: Rate = setting(0.005, above=0, at_most=1)
    """How far each move goes; 1 is a copy."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutConfig(RolloutSettings, Config):
    """The settings of an on-policy agent. `RolloutBuffer(spec, config)` takes them."""

    gae_lambda: float = setting(0.95, at_least=0, at_most=1)
    """How far advantages look ahead, from 0 for one step to 1 for the whole episode."""
    entropy_weight: Rate = setting(0.0, at_least=0)
    """The weight of the entropy bonus."""
