"""PettingZoo's two APIs behind one: a game takes the actions that it asked for, and says whose turn it is next."""

import abc
import copy
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from rlphase._types import Nest

Seat: TypeAlias = Hashable
"""The name of a player, as in a game's `possible_agents`."""


class Turn(NamedTuple):
    """What a player learns when it is to move, or when its episode is over."""

    seat: Seat
    observation: Nest
    reward: Any
    """All that it was paid since its last action."""
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


class Game(abc.ABC):
    """One game. It is over once `reset` or `step` gives no turn that asks for an action."""

    def __init__(self, env: Any) -> None:
        self._env = env

    @abc.abstractmethod
    def reset(self, seed: int | None) -> list[Turn]:
        """Starts the game, and gives the first turns."""

    @abc.abstractmethod
    def step(self, actions: dict[Seat, Nest]) -> list[Turn]:
        """Takes an action for each of the previous turns that was not a last one, and gives the next turns."""


def as_game(env: Any) -> Game:
    """Tells PettingZoo's APIs apart."""
    return _TurnBased(env) if hasattr(type(env), "agent_iter") else _Parallel(env)


class _TurnBased(Game):
    """The AEC API. A player that has finished gets one more turn, and only there does a loser see its reward."""

    def reset(self, seed: int | None) -> list[Turn]:
        self._env.reset(seed=seed)
        return self._turns()

    def step(self, actions: dict[Seat, Nest]) -> list[Turn]:
        (action,) = actions.values()
        self._env.step(action)
        return self._turns()

    def _turns(self) -> list[Turn]:
        turns: list[Turn] = []
        while self._env.agents:
            observation, reward, terminated, truncated, info = self._env.last()
            turn = Turn(self._env.agent_selection, observation, reward, bool(terminated), bool(truncated), info or {})
            if not turn.is_last:
                return [*turns, turn]
            if any(earlier.seat == turn.seat for earlier in turns):
                raise RuntimeError(
                    f"The game keeps selecting {turn.seat!r}, who has finished. Its `step` must call "
                    "`self._was_dead_step(action)` for such a player, which removes it from `agents`."
                )
            # The game goes on before this turn is read, and may reuse its arrays.
            turns.append(turn._replace(observation=copy.deepcopy(observation), info=dict(turn.info)))
            self._env.step(None)
        return turns


class _Parallel(Game):
    """The parallel API. A player has left `agents` in the step that ends it, and a dict may hold keys of no player."""

    def reset(self, seed: int | None) -> list[Turn]:
        observations, infos = self._env.reset(seed=seed)
        return self._turns([], observations, {}, {}, {}, infos)

    def step(self, actions: dict[Seat, Nest]) -> list[Turn]:
        return self._turns(list(actions), *self._env.step(actions))

    def _turns(
        self,
        have_moved: list[Seat],
        observations: dict[Seat, Nest],
        rewards: dict[Seat, Any],
        terminations: dict[Seat, Any],
        truncations: dict[Seat, Any],
        infos: dict[Seat, Any] | None,
    ) -> list[Turn]:
        present = dict.fromkeys(self._env.agents)
        turns = []
        for seat in dict.fromkeys(have_moved) | present:
            truncated = bool(truncations.get(seat))
            terminated = bool(terminations.get(seat)) or (seat not in present and not truncated)
            if (terminated or truncated) and seat not in have_moved:
                continue  # It has had its last turn, and the game still lists it.
            if seat not in observations:
                raise ValueError(
                    f"The game gave no observation for {seat!r}. It must give one to each player in `agents`, and "
                    "to each player in the step that ends it."
                )
            info = (infos or {}).get(seat) or {}
            turns.append(Turn(seat, observations[seat], rewards.get(seat, 0.0), terminated, truncated, info))
        return turns
