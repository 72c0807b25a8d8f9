"""The mode of a forward pass, and the table of modes that an agent uses."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping

from rlphase._checks import check_type

__all__ = ["EVAL", "EXPLORE", "TRAIN", "PhaseContext", "Phases"]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class PhaseContext:
    """The mode of one forward pass.

    Attributes:
        training: normalise with the statistics of the batch.
        stochastic: apply dropout and noise. None follows `training`.
        update_state: keep what the pass writes, such as moving averages. None follows `training`.
        fresh_noise: advance the seeds, so that the next pass draws other noise.
    """

    training: bool
    stochastic: bool
    update_state: bool
    fresh_noise: bool

    def __init__(
        self,
        training: bool,
        *,
        stochastic: bool | None = None,
        update_state: bool | None = None,
        fresh_noise: bool = True,
    ) -> None:
        flags = {
            "training": training,
            "stochastic": training if stochastic is None else stochastic,
            "update_state": training if update_state is None else update_state,
            "fresh_noise": fresh_noise,
        }
        for name, flag in flags.items():
            check_type(name, flag, bool)
            object.__setattr__(self, name, flag)

    def probe(self) -> "PhaseContext":
        """The same pass, leaving no trace: nothing is written, and the next pass draws the same noise."""
        return dataclasses.replace(self, update_state=False, fresh_noise=False)

    def __repr__(self) -> str:
        for name, phase in (("TRAIN", TRAIN), ("EVAL", EVAL), ("EXPLORE", EXPLORE)):
            if self in (phase, phase.probe()):
                return name if self == phase else f"{name}.probe()"
        return f"PhaseContext({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


TRAIN = PhaseContext(True)
EVAL = PhaseContext(False)
EXPLORE = PhaseContext(False, stochastic=True)


def check_phase(phase: object, name: str = "phase") -> None:
    if not isinstance(phase, PhaseContext):
        raise TypeError(f"{name} must be a PhaseContext, got {phase!r}. Pass rlphase.TRAIN, EVAL or EXPLORE.")


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Phases:
    """The phase of each forward pass of an agent, by the pass's name. What is left None, the agent chooses.

    The author of an agent may give its passes other names than these, as in `Phases(value=EVAL)`.

    Attributes:
        act: choosing an action while exploring.
        next_action: choosing the action to bootstrap from.
        target: valuing that action.
        loss: the pass that an update learns from.
        critic_in_actor_loss: the critic's pass inside the actor's loss.
    """

    act: PhaseContext | None = None
    next_action: PhaseContext | None = None
    target: PhaseContext | None = None
    loss: PhaseContext | None = None
    critic_in_actor_loss: PhaseContext | None = None

    def __init__(self, **passes: PhaseContext | None) -> None:
        for name, phase in passes.items():
            if phase is not None:
                check_phase(phase, f"Phases.{name}")
                object.__setattr__(self, name, phase)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Phases) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return f"Phases({', '.join(f'{name}={phase}' for name, phase in vars(self).items())})"


_USUAL = {"act": EVAL, "next_action": EVAL, "target": EVAL, "loss": TRAIN, "critic_in_actor_loss": EVAL}


@dataclasses.dataclass(frozen=True)
class PhaseTable:
    """An agent's phases as attributes, such as `phases.loss`. A usual pass that it lacks reads as its usual phase."""

    _by_name: Mapping[str, PhaseContext]

    @property
    def names(self) -> tuple[str, ...]:
        """The passes that the agent has."""
        return tuple(self._by_name)

    def __getattr__(self, name: str) -> PhaseContext:
        phase = vars(self).get("_by_name", {}).get(name, _USUAL.get(name))
        if phase is None:
            raise AttributeError(f"This agent has no `{name}` pass. Name it in the Phases that its constructor gives.")
        return phase


def resolve_phases(chosen: Phases | None, defaults: Phases, agent: str) -> PhaseTable:
    """The user's phases over an agent's defaults. A pass that the agent does not have is refused."""
    given = vars(chosen or Phases())
    for name in given.keys() - vars(defaults).keys():
        raise ValueError(
            f"This {agent} has no `{name}` pass, so leave Phases.{name} as None. Its passes are: "
            f"{', '.join(vars(defaults))}."
        )
    return PhaseTable(vars(defaults) | given)


_pass_name = contextvars.ContextVar("pass_name", default="")


@contextlib.contextmanager
def naming_passes(name: str) -> Iterator[None]:
    """Gives `summary` a name for the passes in a block, whose phase is not one of the agent's table."""
    token = _pass_name.set(name)
    try:
        yield
    finally:
        _pass_name.reset(token)


def name_of_pass() -> str:
    """The name that `naming_passes` has given, or "" outside its block."""
    return _pass_name.get()
