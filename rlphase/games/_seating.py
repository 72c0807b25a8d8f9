"""Who plays which seat of a game: the learner or an opponent."""

from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import spaces

from rlphase._types import Nest, Space
from rlphase.games._turns import Seat
from rlphase.spaces import describe

_SEAT_KEY = "seat"


class Seating:
    """Checks the arguments of `Players`, which documents them, against the seats and spaces of a game.

    Attributes:
        seats: all that the game has.
        lineups: the ways to seat the learner, each as the seats that it then plays. Every game uses one of them.
        opponents: who plays each seat when the learner does not.
        observation_space: that of one of the learner's players, as `action_space` is.
    """

    def __init__(self, game: Any, opponent: Any, seats: Any, *, observe_seat: bool) -> None:
        self._game = game
        self._observe_seat = observe_seat
        self.seats: list[Seat] = list(game.possible_agents)

        named = None if seats is None else self._known(self._as_list(seats), "seats")
        if isinstance(opponent, Mapping):
            self.opponents = {seat: opponent[seat] for seat in self._known(opponent, "opponent")}
        else:
            others = [] if opponent is None else [seat for seat in self.seats if seat not in (named or ())]
            self.opponents = dict.fromkeys(others, opponent)
        free = [seat for seat in self.seats if seat not in self.opponents]
        if named is not None and named != free:
            raise ValueError(
                f"seats gives the learner {named}, but the seats without an opponent are {free}. Give every other "
                "seat an opponent, and only those: opponent=one_for_all, or opponent={seat: its_own}."
            )
        self.lineups = [free] if free else [[seat] for seat in self.seats]

        self.observation_space, self.action_space = self._common_spaces(free or self.seats)
        self._opponent_sees_seat = {seat: self._check_opponent(seat) for seat in self.opponents}

    def _as_list(self, seats: Any) -> list[Seat]:
        is_one = seats in self.seats or isinstance(seats, str) or not isinstance(seats, Iterable)
        if not (listed := [seats] if is_one else list(seats)):
            raise ValueError(f"seats is empty. Name at least one of {self.seats}.")
        return listed

    def _known(self, seats: Iterable[Seat], argument: str) -> list[Seat]:
        """The same seats, in the game's order."""
        if unknown := [seat for seat in seats if seat not in self.seats]:
            raise ValueError(f"{argument} names {unknown[0]!r}, but the seats of this game are {self.seats}.")
        return [seat for seat in self.seats if seat in seats]

    def _common_spaces(self, seats: list[Seat]) -> tuple[Space, Space]:
        first = seats[0]
        observation_space = self._game.observation_space(first)
        alike = [seat for seat in seats if self._fits(seat, observation_space, self.action_space_of(first))]
        if other := [seat for seat in seats if seat not in alike]:
            raise ValueError(
                f"One agent cannot play both {self._described(first)} and {self._described(other[0])}. Train seats "
                f"that are alike at a time: Players(make_game, seats={alike}, opponent=...), where the opponent is "
                "an agent or a function for the other seats, or a dict with one for each."
            )
        if self._observe_seat:
            observation_space = self._space_with_seat(observation_space)
        return observation_space, self.action_space_of(first)

    def _check_opponent(self, seat: Seat) -> bool:
        """Requires an opponent that fits its seat. Returns whether it was built to observe which seat that is."""
        opponent = self.opponents[seat]
        if not hasattr(opponent, "act") and not callable(opponent):
            raise TypeError(
                f"An opponent must be an agent, or a function from an observation to an action; got {opponent!r}. "
                "For a checkpoint, pass rlphase.load(path)."
            )
        observation_space = getattr(opponent, "observation_space", None)
        action_space = getattr(opponent, "action_space", None)
        if observation_space is None or action_space is None or self._fits(seat, observation_space, action_space):
            return False
        with_seat = self._space_with_seat(self._game.observation_space(seat))
        if describe(observation_space) == describe(with_seat) and action_space == self.action_space_of(seat):
            return True
        raise ValueError(
            f"The opponent was built for the spaces {observation_space} and {action_space}, so it cannot play "
            f"{self._described(seat)}. Give each seat its own, with opponent={{seat: agent}}."
        )

    def _fits(self, seat: Seat, observation_space: Space, action_space: Space) -> bool:
        sees_the_same = describe(self._game.observation_space(seat)) == describe(observation_space)
        return sees_the_same and self.action_space_of(seat) == action_space

    def _described(self, seat: Seat) -> str:
        return f"{seat!r} (observations {self._game.observation_space(seat)}, actions {self.action_space_of(seat)})"

    def action_space_of(self, seat: Seat) -> Space:
        """The game's action space for one seat."""
        return self._game.action_space(seat)

    def for_learner(self, seat: Seat, observation: Nest) -> Nest:
        """The game's observation as the learner gets it."""
        return self._with_seat(seat, observation) if self._observe_seat else observation

    def for_opponent(self, seat: Seat, observation: Nest) -> Nest:
        """The game's observation as the opponent in that seat gets it."""
        return self._with_seat(seat, observation) if self._opponent_sees_seat[seat] else observation

    def _space_with_seat(self, space: Space) -> spaces.Dict:
        """A Dict gains an entry, so that its action mask stays where it is looked for."""
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        if _SEAT_KEY in parts and self._observe_seat:
            raise ValueError(f"The game's observations already have a {_SEAT_KEY!r}. Leave observe_seat out.")
        return spaces.Dict(parts | {_SEAT_KEY: spaces.Discrete(len(self.seats))})

    def _with_seat(self, seat: Seat, observation: Nest) -> Nest:
        parts = observation if isinstance(observation, Mapping) else {"observation": observation}
        return {**parts, _SEAT_KEY: self.seats.index(seat)}
