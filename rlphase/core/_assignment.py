"""Keeps an assignment to an agent from being accepted and then ignored."""

import dataclasses
import inspect
import warnings
from types import FrameType
from typing import TYPE_CHECKING, Any

from rlphase._habits import answer_to

if TYPE_CHECKING:
    from rlphase.core._agent import Agent


def takes_over(agent: "Agent[Any]", name: str, value: Any) -> bool:
    """Carries out `agent.<name> = value` and returns True, or returns False if that is an ordinary attribute.

    The agent's own methods may keep what they like under any name, and so may a user under a name that means nothing
    here. But a user who assigns to the config, a setting or the learning rate expects training to change.
    """
    is_setting = any(name == field.name for field in dataclasses.fields(agent.config_class))
    is_meaningful = name == "config" or is_setting or answer_to(name) is not None
    if not is_meaningful or is_assigned_by(agent):
        return False
    if name == "config":
        raise AttributeError(f"An agent is built from its config, which cannot be replaced. {_how_to_change('name')}")
    if name in vars(agent) or hasattr(type(agent), name):  # The agent's author has given it a meaning.
        return False
    if name == "learning_rate":
        agent.registry.set_learning_rate(value)
        return True
    advice = _how_to_change(name) if is_setting else answer_to(name)
    warnings.warn(f"Assigning to agent.{name} does not change how the agent learns. {advice}", stacklevel=3)
    return False


def _how_to_change(setting: str) -> str:
    return f"To go on with other settings: agent.save(path), and then agent = rlphase.load(path, {setting}=value)."


def is_assigned_by(agent: object) -> bool:
    """Whether the assignment in progress stands in a method of the agent, or is made while its constructor runs."""
    classes = {kind.__qualname__ for kind in type(agent).__mro__}

    def is_in_a_method(frame: FrameType) -> bool:
        owner = frame.f_code.co_qualname.rpartition(".")[0]
        return owner in classes and any(local is agent for local in frame.f_locals.values())

    frames = []  # From the assignment outwards, less the frames that only pass it on to here.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name not in ("takes_over", "seed", "__setattr__"):
            frames.append(frame)
    return is_in_a_method(frames[0]) or any(is_in_a_method(x) for x in frames if x.f_code.co_name == "__init__")
