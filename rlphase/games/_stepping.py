"""Steps several games as one batch, with a row for each player that the learner has in each of them."""

import collections
import copy
import dataclasses
from typing import Any

import numpy as np

from rlphase._types import Env, Nest
from rlphase.acting._controllers import Controller, Prompt, controller_for
from rlphase.envs._batched import Codec, Observed
from rlphase.envs._checks import as_reward
from rlphase.envs._mask_finder import MaskFinder
from rlphase.envs._stepping import EnvStep, StepOptions, Stepper
from rlphase.games._seating import Seating
from rlphase.games._turns import Game, Seat, Turn
from rlphase.spaces import MASK
from rlphase.spaces._members import RowError

LONGEST_WAIT = 100_000
"""The most moves and restarts that a game may make without a turn for the learner."""


@dataclasses.dataclass(eq=False)
class _Table:
    """One game, and how far it has got.

    Attributes:
        first_row: that of the learner's first player in it. The others follow.
        rows: the row of each seat that the learner has in the present game.
        unread: turns that the game has given, and that have yet to be passed on to their players.
        prompts: for the opponents who are to move.
        actions: those that are known for the game's next step.
        present: the rows that have had a turn in the present game.
    """

    game: Game
    first_row: int
    rows: dict[Seat, int] = dataclasses.field(default_factory=dict)
    unread: collections.deque[Turn] = dataclasses.field(default_factory=collections.deque)
    prompts: dict[Seat, Prompt] = dataclasses.field(default_factory=dict)
    actions: dict[Seat, Nest] = dataclasses.field(default_factory=dict)
    present: set[int] = dataclasses.field(default_factory=set)


class GameStepper(Stepper):
    """One step takes the actions of the learner's players who are to move, and plays on until it needs the next.

    A transition runs from one turn of a player to its next, so it is often completed by a later step than the one
    that took its action. Meanwhile the row is `waiting`, and keeps the observation that the action was for.

    Args:
        env: the `Players`.
        lineups: those of the seating from which one is drawn for each game.
    """

    waiting: np.ndarray
    takes_turns = True

    def __init__(
        self,
        env: Env,
        games: list[Game],
        seating: Seating,
        lineups: list[list[Seat]],
        codec: Codec,
        options: StepOptions,
    ) -> None:
        self.rows_per_env = len(lineups[0])
        self.count = len(games) * self.rows_per_env
        self._games = games
        self._seating = seating
        self._lineups = lineups
        self._codec = codec
        self._finite_rewards = options.finite_rewards
        self._masks = MaskFinder(env, warn=options.uses_masks)
        self._generator = np.random.default_rng()

        shared: dict[int, Controller] = {}  # Seats with the same opponent are one call of it.
        for seat, opponent in seating.opponents.items():
            if id(opponent) not in shared:
                shared[id(opponent)] = controller_for(opponent, seating.action_space_of(seat), batch_size=len(games))
        self._opponents = {seat: shared[id(opponent)] for seat, opponent in seating.opponents.items()}

    def reset(self, seed: int | None) -> Observed:
        """Starts the games. All rows wait, since the first turns may bring rewards, which only `step` can report."""
        if seed is not None:
            self._generator = np.random.default_rng([seed, 1])  # `seed` alone gives the stream of the first game.
        self._tables = [_Table(game, index * self.rows_per_env) for index, game in enumerate(self._games)]
        for index, table in enumerate(self._tables):
            self._start_game(table, None if seed is None else seed + index)
        space = copy.deepcopy(self._seating.observation_space)
        space.seed(0)
        self._latest = [self._codec.read_one(space.sample(), None)] * self.count
        """Each row's observation at its latest turn. Before the first, it is any member of the space."""
        self._in_episode = np.zeros(self.count, bool)
        self.waiting = np.ones(self.count, bool)
        return self._codec.playable(Observed.join(self._latest), self.waiting)

    def step(self, actions: Any) -> EnvStep:
        for table in self._tables:
            for seat, row in table.rows.items():
                if not self.waiting[row]:
                    table.actions[seat] = self._codec.action(actions[row : row + 1])
        turns = self._play_until_turns()

        rewards = np.zeros(self.count)
        terminated = np.zeros(self.count, bool)
        ended = np.zeros(self.count, bool)
        has_turn = np.zeros(self.count, bool)
        infos: list[dict[str, Any]] = [{}] * self.count
        for row, turn in turns.items():
            has_turn[row] = True
            rewards[row] = turn.reward
            terminated[row] = turn.terminated
            ended[row] = turn.is_last
            infos[row] = turn.info
        skipped = ~(has_turn & self._in_episode)  # A player's first turn completes no transition.
        self._in_episode = (self._in_episode | has_turn) & ~ended
        self.waiting = ended | ~has_turn
        return EnvStep(Observed.join(self._latest), rewards, terminated, ended if ended.any() else None, skipped, infos)

    def observe_next(self, step: EnvStep) -> Observed:
        return self._codec.playable(step.reached, ~self._in_episode)

    def absent_rows(self) -> list[tuple[int, int]]:
        return self._absent

    def _play_until_turns(self) -> dict[int, Turn]:
        """Plays each game on until it needs the learner. Gives the turns that this brought, at most one for a row."""
        turns: dict[int, Turn] = {}
        self._absent: list[tuple[int, int]] = []
        tables = self._tables
        for _ in range(LONGEST_WAIT):
            tables = [table for table in tables if self._pass_on_turns(table, turns)]
            if not tables:
                return turns
            self._ask_opponents(tables)
            for table in tables:
                if table.actions:
                    actions = table.actions
                    table.actions = {}
                    table.unread.extend(table.game.step(actions))
                else:
                    self._note_absences(table)
                    self._start_game(table, None)
        raise RuntimeError(
            f"A game has made {LONGEST_WAIT:,} moves without a turn for the learner's seats {list(tables[0].rows)}. "
            "Check that those players take part, and that the game ends."
        )

    def _pass_on_turns(self, table: _Table, turns: dict[int, Turn]) -> bool:
        """Moves a game's unread turns to `turns` or to the opponents. Returns whether it can go on in this step."""
        needs_learner = False
        while table.unread:
            row = table.rows.get(table.unread[0].seat)
            if row in turns:  # The row's episode has ended in this step, so its next one starts in the next.
                return False
            turn = table.unread.popleft()
            if row is None:
                self._tell_opponent(table, turn)
                continue
            turns[row] = self._tell_learner(row, turn)
            table.present.add(row)
            needs_learner |= not turn.is_last
        return not needs_learner

    def _tell_learner(self, row: int, turn: Turn) -> Turn:
        """Checks a turn and keeps its observation. Returns it with copies of what the game may change."""
        try:
            observation = self._seating.for_learner(turn.seat, turn.observation)
            self._latest[row] = self._checked(self._codec.read_one(observation, self._masks.of_env(turn.info)), turn)
            reward = as_reward(turn.reward, must_be_finite=self._finite_rewards)
        except ValueError as error:
            message = str(error)
            raise ValueError(f"For the player {turn.seat!r}, {message[0].lower()}{message[1:]}") from None
        return turn._replace(reward=reward, info=dict(turn.info))

    def _checked(self, observed: Observed, turn: Turn) -> Observed:
        """Requires a legal action unless the episode is over. After a time limit, an empty mask rules nothing out."""
        if turn.terminated:
            return observed
        try:
            return self._codec.playable(observed, None)
        except RowError:
            if not turn.truncated:
                raise
            return self._codec.playable(observed, np.ones(1, bool))

    def _tell_opponent(self, table: _Table, turn: Turn) -> None:
        if turn.seat not in self._opponents:
            raise ValueError(
                f"The game has a player {turn.seat!r}, who is not among its possible_agents {self._seating.seats}. "
                "List every player there."
            )
        if turn.is_last:
            self._opponents[turn.seat].forget((table, turn.seat))
        else:
            observation = self._seating.for_opponent(turn.seat, turn.observation)
            table.prompts[turn.seat] = Prompt(observation, turn.info.get(MASK))

    def _ask_opponents(self, tables: list[_Table]) -> None:
        asked: dict[Controller, dict[tuple[_Table, Seat], Prompt]] = collections.defaultdict(dict)
        for table in tables:
            for seat, prompt in table.prompts.items():
                asked[self._opponents[seat]][table, seat] = prompt
            table.prompts = {}
        for opponent, prompts in asked.items():
            for (table, seat), action in opponent.act(prompts).items():
                table.actions[seat] = action

    def _note_absences(self, table: _Table) -> None:
        """Pairs each row that had no turn in a finished game with one that had, taking those in turn."""
        present = sorted(table.present)
        absent = [row for row in table.rows.values() if row not in table.present] if present else []
        self._absent += [(row, present[index % len(present)]) for index, row in enumerate(absent)]

    def _start_game(self, table: _Table, seed: int | None) -> None:
        lineup = self._lineups[self._generator.integers(len(self._lineups))]
        table.rows = {seat: table.first_row + index for index, seat in enumerate(lineup)}
        table.present = set()
        table.unread.extend(table.game.reset(seed))
