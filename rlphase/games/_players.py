"""`Players`: a PettingZoo game as an env."""

from collections.abc import Callable
from typing import Any, NoReturn

from rlphase._checks import check_count
from rlphase.envs._batched import Codec
from rlphase.envs._stepping import EnvWithStepper, StepOptions, Stepper
from rlphase.games._seating import Seating
from rlphase.games._stepping import GameStepper
from rlphase.games._turns import as_game


class Players(EnvWithStepper):
    """A PettingZoo game, parallel or turn-based, as an env for `train` and `evaluate`.

    Each player that the learner has in each game is one stream of transitions, as each env of a vector env is. By
    default the learner plays every seat. `observation_space` and `action_space` are those of one of its players.

    Args:
        make_game: a function that makes the game, such as `tictactoe_v3.env`.
        games: how many to play at once.
        opponent: an agent, or a function from an observation to an action. The learner then takes one seat, drawn
            for each game, and this plays the others. A dict names an opponent for each of some seats, and leaves
            the rest to the learner.
        seats: the seat or the seats that the learner plays in every game, by their names in `possible_agents`.
        observe_seat: add the number of its seat to each player's observation, under the key "seat".
    """

    def __init__(
        self,
        make_game: Callable[[], Any],
        *,
        games: int = 1,
        opponent: Any = None,
        seats: Any = None,
        observe_seat: bool = False,
    ) -> None:
        check_count("games", games)
        if not isinstance(observe_seat, bool):
            raise TypeError(f"observe_seat must be True or False, got {observe_seat!r}.")
        self.envs = [_made_by(make_game) for _ in range(games)]
        if len(set(map(id, self.envs))) < games:
            raise ValueError("make_game returned the same game twice. It must make a new one at each call.")
        self._seating = Seating(self.envs[0], opponent, seats, observe_seat=observe_seat)
        self.observation_space = self.single_observation_space = self._seating.observation_space
        self.action_space = self.single_action_space = self._seating.action_space
        self.num_envs = games * len(self._seating.lineups[0])

    def __rlphase_steppers__(self, codec: Codec, options: StepOptions, *, evaluating: bool) -> list[Stepper]:
        games = [as_game(env) for env in self.envs]
        lineups = self._seating.lineups
        # Training draws the learner's seat for each game. Evaluation takes one seat after the other.
        draws = [[lineup] for lineup in lineups] if evaluating else [lineups]
        return [GameStepper(self, games, self._seating, each, codec, options) for each in draws]

    def reset(self, *, seed: Any = None, options: Any = None) -> NoReturn:
        """Refused, as `step` is: players do not all move at once, so only `train` and `evaluate` step them."""
        raise TypeError(
            "Players cannot be reset, stepped or wrapped like a vector env, since its players need not move at once. "
            "Give it to `train` or `evaluate` as it is, and put wrappers around the game, inside make_game."
        )

    def step(self, actions: Any) -> NoReturn:
        """Refused, as `reset` is."""
        self.reset()

    def close_extras(self, **options: Any) -> None:
        """Closes the games. `close` calls it."""
        for env in getattr(self, "envs", ()):  # The constructor may have failed before it made them.
            env.close()


def _made_by(make_game: Any) -> Any:
    if not callable(make_game):
        raise TypeError(
            f"Players takes a function that makes the game, such as `tictactoe_v3.env` or "
            f"`lambda: simple_spread_v4.parallel_env(N=4)`; got {make_game!r}."
        )
    game = make_game()
    if not getattr(game, "possible_agents", None):
        raise TypeError(
            f"make_game must return a PettingZoo env that lists its players in `possible_agents`; got {game!r}. "
            "A Gymnasium env goes to `train` as it is."
        )
    return game
