"""The keys of the present checkpoint format. They are part of the format: attributes may be renamed, but these may not.

docs/formats.md describes them, and checkpoints/_migrations.py brings older files up to them. A file is checked
against these annotations before it is restored.
"""

from typing import Annotated, Any, NotRequired, Protocol, TypeAlias, TypedDict

import numpy as np

Count: TypeAlias = Annotated[int, range(2**62)]
Seed: TypeAlias = Annotated[int, range(2**1024)]
EnvId: TypeAlias = Annotated[int, range(-(2**63), 2**63)]
GeneratorState: TypeAlias = dict[str, Any]

Description: TypeAlias = Any
"""How to make a value: a JSON scalar, an array, a list of descriptions, or an `Entry`."""


class Part(Protocol):
    """A holder of state that is not in variables. A snapshot is a nest of JSON values and arrays."""

    def snapshot(self) -> Any: ...
    def load(self, snapshot: Any) -> None: ...


class Memory(TypedDict):
    layout: dict[str, Any]
    """What the restoring buffer must agree on."""
    content: Any
    """A `Ring` or a `Waiting`."""


class Entry(TypedDict):
    kind: str
    """A name in checkpoints/_allowed.py."""
    arguments: dict[str, Description]


class Input(TypedDict):
    """A `keras.Input`."""

    shape: list[Count | None]
    batch_size: Count | None
    dtype: str
    name: str | None


class Recipe(TypedDict):
    """The call that built an agent."""

    agent: str
    is_stock: bool
    """False for a class of the user's, whose name is only ever shown."""
    dtype_policy: str
    positional: list[Description]
    """The arguments that have no name, of a constructor that takes `*args`."""
    arguments: dict[str, Description]


class Layer(TypedDict):
    """A layer, or a call in a Functional model."""

    kind: str
    settings: dict[str, Any]
    rank: int | None
    """The rank of the tensors that its axes count in, if that is known."""


class Form(TypedDict):
    """How a network takes its inputs. The fields are those of `Form` in inputs/_input_forms.py."""

    ids: list[tuple[int, list[int]]]
    keys: tuple[int | str, int | str] | None
    embeds_first: bool


class Architecture(TypedDict):
    """What gives the variables their meaning, apart from their shapes."""

    keras: int
    layers: dict[str, list[Layer]]
    optimizers: dict[str, list[str]]


class Checkpoint(TypedDict):
    identity: dict[str, Any]
    defaults: list[Annotated[int, range(1, 2**31)] | None]
    """The version of the defaults that built the agent, and then its learner; None if all versions build the same."""
    forms: list[dict[str, Form]]
    """By network, for the agent and then for its learner. The form of a network that is absent is searched for."""
    architecture: Architecture | None
    """None in a file of format 1, as is the recipe."""
    recipe: Recipe | None
    variables: dict[str, list[np.ndarray]]
    parts: dict[str, Any]
    memory: Memory | None
    run: dict[str, Any] | None


class Clock(TypedDict):
    steps: Count
    updates: Count


class Randomness(TypedDict):
    seed: Seed
    training: GeneratorState
    acting: GeneratorState


class Moments(TypedDict):
    count: Count
    origin: np.ndarray
    sums: np.ndarray
    squares: np.ndarray


class RobustMoments(Moments):
    varies: np.ndarray
    waiting: np.ndarray
    """The latest values, which are not in the sums yet."""


class ReturnMoments(Moments):
    largest: list[float]
    peak: float


class Preprocessor(TypedDict):
    masked: bool
    moments: list[RobustMoments]
    published: Count
    wrappers: list[tuple[np.ndarray, np.ndarray]] | None
    """The mean and variance of the training env's `NormalizeObservation`, if it has one. None if that is not known."""
    frozen: bool


class BoundedScale(TypedDict):
    return_moments: ReturnMoments
    returns: list[tuple[EnvId, float]]
    largest_value: float
    episodes: list[tuple[EnvId, float, float]]


class ReplayScale(TypedDict, total=False):
    reward_scales: tuple[BoundedScale, BoundedScale, Count | None]
    """With `normalize_rewards`: that of the env's rewards, that of learned ones, and when those were measured."""


class ReplayBuffer(ReplayScale):
    updates_due: Count


class Ring(TypedDict):
    columns: dict[str, np.ndarray]
    """The filled rows of `observation_0`, ..., `state_0`, ..., `mask`, `action`, `reward`, `acted`, `terminated`,
    `drawable`, `next`, `previous` and `random`."""
    priorities: np.ndarray | None
    top_priority: float
    written: Count
    added: Count
    chains: list[tuple[EnvId, list[Count]]]
    best_goal_rewards: NotRequired[np.ndarray]
    """With hindsight: the highest `compute_reward` of a step that did not terminate, and of one that did."""


class RolloutBuffer(TypedDict):
    return_moments: ReturnMoments


class Waiting(TypedDict):
    transitions: dict[str, Any] | None
    """By the names of the fields of `Transitions`, which are public and so stay."""
    returns: list[tuple[EnvId, float]]


class PlayedEpisode(TypedDict):
    seed: Seed | None
    generator: GeneratorState | None
    actions: np.ndarray
    generator_now: Any


class Position(TypedDict, total=False):
    """Where training stands in its env: `lost` alone, or all the rest."""

    lost: str
    episode: PlayedEpisode
    observation: list[np.ndarray]
    state: list[np.ndarray]
    chosen: list[np.ndarray] | None
    return_so_far: float


class ObservedEpisode(TypedDict):
    observation: list[np.ndarray]
    mask: np.ndarray | None
    state: list[np.ndarray]


class Observer(TypedDict):
    env_ids: list[int | str]
    episodes: list[ObservedEpisode | None]


class AbsorbingState(TypedDict):
    termination_rate: float | None
    logit: float


class PastSteps(TypedDict):
    bursts: Count
    columns: list[np.ndarray]
    """The leaves of the observations and of the next ones, the actions, the terminations, and any masks."""


class DemonstratedSteps(TypedDict):
    observations: list[np.ndarray]
    actions: np.ndarray
    masks: np.ndarray | None
    first: np.ndarray
    states: list[np.ndarray]


class Rehearsal(TypedDict):
    updates: Count
    done: Count
    batch_size: Annotated[int, range(1, 2**20)]
    sequence_length: Annotated[int, range(1, 2**20)]
    steps: DemonstratedSteps
    optimizer: list[np.ndarray]
