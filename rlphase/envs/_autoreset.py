"""Finds out when a vector env resets its envs, and refuses data that contradicts it."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase.envs._info import Infos, final_observation

_FIX = 'Pass autoreset_mode="NextStep", "SameStep" or "Disabled".'


def as_mode(mode: AutoresetMode | str) -> AutoresetMode:
    """A mode from its name."""
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ValueError(f"{mode!r} is no autoreset mode. {_FIX}") from None


class Autoreset:
    """The autoreset mode of a vector env: as the user states it, or the env, or as its first episode shows.

    Attributes:
        mode: None until it is known.
    """

    def __init__(self, env: Any, stated: AutoresetMode | str | None) -> None:
        made_with = getattr(env.unwrapped, "autoreset_mode", None)
        if stated is not None and made_with is not None and as_mode(stated) is not as_mode(made_with):
            raise ValueError(
                f"autoreset_mode is {as_mode(stated).value}, but the env was made with {as_mode(made_with).value}. "
                "Leave autoreset_mode out."
            )
        # Envs of one class share their metadata in Gymnasium up to 1.3, so it comes last.
        known = stated or made_with or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
        self.mode = None if known is None else as_mode(known)
        # Rewards and observations are no evidence against a mode that is certain, or if a wrapper may add to them.
        is_wrapped = env is not env.unwrapped
        self._trusted = made_with is not None or (known is not None and stated is None and is_wrapped)

    def check_ending(self, infos: Infos, index: int) -> None:
        """Holds the info of an env that has just ended against the mode. If that is not known yet, this decides it."""
        gives_final = final_observation(infos, index) is not None
        if self.mode is None:
            self.mode = _guess(gives_final)
        if gives_final and self.mode is not AutoresetMode.SAME_STEP:
            self._refuse(index, "put its final observation in `info`, so it has been reset in the same step")
        if not gives_final and self.mode is AutoresetMode.SAME_STEP:
            self._refuse(index, 'ended without its final observation in info["final_obs"], which that mode needs')

    def check_reset_step(self, resetting: np.ndarray, rewards: np.ndarray, ended: np.ndarray) -> None:
        """In "NextStep" mode, the step that resets an env neither pays nor ends."""
        if not self._trusted and (active := resetting & ((rewards != 0) | ended)).any():
            self._refuse(int(active.argmax()), "gave a reward or ended in the step that should have been its reset")

    def check_partial_reset(self, ended: np.ndarray, is_unchanged: Callable[[int], bool]) -> None:
        """In "Disabled" mode, a reset of the envs that have ended leaves the observations of the others unchanged."""
        if self._trusted:
            return
        for index in np.flatnonzero(~ended).tolist():
            if not is_unchanged(index):
                self._refuse(index, 'was reset too by `reset(options={"reset_mask": ...})`')

    def _refuse(self, index: int, evidence: str) -> NoReturn:
        assert self.mode is not None
        raise ValueError(
            f"The vector env is taken to have the autoreset mode {self.mode.value}, but its env {index} {evidence}. "
            f"{_FIX} An env that resets in the same step must give its final observation."
        )


def _guess(gives_final: bool) -> AutoresetMode:
    if gives_final:
        return AutoresetMode.SAME_STEP
    warnings.warn(
        "The vector env does not state its autoreset mode, and its info holds no final observation, so it is "
        f"taken to reset an env in the step after its episode ends. {_FIX}",
        stacklevel=2,
    )
    return AutoresetMode.NEXT_STEP
