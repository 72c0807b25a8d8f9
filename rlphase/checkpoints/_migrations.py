"""Brings a checkpoint of an older format up to the present one, a version at a time.

A change of the format goes into the step to the next release's version, below. Once that version is released, the
next change needs a new step in `_STEPS`. All other code sees only the present format.
"""

from typing import Any

import numpy as np

from rlphase._storage import _format
from rlphase.checkpoints._registry import LEARNERS
from rlphase.inputs._input_forms import Form


def migrate(content: Any, version: int) -> _format.Checkpoint:
    """The content of a checkpoint of `version`, as the present version would have it."""
    for step in _STEPS[version - 1 :]:
        content = step(content)
    return content


# From format 2 (release 0.2) to format 3.


def _from_2_to_3(content: dict[str, Any]) -> dict[str, Any]:
    # Format 2 has no forms, so they are searched for. But the defaults of version 1 knew only the default form.
    default_forms = {name.removeprefix(LEARNERS): Form().as_data() for name in content["variables"]}
    content["forms"] = [default_forms if version == 1 else {} for version in content["defaults"]]
    for prefix in ("", LEARNERS):
        _add_screening(content, prefix)
    if content["architecture"] is not None:
        networks = content["architecture"]["layers"]
        for name, layers in networks.items():
            networks[name] = [entry for layer in layers for entry in _layer_entries(layer)]
    return content


def _add_screening(content: dict[str, Any], prefix: str) -> None:
    """Format 2 keeps nothing to tell outliers by, and publishes each mean as one float32."""
    variables = content["variables"].get(prefix + "normalizer", [])
    variables[:] = [np.concatenate([each, np.zeros_like(each[:1])]) for each in variables]
    if (preprocessor := content["parts"].get(prefix + "preprocessor")) is not None:
        preprocessor |= {"published": 0, "wrappers": None}
        for moments in preprocessor["moments"]:
            moments["varies"] = np.asarray(moments["squares"] > 0)
            moments["waiting"] = np.zeros((0, *moments["squares"].shape))
    buffer = content["parts"].get(prefix + "buffer")
    if isinstance(buffer, dict) and (moments := buffer.get("return_moments")) is not None:
        # No reward so far can have been much larger than the returns.
        size = float(np.sqrt(moments["squares"] / max(moments["count"], 1)) + np.abs(moments["origin"]))
        moments["largest"] = [size] * min(moments["count"], 32) if size else []
        moments["peak"] = 0.0


def _layer_entries(layer: dict[str, Any]) -> list[_format.Layer]:
    """Format 2 has one entry for all the calls of a Functional model, and no names for their settings."""
    if layer["kind"] != "Functional":
        return [{"kind": layer["kind"], "settings": layer["settings"], "rank": None}]
    calls = layer["settings"]["wiring"]
    return [{"kind": f"wiring of {kind}", "settings": {"unnamed": rest}, "rank": None} for kind, *rest in calls]


# From format 1 (release 0.1) to format 2. Every key of format 1 that has changed since is spelled out here.

_GAILS_OWN = {
    "discriminator": "discriminator",
    "discriminator_optimizer": "discriminator_optimizer",
    "discriminator_normalizer": "normalizer",
}


def _from_1_to_2(content: dict[str, Any]) -> dict[str, Any]:
    variables = content["variables"]
    parts = content["parts"]
    if "learner" in content["identity"]:
        variables = {_GAILS_OWN.get(name, LEARNERS + name): group for name, group in variables.items()}
        parts = _parts_of_gail(parts)
    else:
        parts = _shared_parts(parts, parts["normalizer"]) | _parts_of_a_learner(parts)
    return {
        "identity": content["identity"],
        "defaults": [1, 1],
        "architecture": None,
        "recipe": None,
        "variables": variables,
        "parts": parts,
        "memory": _memory(content["memory"]),
        "run": _run(content["run"]),
    }


def _parts_of_gail(parts: dict[str, Any]) -> dict[str, Any]:
    learners = {name.removeprefix(LEARNERS): part for name, part in parts.items() if name.startswith(LEARNERS)}
    learners["policy"] = parts["policy"]
    learners = _shared_parts(learners, parts["normalizer"]) | _parts_of_a_learner(learners)
    discriminator = parts["discriminator"]
    return {
        **{LEARNERS + name: part for name, part in learners.items()},
        **_shared_parts(parts, parts["discriminator_normalizer"]),
        "bursts": discriminator["bursts"],
        "past steps": None,
        "absorbing state": _format.AbsorbingState(
            termination_rate=discriminator["termination_rate"], logit=discriminator["absorbing_logit"]
        ),
    }


def _shared_parts(parts: dict[str, Any], normalizer: list[dict[str, Any]]) -> dict[str, Any]:
    agent = parts["agent"]
    return {
        "preprocessor": {
            "masked": parts["policy"]["masked"],
            "moments": list(map(_moments, normalizer)),
            "frozen": False,
        },
        "randomness": _format.Randomness(
            seed=agent["seed"], training=parts["generator"], acting=parts["act generator"]
        ),
        "position": _position(agent["episode"]),
        "observer": _observer(agent["own_episode"]),
    }


def _parts_of_a_learner(parts: dict[str, Any]) -> dict[str, Any]:
    clock = _format.Clock(steps=parts["agent"]["steps"], updates=parts["agent"]["updates"])
    return {"clock": clock, "buffer": _buffer(parts), "rehearsal": None}


def _buffer(parts: dict[str, Any]) -> dict[str, Any]:
    if "due" in parts:
        return {"updates_due": parts["due"]["owed"]}
    return {"return_moments": _moments(parts["reward normalizer"])}


def _moments(moments: dict[str, Any]) -> _format.Moments:
    mean = np.asarray(moments["mean"])
    squares = np.asarray(moments["squares"])
    return {"count": moments["count"], "origin": mean, "sums": np.zeros_like(mean), "squares": squares}


def _position(episode: dict[str, Any] | None) -> _format.Position | None:
    if episode is None:
        return None
    if "lost" in episode:
        return {"lost": episode["lost"]}
    return {
        "episode": episode["episode"],
        "observation": episode["observation"],
        "state": episode["state"],
        "chosen": episode["plan"],
        "return_so_far": episode["return"],
    }


def _observer(episode: dict[str, Any] | None) -> _format.Observer:
    if episode is None:
        return {"env_ids": [0], "episodes": [None]}
    observation = [np.asarray(leaf)[None] for leaf in episode["observation"]]
    mask = None if episode["mask"] is None else episode["mask"][None]
    return {"env_ids": [0], "episodes": [{"observation": observation, "mask": mask, "state": episode["state"]}]}


def _memory(memory: dict[str, Any] | None) -> _format.Memory | None:
    if memory is None:
        return None
    content = memory["content"]
    if "waiting" in content:
        content = _format.Waiting(transitions=_transitions(content["waiting"]), returns=content["returns"])
    else:
        columns = content["columns"]
        content = content | {"columns": columns | {"random": np.zeros(len(columns["acted"]), bool)}}
    return {"layout": memory["layout"], "content": content}


def _transitions(waiting: dict[str, Any] | None) -> dict[str, Any] | None:
    if waiting is None:
        return None
    observations, masks = waiting["before"]
    next_observations, next_masks = waiting["after"]
    return {
        "env_ids": waiting["stream"],
        "first": waiting["first"],
        "observations": observations,
        "masks": masks,
        "states": waiting["state"],
        "actions": waiting["action"],
        "rewards": waiting["reward"],
        "terminated": waiting["terminated"],
        "next_observations": next_observations,
        "next_masks": next_masks,
        "next_states": waiting["next_state"],
        "random": None,
    }


def _run(run: dict[str, Any] | None) -> dict[str, Any] | None:
    if run is None or "history" not in run:
        return run
    return {
        "history": run["history"],
        "episodes": [(total, None, None) for total in run["returns"]],
        "means": [(name, count, count * mean) for count, means in run["means"] for name, mean in means.items()],
    }


_STEPS = (_from_1_to_2, _from_2_to_3)
VERSION = len(_STEPS) + 1
"""The version that is written."""
