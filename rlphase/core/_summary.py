"""What `Agent.summary` prints, with the forward passes that a trace of the update shows."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from rlphase._text import aligned, printable
from rlphase.acting._actor import Actor
from rlphase.building._default_torsos import torso_name
from rlphase.networks import Network
from rlphase.networks._network import passes_heard_by
from rlphase.optimizers._problem import dry_run
from rlphase.phase import PhaseContext, PhaseTable, name_of_pass
from rlphase.spaces import describe
from rlphase.spaces._images import other_reading

Pass: TypeAlias = tuple[str, str, PhaseContext]
"""A forward pass: its name, the names of its networks, and its phase."""


def passes_in(trace: Callable[[PhaseTable], None], phases: PhaseTable, networks: Mapping[str, Network]) -> list[Pass]:
    """The passes that some code makes, in order.

    Args:
        trace: traces the code, with the table that it is given in place of the agent's.
    """
    # Many passes have equal phases. With a copy for each name, the object that a network gets tells the name.
    copies = {name: copy.copy(getattr(phases, name)) for name in phases.names}
    pass_names = {id(phase): name for name, phase in copies.items()}
    network_names = {network: name for name, network in networks.items()}
    found: dict[tuple[str, PhaseContext], dict[str, None]] = {}

    def note(network: Network, phase: PhaseContext) -> None:
        name = name_of_pass() or pass_names.get(id(phase), "other" if phase.fresh_noise else "probe")
        found.setdefault((name, phase), {})[network_names.get(network) or network.name] = None

    with dry_run(), passes_heard_by(note):
        trace(PhaseTable(copies))
    return [(name, ", ".join(names), phase) for (name, phase), names in found.items()]


def summary(
    title: str,
    actor: Actor,
    networks: Mapping[str, Network],
    default_torsos: Sequence[str],
    passes: Sequence[Pass],
) -> str:
    """The text of the summary. `default_torsos` names the networks whose torso the agent chose itself."""
    observations = actor.preprocessor.observations
    seen = [("input", "read as", "default torso" if default_torsos else "")]
    for leaf, image in zip(observations.leaves, observations.images):
        torso = "dense layers" if image is None else f"{torso_name(image)}, on centred pixels"
        seen.append((printable(leaf.name), str(image or describe(leaf.space)), torso if default_torsos else ""))
    sizes = [("network", "weights", "torso")]
    for name, network in networks.items():
        weights = sum(math.prod(weight.shape) for weight in network.weights)
        sizes.append((name, f"{weights:,}", "default" if name in default_torsos else "given"))
    tables = [
        seen,
        sizes,
        [("pass", "networks", "phase"), *[(name, which, repr(phase)) for name, which, phase in passes]],
    ]
    doubts = [f"The {leaf.name} {other}" for leaf in observations.leaves if (other := other_reading(leaf.space))]
    blocks = ["\n".join(aligned(table, gap=2)) for table in tables]
    return "\n\n".join([title, *blocks, _acting(actor), *map(printable, doubts)])


def _acting(actor: Actor) -> str:
    reasons = actor.why_tensorflow(explore=True), actor.why_tensorflow(explore=False)
    exploring, greedy = ("NumPy" if reason is None else f"TensorFlow, since {reason}" for reason in reasons)
    return f"Acts with {greedy}." if exploring == greedy else f"Explores with {exploring}. Acts greedily with {greedy}."
