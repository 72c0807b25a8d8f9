"""Finds out when a vector env resets its envs, and holds what it does against that."""

import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlphase.envs._info import Infos, final_observation

_HOW = 'Pass autoreset_mode="NextStep", "SameStep" or "Disabled".'


def as_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ValueError(f"{mode!r} is no autoreset mode. {_HOW}") from None


class Autoreset:
    """The autoreset mode of a vector env: as the user states it, or the env, or as its first episode shows.

    Attributes:
        mode: None until that episode ends.
        resetting: the envs that will spend the next step on a reset, or None if there are none.
    """

    def __init__(self, env: Any, stated: AutoresetMode | str | None) -> None:
        certain = getattr(env.unwrapped, "autoreset_mode", None)
        if stated is not None and certain is not None and as_mode(stated) is not as_mode(certain):
            raise ValueError(
                f"autoreset_mode is {as_mode(stated).value}, but the env was made with {as_mode(certain).value}. "
                "Leave autoreset_mode out."
            )
        # Envs of one class share their metadata in Gymnasium up to 1.3, so it comes last.
        own = certain or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
        known = stated or own
        self.mode = None if known is None else as_mode(known)
        # A wrapper may add to the rewards and observations of an env that does as it says.
        self._trusted = certain is not None or (own is not None and stated is None and env is not env.unwrapped)
        self.resetting: np.ndarray | None = None

    def follow(self, rewards: np.ndarray, ended: np.ndarray, infos: Infos) -> np.ndarray | None:
        """Takes in a step. Returns the envs that spent it on a reset, or None if there are none."""
        spent, self.resetting = self.resetting, None
        if spent is not None and not self._trusted and (active := spent & ((rewards != 0) | ended)).any():
            self._refuse(active.argmax(), "gave a reward or ended in the step that should have been its reset")
        if not ended.any():
            return spent
        index = int(ended.argmax())
        gives_final = final_observation(infos, index) is not None
        if self.mode is None:
            self.mode = self._guess(gives_final)
        if gives_final and self.mode is not AutoresetMode.SAME_STEP:
            self._refuse(index, "put its final observation in `info`, so it has been reset in the same step")
        if not gives_final and self.mode is AutoresetMode.SAME_STEP:
            self._refuse(index, 'ended without its final observation in info["final_obs"], which that mode needs')
        if self.mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
        return spent

    def check_left_alone(self, unchanged: np.ndarray, ended: np.ndarray) -> None:
        """After a reset of the envs that ended, the others must show what they showed before."""
        if not self._trusted and (changed := ~unchanged & ~ended).any():
            self._refuse(changed.argmax(), 'was reset too by `reset(options={"reset_mask": ...})`')

    @staticmethod
    def _guess(gives_final: bool) -> AutoresetMode:
        if gives_final:
            return AutoresetMode.SAME_STEP
        warnings.warn(
            "The vector env does not state its autoreset mode, and its info holds no final observation, so it is "
            f"taken to reset an env in the step after its episode ends. {_HOW}",
            stacklevel=2,
        )
        return AutoresetMode.NEXT_STEP

    def _refuse(self, index: Any, evidence: str) -> None:
        assert self.mode is not None
        raise ValueError(
            f"The vector env is taken to have the autoreset mode {self.mode.value}, but its env {index} {evidence}. "
            f"{_HOW} An env that resets in the same step must give its final observation."
        )
