"""The settings that several agents have."""

import dataclasses
from typing import Any, TypeVar

from rlphase._checks import check_count, check_number, check_type
from rlphase._compiled import MODES
from rlphase._defaults import Defaults, UnlessImages
from rlphase._settings import with_settings
from rlphase.acting._runtime import RUNTIMES
from rlphase.buffers._minibatch import Minibatch
from rlphase.buffers._replay import ReplayBuffer
from rlphase.buffers._rollout import RolloutBuffer
from rlphase.inputs._preprocessor import Spec
from rlphase.phase import Phases
from rlphase.schedules import Linear, Rate, check_rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of every agent. An agent of your own subclasses it, as a frozen, keyword-only dataclass.

    A string on the line below a setting describes it in `help()`.
    """

    phases: Phases | None = None
    """The phase of each forward pass. What is left None, the agent chooses."""
    compile: str = "auto"
    """"xla", "graph" or "eager". "auto" is XLA, but graph mode where XLA fails or is slow at convolutions."""
    act_with: str = "auto"
    """"numpy" or "tensorflow". "auto" is NumPy, which is faster, for a small network whose ops it can run."""
    normalize_observations: bool = False
    """Standardise each Box but images by running statistics, and clip to ±10. They are saved and exported."""
    frame_stack: int = 1
    """Observations that the networks see at once, joined along their last axis."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = with_settings(cls)

    def __post_init__(self) -> None:
        if self.phases is not None:
            check_type("phases", self.phases, Phases)
        if self.compile not in MODES:
            raise ValueError(f"compile must be one of {MODES}, got {self.compile!r}.")
        if self.act_with not in RUNTIMES:
            raise ValueError(f"act_with must be one of {RUNTIMES}, got {self.act_with!r}.")
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_type(field.name, getattr(self, field.name), bool)
        self._check_counts("frame_stack")

    def _check_counts(self, *names: str, minimum: int = 1) -> None:
        for name in names:
            check_count(name, getattr(self, name), minimum=minimum)


Config.__doc__ = with_settings(Config)
ConfigT = TypeVar("ConfigT", bound=Config)


def for_images(config: ConfigT, defaults: Defaults) -> ConfigT:
    """The config with the defaults that suit images, in those settings that the user has left alone."""
    changes: dict[str, Any] = {
        field.name: value.for_images
        for field in dataclasses.fields(config)
        if isinstance(value := getattr(config, field.name), UnlessImages)
    }
    return dataclasses.replace(config, **changes) if changes and defaults.at_least(2) else config


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    discount: float = 0.99
    """The weight of the next step's value."""
    batch_size: int = 256
    """Transitions per update. For a network with state, it is rounded up to whole sequences."""
    replay_capacity: int = UnlessImages(1_000_000, 100_000)
    """Observations kept, each once and in its own dtype. The final one of an episode takes a place too."""
    warmup_steps: int = 1000
    """Env steps before the first update. SAC and TD3 act at random until then."""
    train_every: int = 1
    """Env steps between bursts of updates, summed over all envs."""
    updates_per_train: int = 1
    """Updates per burst."""
    target_sync_every: int = 1
    """Updates between moves of the target networks."""
    target_tau: Rate = 0.005
    """How far each move goes; 1 is a copy."""
    n_step: int = 1
    """Rewards summed before bootstrapping."""
    prioritized: bool = False
    """Replay transitions in proportion to their errors (Schaul et al., 2016)."""
    priority_alpha: float = 0.6
    """The exponent of the errors."""
    priority_beta: Rate = Linear(0.4, 1.0, 100_000)
    """The exponent of the importance weights, whose largest in a batch is 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("discount", self.discount, 0.0, 1.0)
        check_rate("target_tau", self.target_tau, 0.0, 1.0, above=True)
        check_number("priority_alpha", self.priority_alpha, 0.0, 1.0)
        check_rate("priority_beta", self.priority_beta, 0.0, 1.0)
        self._check_counts(
            "batch_size", "replay_capacity", "train_every", "updates_per_train", "target_sync_every", "n_step"
        )
        self._check_counts("warmup_steps", minimum=0)


def offline_weight(setting: Rate | None, default: float, batch: Minibatch) -> Rate:
    """The weight of a term that holds an agent to its data. Unless it is set, only offline learning has one."""
    if setting is not None:
        return setting
    return default if batch.offline else 0.0


def replay_buffer(spec: Spec, config: ReplayConfig, **more: Any) -> ReplayBuffer:
    return ReplayBuffer(
        spec,
        capacity=config.replay_capacity,
        batch_size=config.batch_size,
        discount=config.discount,
        n_step=config.n_step,
        warmup_steps=config.warmup_steps,
        train_every=config.train_every,
        updates_per_train=config.updates_per_train,
        priority_alpha=config.priority_alpha if config.prioritized else None,
        priority_beta=config.priority_beta,
        **more,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutConfig(Config):
    discount: float = 0.99
    """The weight of the next step's value."""
    gae_lambda: float = 0.95
    """How far advantages look ahead, from 0 for one step to 1 for the whole episode."""
    train_every: int = 1024
    """Env steps in a round, summed over all envs. What a vector step brings beyond that goes to the next round."""
    batch_size: int = 128
    """Transitions per update. It divides `train_every`."""
    epochs: int = 10
    """Passes over each round."""
    entropy_weight: Rate = 0.0
    """The weight of the entropy bonus."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("discount", self.discount, 0.0, 1.0)
        check_number("gae_lambda", self.gae_lambda, 0.0, 1.0)
        check_rate("entropy_weight", self.entropy_weight)
        self._check_counts("train_every", "batch_size", "epochs")
        if self.train_every % self.batch_size:
            raise ValueError(f"train_every ({self.train_every}) must be a multiple of batch_size ({self.batch_size}).")


def rollout_buffer(spec: Spec, config: RolloutConfig, sequence_length: int = 1) -> RolloutBuffer:
    return RolloutBuffer(
        spec,
        size=config.train_every,
        batch_size=config.batch_size,
        epochs=config.epochs,
        discount=config.discount,
        normalize_rewards=config.normalize_rewards,
        sequence_length=sequence_length,
    )
