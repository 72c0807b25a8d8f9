"""What `summary` prints."""

import math
from collections.abc import Mapping, Sequence

from rlphase._text import printable
from rlphase.acting._actor import Actor
from rlphase.building._default_torsos import torso_name
from rlphase.networks import Network
from rlphase.phase import PhaseContext
from rlphase.spaces import describe
from rlphase.spaces._images import other_reading


def summary(
    title: str,
    actor: Actor,
    networks: Mapping[str, Network],
    default_torsos: Sequence[str],
    passes: Sequence[tuple[str, str, PhaseContext]],
) -> str:
    """`default_torsos` names the networks whose torso the agent chose by today's rule."""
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
    return "\n\n".join([title, *map(_aligned, tables), _acting(actor), *map(printable, doubts)])


def _acting(actor: Actor) -> str:
    reasons = actor.why_tensorflow(explore=True), actor.why_tensorflow(explore=False)
    exploring, greedy = ("NumPy" if reason is None else f"TensorFlow, since {reason}" for reason in reasons)
    return f"Acts with {greedy}." if exploring == greedy else f"Explores with {exploring}. Acts greedily with {greedy}."


def _aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
