"""The mode of a forward pass, and the table of modes that an agent uses."""

import dataclasses

from rlphase._checks import check_type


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phases:
    """The phase of each forward pass of an agent. What is left None, the agent chooses.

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

    def __post_init__(self) -> None:
        for name, phase in vars(self).items():
            if phase is not None:
                check_phase(phase, f"Phases.{name}")


@dataclasses.dataclass(frozen=True)
class PhaseTable:
    """An agent's `Phases`, filled in. `names` lists the passes that it has."""

    names: tuple[str, ...]
    act: PhaseContext = EVAL
    next_action: PhaseContext = EVAL
    target: PhaseContext = EVAL
    loss: PhaseContext = TRAIN
    critic_in_actor_loss: PhaseContext = EVAL


def resolve_phases(chosen: Phases | None, defaults: Phases, agent: str) -> PhaseTable:
    """Fills a user's table with an agent's defaults, refusing a pass that the agent does not have."""
    given, own = (
        {name: phase for name, phase in vars(table).items() if phase is not None}
        for table in (chosen or Phases(), defaults)
    )
    for name in given.keys() - own.keys():
        raise ValueError(
            f"This {agent} has no `{name}` pass, so leave Phases.{name} as None. Its passes are: {', '.join(own)}."
        )
    return PhaseTable(tuple(own), **own | given)
